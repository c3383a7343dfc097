"""Where the gateway reports what needs a person, and what each endpoint wants to hear."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

from gateway.config.fields import Choice


class Topic(Choice):
    UNKNOWN = "operation.unknown"
    SETTLED = "operation.settled"
    CONTRADICTED = "operation.contradicted"
    APPROVAL_WAITING = "approval.waiting"
    APPROVAL_DECIDED = "approval.decided"
    OVERDUE = "compensation.overdue"
    RUN_STOPPED = "run.stopped"
    LOOP = "run.loop"
    WRITES_STOPPED = "writes.stopped"


@dataclass(frozen=True)
class Webhook:
    url: str = field(repr=False)
    key: bytes = field(repr=False)
    topics: frozenset[Topic]
    ca: Path | None = None

    @property
    def id(self) -> str:
        """Names this endpoint in the ledger and the log, because its URL may be a secret."""
        return hashlib.sha256(self.url.encode()).hexdigest()[:16]
