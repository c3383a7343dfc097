"""Queues notices for webhooks and Slack. Each is written in the transaction it reports, so none is lost or false."""

import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from sqlalchemy import bindparam, delete, select, update

from gateway.config.config import Config, Topic
from gateway.core.operation import Operation
from gateway.db.sql import Statement, Transaction, inserting
from gateway.db.tables.gateways import notices
from gateway.ledger import runs
from gateway.ledger.runs import Run
from gateway.protocol.jsonvalue import Json
from gateway.times import HOUR, MINUTE, SECOND, new_id

LOCK = b"notices"
AT_ONCE = 16
SLACK = "slack"
"""The endpoint of the `slack` section."""

_SLACK_TOPICS = (Topic.APPROVAL_WAITING, Topic.APPROVAL_DECIDED, Topic.UNKNOWN, Topic.SETTLED)
_RETRY_DELAYS = (SECOND, 5 * SECOND, 30 * SECOND, 2 * MINUTE, 10 * MINUTE, 30 * MINUTE, *[HOUR] * 24)

_NEW = ""
"""The endpoint of a notice that has not been addressed yet."""
_TO = notices.c.endpoint == bindparam("endpoint")
_IS_DUE = notices.c.due_at <= bindparam("now")
_ONE = (_TO, notices.c.id == bindparam("id"))
_ADD = inserting(notices)
_ANY_DUE = Statement(select(notices.c.id).where(_TO, _IS_DUE).limit(1))
_EXISTS = Statement(select(notices.c.id).where(*_ONE))
_DUE = Statement(select(notices).where(_TO, _IS_DUE).order_by(notices.c.due_at, notices.c.id).limit(bindparam("limit")))
_PUT_OFF = Statement(update(notices).where(*_ONE).values(tries=bindparam("tries"), due_at=bindparam("due_at")))
_DROP = Statement(delete(notices).where(*_ONE))


@dataclass(frozen=True, slots=True)
class Notice:
    id: str
    endpoint: str
    at: int
    kind: str
    facts: str
    tries: int
    due_at: int

    @property
    def has_tries_left(self) -> bool:
        return self.tries < len(_RETRY_DELAYS)


def add(tx: Transaction, topic: Topic, **facts: Json) -> None:
    text = json.dumps({name: value for name, value in facts.items() if value is not None})
    tx.run(_ADD, id=new_id("msg"), endpoint=_NEW, at=tx.now, kind=topic, facts=text, tries=0, due_at=tx.now)


def about_run(tx: Transaction, topic: Topic, run: Run, **facts: Json) -> None:
    add(tx, topic, run=run.name, principal=run.principal, group=run.group, **facts)


def about_operation(tx: Transaction, topic: Topic, operation: Operation, **facts: Json) -> None:
    own = {name: getattr(operation, name) for name in ("upstream", "tool", "state", "trace_id")}
    run, owners = runs.get(tx, operation.run), operation.owners_by_role or None
    about_run(tx, topic, run, operation=operation.id, **own, owners=owners, **facts)


def any_due(tx: Transaction, endpoint: str = _NEW, age: int = 0) -> bool:
    return tx.row(_ANY_DUE, endpoint=endpoint, now=tx.now - age) is not None


def remind(tx: Transaction, endpoint: str, operations: Iterable[str]) -> None:
    """Has one endpoint look at each of these operations again, unless such a reminder still waits."""
    tx.lock([LOCK])
    for operation in operations:
        if not tx.row(_EXISTS, id=operation, endpoint=endpoint):
            facts = json.dumps({"operation": operation})
            tx.run(_ADD, id=operation, endpoint=endpoint, at=tx.now, kind="", facts=facts, tries=0, due_at=tx.now)


def subscriptions(config: Config) -> dict[str, Collection[Topic]]:
    """By endpoint."""
    slack = {SLACK: _SLACK_TOPICS} if config.slack else {}
    return {**{webhook.id: webhook.topics for webhook in config.webhooks}, **slack}


def address(tx: Transaction, subscribed: Mapping[str, Collection[Topic]], age: int = 0) -> None:
    """Copies each new notice of at least this age to the endpoints that subscribe to its topic."""
    tx.lock([LOCK])
    for notice in (Notice(*row) for row in tx.rows(_DUE, endpoint=_NEW, now=tx.now - age, limit=500)):
        drop(tx, notice)
        for endpoint in (endpoint for endpoint, topics in subscribed.items() if notice.kind in topics):
            facts = {"id": notice.id, "at": notice.at, "kind": notice.kind, "facts": notice.facts}
            tx.run(_ADD, **facts, endpoint=endpoint, tries=0, due_at=notice.at)


def due(tx: Transaction, endpoint: str, limit: int) -> list[Notice]:
    return [Notice(*row) for row in tx.rows(_DUE, endpoint=endpoint, now=tx.now, limit=limit)]


def take(tx: Transaction, endpoint: str, busy_for: int) -> list[Notice]:
    """Returns some due notices, and hides them from other replicas for `busy_for`."""
    tx.lock([LOCK])
    taken = due(tx, endpoint, AT_ONCE)
    for notice in taken:
        postpone(tx, notice, busy_for)
    return taken


def retry_or_drop(tx: Transaction, notice: Notice, at_least: int = 0) -> None:
    """For a notice that could not be delivered. It is tried for about a day."""
    if notice.has_tries_left:
        postpone(tx, notice, max(_RETRY_DELAYS[notice.tries], at_least))
    else:
        drop(tx, notice)


def postpone(tx: Transaction, notice: Notice, delay: int) -> None:
    tx.run(_PUT_OFF, id=notice.id, endpoint=notice.endpoint, tries=notice.tries + 1, due_at=tx.now + delay)


def drop(tx: Transaction, notice: Notice) -> None:
    tx.run(_DROP, id=notice.id, endpoint=notice.endpoint)
