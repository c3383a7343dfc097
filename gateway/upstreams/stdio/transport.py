"""Routes each HTTP request to its child process, and limits how many children run and for how long."""

import asyncio
import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import TypeVar

from gateway import slices
from gateway.config.config import StdioServer, UpstreamConfig
from gateway.protocol import jsonvalue
from gateway.protocol.constants import INVALID_REQUEST, PROTOCOL_VERSION_META_KEY
from gateway.protocol.headers import SESSION
from gateway.protocol.jsonvalue import JsonObject
from gateway.protocol.scanning import Scan
from gateway.telemetry import logs
from gateway.upstreams.stdio import responses
from gateway.upstreams.stdio.child import Child, OnBehalf
from gateway.upstreams.stdio.conversation import Conversation, meta_of
from gateway.upstreams.stdio.eras import LegacyConversation, ModernConversation
from gateway.upstreams.stdio.output import SensitiveValues
from gateway.upstreams.stdio.reaper_process import REAPER
from gateway.upstreams.transport import NotSent, Response

_ConversationT = TypeVar("_ConversationT", bound=Conversation)


class ChildPool:
    """One upstream's children."""

    def __init__(
        self,
        name: str,
        server: StdioServer,
        max_line_bytes: int,
        send_timeout: float,
        sensitive: SensitiveValues,
        behalf: OnBehalf | None,
    ) -> None:
        self._sensitive = sensitive
        self._send_timeout = send_timeout
        self._name = name
        self._server = server
        self._max_line_bytes = max_line_bytes
        self._behalf = behalf
        self._running: dict[Conversation, asyncio.Task[None]] = {}
        self._timers: dict[Conversation, asyncio.TimerHandle] = {}
        self._waiting = 0
        self._closed = False

    async def start(
        self, kind: type[_ConversationT], principal: str, on_end: Callable[[_ConversationT], object]
    ) -> _ConversationT:
        """Raises NotSent."""
        await self._make_room(principal)
        if self._closed:
            raise NotSent("the gateway is closing its connection to it")
        try:
            child = Child(
                self._name, self._server, self._behalf, self._max_line_bytes, self._send_timeout, self._sensitive
            )
        except NotSent as error:
            logs.warning("child_not_started", upstream=self._name, cause=str(error))
            raise
        conversation = kind(child, principal)
        self._running[conversation] = asyncio.create_task(self._run_to_end(conversation, on_end))
        return conversation

    async def close(self) -> None:
        self._closed = True
        for conversation in self._running:
            conversation.child.stop("the gateway stopped it")
        try:
            if self._running:
                await asyncio.wait(self._running.values())
        finally:
            await REAPER.close_if_unused()

    async def _run_to_end(self, conversation: _ConversationT, on_end: Callable[[_ConversationT], object]) -> None:
        self._stop_if_idle(conversation)
        try:
            await conversation.run()
        except Exception as error:
            logs.fault("child_failed", error, upstream=self._name)
        finally:
            self._timers.pop(conversation).cancel()
            del self._running[conversation]
            on_end(conversation)

    def _stop_if_idle(self, conversation: Conversation) -> None:
        timeout = self._server.idle_timeout / 1000
        in_use = conversation.busy or conversation.has_listener or (self._behalf and self._behalf.to_client)
        left = timeout if in_use else conversation.last_used + timeout - time.monotonic()
        if left <= 0:
            conversation.child.stop("it was idle for longer than idle_timeout")
            left = timeout
        self._timers[conversation] = asyncio.get_running_loop().call_later(left, self._stop_if_idle, conversation)

    async def _make_room(self, principal: str) -> None:
        """A child that is ending keeps its place until it has gone, so that the bound is one on processes."""
        while len(self._running) >= self._server.max_children:
            if sum(conversation.child.ending for conversation in self._running) <= self._waiting:
                self._evict(principal)
            self._waiting += 1
            try:
                await asyncio.wait(self._running.values(), return_when=asyncio.FIRST_COMPLETED)
            finally:
                self._waiting -= 1

    def _evict(self, principal: str) -> None:
        """Stops an idle child of the principal with the most, so that one caller cannot end everyone's sessions."""
        held = Counter(conversation.principal for conversation in self._running if not conversation.child.ending)
        idle = [conversation for conversation in self._running if not (conversation.busy or conversation.child.ending)]
        idle = [one for one in idle if one.principal == principal or held[one.principal] > held[principal]]
        # One whose client is still there goes only if its principal has more than its share.
        idle = [one for one in idle if not one.has_listener or held[one.principal] > held[principal] + 1]
        if not idle:
            raise NotSent(f"all of its processes are in use (max_children is {self._server.max_children})")
        evicted = min(idle, key=lambda one: (one.has_listener, -held[one.principal], one.last_used))
        evicted.child.stop("it was idle, and max_children left no room for a new one")


class StdioTransport:
    def __init__(
        self,
        name: str,
        server: StdioServer,
        largest_answer: int,
        timeout: int,
        current: Callable[[], UpstreamConfig],
        behalf: OnBehalf | None = None,
    ) -> None:
        """`current` gives the upstream's configuration, whose policy may be edited while its children run."""
        self._pool = ChildPool(name, server, largest_answer, timeout / 3000, SensitiveValues(current), behalf)
        self._has_one_client = bool(behalf and behalf.to_client)
        self._sessions: dict[str, LegacyConversation] = {}
        self._shared: dict[str, ModernConversation] = {}
        self._starting_shared = asyncio.Lock()

    async def send(
        self, principal: str, method: str, headers: Mapping[str, str], body: bytes, *, is_read: bool = False
    ) -> Response:
        """Raises NotSent or MaybeSent."""
        if jsonvalue.needs_scan(body):
            body = jsonvalue.document(body, await slices.run(Scan(body, sys.maxsize).value()))
        message: JsonObject = jsonvalue.decode(body) if method == "POST" else {}
        is_request = "method" in message and message.get("id") is not None
        if is_request and message["method"] == "initialize":
            session = self._taken_over(principal) or await self._pool.start(
                LegacyConversation, principal, lambda ended: self._sessions.pop(ended.id)
            )
            self._sessions[session.id] = session
            return await session.begin(message)
        if is_request and PROTOCOL_VERSION_META_KEY in meta_of(message):
            return await (self._live_shared(principal) or await self._start_shared(principal)).post(message)
        if SESSION in headers:
            return await self._in_session(headers[SESSION], principal, method, message)
        if is_request:
            return responses.error(400, INVALID_REQUEST, "This request needs an Mcp-Session-Id: send initialize first")
        # Outside a session, an id in a notification could be that of any of the principal's callers.
        return responses.empty(202 if method == "POST" else 405)

    async def aclose(self) -> None:
        await self._pool.close()

    def _taken_over(self, principal: str) -> LegacyConversation | None:
        """A lone client that falls back to `initialize` keeps its process. Many servers cannot run twice at once."""
        if not (self._has_one_client and (shared := self._live_shared(principal))):
            return None
        del self._shared[principal]
        if shared.is_modern:
            shared.child.stop("its client went on with an older revision")
            return None
        shared.hand_over(session := LegacyConversation(shared.child, principal))
        return session

    async def _in_session(self, name: str, principal: str, method: str, message: JsonObject) -> Response:
        session = self._sessions.get(name)
        if session is None or session.principal != principal or not session.open:
            return responses.no_such_session()
        if method == "POST":
            return await session.post(message)
        if method == "GET":
            return session.listen()
        if method == "DELETE":
            session.close("its client ended the MCP session")
            return responses.empty(200)
        return responses.empty(405)

    async def _start_shared(self, principal: str) -> ModernConversation:
        async with self._starting_shared:
            shared = self._live_shared(principal) or await self._pool.start(ModernConversation, principal, self._forget)
            self._shared[principal] = shared
            return shared

    def _live_shared(self, principal: str) -> ModernConversation | None:
        shared = self._shared.get(principal)
        return shared if shared and shared.child.alive else None

    def _forget(self, ended: ModernConversation) -> None:
        if self._shared.get(ended.principal) is ended:
            del self._shared[ended.principal]
