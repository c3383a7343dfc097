"""Which replicas are alive, and the recovery of what a dead one left behind."""

from collections.abc import Callable

from sqlalchemy import bindparam, delete, select, update

from gateway.ledger import endings, records
from gateway.ledger import waiters as waiting
from gateway.ledger.sql import Statement, Transaction, inserting
from gateway.ledger.tables.of_gateways import replicas
from gateway.ledger.tables.of_operations import operations, waiters
from gateway.operations.outcomes import Ending, Outcome
from gateway.operations.states import Operation, State
from gateway.times import SECOND

LEASE = 8 * SECOND
RECOVERED_AT_ONCE = 200

_LOST = Outcome(Ending.LOST, "the gateway that sent it stopped before the answer came")
_ONE = replicas.c.id == bindparam("replica")
_RENEW = Statement(update(replicas).where(_ONE).values(lease_ends=bindparam("lease_ends")))
_JOIN = inserting(replicas)
_ALL = Statement(select(replicas.c.id, replicas.c.lease_ends))
_RESIGN = Statement(delete(replicas).where(_ONE))
_EXPEL = Statement(delete(replicas).where(_ONE, replicas.c.lease_ends == bindparam("seen")))
_ALIVE = select(replicas.c.id)
_ORPHANS = Statement(
    select(*records.COLUMNS)
    .where(operations.c.state == State.SENT.value, operations.c.owner.not_in(_ALIVE))
    .limit(RECOVERED_AT_ONCE)
)
_DROP_WAITERS = Statement(delete(waiters).where(waiters.c.replica.not_in(_ALIVE)).returning(waiters.c.operation))
_MAYBE_HEARD = Statement(update(operations).where(operations.c.id == bindparam("id")).values(maybe_heard=True))


def renew(tx: Transaction, replica: str) -> bool:
    """False if it had no lease: it is new, or the others took it for dead."""
    renewed = tx.run(_RENEW, replica=replica, lease_ends=tx.now + LEASE) > 0
    if not renewed:
        tx.run(_JOIN, id=replica, lease_ends=tx.now + LEASE)
    return renewed


def count(tx: Transaction) -> int:
    return len(tx.rows(_ALL))


def resign(tx: Transaction, replica: str) -> None:
    tx.run(_RESIGN, replica=replica)


def expel(tx: Transaction, has_exited: Callable[[str], bool], *, amnesty: bool = False) -> None:
    """Ends the leases of replicas that are known to be gone and, but for an amnesty, those that have run out."""
    for replica, lease_ends in tx.rows(_ALL):
        if has_exited(replica) or (lease_ends <= tx.now and not amnesty):
            tx.run(_EXPEL, replica=replica, seen=lease_ends)


def recover(tx: Transaction) -> list[Operation]:
    """Makes unknown what replicas with no lease had in flight, some at a time. Their callers have missed it."""
    orphans = [records.from_row(row) for row in tx.rows(_ORPHANS)]
    tx.lock(orphan.content for orphan in orphans)
    for (operation,) in tx.rows(_DROP_WAITERS):
        tx.run(_MAYBE_HEARD, id=operation)
        waiting.note_missed(tx, operation)
    return [endings.finish(tx, orphan, _LOST) for orphan in orphans]
