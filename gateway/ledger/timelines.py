"""Reads the events of an operation, and those of a run."""

from dataclasses import dataclass

from sqlalchemy import and_, bindparam, case, func, or_, select

from gateway.db.sql import Statement, Transaction
from gateway.db.tables.operations import events
from gateway.db.tables.runs import run_events, runs

_DUPLICATE_EVENTS = ("joined", "replayed")
_DUPLICATE_REFUSALS = ("already_applied", "repeat_unconfirmed", "result_expired", "released", "outcome_unknown")
_NO_LIMIT = 2**62

STOPPED_A_DUPLICATE = or_(
    *(events.c.kind == kind for kind in _DUPLICATE_EVENTS),
    and_(events.c.kind == "refused", or_(*(events.c.note == reason for reason in _DUPLICATE_REFUSALS))),
)
COLUMNS = (events.c.at, events.c.kind, events.c.state, events.c.actor, runs.c.name, events.c.note)

_OF_OPERATION = events.c.operation == bindparam("operation")
_SOME = (
    select(*COLUMNS)
    .select_from(events.outerjoin(runs, events.c.run == runs.c.id))
    .where(_OF_OPERATION)
    .limit(bindparam("limit"))
)
_FIRST, _LAST = Statement(_SOME.order_by(events.c.id)), Statement(_SOME.order_by(events.c.id.desc()))
_COUNT = Statement(select(func.count(), func.count(case((STOPPED_A_DUPLICATE, 1)))).where(_OF_OPERATION))
_CONTRADICTION = Statement(
    select(events.c.note).where(_OF_OPERATION, events.c.kind == "contradicted").order_by(events.c.id.desc()).limit(1)
)
_LAST_OF_RUN = Statement(
    select(run_events.c.at, run_events.c.kind, run_events.c.actor, run_events.c.subject, run_events.c.note)
    .where(run_events.c.run == bindparam("run"))
    .order_by(run_events.c.id.desc())
    .limit(bindparam("limit"))
)


@dataclass(frozen=True, slots=True)
class OperationEvent:
    at: int
    kind: str
    state: str
    actor: str | None
    run: str | None
    note: str | None

    @property
    def stopped_a_duplicate(self) -> bool:
        return self.kind in _DUPLICATE_EVENTS or (self.kind == "refused" and self.note in _DUPLICATE_REFUSALS)


@dataclass(frozen=True, slots=True)
class RunEvent:
    at: int
    kind: str
    actor: str | None
    subject: str | None
    note: str | None


@dataclass(frozen=True, slots=True)
class Timeline:
    events: list[OperationEvent]
    duplicates: int
    """How many duplicates were stopped, counting those in the omitted events."""
    left_out: int = 0
    """How many events are omitted between the two halves of `events`."""


def of_operation(tx: Transaction, operation_id: str, most: int | None = None) -> Timeline:
    """Oldest first. If there are more than `most` events, those in the middle are omitted."""
    first = [
        OperationEvent(*row) for row in tx.rows(_FIRST, operation=operation_id, limit=most + 1 if most else _NO_LIMIT)
    ]
    if not most or len(first) <= most:
        return Timeline(first, sum(event.stopped_a_duplicate for event in first))
    last = [OperationEvent(*row) for row in tx.rows(_LAST, operation=operation_id, limit=most // 2)]
    ((count, duplicates),) = tx.rows(_COUNT, operation=operation_id)
    shown = first[: most // 2] + last[::-1]
    return Timeline(shown, duplicates, max(count - len(shown), 0))


def contradiction_of(tx: Transaction, operation_id: str) -> str | None:
    """Returns why the operation was last contradicted."""
    row = tx.row(_CONTRADICTION, operation=operation_id)
    return row[0] if row else None


def of_run(tx: Transaction, run_id: str, most: int | None = None) -> list[RunEvent]:
    """Returns the latest `most` events, oldest first."""
    return [RunEvent(*row) for row in reversed(tx.rows(_LAST_OF_RUN, run=run_id, limit=most or _NO_LIMIT))]
