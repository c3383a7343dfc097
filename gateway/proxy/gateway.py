"""What the requests of one running gateway share. Nothing in it is needed for correctness after a crash."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from gateway.access.doors import Access
from gateway.alarms import Alarms
from gateway.ledger.database import LedgerUnavailable
from gateway.ledger.ledger import Ledger
from gateway.ledger.replica import Replica
from gateway.ledger.tallies import Tallies
from gateway.policy.config import Config
from gateway.protocol.jsonvalue import JsonObject
from gateway.proxy.caller import Caller
from gateway.proxy.feed import Feed
from gateway.proxy.pressure import Pressure
from gateway.proxy.standings import Standings
from gateway.telemetry import logs
from gateway.telemetry.metrics import Metrics
from gateway.telemetry.span_export import SpanExport
from gateway.times import Clock, system_clock
from gateway.upstreams.lines import Line, Lines
from gateway.upstreams.mirrors import Mirrors
from gateway.upstreams.upstream import Upstream

_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class Listed:
    annotations: JsonObject
    digest: str
    structured: bool = False


@dataclass
class Catalog:
    """What an upstream last said of its tools."""

    tools: dict[str, Listed] = field(default_factory=dict)
    fetched_at: float = float("-inf")
    fetching: asyncio.Lock = field(default_factory=asyncio.Lock)


@dataclass
class Gateway:
    config: Config
    ledger: Ledger
    replica: Replica
    access: Access
    span_export: SpanExport | None
    upstreams: Mapping[str, Upstream]
    clock: Clock = system_clock
    metrics: Metrics = field(default_factory=Metrics)
    catalogs: dict[bytes, Catalog] = field(default_factory=dict)
    flights: dict[str, Feed] = field(default_factory=dict)
    """The writes that this replica has in flight, by operation."""
    sending: dict[str, Callable[[], None]] = field(default_factory=dict)
    """For each of those that is waiting for the server, how to give up on it because its user cancelled."""
    lines: Lines = field(default_factory=Lines)
    sent_on: dict[str, Line] = field(default_factory=dict)
    """The MCP session of each operation whose check is open: a stdio server may keep its state in that process."""
    mirrors: Mirrors = field(default_factory=Mirrors)
    chores: dict[str, asyncio.Task[None]] = field(default_factory=dict)
    callers: set[Caller] = field(default_factory=set)
    calling: set[Caller] = field(default_factory=set)
    """The callers that are in a tools/call."""
    pressure: Pressure = field(default_factory=Pressure)
    unresolved_tools: set[tuple[str, str]] = field(default_factory=set)
    """Tells a read, which otherwise needs no ledger, that its tool was lately a write."""
    alarms: Alarms = field(default_factory=Alarms)
    listening_at: str = ""
    stopping: bool = False
    _hurried: bool = False
    _background: set[asyncio.Task[Any]] = field(default_factory=set)

    @cached_property
    def tallies(self) -> Tallies:
        return Tallies(self.ledger)

    @cached_property
    def standings(self) -> Standings:
        return Standings(self.ledger, self.replica, self.tallies)

    @property
    def url(self) -> str:
        return self.config.public_url or self.listening_at

    def busy(self, principal: str, upstream: str) -> str | None:
        """Why no more writes can be sent now. Those whose callers have gone count too."""
        if self.stopping:
            return "is stopping"
        limit = self.config.limits.calls_in_flight
        full = self.pressure.held("writes", principal, upstream) >= limit
        return f"has {limit} of this caller's writes in flight to {upstream} (limits.calls_in_flight)" if full else None

    def spawn(self, work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
        """Runs work that belongs to no caller, until it ends or the gateway does."""
        task = asyncio.create_task(work)
        self._background.add(task)
        task.add_done_callback(self._reap)
        return task

    def once(self, name: str, work: Callable[[], Coroutine[Any, Any, None]]) -> asyncio.Task[None]:
        """Spawns the work unless some of that name is under way. It ends quietly if the ledger is down."""

        async def run() -> None:
            try:
                with contextlib.suppress(LedgerUnavailable):
                    await work()
            finally:
                del self.chores[name]

        if name not in self.chores:
            self.chores[name] = self.spawn(run())
        return self.chores[name]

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
        await self.lines.close(list(self.upstreams.values()))
        await asyncio.gather(*(upstream.close() for upstream in self.upstreams.values()))

    async def cancel_background(self) -> None:
        for task in self._background:
            task.cancel()
        await asyncio.gather(*self._background, return_exceptions=True)
