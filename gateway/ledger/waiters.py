"""Who is waiting for an operation's outcome, and whether anyone has heard it."""

import msgspec
from msgspec import Struct
from sqlalchemy import bindparam, delete, select, update

from gateway.core import shapes
from gateway.core.operation import UNSENT, Operation, State
from gateway.db.sql import Statement, Transaction, inserting
from gateway.db.tables.operations import operations, waiters
from gateway.ledger import holds
from gateway.ledger import operations as ledger_operations

_ADD = inserting(waiters)
_REMOVE = Statement(
    delete(waiters).where(waiters.c.operation == bindparam("operation"), waiters.c.id == bindparam("id"))
)
_IN_SESSION = delete(waiters).where(waiters.c.session == bindparam("session")).returning(waiters.c.operation)
_END_SESSION = Statement(_IN_SESSION)
_CANCEL = Statement(_IN_SESSION.where(waiters.c.request == bindparam("request")))
_ONE = update(operations).where(operations.c.id == bindparam("id"))
_HEARD = Statement(
    _ONE.where(operations.c.revision == bindparam("told")).values(
        heard=True, open_content=bindparam("open_content"), open_shape=bindparam("open_shape")
    )
)
_MARK_CANCELLED = Statement(
    _ONE.values(cancelled=True, open_content=bindparam("open_content"), open_shape=bindparam("open_shape"))
)
_OPEN_FOR_REQUEST = Statement(
    select(*ledger_operations.COLUMNS).where(
        operations.c.open_content > b"",
        operations.c.session == bindparam("session"),
        operations.c.request == bindparam("request"),
    )
)
_INVITE = Statement(_ONE.values(invited=operations.c.invited + 1))
_ACCEPT = Statement(_ONE.where(operations.c.invited > 0).values(invited=operations.c.invited - 1))
_SENT_IN_SESSION = Statement(
    select(operations.c.request).where(
        operations.c.state == State.SENT.value, operations.c.session == bindparam("session")
    )
)


class Waiter(Struct, frozen=True, gc=False):
    """One request from one client. If the request is sent, this id also names that attempt."""

    id: str
    replica: str
    session: bytes
    request: str


def add(tx: Transaction, operation: Operation, waiter: Waiter) -> None:
    tx.run(
        _ADD,
        operation=operation.id,
        id=waiter.id,
        replica=waiter.replica,
        session=waiter.session,
        request=waiter.request,
    )


def leave(tx: Transaction, operation: Operation, waiter: Waiter, *, invited: bool = False) -> bool:
    """A client went without the outcome. `invited`: it was told to call again. False if it had cancelled."""
    waited = tx.run(_REMOVE, operation=operation.id, id=waiter.id) > 0
    if waited and invited:
        invite(tx, operation)
    if waited:
        note_missed(tx, operation.id)
    return waited


def note_missed(tx: Transaction, operation_id: str) -> None:
    """Raises the holds of an operation whose last waiter has gone without the outcome."""
    operation = ledger_operations.reread(tx, ledger_operations.require(tx, operation_id))
    if operation.missed and operation.state in (State.SENT, State.SUCCEEDED, State.ERRORED):
        holds.hold_for_missed(tx, operation)


def invite(tx: Transaction, operation: Operation) -> None:
    tx.run(_INVITE, id=operation.id)


def delivered(tx: Transaction, told: Operation, waiter: Waiter) -> None:
    """Records that the client was given the outcome, unless it had cancelled and so was not listening."""
    if tx.run(_REMOVE, operation=told.id, id=waiter.id):
        # A sender that waited for its first answer to the end has caused no hold.
        heard(tx, told, may_hold=told.revision > 1 or told.attempt != waiter.id)


def heard(tx: Transaction, told: Operation, *, may_hold: bool = True) -> None:
    current = tx.run(
        _HEARD,
        id=told.id,
        told=told.revision,
        **ledger_operations.open_columns(msgspec.structs.replace(told, heard=True)),
    )
    if current and may_hold and told.state in (State.SUCCEEDED, State.ERRORED):
        holds.lift(tx, told)


def accept_invitation(tx: Transaction, operation: Operation) -> bool:
    return operation.invited > 0 and tx.run(_ACCEPT, id=operation.id) > 0


def cancel(tx: Transaction, session: bytes, request: str) -> bool:
    """The caller gave up on a request. True if that request is a write in flight."""
    for (operation,) in tx.rows(_CANCEL, session=session, request=request):
        note_missed(tx, operation)
    return request in requests_in_flight(tx, session)


def cancel_for_user(tx: Transaction, session: bytes, request: str) -> list[Operation]:
    """Marks as cancelled what the request was for, and gives those operations.

    Not a write that must never happen twice, since stopping it halfway would leave it unknown, nor one that another
    caller is waiting for.
    """
    joined = [
        ledger_operations.require(tx, operation) for (operation,) in tx.rows(_CANCEL, session=session, request=request)
    ]
    sent = [ledger_operations.from_row(row) for row in tx.rows(_OPEN_FOR_REQUEST, session=session, request=request)]
    cancelled = []
    for found in {it.id: it for it in joined + sent}.values():
        operation = ledger_operations.reread(tx, found)
        if operation.never_twice or shapes.has_business_key(operation) or operation.waiting:
            note_missed(tx, operation.id)
        elif operation.state not in UNSENT:
            cancelled.append(msgspec.structs.replace(operation, cancelled=True))
            tx.run(_MARK_CANCELLED, id=operation.id, **ledger_operations.open_columns(cancelled[-1]))
    return cancelled


def end_session(tx: Transaction, session: bytes) -> bool:
    """The caller ended its MCP session. True if writes are in flight in it."""
    for (operation,) in tx.rows(_END_SESSION, session=session):
        note_missed(tx, operation)
    return bool(requests_in_flight(tx, session))


def requests_in_flight(tx: Transaction, session: bytes) -> list[str]:
    return [request for (request,) in tx.rows(_SENT_IN_SESSION, session=session)]
