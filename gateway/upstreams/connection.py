"""One HTTP/1.1 connection to an upstream. llhttp parses what comes back, and no request is ever sent again."""

import asyncio
import contextlib
import ssl
from collections.abc import Callable
from typing import cast

import httptools

from gateway.protocol.headers import RawHeaders
from gateway.upstreams.failures import MaybeSent

_MOST_UNREAD = 256 * 1024
_MOST_FRAMING = 512 * 1024
"""Of headers, trailers or chunk extensions in a row, which the parser would otherwise gather without end."""


class Incoming:
    """A response, as far as it has come."""

    __slots__ = ("_chunks", "_failure", "_unread", "_waking", "_wire", "headers", "status")

    def __init__(self, wire: asyncio.Transport) -> None:
        self.status = 0
        self.headers: RawHeaders = []
        self._wire: asyncio.Transport | None = wire
        """None once it has ended, when the connection may be serving another request."""
        self._chunks: list[bytes] = []
        self._unread = 0
        self._failure: str | None = None
        self._waking: asyncio.Future[None] | None = None

    async def chunk(self) -> bytes:
        while self._wire and not self._chunks:
            await self.changed()
        if not self._chunks and self._failure:
            raise MaybeSent(self._failure)
        if self._wire and self._unread > _MOST_UNREAD:
            self._wire.resume_reading()
        data, self._chunks, self._unread = b"".join(self._chunks), [], 0
        return data

    def close(self) -> None:
        if self._wire:
            self._wire.abort()

    def changed(self) -> asyncio.Future[None]:
        self._waking = asyncio.get_running_loop().create_future()
        return self._waking

    def begin(self, status: int) -> None:
        self.status = status
        self._wake()

    def add(self, data: bytes) -> None:
        self._chunks.append(data)
        self._unread += len(data)
        if self._wire and self._unread - len(data) <= _MOST_UNREAD < self._unread:
            self._wire.pause_reading()
        self._wake()

    def end(self, failure: str | None = None) -> None:
        if self._wire and self._unread > _MOST_UNREAD and not self._wire.is_closing():
            self._wire.resume_reading()
        self._wire, self._failure = None, failure
        self._wake()

    def _wake(self) -> None:
        if self._waking and not self._waking.done():
            self._waking.set_result(None)


class Connection(asyncio.Protocol):
    """The `on_` methods are the parser's callbacks."""

    def __init__(self, on_idle: Callable[["Connection"], None], on_lost: Callable[["Connection"], None]) -> None:
        self._on_idle, self._on_lost = on_idle, on_lost
        self._parser = httptools.HttpResponseParser(self)
        # Harmless slips of real servers.
        self._parser.set_dangerous_leniencies(lenient_optional_cr_before_lf=True, lenient_spaces_after_chunk_size=True)
        self._response: Incoming | None = None
        self._reusable = False
        self._framing = 0

    @property
    def open(self) -> bool:
        return not (self._wire.is_closing() or self._tcp.is_closing())

    async def secure(self, trust: ssl.SSLContext, host: str) -> None:
        """TLS goes on top, so that reading can be paused beneath it. Paused above, uvloop drops an answer's end."""
        wire = await asyncio.get_running_loop().start_tls(self._tcp, self, trust, server_hostname=host)
        if wire is None:
            raise ConnectionResetError
        self._wire = wire

    async def request(self, data: bytes) -> Incoming:
        """For a connection that is open and idle. Returns with the response's head. Raises MaybeSent."""
        response = self._response = Incoming(self._tcp)
        self._wire.write(data)
        try:
            await response.changed()
        except BaseException:
            response.close()
            raise
        if not response.status:
            raise MaybeSent("the connection broke before the server answered")
        return response

    def close(self) -> None:
        self._tcp.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._wire = self._tcp = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._framing += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            return self._break()
        if self._response:
            return self._break() if self._framing > _MOST_FRAMING else None
        # A server may answer before it has read the whole request, and would take the rest for the next one.
        unsent = self._wire.get_write_buffer_size() or self._tcp.get_write_buffer_size()
        reusable, self._reusable = self._reusable and not unsent, False
        return self._on_idle(self) if reusable else self.close()

    def connection_lost(self, error: Exception | None) -> None:
        self._on_lost(self)
        if self._response and self._response.status and error is None and _ends_with_connection(self._response.headers):
            self.on_message_complete()
        self._break()
        # It holds this connection's methods, and the cycle would wait for a full collection.
        with contextlib.suppress(AttributeError):
            del self._parser

    def _break(self) -> None:
        response, self._response = self._response, None
        self.close()
        if response:
            response.end("the connection broke in the middle of the server's answer")

    def on_message_begin(self) -> None:
        if self._response is None:
            raise httptools.HttpParserError("a response that nothing asked for")

    def on_header(self, name: bytes, value: bytes) -> None:
        # With a status, it is a trailer.
        if self._response and not self._response.status:
            self._response.headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        if self._response and (status := self._parser.get_status_code()) >= 200:
            self._response.begin(status)

    def on_body(self, data: bytes) -> None:
        if self._response:
            self._framing = 0
            self._response.add(data)

    def on_message_complete(self) -> None:
        response = self._response
        if response and not response.status:
            # An interim response, such as 100 or 103.
            response.headers.clear()
        elif response:
            # One that turns a request away may have stopped reading, with the rest of it in the kernel's buffers.
            self._reusable = response.status < 400 and self._parser.should_keep_alive()
            self._response, self._framing = None, 0
            response.end()


def _ends_with_connection(headers: RawHeaders) -> bool:
    return not any(name in (b"content-length", b"transfer-encoding") for name, _ in headers)
