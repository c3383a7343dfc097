"""Notices that the ledger has forgotten commits, and stops all writes until an operator accepts that.

Each gateway process counts its commits in a row of its own, in its memory, and in witness files. A ledger whose count
is lower than any of those is not the ledger that was written to. The rows are never deleted, since a witness may
come back after any length of time.
"""

import contextlib
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace
from sqlalchemy import bindparam, select, update

from gateway.ledger import settings, stops
from gateway.ledger.database import Database, WrongState
from gateway.ledger.sql import Statement, Transaction
from gateway.ledger.tables.of_gateways import replicas
from gateway.ledger.tables.of_gateways import settings as settings_table
from gateway.ledger.witness import Testimony, WitnessFiles
from gateway.telemetry import logs
from gateway.times import SECOND, format_time

ROLL_CALL = 30 * SECOND
"""How long replicas have, after a failover, to confirm that the new primary has all their commits."""

_COMMITS, _ACCEPTED, _TIMELINE, _UNCONFIRMED = (
    f"ledger/{name}" for name in ("commits/", "accepted_at", "timeline", "unconfirmed")
)
# The count is already the next one after a commit that went through unacknowledged.
_COUNT = Statement(
    update(settings_table)
    .where(settings_table.c.name == bindparam("row"))
    .where(settings_table.c.value.in_([bindparam("last"), bindparam("next")]))
    .values(value=bindparam("next"))
)
_REPLICAS = Statement(select(replicas.c.id))
_LOCK = b"continuity"


class Continuity:
    def __init__(self, replica: str, folders: list[Path]) -> None:
        self._own = Testimony(replica)
        self._files = WitnessFiles(replica, folders)
        self._row = _COMMITS + replica
        self._server: object = None
        self._audit_due: float = 0

    def count(self, tx: Transaction, server: object) -> bool:
        """Counts this transaction. False if the ledger must be audited before anything is decided from it."""
        if server != self._server or tx.now >= self._audit_due:
            return False
        commits = self._own.commits
        return tx.run(_COUNT, row=self._row, last=str(commits), next=str(commits + 1)) > 0

    def committed(self, at: int) -> None:
        """Call it before any caller learns of the commit, so that no write is sent without a witness."""
        self._own = Testimony(self._own.replica, self._own.commits + 1, at)
        self._files.write(self._own)

    def audit(self, tx: Transaction, database: Database) -> Callable[[], None]:
        """Holds the ledger against every witness. Call what it returns once `tx` is committed."""
        tx.lock([_LOCK])
        # The files first: a live process may commit again at any moment.
        others = list(self._files.others())
        seen = database.signs_of_restore(tx) or _loss(tx, [self._own, *(testimony for testimony, _ in others)])
        ended = {path: testimony.replica for testimony, path in others if path}
        waiting = _roll_call(tx, database.timeline(tx), {self._own.replica, *ended.values()})
        if waiting and tx.now >= waiting.at + ROLL_CALL:
            seen = seen or "PostgreSQL failed over, and a gateway that used the old primary has not come back."
            _end_roll_call(tx)
        if seen:
            stops.doubt_ledger(tx, seen)
        settings.put(tx, self._row, str(self._own.commits + 1))
        doubt, server = stops.ledger_doubt(tx), database.server

        def committed() -> None:
            first = not self._own.commits
            self.committed(tx.now)
            if first:
                self._files.create(self._own)
            self._server, self._audit_due = server, tx.now + SECOND if waiting else float("inf")
            # This process has now written later in the same ledger, so its own files cover theirs.
            for path in ended:
                with contextlib.suppress(OSError):
                    path.unlink()
            if doubt and (seen or first):
                logs.warning("ledger_in_doubt", ledger=database.name, advice=doubt.note)

        return committed

    def testify(self, seen: str) -> None:
        """For what cannot be written in the ledger any more. The next gateway to start records it there."""
        self._files.create(replace(self._own, seen=seen))

    def close(self) -> None:
        self._files.close()


def _loss(tx: Transaction, testimonies: list[Testimony]) -> str | None:
    # An operator has answered for all that came before, which witnesses on other machines do not know.
    accepted_at = int(settings.get(tx, _ACCEPTED) or 0)
    current = [it for it in testimonies if it.commits and it.at >= accepted_at]
    for it in sorted(current, key=lambda it: it.at, reverse=True):
        if it.seen:
            return it.seen
        if int(settings.get(tx, _COMMITS + it.replica) or 0) < it.commits:
            return f"It lacks what was committed at {format_time(it.at)}, so it was deleted, replaced or set back."
    return None


def _roll_call(tx: Transaction, timeline: str, confirmed: set[str]) -> stops.Stop | None:
    """After a failover, a replica that lost nothing must not send the retry of a write that another has lost.

    So writes wait until every replica has checked its own count. Gives the stop that makes them wait.
    """
    known, unconfirmed = settings.get(tx, _TIMELINE), set((settings.get(tx, _UNCONFIRMED) or "").split())
    if timeline and timeline != known:
        settings.put(tx, _TIMELINE, timeline)
        unconfirmed |= {replica for (replica,) in tx.rows(_REPLICAS)} if known else set()
    if unconfirmed - confirmed:
        settings.put(tx, _UNCONFIRMED, " ".join(unconfirmed - confirmed))
        return stops.await_replicas(tx)
    if unconfirmed:
        _end_roll_call(tx)
    return None


def _end_roll_call(tx: Transaction) -> None:
    settings.drop(tx, _UNCONFIRMED)
    stops.lift(tx, stops.ALL_WRITES, stops.FAILOVER)


def accept(tx: Transaction, actor: str, note: str | None) -> stops.Stop:
    """Lets writes go on with the ledger as it is, and gives the stop that this lifts. Raises WrongState."""
    tx.lock([_LOCK])
    if (doubt := stops.ledger_doubt(tx)) is None:
        raise WrongState("the ledger is not in doubt, so there is nothing to accept")
    stops.trust_ledger(tx, actor, note)
    _end_roll_call(tx)
    settings.put(tx, _ACCEPTED, str(tx.now))
    return doubt
