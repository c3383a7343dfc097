"""Gives every operation of one intent the same forwarded key, so that a late commit meets its retry at the server."""

from sqlalchemy import bindparam, delete, select

from gateway.config.rules import ForwardKey
from gateway.core.identity import Call, digest
from gateway.core.operation import Operation, State
from gateway.db.sql import Statement, Transaction, inserting
from gateway.db.tables.operations import identities
from gateway.db.tables.operations import operations as operations_table
from gateway.ledger import operations
from gateway.times import DAY

_OF_INTENT = identities.c.digest == bindparam("digest")
_HOLDER = Statement(select(*operations.COLUMNS).select_from(identities.join(operations_table)).where(_OF_INTENT))
_FORGET = Statement(delete(identities).where(_OF_INTENT))
_HOLD = inserting(identities)


def _intent_of(call: Call) -> bytes:
    """With no key or step, the run is left out: a restarted agent has a new one."""
    return digest("forwarded", call.content.hex(), None if call.inferred else call.primary.digest.hex())


def inherited(tx: Transaction, call: Call, settings: ForwardKey) -> tuple[str, int] | None:
    """The key of the intent's last operation and when it was first sent, if that operation seems to have had no effect.

    The call's content must be locked.
    """
    if (row := tx.row(_HOLDER, digest=_intent_of(call))) is None:
        return None
    last = operations.from_row(row)
    turned_away = last.was_turned_away and last.id == call.intent.repeats
    forgotten = settings.within is not None and tx.now >= last.key_sent_at + settings.within
    replayed = settings.replays_errors and last.error is not None
    if not (last.state is State.NOT_APPLIED or turned_away) or last.forwarded != settings.slot or forgotten or replayed:
        return None
    return last.forwarded_key, last.key_sent_at


def hold(tx: Transaction, call: Call, operation: Operation, settings: ForwardKey) -> None:
    """Makes this operation the only one that can pass its intent's key on."""
    name, window = _intent_of(call), settings.within or DAY
    tx.run(_FORGET, digest=name)
    tx.run(_HOLD, digest=name, operation=operation.id, fingerprint=call.content, window=window, bound_at=tx.now)
