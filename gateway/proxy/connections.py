"""A caller's connection: uvicorn's, without the task, the timer and the second write that it would add to each call."""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Generator
from typing import Any, cast

from starlette.types import Scope
from uvicorn import Config
from uvicorn.server import ServerState

from gateway.alarms import Alarms
from gateway.proxy.framing import Framing
from gateway.proxy.slow_callers import Transfer

_KEY = "onceward.wire"
_MOST_PIPELINED = 8
"""Requests that are read while they wait for their turn."""
_MOST_UNSENT_IN_KERNEL = 128 * 1024


class Wire:
    """What a request needs of its connection beyond ASGI."""

    def __init__(self) -> None:
        self.on_hangup: set[Callable[[], None]] = set()
        """A hang-up that came before its listener shows when the request's body is read."""
        self.body_follows = False
        """The next write is a response's head, which can wait for the one after it."""
        self.transport: asyncio.Transport
        self.answer = Transfer("did not read its answer", self.abort)

    def abort(self) -> None:
        self.transport.abort()

    @contextlib.contextmanager
    def sending(self, size: int) -> Generator[None]:
        """Around the sending of a large answer."""
        if not self.transport.is_closing():
            # The kernel would take megabytes of it unread, and the answer would count as heard.
            with contextlib.suppress(OSError):
                self.transport.get_extra_info("socket").setsockopt(
                    socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _MOST_UNSENT_IN_KERNEL
                )
        self.answer.size = size
        try:
            yield
        finally:
            self.answer.size = 0

    def lose(self) -> None:
        while self.on_hangup:
            self.on_hangup.pop()()


def wire_of(scope: Scope) -> Wire:
    return cast(Wire, scope["state"][_KEY])


class Connection(Framing):
    def __init__(
        self,
        alarms: Alarms,
        config: Config,
        server_state: ServerState,
        app_state: dict[str, Any],
        _loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        self._alarms, self._wire = alarms, Wire()
        self._request = Transfer("did not finish its request", self._wire.abort)
        self._in_request = False
        super().__init__(config, server_state, app_state | {_KEY: self._wire}, _loop)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.transport = cast(asyncio.Transport, _Joining(transport, self._wire))
        self._wire.transport = transport
        self._alarms.set(self.timeout_keep_alive, self.timeout_keep_alive_handler)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._in_request and not self.pipeline:
            self._request.size += len(data)
            self._request.moved(len(data))
            self._request.wait()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._in_request = True

    def pause_writing(self) -> None:
        super().pause_writing()
        self._wire.answer.wait(self._wire.transport.get_write_buffer_size)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._wire.answer.end()

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        if self.pipeline:
            self._keep_reading()

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._in_request = False
        if self._request.size:
            self._request.size = 0
            self._request.end()
        self._keep_reading()

    def _keep_reading(self) -> None:
        """uvicorn stops at a large body and at a pipelined request, and so would not see the caller go."""
        if len(self.pipeline) <= _MOST_PIPELINED:
            self.flow.resume_reading()

    def on_response_complete(self) -> None:
        if self.pipeline or self._spoilt or self.transport.is_closing():
            return super().on_response_complete()
        self.flow.resume_reading()
        self._alarms.set(self.timeout_keep_alive, self.timeout_keep_alive_handler)
        return None

    def _unset_keepalive_if_required(self) -> None:
        self._alarms.clear(self.timeout_keep_alive_handler)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._unset_keepalive_if_required()
        self._request.end()
        self._wire.answer.end()
        self._wire.lose()


class _Joining:
    """A transport that holds back a response's head, and writes it together with the body."""

    def __init__(self, transport: asyncio.Transport, wire: Wire) -> None:
        self.is_closing = transport.is_closing
        self._transport, self._wire, self._head = transport, wire, b""

    def write(self, data: bytes) -> None:
        if self._wire.body_follows:
            self._wire.body_follows, self._head = False, data
        else:
            data, self._head = self._head + data, b""
            self._transport.write(data)

    def close(self) -> None:
        self._transport.close()
