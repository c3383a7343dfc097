"""This process as the owner of operations: it keeps its lease, and recovers what dead replicas left."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable

from gateway.ledger import leases
from gateway.ledger.database import LedgerUnavailable
from gateway.ledger.ledger import Ledger
from gateway.ledger.sql import Transaction
from gateway.names import new_id
from gateway.operations.states import Operation
from gateway.telemetry import logs
from gateway.times import SECOND, uptime

_RENEW_SECONDS = 1.0
# The lease is trusted for a little less than the database grants it.
_TRUSTED_SECONDS = leases.LEASE / 1000 - 1
# After an outage every lease has run out. The others get this long to renew theirs before they count as dead.
_AMNESTY_SECONDS = 3.0


class Replica:
    def __init__(self, ledger: Ledger, monotonic: Callable[[], float] = lambda: uptime() / SECOND) -> None:
        self.id = new_id("replica")
        self.company = 0
        """Rises each second in which another replica is alive."""
        self._ledger = ledger
        self._monotonic = monotonic
        self._serial = itertools.count()
        self._term = 0
        self._trusted_until = float("-inf")
        self._amnesty_until = float("-inf")

    def next_id(self) -> str:
        return f"{self.id[-12:]}.{next(self._serial)}"

    def holds(self, term: int) -> bool:
        """Whether the lease has been unbroken since `term` was given. If not, what it claimed may be another's."""
        return term == self._term and self._monotonic() < self._trusted_until

    async def term(self) -> int:
        """Renews the lease first if it has run out. Raises LedgerUnavailable."""
        if not self.holds(self._term):
            await self.renew()
        return self._term

    async def start(self) -> None:
        """Raises LedgerUnavailable."""
        self._ledger.database.announce(self.id)
        await self.renew()
        await self._recover()

    async def keep_alive(self) -> None:
        while True:
            await asyncio.sleep(_RENEW_SECONDS)
            with logs.surviving("lease_upkeep_failed"), contextlib.suppress(LedgerUnavailable):
                await self.renew()
                await self._recover()

    async def resign(self) -> None:
        self._trusted_until, self._amnesty_until = float("-inf"), float("inf")
        with contextlib.suppress(LedgerUnavailable):
            await self._ledger.write(lambda tx: leases.resign(tx, self.id))
            await self._recover()

    async def renew(self) -> None:
        """Raises LedgerUnavailable."""
        asked = self._monotonic()
        unbroken = await self._ledger.write(lambda tx: leases.renew(tx, self.id), first=True, brief=True)
        if not unbroken or self._monotonic() >= self._trusted_until:
            self._amnesty_until = self._monotonic() + _AMNESTY_SECONDS
            self._term += 1
        self._trusted_until = max(self._trusted_until, asked + _TRUSTED_SECONDS)

    async def _recover(self) -> None:
        amnesty = self._monotonic() < self._amnesty_until

        def sweep(tx: Transaction) -> tuple[int, list[Operation]]:
            alive = leases.count(tx)
            leases.expel(tx, self._ledger.database.has_exited, amnesty=amnesty)
            return alive, leases.recover(tx)

        while True:
            alive, recovered = await self._ledger.write(sweep)
            self.company += alive > 1
            for operation in recovered:
                logs.warning("recovered", operation=operation.id, tool=operation.tool, state=operation.state)
            if len(recovered) < leases.RECOVERED_AT_ONCE:
                return
