"""A caller's connection: uvicorn's, without the task, the timer and the packet that it would add to each call."""

import asyncio
from collections.abc import Callable
from typing import Any, cast

from starlette.types import Scope
from uvicorn import Config
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from gateway.alarms import Alarms

_KEY = "onceward.link"


class Link:
    """What a request needs of its connection beyond ASGI."""

    def __init__(self) -> None:
        self.on_hangup: set[Callable[[], None]] = set()
        """A hang-up that came before its listener shows when the request's body is read."""
        self.body_follows = False
        """The next write is a response's head, which can wait for the one after it."""

    def lose(self) -> None:
        while self.on_hangup:
            self.on_hangup.pop()()


def link_of(scope: Scope) -> Link:
    return cast(Link, scope["state"][_KEY])


class Connection(HttpToolsProtocol):
    def __init__(
        self,
        alarms: Alarms,
        config: Config,
        server_state: ServerState,
        app_state: dict[str, Any],
        _loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        self._alarms, self._link = alarms, Link()
        super().__init__(config, server_state, app_state | {_KEY: self._link}, _loop)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.transport = cast(asyncio.Transport, _Joining(transport, self._link))

    def on_message_complete(self) -> None:
        """uvicorn stops reading during a large body until more is asked for, and so would never see the caller go."""
        super().on_message_complete()
        if not self.pipeline:
            self.flow.resume_reading()

    def on_response_complete(self) -> None:
        if self.pipeline or self.transport.is_closing():
            return super().on_response_complete()
        self.flow.resume_reading()
        self._alarms.set(self.timeout_keep_alive, self.timeout_keep_alive_handler)
        return None

    def _unset_keepalive_if_required(self) -> None:
        self._alarms.clear(self.timeout_keep_alive_handler)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._unset_keepalive_if_required()
        self._link.lose()


class _Joining:
    def __init__(self, transport: asyncio.Transport, link: Link) -> None:
        self.is_closing = transport.is_closing
        self._transport, self._link, self._head = transport, link, b""

    def write(self, data: bytes) -> None:
        if self._link.body_follows:
            self._link.body_follows, self._head = False, data
        else:
            data, self._head = self._head + data, b""
            self._transport.write(data)

    def close(self) -> None:
        self._transport.close()
