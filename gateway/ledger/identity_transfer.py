"""Passes an operation's identities on to another, if the first turns out to have had no effect.

The other is a repeat that observe mode sent, or an identical call from another run that the first one's caller has
joined. The tables call it an heir.
"""

from sqlalchemy import bindparam, delete, select, update

from gateway.core.identity import Identity
from gateway.core.operation import Operation, State
from gateway.db.sql import Statement, Transaction, inserting
from gateway.db.tables.operations import heirs, identities, operations

_ADD = inserting(heirs)
_OF = heirs.c.operation == bindparam("old")
_HAS = Statement(select(heirs).where(_OF, heirs.c.digest == bindparam("digest"), heirs.c.heir == bindparam("heir")))
_CANDIDATES = Statement(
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
        _add_once(tx, earlier.id, identity.digest, heir.id)


def _add_once(tx: Transaction, operation: str, digest: bytes, heir: str) -> None:
    if operation != heir and not tx.row(_HAS, old=operation, digest=digest, heir=heir):
        tx.run(_ADD, operation=operation, digest=digest, heir=heir)


def transfer(tx: Transaction, not_applied: Operation) -> None:
    """Gives each identity to the oldest repeat that may have had an effect. Later repeats become its heirs."""
    holders: dict[bytes, str] = {}
    for digest, heir in tx.rows(_CANDIDATES, old=not_applied.id):
        if holders.setdefault(digest, heir) == heir:
            tx.run(_PASS_ON, name=digest, old=not_applied.id, heir=heir)
        else:
            _add_once(tx, holders[digest], digest, heir)
    if holders:
        tx.run(_FORGET, old=not_applied.id)
