"""Passes an operation's identities on to a repeat that observe mode sent, if the operation turns out to have no effect.

The tables call such a repeat an heir.
"""

from sqlalchemy import bindparam, delete, select, update

from gateway.core.identity import Identity
from gateway.core.operation import Operation, State
from gateway.db.sql import Statement, Transaction, inserting
from gateway.db.tables.operations import heirs, identities, operations

_ADD = inserting(heirs)
_OF = heirs.c.operation == bindparam("old")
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
        tx.run(_ADD, operation=earlier.id, digest=identity.digest, heir=heir.id)


def transfer(tx: Transaction, not_applied: Operation) -> None:
    """Gives each identity to the oldest repeat that may have had an effect. Later repeats become its heirs."""
    holders: dict[bytes, str] = {}
    for digest, heir in tx.rows(_CANDIDATES, old=not_applied.id):
        if holders.setdefault(digest, heir) == heir:
            tx.run(_PASS_ON, name=digest, old=not_applied.id, heir=heir)
        else:
            tx.run(_ADD, operation=holders[digest], digest=digest, heir=heir)
    if holders:
        tx.run(_FORGET, old=not_applied.id)
