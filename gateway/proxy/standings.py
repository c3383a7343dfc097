"""What this replica knows of the runs that it serves: whether each is stopped, its plan, and its latest calls.

All that is in the ledger. A gateway that has it to itself makes every change, and so seldom asks. One with company asks
for every call, from within a second of its coming. If the ledger does not answer, calls go on with what is known.
"""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from gateway.budgets.loops import Recent
from gateway.budgets.visits import UNNAMED_RUN_IDLE, Visit
from gateway.ledger import journal, leases, plans, runs, stops
from gateway.ledger.database import LedgerUnavailable
from gateway.ledger.journal import Entry
from gateway.ledger.ledger import Ledger
from gateway.ledger.replica import Replica
from gateway.ledger.sql import Transaction
from gateway.ledger.stops import Stop
from gateway.ledger.tallies import Tallies
from gateway.policy.plans import Plan
from gateway.times import SECOND

_MOST_RUNS = 5000
_FRESH_SECONDS = 60
_CROWD = 500
"""Past this many runs, a quiet one with no call in flight drops its latest calls from memory."""
_QUIET = 30 * SECOND
_PATIENCE_SECONDS = 1
_RESPITE_SECONDS = 3


@dataclass(slots=True)
class Standing:
    recent: Recent = field(default_factory=Recent)
    stop: Stop | None = None
    limited: bool = False
    """An operator has given it limits of its own that bind reads."""
    plan: Plan | None = None
    shadow: bool = False
    alone: bool = False
    """No other replica was alive at the latest look, so `recent` misses nothing."""
    fresh_until: float = float("-inf")
    company: int = 0
    """The replica's count at the latest look."""
    in_flight: int = 0
    """The calls that have been given it and are not yet recorded. Each is still to be judged by `recent`."""


class Standings:
    def __init__(self, ledger: Ledger, replica: Replica, tallies: Tallies) -> None:
        self._replica = replica
        self._ledger = ledger
        self._tallies = tallies
        self._loop = asyncio.get_running_loop()
        self._known: dict[tuple[str, str | None, str], Standing] = {}
        self._with_calls: dict[tuple[str, str | None, str], Standing] = {}
        """The named runs whose latest calls are kept here. The first is the next to be considered for dropping."""
        self._changes = 0
        self._respite_until = float("-inf")

    async def of(self, visit: Visit, now: int) -> Standing:
        standing = self._known.pop(key := visit.key, None)
        if standing is None or (not visit.run and standing.recent.quiet_since(now - UNNAMED_RUN_IDLE)):
            standing = Standing()
        self._known[key] = standing
        standing.in_flight += 1
        if len(self._known) > _MOST_RUNS:
            del self._known[next(iter(self._known))]
        if visit.run:
            self._keep_calls(key, standing, now)
        now_here = self._loop.time()
        if now_here >= self._respite_until and (
            now_here >= standing.fresh_until or standing.company != self._replica.company
        ):
            try:
                await self._refresh(visit, standing)
            except BaseException:
                standing.in_flight -= 1
                raise
        return standing

    def _keep_calls(self, key: tuple[str, str | None, str], standing: Standing, now: int) -> None:
        """Those calls are most of a standing. A run that has gone quiet reads them from the ledger if it comes back."""
        self._with_calls.pop(key, None)
        self._with_calls[key] = standing
        while len(self._with_calls) > _CROWD:
            name, oldest = next(iter(self._with_calls.items()))
            if name in self._known and oldest.recent.calls and not oldest.recent.quiet_since(now - _QUIET):
                break
            del self._with_calls[name]
            if not oldest.in_flight:
                oldest.recent, oldest.alone, oldest.fresh_until = Recent(), False, float("-inf")
            elif name in self._known:
                # It goes to the back, so that one slow call does not keep every quiet run in memory.
                self._with_calls[name] = oldest
                break

    async def change(
        self, work: Callable[[Transaction], object], locks: Iterable[bytes] = (), visit: Visit | None = None
    ) -> None:
        """Stops or resumes runs, or gives this one a plan. Raises LedgerUnavailable."""
        try:
            await self._ledger.write(work, locks)
        except (LedgerUnavailable, asyncio.CancelledError):
            # It may yet be committed.
            self._ledger.insist(lambda _: None).add_done_callback(lambda _: self.doubt(visit))
            raise
        finally:
            self.doubt(visit)

    def doubt(self, visit: Visit | None = None) -> None:
        """Has this run, or every run, looked up again at its next call."""
        self._changes += 1
        self._respite_until = float("-inf")
        for standing in filter(None, [self._known.get(visit.key)]) if visit else self._known.values():
            standing.fresh_until = float("-inf")

    async def _refresh(self, visit: Visit, standing: Standing) -> None:
        def look(tx: Transaction) -> tuple[Standing, Recent | None]:
            alone, run = leases.count(tx) <= 1, runs.find(tx, visit)
            if run is None or (visit.run is None and run.has_ended(tx.now)):
                return Standing(alone=alone), None
            recent = None if alone and standing.alone else journal.recent(tx, run)
            stop, plan = stops.over_read(tx, run), plans.of_run(tx, run)
            return Standing(
                stop=stop, limited=run.raised.limits_reads, plan=plan, shadow=run.shadow, alone=alone
            ), recent

        changes, company = self._changes, self._replica.company
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                read, recent = await self._ledger.glance(look)
        except (LedgerUnavailable, TimeoutError):
            self._respite_until = self._loop.time() + _RESPITE_SECONDS
            return
        alone, stop, limited = read.alone, read.stop, read.limited
        standing.plan, standing.shadow = read.plan or standing.plan, read.shadow
        if recent is not None and not (alone and standing.alone):
            standing.recent = recent
        standing.alone, standing.company = alone, company
        if changes == self._changes:
            standing.stop, standing.limited = stop, limited
            standing.fresh_until = self._loop.time() + _FRESH_SECONDS if alone else float("-inf")
        else:
            # The change may have been to another run. What binds this one holds, until the next call has looked.
            standing.stop, standing.limited = stop or standing.stop, limited or standing.limited
            standing.fresh_until = float("-inf")

    def record(self, visit: Visit, standing: Standing | None, entry: Entry, traffic: int) -> None:
        if standing:
            standing.recent.add(entry.seen)
            standing.in_flight -= 1
        self._tallies.add(visit, traffic=traffic, entry=entry)

    async def share(self, visit: Visit, standing: Standing) -> None:
        """Commits the run's record if its next call may go to another replica."""
        if not standing.alone and self._loop.time() >= self._respite_until:
            try:
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    await self._tallies.flush(visit)
            except (LedgerUnavailable, TimeoutError):
                self._respite_until = self._loop.time() + _RESPITE_SECONDS
