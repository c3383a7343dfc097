"""Which replicas are alive, and the recovery of what a dead one left behind."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable

from sqlalchemy import bindparam, delete, select, update

from gateway.core.operation import Operation, State
from gateway.core.outcome import Ending, Outcome
from gateway.db.database import LedgerUnavailable
from gateway.db.ledger import Ledger
from gateway.db.sql import Statement, Transaction, inserting
from gateway.db.tables.gateways import LEASE, replicas
from gateway.db.tables.operations import operations as operations_table
from gateway.db.tables.operations import waiters
from gateway.ledger import finish, operations
from gateway.ledger import waiters as ledger_waiters
from gateway.ledger.continuity import Continuity
from gateway.names import new_id
from gateway.telemetry import logs
from gateway.times import SECOND, uptime

RECOVERED_AT_ONCE = 200

_LOST = Outcome(Ending.LOST, "the gateway that sent it stopped before the answer came")
_ONE = replicas.c.id == bindparam("replica")
_RENEW = Statement(update(replicas).where(_ONE).values(lease_ends=bindparam("lease_ends")))
_JOIN = inserting(replicas)
_ALL = Statement(select(replicas.c.id, replicas.c.lease_ends))
_END_LEASE = Statement(delete(replicas).where(_ONE))
_END_IF_NOT_RENEWED = Statement(delete(replicas).where(_ONE, replicas.c.lease_ends == bindparam("seen")))
_ALIVE = select(replicas.c.id)
_ORPHANS = Statement(
    select(*operations.COLUMNS)
    .where(operations_table.c.state == State.SENT.value, operations_table.c.owner.not_in(_ALIVE))
    .limit(RECOVERED_AT_ONCE)
)
_DROP_WAITERS = Statement(delete(waiters).where(waiters.c.replica.not_in(_ALIVE)).returning(waiters.c.operation))
_MAYBE_HEARD = Statement(
    update(operations_table).where(operations_table.c.id == bindparam("id")).values(maybe_heard=True)
)


def renew_lease(tx: Transaction, replica: str) -> bool:
    """Returns False if the replica had no lease, because it is new or the others took it for dead."""
    renewed = tx.run(_RENEW, replica=replica, lease_ends=tx.now + LEASE) > 0
    if not renewed:
        tx.run(_JOIN, id=replica, lease_ends=tx.now + LEASE)
    return renewed


def count_alive(tx: Transaction) -> int:
    return len(tx.rows(_ALL))


def end_lease(tx: Transaction, replica: str) -> None:
    tx.run(_END_LEASE, replica=replica)


def end_dead_leases(tx: Transaction, has_exited: Callable[[str], bool], *, grace_period: bool = False) -> None:
    """Ends the leases of replicas that have exited. Outside a grace period, also ends leases that have run out."""
    for replica, lease_ends in tx.rows(_ALL):
        if has_exited(replica) or (lease_ends <= tx.now and not grace_period):
            tx.run(_END_IF_NOT_RENEWED, replica=replica, seen=lease_ends)


def recover(tx: Transaction) -> list[Operation]:
    """Marks as unknown a batch of the operations that dead replicas had in flight, and their answers as missed."""
    orphans = [operations.from_row(row) for row in tx.rows(_ORPHANS)]
    tx.lock(orphan.content for orphan in orphans)
    for (operation,) in tx.rows(_DROP_WAITERS):
        tx.run(_MAYBE_HEARD, id=operation)
        ledger_waiters.note_missed(tx, operation)
    return [finish.finish(tx, orphan, _LOST) for orphan in orphans]


_RENEW_SECONDS = 1.0
# The lease is trusted for a little less than the database grants it.
_TRUSTED_SECONDS = LEASE / 1000 - 1
# After an outage every lease has run out. The others get this long to renew theirs before they count as dead.
_GRACE_SECONDS = 3.0


class Replica:
    """This process, as one of the gateways that share a ledger."""

    def __init__(self, ledger: Ledger, monotonic: Callable[[], float] = lambda: uptime() / SECOND) -> None:
        self.id = new_id("replica")
        self.others_seen = 0
        """Counts the seconds in which another replica was seen alive."""
        self._ledger = ledger
        self._monotonic = monotonic
        self._serial = itertools.count()
        self._term = 0
        self._trusted_until = float("-inf")
        self._grace_until = float("-inf")

    def next_id(self) -> str:
        return f"{self.id[-12:]}.{next(self._serial)}"

    def holds(self, term: int) -> bool:
        """Whether the lease has been unbroken since `term` began. If not, others may have recovered our operations."""
        return term == self._term and self._monotonic() < self._trusted_until

    async def term(self) -> int:
        """Renews a lapsed lease, and returns a number that rises with each lapse. Raises LedgerUnavailable."""
        if not self.holds(self._term):
            await self.renew()
        return self._term

    async def start(self) -> None:
        """Raises LedgerUnavailable."""
        continuity = Continuity(self.id, self._ledger.database)
        self._ledger.database.register_replica(self.id, continuity.record_loss)
        self._ledger.keep_time()
        self._ledger.set_commit_hooks(continuity)
        await self.renew()
        await self._recover()

    async def keep_alive(self) -> None:
        while True:
            await asyncio.sleep(_RENEW_SECONDS)
            with logs.log_and_continue("lease_upkeep_failed"), contextlib.suppress(LedgerUnavailable):
                await self.renew()
                await self._recover()

    async def resign(self) -> None:
        self._trusted_until, self._grace_until = float("-inf"), float("inf")
        with contextlib.suppress(LedgerUnavailable):
            await self._ledger.write(lambda tx: end_lease(tx, self.id))
            await self._recover()

    async def renew(self) -> None:
        """Raises LedgerUnavailable."""
        asked = self._monotonic()
        unbroken = await self._ledger.write(lambda tx: renew_lease(tx, self.id), first=True, brief=True)
        if not unbroken or self._monotonic() >= self._trusted_until:
            self._grace_until = self._monotonic() + _GRACE_SECONDS
            self._term += 1
        self._trusted_until = max(self._trusted_until, asked + _TRUSTED_SECONDS)

    async def _recover(self) -> None:
        grace_period = self._monotonic() < self._grace_until

        def sweep(tx: Transaction) -> tuple[int, list[Operation]]:
            alive = count_alive(tx)
            end_dead_leases(tx, self._ledger.database.has_exited, grace_period=grace_period)
            return alive, recover(tx)

        while True:
            alive, recovered = await self._ledger.write(sweep)
            self.others_seen += alive > 1
            for operation in recovered:
                logs.warning("recovered", operation=operation.id, tool=operation.tool, state=operation.state)
            if len(recovered) < RECOVERED_AT_ONCE:
                return
