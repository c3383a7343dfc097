"""Reads and changes one operation. Every change of state goes through `move`."""

import functools
from typing import Any

import msgspec
from sqlalchemy import bindparam, exists, select, union_all, update

from gateway.config.webhooks import Topic
from gateway.core import call
from gateway.core.identity import digest
from gateway.core.operation import MOVES, PROBED, Operation, State
from gateway.db.sql import Raced, Row, Statement, Transaction, inserting
from gateway.db.tables.operations import SERVER, events, memberships, operations, waiters
from gateway.db.tables.runs import runs
from gateway.ledger import holds, identity_transfer, meters, outbox, schedule
from gateway.times import SECOND

TOOL_PART = 12
WAITING = exists().where(waiters.c.operation == operations.c.id)
COLUMNS = [*(SERVER if name == "server" else operations.c[name] for name in Operation.__struct_fields__[:-1]), WAITING]

# The sender probes at once. After this delay the reconciler does, in case the sender could not.
_RECONCILER_DELAY = SECOND
_NO_EFFECT_LEFT = (State.NOT_APPLIED, State.RELEASED)
_AMENDABLE = ("gate", "checked", "accepted_by", "due_at", "looks", "has_result")
_GET = Statement(select(*COLUMNS).where(operations.c.id == bindparam("id")))
_INSERT = inserting(operations)
_AMEND = Statement(
    update(operations).where(operations.c.id == bindparam("id")).values({name: bindparam(name) for name in _AMENDABLE})
)
_EVENT = inserting(events, without="id")
_RECOUNT = Statement(
    update(runs).where(runs.c.id == bindparam("run")).values(writes=runs.c.writes + bindparam("change"))
)


def from_row(row: Row) -> Operation:
    return msgspec.convert(row[: len(COLUMNS)], Operation, strict=False)


def get(tx: Transaction, operation_id: str) -> Operation | None:
    row = tx.row(_GET, id=operation_id)
    return from_row(row) if row else None


def require(tx: Transaction, operation_id: str) -> Operation:
    """Like `get`, for an id that came from the ledger and so must exist."""
    return from_row(tx.rows(_GET, id=operation_id)[0])


def reread(tx: Transaction, operation: Operation) -> Operation:
    """Locks the operation, and returns its current row."""
    tx.lock([operation.content])
    return require(tx, operation.id)


def open_columns(operation: Operation) -> dict[str, bytes | None]:
    """Returns the columns that are set only while the operation is open, which keeps their indexes small."""
    if not operation.open:
        return {"open_content": None, "open_shape": None}
    outlives = call.outlives_its_rule(operation)
    return {
        "open_content": operation.content,
        "open_shape": shape_key(operation.server, operation.tool, operation.shape) if outlives else None,
    }


@functools.lru_cache(4096)
def shape_key(server: str, tool: str, shape: str) -> bytes:
    """A tool's shapes sort together, because the first TOOL_PART bytes are the tool's."""
    return digest(server, tool)[:TOOL_PART] + digest(shape)[:TOOL_PART]


def create(tx: Transaction, operation: Operation) -> None:
    row = msgspec.structs.asdict(operation)
    row.update(open_columns(operation))
    tx.execute(_INSERT, row)
    add_event(tx, operation, operation.state, actor=operation.principal, run=operation.run, note=operation.detail)


def move(
    tx: Transaction,
    old: Operation,
    state: State,
    event: str,
    *,
    actor: str | None = None,
    note: str | None = None,
    **changes: Any,
) -> Operation:
    """Changes the operation's state, records the event, and updates its holds and its share of the budget.

    Raises Raced if the revision is no longer `old`'s. The revision rises with each new state, attempt or owner.
    """
    if state not in MOVES[old.state]:
        raise ValueError(f"an operation cannot go from {old.state} to {state}")
    due_at = tx.now + _RECONCILER_DELAY if old.probed and state in PROBED else None
    gate = old.gate and state not in _NO_EFFECT_LEFT
    changes = {"heard": False, "detail": None, "due_at": due_at, "looks": 0, "gate": gate} | changes
    changes |= {"state": state, "revision": old.revision + 1, "changed_at": tx.now}
    new = msgspec.structs.replace(old, **changes)
    # A sent operation is already indexed as open, and usually stays open until its answer is delivered.
    changes |= {} if old.state is State.SENT and new.open else open_columns(new)
    if not tx.run(_guarded_update(*changes), id=old.id, old_state=old.state, old_revision=old.revision, **changes):
        raise Raced
    add_event(tx, new, event, actor=actor, note=note or new.detail)
    if state is State.UNKNOWN:
        holds.raise_all(tx, new)
    elif state in _NO_EFFECT_LEFT:
        holds.lift(tx, new)
    if state is State.NOT_APPLIED and old.state is not State.HELD:
        tx.run(_RECOUNT, run=new.run, change=-1)
        meters.refund(tx, new.id)
        identity_transfer.inherit(tx, new)
    elif old.state is State.NOT_APPLIED:
        tx.run(_RECOUNT, run=new.run, change=1)
    if new.undoes or state in _NO_EFFECT_LEFT:
        schedule.undo_of(tx, new.undoes or new.id)
    was_unknown = old.state is State.UNKNOWN or (old.state is State.SENT and old.fallback is State.UNKNOWN)
    if state is State.UNKNOWN and not was_unknown:
        outbox.about_operation(tx, Topic.UNKNOWN, new, cause=new.detail)
    elif was_unknown and state not in (State.UNKNOWN, State.SENT):
        outbox.about_operation(tx, Topic.SETTLED, new, by=actor)
    return new


@functools.cache
def _guarded_update(*columns: str) -> Statement:
    """Sets only the given columns, since setting a column rewrites its indexes even if the value is the same."""
    return Statement(
        update(operations)
        .where(operations.c.id == bindparam("id"))
        .where(operations.c.state == bindparam("old_state"), operations.c.revision == bindparam("old_revision"))
        .values({name: bindparam(name) for name in columns})
    )


def amend(tx: Transaction, locked: Operation, **changes: Any) -> Operation:
    """Changes the fields in `_AMENDABLE`. The state stays as it is."""
    new = msgspec.structs.replace(locked, **changes)
    tx.run(_AMEND, id=new.id, **{name: getattr(new, name) for name in _AMENDABLE})
    if new.undoes and (new.checked, new.accepted_by) != (locked.checked, locked.accepted_by):
        schedule.undo_of(tx, new.undoes)
    return new


def add_event(
    tx: Transaction,
    operation: Operation,
    kind: str,
    *,
    actor: str | None = None,
    run: str | None = None,
    note: str | None = None,
) -> None:
    tx.run(_EVENT, operation=operation.id, at=tx.now, kind=kind, state=operation.state, actor=actor, run=run, note=note)


_IN_RUN = memberships.c.run == bindparam("run")
_MEMBERSHIP = (_IN_RUN, memberships.c.operation == bindparam("operation"))
_MEMBERS = select(*COLUMNS).select_from(memberships.join(operations)).where(_IN_RUN)
_AT_STEP = memberships.c.step == bindparam("step")

_ADD_MEMBER = inserting(memberships)
_STEP_IN_RUN = Statement(select(memberships.c.step).where(*_MEMBERSHIP))
_ANY_IN_RUN = Statement(select(memberships.c.operation).where(_IN_RUN).limit(1))
_ALL_IN_RUN = Statement(_MEMBERS.add_columns(memberships.c.step).order_by(memberships.c.operation))
_RUNS_OF = Statement(select(memberships.c.run).where(memberships.c.operation == bindparam("operation")))
_STATES = Statement(
    select(operations.c.state).select_from(memberships.join(operations)).where(_IN_RUN, _AT_STEP).distinct()
)
_STEP_STATES = Statement(
    select(memberships.c.step, operations.c.state)
    .select_from(memberships.join(operations))
    .where(_IN_RUN, memberships.c.step.is_not(None))
)
_SET_STEP = Statement(update(memberships).where(*_MEMBERSHIP).values(step=bindparam("step")))
_FENCE = Statement(update(memberships).where(*_MEMBERSHIP).values(fence=bindparam("content")))
_MAY_HAVE_EFFECT = _MEMBERS.where(operations.c.state != State.NOT_APPLIED.value)
_FENCED = Statement(
    union_all(
        _MAY_HAVE_EFFECT.where(memberships.c.fence == bindparam("content")),
        _MAY_HAVE_EFFECT.where(_AT_STEP, memberships.c.fence.is_not(None)),
    ).limit(1)
)


def enrol(tx: Transaction, operation: Operation, run: str, step: str | None, *, new: bool = False) -> bool:
    """Adds the operation to the run. Returns False if the run had it already."""
    if not new and is_in_run(tx, run, operation):
        return False
    tx.run(_ADD_MEMBER, run=run, operation=operation.id, step=step, fence=None)
    if operation.state is State.UNKNOWN:
        holds.raise_all(tx, operation)
    return True


def set_step(tx: Transaction, operation: Operation, run: str, step: str | None) -> None:
    tx.run(_SET_STEP, run=run, operation=operation.id, step=step)


def any_in_run(tx: Transaction, run: str) -> bool:
    return tx.row(_ANY_IN_RUN, run=run) is not None


def of_run(tx: Transaction, run: str) -> list[tuple[Operation, str | None]]:
    """Returns the run's operations in the order of sending, each with its step."""
    found = [(from_row(row), row[-1]) for row in tx.rows(_ALL_IN_RUN, run=run)]
    return sorted(found, key=lambda member: member[0].first_sent_at)


def runs_of(tx: Transaction, operation: Operation) -> list[str]:
    return [run for (run,) in tx.rows(_RUNS_OF, operation=operation.id)]


def states_at(tx: Transaction, run: str, step: str) -> set[State]:
    return {State(state) for (state,) in tx.rows(_STATES, run=run, step=step)}


def step_states(tx: Transaction, run: str) -> list[tuple[str, str]]:
    return [(step, state) for step, state in tx.rows(_STEP_STATES, run=run)]


def is_in_run(tx: Transaction, run: str, operation: Operation) -> bool:
    return tx.row(_STEP_IN_RUN, run=run, operation=operation.id) is not None


def fence(tx: Transaction, operation: Operation, run: str) -> None:
    """Bars the run from sending this content or step again, once a certificate has listed the operation."""
    tx.run(_FENCE, run=run, operation=operation.id, content=operation.content)


def fenced(tx: Transaction, run: str, content: bytes, step: str | None) -> Operation | None:
    """Returns the certified operation that bars this content or step. An operation with no effect bars nothing."""
    row = tx.row(_FENCED, run=run, content=content, step=step)
    return from_row(row) if row else None
