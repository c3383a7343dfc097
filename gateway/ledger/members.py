"""Which operations belong to a run, and as which of its steps."""

from sqlalchemy import bindparam, select, union_all, update

from gateway.ledger import holds, records
from gateway.ledger.sql import Statement, Transaction, inserting
from gateway.ledger.tables.of_operations import memberships, operations
from gateway.operations.states import Operation, State

_IN_RUN = memberships.c.run == bindparam("run")
_ONE = (_IN_RUN, memberships.c.operation == bindparam("operation"))
_JOINED = select(*records.COLUMNS).select_from(memberships.join(operations)).where(_IN_RUN)
_AT_STEP = memberships.c.step == bindparam("step")

_ADD = inserting(memberships)
_GET = Statement(select(memberships.c.step).where(*_ONE))
_ANY = Statement(select(memberships.c.operation).where(_IN_RUN).limit(1))
_ALL = Statement(_JOINED.add_columns(memberships.c.step).order_by(memberships.c.operation))
_RUNS_OF = Statement(select(memberships.c.run).where(memberships.c.operation == bindparam("operation")))
_STATES = Statement(
    select(operations.c.state).select_from(memberships.join(operations)).where(_IN_RUN, _AT_STEP).distinct()
)
_STEP_STATES = Statement(
    select(memberships.c.step, operations.c.state)
    .select_from(memberships.join(operations))
    .where(_IN_RUN, memberships.c.step.is_not(None))
)
_PLACE = Statement(update(memberships).where(*_ONE).values(step=bindparam("step")))
_FENCE = Statement(update(memberships).where(*_ONE).values(fence=bindparam("content")))
_STANDING = _JOINED.where(operations.c.state != State.NOT_APPLIED.value)
_FENCED = Statement(
    union_all(
        _STANDING.where(memberships.c.fence == bindparam("content")),
        _STANDING.where(_AT_STEP, memberships.c.fence.is_not(None)),
    ).limit(1)
)


def enrol(tx: Transaction, operation: Operation, run: str, step: str | None, *, new: bool = False) -> bool:
    """False if it was part of the run already."""
    if not new and has(tx, run, operation):
        return False
    tx.append(_ADD, run=run, operation=operation.id, step=step, fence=None)
    if operation.state is State.UNKNOWN:
        holds.raise_all(tx, operation)
    return True


def place(tx: Transaction, operation: Operation, run: str, step: str | None) -> None:
    tx.run(_PLACE, run=run, operation=operation.id, step=step)


def any_in(tx: Transaction, run: str) -> bool:
    return tx.row(_ANY, run=run) is not None


def of_run(tx: Transaction, run: str) -> list[tuple[Operation, str | None]]:
    """In the order of sending, each with its step."""
    found = [(records.from_row(row), row[-1]) for row in tx.rows(_ALL, run=run)]
    return sorted(found, key=lambda member: member[0].first_sent_at)


def runs_of(tx: Transaction, operation: Operation) -> list[str]:
    return [run for (run,) in tx.rows(_RUNS_OF, operation=operation.id)]


def states_at(tx: Transaction, run: str, step: str) -> set[State]:
    return {State(state) for (state,) in tx.rows(_STATES, run=run, step=step)}


def step_states(tx: Transaction, run: str) -> list[tuple[str, str]]:
    return [(step, state) for step, state in tx.rows(_STEP_STATES, run=run)]


def has(tx: Transaction, run: str, operation: Operation) -> bool:
    return tx.row(_GET, run=run, operation=operation.id) is not None


def fence(tx: Transaction, operation: Operation, run: str) -> None:
    tx.run(_FENCE, run=run, operation=operation.id, content=operation.content)


def fenced(tx: Transaction, run: str, content: bytes, step: str | None) -> Operation | None:
    """The operation for whose sake a certificate bars this content or step. One that had no effect bars nothing."""
    row = tx.row(_FENCED, run=run, content=content, step=step)
    return records.from_row(row) if row else None
