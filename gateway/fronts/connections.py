"""Where uvicorn would mistake one request on a connection for another, and so serve a body or answer the wrong one."""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Generator
from typing import Any, cast

import httptools
from starlette.types import Scope
from uvicorn import Config
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle
from uvicorn.server import ServerState

from gateway.alarms import Alarms
from gateway.fronts.slow_callers import Transfer

_INVALID = "the request is not valid HTTP/1.1"


class Framing(HttpToolsProtocol):
    _serving: RequestResponseCycle | None = None
    """uvicorn's `cycle` is the latest request, which may be waiting behind this one."""
    _spoilt = False
    """What comes from here on cannot be read as requests."""

    def data_received(self, data: bytes) -> None:
        """The parser stops at the head of a request that offers another protocol. uvicorn would then serve it with
        no body, and take the body for the next request. Here it is parsed again without the offer.
        """
        self._unset_keepalive_if_required()
        while data and not self._spoilt:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as stop:
                if not self._offers_upgrade():  # A CONNECT, which is being turned down.
                    self._spoilt, self.cycle.keep_alive = True, False
                    return
                data = self._head_without_offer() + data[stop.args[0] :]
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
            except httptools.HttpParserError:
                self.logger.warning(_INVALID)
                self._spoilt = True
                # A request that came whole may be carried out, and would take a 400 for its own answer.
                if not self._serving or self._serving.response_complete or self._serving.more_body:
                    self.send_400_response(_INVALID)

    def _offers_upgrade(self) -> bool:
        return any(name == b"upgrade" for name, _ in self.headers)

    def _should_upgrade(self) -> bool:
        """uvicorn does not serve a request for which this holds."""
        return self._offers_upgrade()

    def _head_without_offer(self) -> bytes:
        line = b"%b %b HTTP/%b\r\n" % (self.parser.get_method(), self.url, self.scope["http_version"].encode())
        return line + b"".join(b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade") + b"\r\n"

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._serving = cycle
        super()._start_asgi_task(cycle, app)

    def on_response_complete(self) -> None:
        if self._spoilt and not self.transport.is_closing():
            self.send_400_response(_INVALID)
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._serving and not self._serving.response_complete:
            self._serving.disconnected = True
            self._serving.message_event.set()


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
