"""What the requests of one running gateway share. Nothing in it is needed for correctness after a crash."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeVar

from gateway.auth.authentication import Authenticator
from gateway.catalog.cache import Catalog
from gateway.config.config import Config, Limits
from gateway.db.database import LedgerUnavailable
from gateway.db.ledger import Ledger
from gateway.ledger.replicas import Replica
from gateway.ledger.waiters import Waiter
from gateway.pipeline.request import Client, Request
from gateway.pipeline.run_cache import CallRecorder, RunCache
from gateway.protocol import jsonvalue
from gateway.telemetry import logs
from gateway.telemetry.export import SpanExport
from gateway.telemetry.otel import Metrics
from gateway.times import Clock, system_clock
from gateway.upstreams.param_headers import ParamHeaders
from gateway.upstreams.sessions import UpstreamSession, UpstreamSessions
from gateway.upstreams.upstream import Upstream

if TYPE_CHECKING:
    from gateway.pipeline.send import Feed

Share = tuple[str, ...]

_MOST_BUCKETS = 10_000
_MOST_CATALOGS = 256


class Limiter:
    """How much of this process each principal is using. A slow upstream fills only its own share."""

    def __init__(self) -> None:
        self._open: dict[Share, int] = {}
        self._buckets: dict[str, tuple[float, float]] = {}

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
        tokens, then = self._buckets.pop(principal, (rate, now))
        tokens = min(rate, tokens + (now - then) * rate)
        if len(self._buckets) >= _MOST_BUCKETS:
            del self._buckets[next(iter(self._buckets))]
        self._buckets[principal] = tokens - (tokens >= 1), now
        return tokens >= 1


_T = TypeVar("_T")


@dataclass
class Gateway:
    config: Config
    ledger: Ledger
    replica: Replica
    access: Authenticator
    span_export: SpanExport | None
    upstreams: Mapping[str, Upstream]
    clock: Clock = system_clock
    metrics: Metrics = field(default_factory=Metrics)
    catalogs: dict[bytes, Catalog] = field(default_factory=dict)
    flights: dict[str, "Feed"] = field(default_factory=dict)
    """The writes that this replica has in flight, by operation."""
    sessions: UpstreamSessions = field(default_factory=UpstreamSessions)
    sent_on: dict[str, UpstreamSession] = field(default_factory=dict)
    """The MCP session of each operation that probes have yet to settle. A stdio server may keep its state there."""
    param_headers: ParamHeaders = field(default_factory=ParamHeaders)
    jobs: dict[str, asyncio.Task[None]] = field(default_factory=dict)
    callers: set[Client] = field(default_factory=set)
    calling: set[Client] = field(default_factory=set)
    """The callers that are in a tools/call."""
    limiter: Limiter = field(default_factory=Limiter)
    unresolved_tools: set[tuple[str, str]] = field(default_factory=set)
    """Tools with unresolved writes. A read needs no ledger, unless its tool was one of these until lately."""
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
        self.catalogs[request.session] = catalog = self.catalogs.pop(request.session, None) or Catalog()
        if len(self.catalogs) > _MOST_CATALOGS:
            del self.catalogs[next(iter(self.catalogs))]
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
        calling = set(self.calling)
        deadline = asyncio.get_running_loop().time() + self.config.stop_grace / 1000
        while asyncio.get_running_loop().time() < deadline and not self._hurried:
            calling &= self.calling
            if not calling and not any(feed.undecided for feed in self.flights.values()):
                break
            await asyncio.sleep(0.02)
        for caller in self.callers:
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
