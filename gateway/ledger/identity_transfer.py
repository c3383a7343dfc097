"""Repeats that observe mode let through. If what they repeated had no effect, one takes its identities."""

from sqlalchemy import bindparam, delete, select, update

from gateway.core.identity import Identity
from gateway.core.operation import Operation, State
from gateway.db.sql import Statement, Transaction, inserting
from gateway.db.tables.operations import heirs, identities, operations

_ADD = inserting(heirs)
_OF = heirs.c.operation == bindparam("old")
_LIVING = Statement(
    select(heirs.c.digest, heirs.c.heir)
    .select_from(heirs.join(operations, heirs.c.heir == operations.c.id))
    .where(_OF, operations.c.state != State.NOT_APPLIED.value)
    .order_by(heirs.c.heir)
)
_PASS_ON = Statement(
    update(identities)
    .where(identities.c.digest == bindparam("name"), identities.c.operation == bindparam("old"))
    .values(operation=bindparam("heir"))
)
_FORGET = Statement(delete(heirs).where(_OF))


def add(tx: Transaction, earlier: Operation, heir: Operation, shared: list[Identity]) -> None:
    for identity in shared if earlier.state not in (State.SUCCEEDED, State.RELEASED) else ():
        tx.run(_ADD, operation=earlier.id, digest=identity.digest, heir=heir.id)


def inherit(tx: Transaction, void: Operation) -> None:
    holders: dict[bytes, str] = {}
    for digest, heir in tx.rows(_LIVING, old=void.id):
        if holders.setdefault(digest, heir) == heir:
            tx.run(_PASS_ON, name=digest, old=void.id, heir=heir)
        else:
            tx.run(_ADD, operation=holders[digest], digest=digest, heir=heir)
    if holders:
        tx.run(_FORGET, old=void.id)
