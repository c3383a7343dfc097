"""A caller's connection: uvicorn's, without the task, the timer and the second write that it would add to each call.

It also makes up for two things that uvicorn misses: some hang-ups, and the body of a request with an `Upgrade` header.
"""

import asyncio
from collections.abc import Callable
from typing import Any, cast

import httptools
from starlette.types import Scope
from uvicorn import Config
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle
from uvicorn.server import ServerState

from gateway.alarms import Alarms

_KEY = "onceward.wire"
_INVALID = "the request is not valid HTTP/1.1"


class Wire:
    """What a request needs of its connection beyond ASGI."""

    def __init__(self) -> None:
        self.on_hangup: set[Callable[[], None]] = set()
        """A hang-up that came before its listener shows when the request's body is read."""
        self.body_follows = False
        """The next write is a response's head, which can wait for the one after it."""

    def lose(self) -> None:
        while self.on_hangup:
            self.on_hangup.pop()()


def wire_of(scope: Scope) -> Wire:
    return cast(Wire, scope["state"][_KEY])


class Connection(HttpToolsProtocol):
    def __init__(
        self,
        alarms: Alarms,
        config: Config,
        server_state: ServerState,
        app_state: dict[str, Any],
        _loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        self._alarms, self._wire = alarms, Wire()
        self._serving: RequestResponseCycle | None = None
        super().__init__(config, server_state, app_state | {_KEY: self._wire}, _loop)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.transport = cast(asyncio.Transport, _Joining(transport, self._wire))

    def data_received(self, data: bytes) -> None:
        """The parser stops at the head of a request that offers another protocol. uvicorn would then serve it with
        no body, and take the body for the next request. Here it is parsed again without the offer.
        """
        self._unset_keepalive_if_required()
        while data:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as stop:
                if not self._offers_upgrade():  # A CONNECT. What follows it is not HTTP.
                    self.cycle.keep_alive = False
                    return
                data = self._head_without_offer() + data[stop.args[0] :]
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
            except httptools.HttpParserError:
                self.logger.warning(_INVALID)
                self.send_400_response(_INVALID)
                return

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
        # uvicorn tells only the latest request, which may be waiting behind this one.
        if self._serving and not self._serving.response_complete:
            self._serving.disconnected = True
            self._serving.message_event.set()
        self._unset_keepalive_if_required()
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
