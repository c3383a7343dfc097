"""What the requests of one running gateway share in memory. None of it is needed for correctness after a crash.

What it keeps of runs is in the ledger, or on its way there. A lone gateway makes every change itself, and so seldom
reads a run. When other replicas are running, it reads the run from the ledger on every call. If the ledger does not
answer, calls go on with what is known.
"""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Coroutine, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec.structs import replace

from gateway.auth.authentication import Authenticator
from gateway.bounded import BoundedDict
from gateway.catalog.cache import Catalog
from gateway.config.config import Config, Limits
from gateway.core.identity import UNNAMED_RUN_IDLE, RunContext
from gateway.db.database import LedgerUnavailable
from gateway.db.ledger import Ledger
from gateway.db.sql import Transaction
from gateway.features.costs import span_store
from gateway.features.loops import store as loop_store
from gateway.features.loops.rules import RecentCalls
from gateway.features.plans import store as plan_store
from gateway.features.plans.settings import Plan
from gateway.ledger import call_log, replicas, runs
from gateway.ledger.outcomes import Waiter
from gateway.ledger.replicas import Replica
from gateway.ledger.runs import CallRecord, Run, Spent, Stop
from gateway.pipeline.capabilities import ClientCapabilities
from gateway.pipeline.request import Client, Request
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import Json
from gateway.telemetry import logs
from gateway.telemetry.export import SpanExport
from gateway.telemetry.otel import Metrics
from gateway.times import SECOND, Clock, system_clock
from gateway.upstreams.oauth.store import SignInStore
from gateway.upstreams.param_headers import ParamHeaders
from gateway.upstreams.sessions import UpstreamSession, UpstreamSessions
from gateway.upstreams.upstream import Upstream

if TYPE_CHECKING:
    from gateway.pipeline.send import Feed

_QUEUED_AT_ONCE = 32
_MOST_WAITING = 20_000

_Key = tuple[str, str | None, str]


@dataclass(slots=True)
class _Batch:
    """All that one run's calls have added since its last commit."""

    run_context: RunContext
    uncounted: list[RunContext] = field(default_factory=list)
    with_usage: list[RunContext] = field(default_factory=list)
    """The calls whose usage and trace are still to be counted, whether or not they count as calls."""
    entries: list[CallRecord] = field(default_factory=list)
    traffic: int = 0
    size: int = 0


class CallRecorder:
    """Records calls in the background. However many come, they cannot crowd out a write."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._lock = threading.Lock()
        self._open: dict[_Key, _Batch] = {}
        self._waiting: dict[_Key, _Batch] = {}
        self._queued = 0
        self._backlog = 0

    def add(
        self,
        run_context: RunContext,
        *,
        call: bool = False,
        count_usage: bool = False,
        traffic: int = 0,
        entry: CallRecord | None = None,
    ) -> None:
        """Queues a call's record. An outage, or a backlog past the bound, drops the record.

        `call`: no transaction has counted it. `count_usage`: it counts as no call, but its usage and trace do.
        """
        if self._backlog >= _MOST_WAITING:
            return
        self._backlog += 1
        with self._lock:
            batch = self._open.get(key := run_context.key)
            if batch is None:
                batch = self._open[key] = self._waiting[key] = _Batch(run_context)
            batch.size += 1
            batch.traffic += traffic
            if call:
                batch.uncounted.append(run_context)
            if call or count_usage:
                batch.with_usage.append(run_context)
            if entry:
                batch.entries.append(entry)
        self._queue_more()

    async def flush(self, run_context: RunContext | None = None) -> None:
        """Commits one run's calls, or every run's. Raises LedgerUnavailable."""
        if run_context is None:
            self.queue_all()
        elif batch := self._waiting.pop(run_context.key, None):
            self._queue(batch)
        await self._ledger.flush()

    def queue_all(self) -> None:
        while self._waiting:
            self._queue(self._waiting.pop(next(iter(self._waiting))))

    def _queue_more(self) -> None:
        while self._waiting and self._queued < _QUEUED_AT_ONCE:
            self._queue(self._waiting.pop(next(iter(self._waiting))))

    def _queue(self, batch: _Batch) -> None:
        def record(tx: Transaction) -> None:
            self._close(batch)
            _record(tx, batch)

        def ended(done: asyncio.Future[None]) -> None:
            if not done.cancelled():
                done.exception()
            self._close(batch)
            self._queued -= 1
            self._backlog -= batch.size
            self._queue_more()

        self._queued += 1
        self._ledger.write_deferred(record, runs.locks_of(batch.run_context)).add_done_callback(ended)

    def _close(self, batch: _Batch) -> None:
        with self._lock:
            if self._open.get(batch.run_context.key) is batch:
                del self._open[batch.run_context.key]


def record_usage(tx: Transaction, run: Run, run_context: RunContext) -> Run:
    """Counts the model usage that this call reports, and returns the run with it."""
    has_news = run_context.usage or run_context.trace or run.spent.unpriced
    return span_store.count_usage(tx, run, run_context) if has_news and not run_context.counted else run


def _record(tx: Transaction, batch: _Batch) -> None:
    group = next((run_context.group for run_context in batch.uncounted if run_context.group), batch.run_context.group)
    run, turns = runs.enter(tx, replace(batch.run_context, group=group)), 0
    for run_context in batch.with_usage:
        run = record_usage(tx, run, run_context)
    for run_context in batch.uncounted:
        turns += run_context.turn is None or runs.mark(tx, run, runs.turn_mark(run_context.turn))
    runs.add(
        tx, run, Spent(turns=turns, calls=len(batch.uncounted), traffic=batch.traffic), batch.run_context.allowance
    )
    for entry in batch.entries:
        runs.add_call(tx, run, entry)
        if entry.loop:
            loop_store.announce(tx, run, entry.seen, entry.loop)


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
        self._known = BoundedDict[_Key, CachedRun](_MOST_RUNS)
        self._with_calls: dict[_Key, CachedRun] = {}
        """The named runs whose latest calls are kept here. The first is the next to be considered for dropping."""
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

    def _keep_calls(self, key: _Key, cached: CachedRun, now: int) -> None:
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
        def look(tx: Transaction) -> tuple[CachedRun, RecentCalls | None]:
            alone, run = replicas.count_alive(tx) <= 1, runs.find(tx, run_context)
            if run is None or (run_context.run is None and run.has_ended(tx.now)):
                return CachedRun(alone=alone), None
            recent = None if alone and cached.alone else call_log.recent(tx, run)
            stop, plan = runs.stop_on_reads(tx, run), plan_store.of_run(tx, run)
            return CachedRun(
                stop=stop, limited=run.raised.limits_reads, plan=plan, shadow=run.shadow, alone=alone
            ), recent

        changes, others_seen = self._changes, self._replica.others_seen
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                read, recent = await self._ledger.read_inline(look)
        except (LedgerUnavailable, TimeoutError):
            self._retry_at = self._loop.time() + _RETRY_SECONDS
            return
        alone, stop, limited = read.alone, read.stop, read.limited
        cached.plan, cached.shadow = read.plan or cached.plan, read.shadow
        if recent is not None and not (alone and cached.alone):
            cached.recent = recent
        cached.alone, cached.others_seen = alone, others_seen
        if changes == self._changes:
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


Share = tuple[str, ...]

_MOST_BUCKETS = 10_000
_MOST_CATALOGS = 256
_MOST_SESSIONS = 10_000


class Limiter:
    """How much of this process each principal is using. A slow upstream fills only its own share."""

    def __init__(self) -> None:
        self._open: dict[Share, int] = {}
        self._buckets = BoundedDict[str, tuple[float, float]](_MOST_BUCKETS)

    def hold(self, share: Share) -> int:
        """Takes a share, and returns how many now hold it. Each holder must release it."""
        held = self._open[share] = self._open.get(share, 0) + 1
        return held

    def release(self, share: Share) -> None:
        if held := self._open.pop(share) - 1:
            self._open[share] = held

    def held(self, *share: str) -> int:
        return self._open.get(share, 0)

    def within_rate(self, principal: str, limits: Limits) -> bool:
        """A token bucket that holds one second's worth."""
        now, rate = monotonic(), limits.calls_per_second
        tokens, then = self._buckets.get(principal, (rate, now))
        tokens = min(rate, tokens + (now - then) * rate)
        self._buckets.put(principal, (tokens - (tokens >= 1), now))
        return tokens >= 1


_T = TypeVar("_T")


@dataclass
class Gateway:
    config: Config
    ledger: Ledger
    replica: Replica
    authenticator: Authenticator
    span_export: SpanExport | None
    upstreams: Mapping[str, Upstream]
    clock: Clock = system_clock
    metrics: Metrics = field(default_factory=Metrics)
    catalogs: BoundedDict[bytes, Catalog] = field(default_factory=lambda: BoundedDict(_MOST_CATALOGS))
    lanes: BoundedDict[bytes, tuple[asyncio.Future[str], float]] = field(
        default_factory=lambda: BoundedDict(_MOST_SESSIONS)
    )
    """The lane of each MCP session, and until when a call waits for the ledger to give it."""
    writes_in_flight: dict[str, "Feed"] = field(default_factory=dict)
    """The writes that this replica has in flight, by operation."""
    sessions: UpstreamSessions = field(default_factory=UpstreamSessions)
    probe_sessions: BoundedDict[str, UpstreamSession] = field(default_factory=lambda: BoundedDict(_MOST_SESSIONS))
    """The MCP session of each operation that probes have yet to settle. A stdio server may keep its state there."""
    param_headers: ParamHeaders = field(default_factory=ParamHeaders)
    jobs: dict[str, asyncio.Task[None]] = field(default_factory=dict)
    clients: set[Client] = field(default_factory=set)
    clients_in_tool_call: set[Client] = field(default_factory=set)
    limiter: Limiter = field(default_factory=Limiter)
    unresolved_tools: set[tuple[str, str]] = field(default_factory=set)
    """Tools with unresolved writes. A read needs no ledger, unless its tool was one of these until lately."""
    capabilities: ClientCapabilities = field(default_factory=ClientCapabilities)
    open_questions: dict[bytes, asyncio.Future[Json]] = field(default_factory=dict)
    """The replies that calls wait for from the people at clients of an older revision."""
    sign_ins: SignInStore | None = None
    refused_edit: tuple[str, ...] = ()
    """Why the configuration's files, as they are now, are not in force."""
    personal: bool = False
    """`onceward connect` started this gateway, for its own user."""
    listening_at: str = ""
    stopping: bool = False
    _hurried: bool = False
    _background: set[asyncio.Task[Any]] = field(default_factory=set)

    @cached_property
    def call_recorder(self) -> CallRecorder:
        return CallRecorder(self.ledger)

    @cached_property
    def run_cache(self) -> RunCache:
        return RunCache(self.ledger, self.replica, self.call_recorder)

    @property
    def url(self) -> str:
        return self.config.public_url or self.listening_at

    def catalog_for(self, request: Request) -> Catalog:
        """One for each MCP session, or else each principal: they may reach different processes of the server."""
        catalog = self.catalogs.get(request.session) or self.catalogs.put(request.session, Catalog())
        self.catalogs.move_to_end(request.session)
        return catalog

    def new_waiter(self, request: Request) -> Waiter:
        request_id = jsonvalue.canonical(request.message.id).decode()
        return Waiter(self.replica.next_id(), self.replica.id, request.session, request_id)

    def busy(self, principal: str, upstream: str) -> str | None:
        """Why no more writes can be sent now. Those whose callers have gone count too."""
        if self.stopping:
            return "is stopping"
        limit = self.config.limits.calls_in_flight
        full = self.limiter.held("writes", principal, upstream) >= limit
        return f"has {limit} of this caller's writes in flight to {upstream} (limits.calls_in_flight)" if full else None

    def spawn(self, work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
        """Runs work that belongs to no caller, until it ends or the gateway does."""
        task = asyncio.create_task(work)
        self._background.add(task)
        task.add_done_callback(self._reap)
        return task

    def spawn_once(self, name: str, work: Callable[[], Coroutine[Any, Any, None]]) -> asyncio.Task[None]:
        """Spawns the work unless some of that name is under way. It ends quietly if the ledger is down."""

        async def run() -> None:
            try:
                with contextlib.suppress(LedgerUnavailable):
                    await work()
            finally:
                del self.jobs[name]

        if name not in self.jobs:
            self.jobs[name] = self.spawn(run())
        return self.jobs[name]

    def _reap(self, task: asyncio.Task[Any]) -> None:
        self._background.discard(task)
        if not task.cancelled() and (error := task.exception()):
            logs.fault("background_task_failed", error)

    async def drain(self) -> None:
        """Takes no new work, and gives what is in flight its grace period."""
        self.stopping = True
        calling = set(self.clients_in_tool_call)
        deadline = asyncio.get_running_loop().time() + self.config.stop_grace / 1000
        while asyncio.get_running_loop().time() < deadline and not self._hurried:
            calling &= self.clients_in_tool_call
            if not calling and not any(feed.undecided for feed in self.writes_in_flight.values()):
                break
            await asyncio.sleep(0.02)
        for caller in self.clients:
            caller.dismiss()

    def hurry(self) -> None:
        """Ends the grace period now. Writes that are still in flight become unknown."""
        self._hurried = True

    async def close_upstreams(self) -> None:
        await self.sessions.close(list(self.upstreams.values()))
        await asyncio.gather(*(upstream.close() for upstream in self.upstreams.values()))

    async def cancel_background(self) -> None:
        for task in self._background:
            task.cancel()
        await asyncio.gather(*self._background, return_exceptions=True)
