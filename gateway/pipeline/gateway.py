"""What the requests of one running gateway share in memory. None of it is needed for correctness after a crash."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from gateway.auth.authentication import Authenticator
from gateway.bounded import BoundedDict
from gateway.catalog.cache import Catalog
from gateway.config.config import Config
from gateway.db.database import LedgerUnavailable
from gateway.db.ledger import Ledger
from gateway.ledger.outcomes import Waiter
from gateway.ledger.replicas import Replica
from gateway.pipeline.call_recorder import CallRecorder
from gateway.pipeline.capabilities import ClientCapabilities
from gateway.pipeline.limiter import Limiter
from gateway.pipeline.request import Client, Request
from gateway.pipeline.run_cache import RunCache
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import Json
from gateway.telemetry import logs
from gateway.telemetry.export import SpanExport
from gateway.telemetry.metrics import Metrics
from gateway.times import Clock, system_clock
from gateway.upstreams.oauth.store import SignInStore
from gateway.upstreams.param_headers import ParamHeaders
from gateway.upstreams.sessions import UpstreamSession, UpstreamSessions
from gateway.upstreams.upstream import Upstream

if TYPE_CHECKING:
    from gateway.pipeline.send import Feed

_MOST_CATALOGS = 256
_MOST_SESSIONS = 10_000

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
