"""Totals over a period that slides: of a principal's spending, or of a rule's `sums`."""

from decimal import Decimal

from sqlalchemy import bindparam, delete, select, update

from gateway import amounts
from gateway.db.sql import Statement, Transaction, inserting
from gateway.db.tables.runs import charges, meters

_SLICES = 100
_NEVER = 2**62

_OF_SCOPE = meters.c.scope == bindparam("scope")
_SLICE = (_OF_SCOPE, meters.c.expires_at == bindparam("expires_at"), meters.c.refund == "")
_LIVE_AMOUNTS = Statement(select(meters.c.amount).where(_OF_SCOPE, meters.c.expires_at > bindparam("now")))
_GET_SLICE = Statement(select(meters.c.amount).where(*_SLICE))
_SET_SLICE = Statement(update(meters).where(*_SLICE).values(amount=bindparam("amount")))
_INSERT_SLICE = inserting(meters)
_LATER = (_OF_SCOPE, meters.c.expires_at > bindparam("after"))
_SLICES_AFTER = Statement(
    select(meters.c.expires_at, meters.c.amount).where(*_LATER, meters.c.refund == "").order_by(meters.c.expires_at)
)
_TAKE_REFUNDS = Statement(
    delete(meters).where(*_LATER, meters.c.refund != "").returning(meters.c.expires_at, meters.c.amount)
)
_CHARGE = inserting(charges)
_TAKE_CHARGES = Statement(
    delete(charges)
    .where(charges.c.operation == bindparam("operation"))
    .returning(charges.c.scope, charges.c.expires_at, charges.c.amount)
)


def total(tx: Transaction, scope: bytes) -> Decimal:
    return amounts.total(Decimal(amount) for (amount,) in tx.rows(_LIVE_AMOUNTS, scope=scope, now=tx.now))


def add(tx: Transaction, scope: bytes, per: int | None, amount: Decimal) -> int:
    """Returns when the amount stops counting: after `per`, plus up to a hundredth of `per`."""
    tx.lock([scope])
    width = max((per or 0) // _SLICES, 1)
    expires_at = _NEVER if per is None else (tx.now // width + 1) * width + per
    _add_to_slice(tx, scope, expires_at, amount)
    return expires_at


def _add_to_slice(tx: Transaction, scope: bytes, expires_at: int, amount: Decimal) -> None:
    if row := tx.row(_GET_SLICE, scope=scope, expires_at=expires_at):
        tx.run(_SET_SLICE, scope=scope, expires_at=expires_at, amount=str(amounts.EXACT.add(Decimal(row[0]), amount)))
    else:
        tx.run(_INSERT_SLICE, scope=scope, expires_at=expires_at, refund="", amount=str(amount))


def subtract(tx: Transaction, scope: bytes, per: int, amount: Decimal, since: int) -> None:
    """Subtracts an amount that was added at `since` or later. Does nothing once part of it may have expired."""
    if since + per <= tx.now:
        return
    tx.lock([scope])
    for expires_at, held in tx.rows(_SLICES_AFTER, scope=scope, after=since + per):
        if (part := min(amount, Decimal(held))) > 0:
            _add_to_slice(tx, scope, expires_at, part.copy_negate())
            amount = amounts.EXACT.subtract(amount, part)


def charge(tx: Transaction, operation: str, scope: bytes, per: int | None, amount: Decimal) -> None:
    """Adds an operation's amount, and records it for a later refund."""
    tx.run(_CHARGE, operation=operation, scope=scope, expires_at=add(tx, scope, per, amount), amount=str(amount))
    # While the meter is locked, fold its refund rows into the slices. Otherwise each failed write slows every read.
    for expires_at, refunded in tx.rows(_TAKE_REFUNDS, scope=scope, after=tx.now):
        _add_to_slice(tx, scope, expires_at, Decimal(refunded))


def refund(tx: Transaction, operation: str) -> None:
    """Takes back an operation's charges. Refunds are separate rows, so no meter needs to be locked."""
    for scope, expires_at, amount in tx.rows(_TAKE_CHARGES, operation=operation):
        tx.run(_INSERT_SLICE, scope=scope, expires_at=expires_at, refund=operation, amount=f"-{amount}")
