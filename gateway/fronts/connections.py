"""What ASGI cannot do with a caller's connection: see every hang-up, and cut off a caller that has stalled."""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Generator
from typing import Any, cast

import h11
from starlette.types import Scope
from uvicorn.protocols.http.h11_impl import H11Protocol

from gateway.telemetry import logs

IDLE_SECONDS = 75
"""Longer than clients keep an idle connection, so that it is never the gateway that closes one just as it is reused."""
STALL_SECONDS = 30.0
STALL_SECONDS_WHEN_FULL = 2.0
MAX_HELD_BYTES = 128 * 1024 * 1024
"""Once unfinished requests and answers hold more than this together, the large ones get the shorter time."""
CHECK_SECONDS = 0.5

_PROGRESS_BYTES = 32 * 1024
"""Moving fewer than this is no progress, or a byte now and then would keep a connection for ever."""
_MAX_PIPELINED_BYTES = 64 * 1024
_MAX_UNSENT_IN_KERNEL = 128 * 1024
_STATE_KEY = "onceward.wire"

# What a connection may be waiting for, in the words of the log.
_READER, _SENDER, _NEXT_REQUEST = "did not read its answer", "did not finish its request", "sent no request"


class Wire:
    """What a request needs of its connection beyond ASGI."""

    def __init__(self) -> None:
        self.on_hangup: set[Callable[[], None]] = set()
        """A hang-up that came before its listener shows when the request's body is read."""
        self.body_follows = False
        self.transport: asyncio.Transport
        self.answer_bytes = 0

    def abort(self) -> None:
        self.transport.abort()

    @contextlib.contextmanager
    def sending(self, size: int) -> Generator[None]:
        """Around the sending of a large answer."""
        self.answer_bytes = size
        try:
            yield
        finally:
            self.answer_bytes = 0

    def lose(self) -> None:
        while self.on_hangup:
            self.on_hangup.pop()()


def wire_of(scope: Scope) -> Wire:
    return cast(Wire, scope["state"][_STATE_KEY])


class Connection(asyncio.Protocol):
    """Passes a socket's events on to uvicorn, and keeps count of the caller's progress.

    It uses uvicorn's h11 protocol. The httptools one drops the body of a request that offers an upgrade, and gives a
    write's answer up for a 400 when a stray byte follows the write.
    """

    def __init__(self, open_connections: set["Connection"], *, app_state: dict[str, Any], **options: Any) -> None:
        self.wire = Wire()
        self.waiting_for: str | None = None
        self.stalled_seconds = 0.0
        self._open_connections = open_connections
        self._http = H11Protocol(app_state=app_state | {_STATE_KEY: self.wire}, **options)
        self._writing_paused = False
        self._request_bytes = self._moved_bytes = self._buffered_bytes = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.wire.transport = cast(asyncio.Transport, transport)
        self._open_connections.add(self)
        self._http.connection_made(self.wire.transport)
        # The kernel would take megabytes of an answer that nobody reads, and the answer would count as heard.
        with contextlib.suppress(OSError):
            tcp = transport.get_extra_info("socket")
            tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _MAX_UNSENT_IN_KERNEL)

    def data_received(self, data: bytes) -> None:
        parser = self._http.conn
        if parser.their_state is h11.MUST_CLOSE:
            # After the last request, uvicorn would answer any byte with a 400 in place of that request's answer.
            return
        self._http.data_received(data)
        if parser.their_state in (h11.IDLE, h11.SEND_BODY):
            self._request_bytes += len(data)
            self._moved_bytes += len(data)
            return
        self._request_bytes = 0
        if not self._writing_paused:
            self._note_progress()
        # uvicorn stops reading at a large body and at a pipelined request, and so would not see the caller hang up.
        if len(parser.trailing_data[0]) <= _MAX_PIPELINED_BYTES:
            self.wire.transport.resume_reading()
        else:
            self.wire.transport.pause_reading()

    def pause_writing(self) -> None:
        self._writing_paused = True
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._writing_paused = False
        self._note_progress()
        self._http.resume_writing()

    def connection_lost(self, error: Exception | None) -> None:
        self._open_connections.discard(self)
        self._http.connection_lost(error)
        self.wire.lose()

    @property
    def held_bytes(self) -> int:
        """The memory that cutting the caller off would free."""
        return max(self.wire.answer_bytes, self._buffered_bytes) if self.waiting_for == _READER else self._request_bytes

    def check_progress(self) -> None:
        """Checks are counted, not seconds, so that a pause of the gateway's own is not held against the caller."""
        parser, before = self._http.conn, (self.waiting_for, self._buffered_bytes)
        self._buffered_bytes = self.wire.transport.get_write_buffer_size() if self._writing_paused else 0
        self._moved_bytes += max(before[1] - self._buffered_bytes, 0)
        if self._writing_paused:
            self.waiting_for = _READER
        elif parser.their_state is h11.IDLE and not parser.trailing_data[0]:
            self.waiting_for, self._request_bytes = _NEXT_REQUEST, 0
        else:
            self.waiting_for = _SENDER if parser.their_state in (h11.IDLE, h11.SEND_BODY) else None
        if self.waiting_for != before[0] or self._moved_bytes >= _PROGRESS_BYTES:
            self._note_progress()
        else:
            self.stalled_seconds += CHECK_SECONDS

    def _note_progress(self) -> None:
        self.stalled_seconds, self._moved_bytes = 0, 0


async def close_stalled(open_connections: set[Connection]) -> None:
    """Runs until cancelled. uvicorn has no timeout for a request, for an answer, or for a connection's first byte."""
    while True:
        await asyncio.sleep(CHECK_SECONDS)
        with logs.surviving("connection_check_failed"):
            _check_all(open_connections)


def _check_all(open_connections: set[Connection]) -> None:
    for connection in open_connections:
        connection.check_progress()
    total = sum(connection.held_bytes for connection in open_connections)
    for connection in list(open_connections):
        waiting_for, seconds, held = connection.waiting_for, connection.stalled_seconds, connection.held_bytes
        limit = STALL_SECONDS_WHEN_FULL if total > MAX_HELD_BYTES and held > _PROGRESS_BYTES else STALL_SECONDS
        if waiting_for == _NEXT_REQUEST and seconds >= IDLE_SECONDS:
            connection.wire.abort()
        elif waiting_for in (_READER, _SENDER) and seconds >= limit:
            logs.warning("caller_too_slow", cause=f"it {waiting_for} for {seconds:g} s", bytes=held)
            connection.wire.abort()
            total -= held
