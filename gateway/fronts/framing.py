"""uvicorn's protocol on the C parser, mended where it would lose a request or an answer, or read without bound.

It takes a quarter of the CPU of uvicorn's h11 protocol.
"""

import asyncio
from collections import deque
from operator import countOf, itemgetter
from typing import Any, cast

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

_MAX_HEAD_BYTES = 256 * 1024
_MAX_PIPELINED_BYTES = 64 * 1024
_SLICE_BYTES = 16 * 1024
"""The parser cannot be stopped after a request, so this bounds how many pipelined ones it makes at once."""
_NAME = itemgetter(0)
_INVALID = "Invalid HTTP request received."


class Framing(HttpToolsProtocol):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.in_request = False
        """A request has begun to arrive, and not ended."""
        self.unanswered: deque[RequestResponseCycle] = deque()
        """The requests that have arrived whole, oldest first."""
        self.body_follows = False
        """The next write is an answer's head, and its body comes at once."""
        self._unparsed = bytearray()
        self._head_bytes = 0
        self._offers_upgrade = self._malformed = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.transport = cast(asyncio.Transport, _Output(transport, self))

    def connection_lost(self, exc: Exception | None) -> None:
        # uvicorn tells only the last of several pipelined requests.
        for cycle in self.unanswered:
            cycle.disconnected = True
        self._unparsed.clear()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if not self._malformed:
            self._unparsed += data
            self._parse()

    def _parse(self) -> None:
        while self._unparsed and not self.pipeline:
            piece = self._unparsed[:_SLICE_BYTES]
            del self._unparsed[:_SLICE_BYTES]
            self._head_bytes += len(piece)
            try:
                self.parser.feed_data(piece)
            except httptools.HttpParserUpgrade as upgrade:
                self._decline_upgrade(piece[upgrade.args[0] :])
            except httptools.HttpParserError:
                self._refuse()
            if self._head_bytes > _MAX_HEAD_BYTES:
                self._refuse()
        # uvicorn stops reading at a large body and at a pipelined request, and so would not see the caller hang up.
        if len(self._unparsed) > _MAX_PIPELINED_BYTES:
            self.flow.pause_reading()
        elif self.flow.read_paused and self.unanswered:
            self.flow.resume_reading()

    def _decline_upgrade(self, rest: bytearray) -> None:
        """The parser skips the body of a request that offers an upgrade, so it is given the request without the offer.

        Java's HttpClient and `curl --http2` offer h2c with a plain POST.
        """
        if not self._offers_upgrade:
            # What follows a CONNECT is meant for a tunnel.
            return self._refuse()
        start = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        kept = [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        self._unparsed[:0] = b"\r\n".join([start, *kept, b"", rest])
        self.parser, self._offers_upgrade, self._head_bytes = httptools.HttpRequestParser(self), False, 0
        return None

    def _refuse(self) -> None:
        """The requests that came before get their own answers first: a 400 would say that a write was not sent."""
        self._malformed = True
        self._unparsed.clear()
        if not (self.unanswered or self.transport.is_closing()):
            self.logger.warning(_INVALID)
            self.send_400_response(_INVALID)

    def on_message_begin(self) -> None:
        self.in_request = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade() and self.parser.get_method() != b"CONNECT":
            self._offers_upgrade = True
            return
        hosts, is_old = countOf(map(_NAME, self.headers), b"host"), self.parser.get_http_version() != "1.1"
        if hosts > 1 or not (hosts or is_old):
            raise httptools.HttpParserError("a request needs one Host header")
        super().on_headers_complete()
        # Trailers would be added to the request's headers, which a proxy in front has checked without them.
        self.headers, self._head_bytes = [], 0
        if is_old:
            _send_unchunked(self.cycle)

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self._offers_upgrade:
            return
        self.in_request = False
        if not self.cycle.response_complete:
            self.unanswered.append(self.cycle)
        super().on_message_complete()

    def on_response_complete(self) -> None:
        if self.unanswered:
            self.unanswered.popleft()
        if self._malformed:
            self._refuse()
        if self.transport.is_closing():
            return
        if self.pipeline:
            super().on_response_complete()
        elif self.flow.read_paused:
            # uvicorn would also set a timer for each answer. `close_stalled` closes idle connections without one.
            self.flow.resume_reading()
        if self._unparsed:
            self._parse()


def _send_unchunked(cycle: RequestResponseCycle) -> None:
    """HTTP/1.0 has no chunks: a stream ends when the connection does."""
    send = cycle.send

    async def send_as_it_is(message: Any) -> None:
        cycle.expected_content_length = len(message.get("body", b""))
        await send(message)

    cycle.chunked_encoding, cycle.send = False, send_as_it_is  # type: ignore[method-assign]


class _Output:
    """The transport as uvicorn sees it. It joins an answer's head to its body, which saves a system call."""

    def __init__(self, transport: asyncio.Transport, connection: Framing) -> None:
        self.is_closing = transport.is_closing
        self._transport, self._connection, self._head = transport, connection, b""

    def write(self, data: bytes) -> None:
        if self._connection.body_follows:
            self._connection.body_follows, self._head = False, data
        else:
            data, self._head = self._head + data, b""
            self._transport.write(data)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)
