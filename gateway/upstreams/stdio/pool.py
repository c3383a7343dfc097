"""One upstream's children: how many there may be, and when one has been idle for long enough."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from typing import TypeVar

from gateway.config.config import StdioServer
from gateway.telemetry import logs
from gateway.upstreams.failures import NotSent
from gateway.upstreams.stdio.child import Child
from gateway.upstreams.stdio.conversation import Conversation
from gateway.upstreams.stdio.reaper_process import Custody
from gateway.upstreams.stdio.sensitive import SensitiveValues

_Kind = TypeVar("_Kind", bound=Conversation)


class Pool:
    def __init__(
        self, name: str, server: StdioServer, longest_line: int, patience: float, sensitive: SensitiveValues
    ) -> None:
        self._sensitive = sensitive
        self._patience = patience
        self._name = name
        self._server = server
        self._longest_line = longest_line
        self._custody = Custody()
        self._running: dict[Conversation, asyncio.Task[None]] = {}
        self._timers: dict[Conversation, asyncio.TimerHandle] = {}
        self._waiting = 0
        self._closed = False

    async def start(self, kind: type[_Kind], principal: str, on_end: Callable[[_Kind], object]) -> _Kind:
        """Raises NotSent."""
        await self._make_room(principal)
        if self._closed:
            raise NotSent("the gateway is closing its connection to it")
        try:
            child = Child(self._name, self._server, self._custody, self._longest_line, self._patience, self._sensitive)
        except NotSent as error:
            logs.warning("child_not_started", upstream=self._name, cause=str(error))
            raise
        conversation = kind(child, principal)
        self._running[conversation] = asyncio.create_task(self._keep(conversation, on_end))
        return conversation

    async def close(self) -> None:
        self._closed = True
        for conversation in self._running:
            conversation.child.stop("the gateway stopped it")
        try:
            if self._running:
                await asyncio.wait(self._running.values())
        finally:
            await self._custody.close()

    async def _keep(self, conversation: _Kind, on_end: Callable[[_Kind], object]) -> None:
        self._reap_if_idle(conversation)
        try:
            await conversation.run()
        except Exception as error:
            logs.fault("child_failed", error, upstream=self._name)
        finally:
            self._timers.pop(conversation).cancel()
            del self._running[conversation]
            on_end(conversation)

    def _reap_if_idle(self, conversation: Conversation) -> None:
        timeout = self._server.idle_timeout / 1000
        left = timeout if conversation.busy else conversation.last_used + timeout - time.monotonic()
        if left <= 0:
            conversation.child.stop("it was idle for longer than idle_timeout")
            left = timeout
        self._timers[conversation] = asyncio.get_running_loop().call_later(left, self._reap_if_idle, conversation)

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
        """From whoever holds the most, so that one caller's new sessions cannot end all of the others'."""
        held = Counter(conversation.principal for conversation in self._running if not conversation.child.ending)
        idle = [conversation for conversation in self._running if not (conversation.busy or conversation.child.ending)]
        idle = [it for it in idle if it.principal == principal or held[it.principal] > held[principal]]
        if not idle:
            raise NotSent(f"all of its processes are busy (max_children is {self._server.max_children})")
        evicted = min(idle, key=lambda it: (-held[it.principal], it.listened_to, it.last_used))
        evicted.child.stop("it was idle, and max_children left no room for a new one")
