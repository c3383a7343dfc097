"""Reports a write that took effect twice: it was judged absent and sent again, and then the first send landed."""

from sqlalchemy import bindparam, exists, func, or_, select, text

from gateway.config.config import Topic
from gateway.config.rules import Effect
from gateway.core.operation import Operation, State
from gateway.db.sql import Statement, Transaction
from gateway.db.tables.operations import events
from gateway.db.tables.operations import operations as operations_table
from gateway.features.probes.rules import backoff
from gateway.ledger import operations, outbox

EVENT = "duplicated"
"""Its note is the id of the other operation."""
ITS_EVENT = (events.c.operation == operations_table.c.id, events.c.kind == EVENT)
CONTRADICTED = (
    text("checked = 'contradicted' AND accepted_by IS NULL"),
    operations_table.c.state + "" != State.RELEASED.value,
)
"""The contradictions that wait for a person. Of a duplicate, that is the operation that landed late."""

_MOST_TRIES = 20
_LATER_TRIES = Statement(
    select(*operations.COLUMNS)
    .where(operations_table.c.tool == bindparam("tool"), operations_table.c.id > bindparam("id"))
    .where(
        or_(operations_table.c.content == bindparam("content"), operations_table.c.identity == bindparam("identity"))
    )
    .order_by(operations_table.c.id)
    .limit(_MOST_TRIES)
)
_NOTE_OF = Statement(
    select(events.c.note).where(events.c.operation == bindparam("operation"), events.c.kind == EVENT).limit(1)
)
_OPEN = Statement(
    select(operations_table.c.upstream, func.count())
    .where(*CONTRADICTED, exists().where(*ITS_EVENT))
    .group_by(operations_table.c.upstream)
)


def later_tries(tx: Transaction, freed: Operation) -> list[Operation]:
    """The operations that took this one's place, oldest first."""
    rows = tx.rows(_LATER_TRIES, tool=freed.tool, id=freed.id, content=freed.content, identity=freed.identity)
    return [operations.from_row(row) for row in rows]


def passed_on_its_key(tx: Transaction, freed: Operation) -> bool:
    """Whether a later try that may stand has the same forwarded key."""
    tries = (it for it in later_tries(tx, freed) if it.state is not State.NOT_APPLIED)
    return any(it.forwarded and it.forwarded_key == freed.forwarded_key for it in tries)


def report_if_doubled(tx: Transaction, late: Operation) -> Operation:
    """For a locked operation that has landed late. It stays due for as long as its retry may yet succeed."""
    tries = [] if late.effect is Effect.IDEMPOTENT or twin_of(tx, late) else later_tries(tx, late)
    # A retry that only a probe found may have been credited with this very effect.
    twin = next((it for it in tries if it.landed_late or _was_answered_with_success(it)), None)
    if twin:
        for one, other in ((late, twin), (twin, late)):
            operations.add_event(tx, one, EVENT, note=other.id)
        outbox.about_operation(tx, Topic.DUPLICATED, late, duplicate_of=twin.id)
    undecided = twin is None and any(it.state in (State.SENT, State.AWAITING_INPUT, State.UNKNOWN) for it in tries)
    return operations.amend(tx, late, due_at=tx.now + backoff(late.looks) if undecided else None)


def _was_answered_with_success(operation: Operation) -> bool:
    answered = operation.owner is not None or operation.has_result
    return answered and operation.state in (State.SUCCEEDED, State.RELEASED)


def twin_of(tx: Transaction, operation: Operation) -> str | None:
    """The other operation that made the same effect."""
    row = tx.row(_NOTE_OF, operation=operation.id)
    return row[0] if row else None


def open_by_upstream(tx: Transaction) -> dict[str, int]:
    """How many duplicates no person has dealt with."""
    return {row[0]: row[1] for row in tx.rows(_OPEN)}
