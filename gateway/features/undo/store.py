"""The compensations that have been ordered, one for each write, and how far each has got."""

from dataclasses import dataclass, fields, replace
from enum import StrEnum

import msgspec
from sqlalchemy import bindparam, delete, select, update

from gateway.config.config import Topic
from gateway.core.operation import Operation, State
from gateway.db.database import WrongState
from gateway.db.sql import Row, Statement, Transaction, inserting
from gateway.db.tables.operations import events
from gateway.db.tables.operations import operations as operations_table
from gateway.db.tables.reviews import undos
from gateway.features.approvals import store as approval_store
from gateway.features.probes.rules import backoff
from gateway.features.undo.rules import UndoAction
from gateway.features.undo.settings import UndoKind
from gateway.ledger import operations, outbox, outcomes, runs, schedule, stops
from gateway.ledger.operations import Payload
from gateway.ledger.runs import Run
from gateway.times import format_time


class UndoStatus(StrEnum):
    TO_SEND = "to_send"
    TO_ACCEPT = "to_accept"
    """The undo is a person's task, or it has been sent and cannot make good all the harm."""
    DONE = "done"


@dataclass(frozen=True, slots=True)
class Order:
    operation: str
    """The write that is to be compensated."""
    run: str
    position: int
    """When the write was first sent. The latest is undone first."""
    kind: UndoKind
    status: UndoStatus
    ordered_by: str
    ordered_at: int
    deadline: int
    alarm_at: int | None
    """When to report the undo as overdue. None once it has been reported, or is done."""
    detail: str | None = None
    """What is holding the undo up."""
    closed_by: str | None = None


_NAMES = [field.name for field in fields(Order)]
_CHANGING = ("status", "alarm_at", "detail", "closed_by")
_ONE = undos.c.operation == bindparam("operation")
_OF_RUN = (
    select(undos).where(undos.c.run == bindparam("run")).order_by(undos.c.position.desc(), undos.c.operation.desc())
)
_GET = Statement(select(undos).where(_ONE))
_ALL = Statement(_OF_RUN)
_NEXT = Statement(_OF_RUN.where(undos.c.status == UndoStatus.TO_SEND.value).limit(1))
_ADD = inserting(undos)
_SAVE = Statement(update(undos).where(_ONE).values({name: bindparam(name) for name in _CHANGING}))
_DROP = Statement(delete(undos).where(_ONE))
_OVERDUE = Statement(select(undos).where(undos.c.alarm_at <= bindparam("now")).limit(100))
_UNDO_OPERATION = Statement(
    select(*operations.COLUMNS)
    .where(operations_table.c.undoes == bindparam("operation"))
    .order_by(operations_table.c.id.desc())
    .limit(1)
)
CREDITED = "stood_for_undo"
_CREDITED_FOR = Statement(
    select(events.c.note).where(events.c.operation == bindparam("operation"), events.c.kind == CREDITED)
)


def from_row(row: Row) -> Order:
    return msgspec.convert(dict(zip(_NAMES, row, strict=True)), Order)


def get(tx: Transaction, operation_id: str) -> Order | None:
    row = tx.row(_GET, operation=operation_id)
    return from_row(row) if row else None


def of_run(tx: Transaction, run_id: str) -> list[Order]:
    return [from_row(row) for row in tx.rows(_ALL, run=run_id)]


def next_to_send(tx: Transaction, run_id: str) -> Order | None:
    row = tx.row(_NEXT, run=run_id)
    return from_row(row) if row else None


def undo_operation_for(tx: Transaction, operation_id: str) -> Operation | None:
    """The latest operation that was made to compensate this one."""
    row = tx.row(_UNDO_OPERATION, operation=operation_id)
    return operations.from_row(row) if row else None


def stored_action(tx: Transaction, operation: Operation) -> UndoAction | None:
    stored = operations.get_payload(tx, operation, Payload.UNDO_ACTION)
    return UndoAction.from_json(stored) if stored else None


def store_action(tx: Transaction, operation: Operation, undo_action: UndoAction) -> None:
    """Stores how to undo the operation. The first action stored stays, even if the policy changes."""
    tx.lock([operation.content])
    if not operation.pruned and stored_action(tx, operation) is None:
        operations.put_json_payload(tx, operation, Payload.UNDO_ACTION, undo_action.as_json)


def add(tx: Transaction, run_id: str, operation: Operation, undo_action: UndoAction, actor: str) -> None:
    status, deadline = UndoStatus.TO_SEND if undo_action.tool else UndoStatus.TO_ACCEPT, tx.now + undo_action.within
    order = Order(
        operation.id, run_id, operation.first_sent_at, undo_action.kind, status, actor, tx.now, deadline, deadline
    )
    tx.run(_ADD, **{name: getattr(order, name) for name in _NAMES})
    operations.put_json_payload(tx, operation, Payload.UNDO_ACTION, undo_action.as_json)
    operations.add_event(tx, operation, "undo_ordered", actor=actor, run=run_id)


def save(tx: Transaction, order: Order) -> None:
    order = replace(order, alarm_at=None, detail=None) if order.status is UndoStatus.DONE else order
    tx.run(_SAVE, operation=order.operation, **{name: getattr(order, name) for name in _CHANGING})


def drop(tx: Transaction, order: Order) -> None:
    tx.run(_DROP, operation=order.operation)


def any_overdue(tx: Transaction) -> bool:
    return tx.row(_OVERDUE, now=tx.now) is not None


def report_overdue(tx: Transaction) -> None:
    """Reports each overdue undo once."""
    for late in [from_row(row) for row in tx.rows(_OVERDUE, now=tx.now)]:
        operation = operations.reread(tx, operations.require(tx, late.operation))
        if (order := get(tx, late.operation)) and order.alarm_at:
            save(tx, replace(order, alarm_at=None))
            operations.add_event(tx, operation, "undo_overdue", run=order.run)
            facts = {"kind": order.kind, "deadline": format_time(order.deadline), "cause": order.detail}
            outbox.about_operation(tx, Topic.OVERDUE, operation, **facts)


ORDERED = "compensation_ordered"

_NOT_SENT = (State.NOT_APPLIED, State.HELD, State.DENIED)


@dataclass(frozen=True, slots=True)
class CompensationScope:
    back_to: str | None = None
    """The last step that is not undone."""
    include_shared: bool = False
    only: frozenset[str] | None = None
    """The operations that a dry run showed. No other is undone."""


@dataclass(frozen=True, slots=True)
class DueUndo:
    order: Order
    operation: Operation
    undo_action: UndoAction | None
    undo: Operation | None
    """The operation of the latest try at the undo."""
    progress: object


def begin(tx: Transaction, run: Run, scope: CompensationScope, actor: str, note: str | None) -> None:
    """Stops the run's other writes, and withdraws those that are held for approval."""
    tx.lock([run.lock])
    stops.halt(tx, run.id, runs.COMPENSATION, actor, note)
    runs.add_event(tx, run.id, ORDERED, actor=actor, subject=scope.back_to, note=note)
    for operation, _ in operations.of_run(tx, run.id):
        if not operation.undoes:
            _withdraw_if_held(tx, operation)


def order(
    tx: Transaction, run: Run, scope: CompensationScope, undos_to_order: list[tuple[Operation, UndoAction]], actor: str
) -> None:
    """Orders the undos. Skips a write that has changed since it was chosen, or that another run now relies on."""
    tx.lock([run.lock, *(operation.content for operation, _ in undos_to_order)])
    if not any(stop.cause == runs.COMPENSATION for stop in runs.stops_of(tx, run)):
        raise WrongState("the run was resumed while its compensation was being ordered")
    for operation, undo_action in undos_to_order:
        as_chosen = operations.require(tx, operation.id).revision == operation.revision
        own = scope.include_shared or operations.runs_of(tx, operation) == [run.id]
        if as_chosen and own and get(tx, operation.id) is None:
            add(tx, run.id, operation, undo_action, actor)
    schedule.begin_run(tx, run.id)


def is_being_reversed(tx: Transaction, operation: Operation) -> bool:
    pending = get(tx, operation.id)
    return pending is not None and pending.kind is UndoKind.REVERSE and pending.status is UndoStatus.TO_SEND


def _lock_if_unsent(tx: Transaction, seen: Order) -> tuple[Operation, Order] | None:
    """Locks and rereads the order. Returns None if the undo is no longer to be sent."""
    operation = operations.reread(tx, operations.require(tx, seen.operation))
    current = get(tx, seen.operation)
    return (operation, current) if current and current.status is UndoStatus.TO_SEND else None


def call_off(tx: Transaction, run: Run, actor: str) -> None:
    """Drops the undos that are still to be sent. The caller has checked that none is under way."""
    tx.lock([run.lock])
    for operation, pending in filter(
        None, (_lock_if_unsent(tx, order) for order in of_run(tx, run.id) if order.status is UndoStatus.TO_SEND)
    ):
        _withdraw_if_held(tx, undo_operation_for(tx, operation.id))
        drop(tx, pending)
        operations.add_event(tx, operation, "undo_called_off", actor=actor, run=run.id)


def close(tx: Transaction, locked: Order, actor: str) -> None:
    """Marks the undo as done by a person. The caller has checked that it is not under way."""
    _withdraw_if_held(tx, undo_operation_for(tx, locked.operation))
    save(tx, replace(locked, status=UndoStatus.DONE, closed_by=actor))
    schedule.wake_undo(tx, locked.operation)


def _withdraw_if_held(tx: Transaction, operation: Operation | None) -> None:
    if (
        operation
        and operation.state is State.HELD
        and (operation := operations.reread(tx, operation)).state is State.HELD
    ):
        approval_store.drop(tx, operation, approval_store.ApprovalStatus.VOID, "it is no longer wanted")


def take_next(tx: Transaction, run: Run) -> DueUndo | None:
    tx.lock([run.lock])
    while pending := next_to_send(tx, run.id):
        operation, undo = operations.require(tx, pending.operation), undo_operation_for(tx, pending.operation)
        if operation.state is State.SUCCEEDED or (undo and undo.state not in _NOT_SENT):
            schedule.postpone_run(tx, run.id, schedule.BUSY_FOR)
            return DueUndo(pending, operation, stored_action(tx, operation), undo, _progress(tx, undo))
        # Something else has undone the write.
        if found := _lock_if_unsent(tx, pending):
            _withdraw_if_held(tx, undo)
            save(tx, replace(found[1], status=UndoStatus.DONE))
    schedule.end_run(tx, run.id)
    return None


def _progress(tx: Transaction, undo: Operation | None) -> object:
    """Returns a value that changes whenever something happens that the undo may be waiting for."""
    if undo is None or undo.state is State.NOT_APPLIED:
        return None
    return undo.id, undo.state, undo.checked, undo.accepted_by, approval_store.latest(tx, undo)


def credit(tx: Transaction, other: Operation, due: DueUndo) -> bool:
    """Lets an agent's own call stand for the undo. False if it came before the write, or stands for another's undo."""
    tx.lock([other.content])
    if other.undoes or other.first_sent_at < due.operation.first_sent_at:
        return False
    if row := tx.row(_CREDITED_FOR, operation=other.id):
        return bool(row[0] == due.operation.id)
    operations.add_event(tx, other, CREDITED, note=due.operation.id)
    return True


def record_sent(tx: Transaction, run: Run, due: DueUndo, undo: Operation) -> None:
    reverses = due.order.kind is UndoKind.REVERSE
    if found := _lock_if_unsent(tx, due.order):
        save(tx, replace(found[1], status=UndoStatus.DONE if reverses else UndoStatus.TO_ACCEPT, detail=None))
        operations.add_event(tx, found[0], "undo_sent", run=run.id, note=f"by {undo.id}")
    if reverses:
        outcomes.release_by(tx, operations.reread(tx, due.operation), undo)
    schedule.begin_run(tx, run.id)


def record_delay(tx: Transaction, run: Run, due: DueUndo, why: str) -> None:
    found = _lock_if_unsent(tx, due.order)
    if found:
        save(tx, replace(found[1], detail=why))
    # A delay would lose a wake-up that has come since the undo was taken.
    moved = not found or _progress(tx, undo_operation_for(tx, due.operation.id)) != due.progress
    tries = schedule.postpone_run(tx, run.id, 0, failed=True)
    schedule.postpone_run(tx, run.id, 0 if moved else backoff(tries))
