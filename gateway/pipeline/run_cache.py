"""What a gateway keeps in memory of runs. All of it is in the ledger, or on its way there.

A lone gateway makes every change itself, and so seldom reads a run. When other replicas are running, it reads the run
from the ledger on every call. If the ledger does not answer, calls go on with what is known.
"""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from gateway.bounded import BoundedDict
from gateway.core.identity import UNNAMED_RUN_IDLE, RunContext, RunKey
from gateway.db.database import LedgerUnavailable
from gateway.db.ledger import Ledger
from gateway.db.sql import Transaction
from gateway.features.loops.rules import RecentCalls
from gateway.features.plans import store as plan_store
from gateway.features.plans.settings import Plan
from gateway.ledger import call_log, replicas, runs
from gateway.ledger.replicas import Replica
from gateway.ledger.runs import CallRecord, Stop
from gateway.pipeline.call_recorder import CallRecorder
from gateway.times import SECOND

_MOST_RUNS = 5000
_FRESH_SECONDS = 60
_CROWD = 500
"""Past this many runs, a quiet one with no call in flight drops its latest calls from memory."""
_QUIET = 30 * SECOND
_TIMEOUT_SECONDS = 1
_RETRY_SECONDS = 3


@dataclass(slots=True)
class CachedRun:
    recent: RecentCalls = field(default_factory=RecentCalls)
    stop: Stop | None = None
    limited: bool = False
    """An operator has given the run limits of its own that apply to reads."""
    plan: Plan | None = None
    shadow: bool = False
    alone: bool = False
    """No other replica was alive at the latest refresh, so `recent` misses nothing."""
    fresh_until: float = float("-inf")
    others_seen: int = 0
    """The replica's count of others seen, at the latest refresh."""
    in_flight: int = 0
    """How many of the run's calls are not yet recorded. Each still needs `recent`."""


class RunCache:
    def __init__(self, ledger: Ledger, replica: Replica, recorder: CallRecorder) -> None:
        self._replica = replica
        self._ledger = ledger
        self._recorder = recorder
        self._loop = asyncio.get_running_loop()
        self._known = BoundedDict[RunKey, CachedRun](_MOST_RUNS)
        self._with_calls: dict[RunKey, CachedRun] = {}
        """The named runs whose latest calls are kept here. The first is the next to be considered for dropping."""
        self._wanted: list[tuple[RunContext, CachedRun]] = []
        """The runs that calls wait for. `_refreshing` has yet to begin reading them, so it misses nothing earlier."""
        self._refreshing: asyncio.Task[None] | None = None
        self._changes = 0
        self._retry_at = float("-inf")

    async def of(self, run_context: RunContext, now: int) -> CachedRun:
        cached = self._known.get(key := run_context.key)
        if cached is None or (not run_context.run and cached.recent.quiet_since(now - UNNAMED_RUN_IDLE)):
            cached = self._known.put(key, CachedRun())
        self._known.move_to_end(key)
        cached.in_flight += 1
        if run_context.run:
            self._keep_calls(key, cached, now)
        now_here = self._loop.time()
        if now_here >= self._retry_at and (
            now_here >= cached.fresh_until or cached.others_seen != self._replica.others_seen
        ):
            try:
                await self._refresh(run_context, cached)
            except BaseException:
                cached.in_flight -= 1
                raise
        return cached

    def _keep_calls(self, key: RunKey, cached: CachedRun, now: int) -> None:
        """Drops quiet runs' latest calls, which take most of the memory. A run that comes back reads them again."""
        self._with_calls.pop(key, None)
        self._with_calls[key] = cached
        while len(self._with_calls) > _CROWD:
            name, oldest = next(iter(self._with_calls.items()))
            if name in self._known and oldest.recent.calls and not oldest.recent.quiet_since(now - _QUIET):
                break
            del self._with_calls[name]
            if not oldest.in_flight:
                oldest.recent, oldest.alone, oldest.fresh_until = RecentCalls(), False, float("-inf")
            elif name in self._known:
                # It goes to the back, so that one slow call does not keep every quiet run in memory.
                self._with_calls[name] = oldest
                break

    async def change(
        self, work: Callable[[Transaction], object], locks: Iterable[bytes] = (), run_context: RunContext | None = None
    ) -> None:
        """Stops or resumes runs, or gives this one a plan. Raises LedgerUnavailable."""
        try:
            await self._ledger.write(work, locks)
        except (LedgerUnavailable, asyncio.CancelledError):
            # It may yet be committed.
            self._ledger.write_with_retry(lambda _: None).add_done_callback(lambda _: self.invalidate(run_context))
            raise
        finally:
            self.invalidate(run_context)

    def invalidate(self, run_context: RunContext | None = None) -> None:
        """Makes the next call of this run, or of every run, read the run from the ledger."""
        self._changes += 1
        self._retry_at = float("-inf")
        for cached in filter(None, [self._known.get(run_context.key)]) if run_context else self._known.values():
            cached.fresh_until = float("-inf")

    async def _refresh(self, run_context: RunContext, cached: CachedRun) -> None:
        """One read serves all the calls that came during the read before it."""
        if not (self._wanted and self._refreshing):
            self._refreshing = self._loop.create_task(self._refresh_wanted(after=self._refreshing))
        self._wanted.append((run_context, cached))
        await asyncio.shield(self._refreshing)

    async def _refresh_wanted(self, after: asyncio.Task[None] | None) -> None:
        if after and not after.done():
            await asyncio.wait([after])
        wanted, self._wanted = self._wanted, []
        if self._loop.time() < self._retry_at:
            return
        changes, others_seen = self._changes, self._replica.others_seen
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                alone, found = await self._ledger.read_inline(lambda tx: _read_runs(tx, wanted))
        except (LedgerUnavailable, TimeoutError):
            self._retry_at = self._loop.time() + _RETRY_SECONDS
            return
        for run_context, cached in wanted:
            read, recent = found.get(run_context.key) or (CachedRun(), None)
            if recent is not None and not (alone and cached.alone):
                cached.recent = recent
            cached.alone, cached.others_seen = alone, others_seen
            self._update(cached, read, changed_since=changes != self._changes)

    def _update(self, cached: CachedRun, read: CachedRun, *, changed_since: bool) -> None:
        alone, stop, limited = cached.alone, read.stop, read.limited
        cached.plan, cached.shadow = read.plan or cached.plan, read.shadow
        if not changed_since:
            cached.stop, cached.limited = stop, limited
            cached.fresh_until = self._loop.time() + _FRESH_SECONDS if alone else float("-inf")
        else:
            # The change may have been to another run. What binds this one holds, until the next call has looked.
            cached.stop, cached.limited = stop or cached.stop, limited or cached.limited
            cached.fresh_until = float("-inf")

    def record(self, run_context: RunContext, cached: CachedRun | None, entry: CallRecord, traffic: int) -> None:
        if cached:
            cached.recent.add(entry.seen)
            cached.in_flight -= 1
        self._recorder.add(run_context, traffic=traffic, entry=entry)

    async def publish(self, run_context: RunContext, cached: CachedRun) -> None:
        """Commits the run's record if its next call may go to another replica."""
        if not cached.alone and self._loop.time() >= self._retry_at:
            try:
                async with asyncio.timeout(_TIMEOUT_SECONDS):
                    await self._recorder.flush(run_context)
            except (LedgerUnavailable, TimeoutError):
                self._retry_at = self._loop.time() + _RETRY_SECONDS


def _read_runs(
    tx: Transaction, wanted: list[tuple[RunContext, CachedRun]]
) -> tuple[bool, dict[RunKey, tuple[CachedRun, RecentCalls | None]]]:
    """Whether this replica is alone, and what the ledger has of each run, with its latest calls if any may be news."""
    alone = replicas.count_alive(tx) <= 1
    found = runs.find_each(tx, (run_context for run_context, _ in wanted))
    by_lane = {run_context.key for run_context, _ in wanted if run_context.run is None}
    live = {key: run for key, run in found.items() if not (key in by_lane and run.has_ended(tx.now))}
    behind = {it.key: live[it.key] for it, cached in wanted if it.key in live and not (alone and cached.alone)}
    recent = dict(zip(behind, call_log.recent_of_each(tx, list(behind.values())), strict=True))
    stops = runs.stop_on_reads_of_each(tx, list(live.values()))
    read = {}
    for (key, run), stop in zip(live.items(), stops, strict=True):
        facts = CachedRun(
            stop=stop, limited=run.raised.limits_reads, plan=plan_store.of_run(tx, run), shadow=run.shadow
        )
        read[key] = facts, recent.get(key)
    return alone, read
