"""A caller's connection, below ASGI: how its bytes become requests, and when it is cut off for making no progress.

Only this file builds on uvicorn's protocol class, which uvicorn does not document. So pyproject.toml allows one minor
version of uvicorn, and `tests/pipeline/test_connections.py` must pass before it allows another.
"""

import asyncio
import contextlib
import socket
from collections import deque
from collections.abc import Callable
from typing import Any, cast

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from gateway.fronts.repeated_headers import RepeatedHeaders
from gateway.telemetry import logs

_MAX_HEAD_BYTES = 256 * 1024
_MAX_PIPELINED_BYTES = 64 * 1024
_SLICE_BYTES = 16 * 1024
"""The parser cannot be stopped after a request, so this bounds how many pipelined ones it makes at once."""
_INVALID = "Invalid HTTP request received."

IDLE_SECONDS = 75
"""Longer than clients keep an idle connection, so that it is never the gateway that closes one just as it is reused."""
STALL_SECONDS = 30.0
STALL_SECONDS_WHEN_FULL = 2.0
MAX_HELD_BYTES = 128 * 1024 * 1024
"""Once unfinished requests and answers hold more than this together, the large ones get the shorter time."""
CHECK_SECONDS = 0.5

_PROGRESS_BYTES = 32 * 1024
"""Moving fewer than this is no progress, or a byte now and then would keep a connection for ever."""
_MAX_UNSENT_IN_KERNEL = 128 * 1024
CONNECTION_KEY = "onceward.connection"

# What a connection may be waiting for, in the words of the log.
_READER, _SENDER, _NEXT_REQUEST = "did not read its answer", "did not finish its request", "sent no request"


class _Framing(HttpToolsProtocol):
    """uvicorn's protocol on the C parser, mended where it would lose a request or an answer, or read without bound.

    It takes a quarter of the CPU of uvicorn's h11 protocol.
    """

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
        names = [name for name, _ in self.headers]
        if b"transfer-encoding" in names and not _is_only_chunked(self.headers):
            raise httptools.HttpParserError("the parser would pass over any transfer coding but chunked")
        hosts = names.count(b"host")
        is_http_1_0 = self.parser.get_http_version() != "1.1"
        if hosts > 1 or not (hosts or is_http_1_0):
            raise httptools.HttpParserError("a request needs one Host header")
        super().on_headers_complete()
        # Trailers would be added to the request's headers, which a proxy in front has checked without them.
        self.headers, self._head_bytes = [], 0
        if is_http_1_0:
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


def _is_only_chunked(headers: list[tuple[bytes, bytes]]) -> bool:
    return [value.strip().lower() for name, value in headers if name == b"transfer-encoding"] == [b"chunked"]


def _send_unchunked(cycle: RequestResponseCycle) -> None:
    """HTTP/1.0 has no chunks: a stream ends when the connection does."""
    send = cycle.send

    async def send_as_it_is(message: Any) -> None:
        cycle.expected_content_length = len(message.get("body", b""))
        await send(message)

    cycle.chunked_encoding, cycle.send = False, send_as_it_is  # type: ignore[method-assign]


class _Output:
    """The transport as uvicorn sees it. It joins an answer's head to its body, which saves a system call."""

    def __init__(self, transport: asyncio.Transport, connection: _Framing) -> None:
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


class Connection(_Framing):
    """Adds what ASGI lacks: every hang-up, and the caller's progress."""

    def __init__(self, open_connections: set["Connection"], *, app_state: dict[str, Any], **options: Any) -> None:
        super().__init__(app_state=app_state | {CONNECTION_KEY: self}, **options)
        self.on_hangup: set[Callable[[], None]] = set()
        """A hang-up that came before its listener shows when the request's body is read."""
        self.repeated_headers = RepeatedHeaders()
        self.answer_bytes = 0
        """The size of the large answer that is being sent, if any."""
        self.waiting_for: str | None = None
        self.stalled_seconds = 0.0
        self._open_connections = open_connections
        self._request_bytes = self._moved_bytes = self._buffered_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._open_connections.add(self)
        # The kernel would take megabytes of an answer that nobody reads, and the answer would count as heard.
        with contextlib.suppress(OSError):
            tcp = transport.get_extra_info("socket")
            tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _MAX_UNSENT_IN_KERNEL)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self.in_request and not self.unanswered:
            self._request_bytes += len(data)
            self._moved_bytes += len(data)

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._request_bytes = 0
        if not self.flow.write_paused:
            self._note_progress()

    def resume_writing(self) -> None:
        self._note_progress()
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._open_connections.discard(self)
        super().connection_lost(exc)
        while self.on_hangup:
            self.on_hangup.pop()()

    @property
    def held_bytes(self) -> int:
        """The memory that cutting the caller off would free."""
        return max(self.answer_bytes, self._buffered_bytes) if self.waiting_for == _READER else self._request_bytes

    def check_progress(self) -> None:
        """Checks are counted, not seconds, so that a pause of the gateway's own is not held against the caller."""
        before = self.waiting_for, self._buffered_bytes
        self._buffered_bytes = self.transport.get_write_buffer_size() if self.flow.write_paused else 0
        self._moved_bytes += max(before[1] - self._buffered_bytes, 0)
        if self.flow.write_paused:
            self.waiting_for = _READER
        elif self.unanswered:
            self.waiting_for = None
        else:
            self.waiting_for = _SENDER if self.in_request else _NEXT_REQUEST
        if self.waiting_for != before[0] or self._moved_bytes >= _PROGRESS_BYTES:
            self._note_progress()
        else:
            self.stalled_seconds += CHECK_SECONDS

    def _note_progress(self) -> None:
        self.stalled_seconds, self._moved_bytes = 0, 0


async def close_stalled(open_connections: set[Connection]) -> None:
    """Runs until cancelled. Ends idle connections, and requests and answers that make no progress."""
    while True:
        await asyncio.sleep(CHECK_SECONDS)
        with logs.log_and_continue("connection_check_failed"):
            _check_all(open_connections)


def _check_all(open_connections: set[Connection]) -> None:
    for connection in open_connections:
        connection.check_progress()
    total = sum(connection.held_bytes for connection in open_connections)
    for connection in list(open_connections):
        waiting_for, seconds, held = connection.waiting_for, connection.stalled_seconds, connection.held_bytes
        limit = STALL_SECONDS_WHEN_FULL if total > MAX_HELD_BYTES and held > _PROGRESS_BYTES else STALL_SECONDS
        if waiting_for == _NEXT_REQUEST and seconds >= IDLE_SECONDS:
            connection.transport.abort()
        elif waiting_for in (_READER, _SENDER) and seconds >= limit:
            logs.warning("caller_too_slow", cause=f"it {waiting_for} for {seconds:g} s", bytes=held)
            connection.transport.abort()
            total -= held
