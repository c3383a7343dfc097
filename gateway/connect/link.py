"""The gateway's end of one `connect`'s socket, and the pipeline's `Client` for a message that came over it."""

import asyncio
import contextlib
import json
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from gateway.connect import frames
from gateway.pipeline.request import JSON, Body, Client
from gateway.protocol import sse
from gateway.protocol.headers import SESSION, RawHeaders
from gateway.upstreams.stdio.output import LineSplitter, LongLine

_HEAD_BYTES = 4096
_MOST_UNREAD_BYTES = 1 << 20


class Link:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        # A frame counts as sent only once the kernel has it, where it outlives this process.
        writer.transport.set_write_buffer_limits(0)

    async def hello(self) -> dict[str, Any] | None:
        """The caller's first line. None if it went without one."""
        with contextlib.suppress(OSError):
            if (line := await self._reader.readline()).endswith(b"\n"):
                return dict(json.loads(line))
        return None

    async def lines(self, longest: int) -> AsyncIterator[bytes | LongLine]:
        splitter = LineSplitter(longest, _HEAD_BYTES)
        with contextlib.suppress(OSError):
            while chunk := await self._reader.read(1 << 18):
                for line in splitter.feed(chunk):
                    yield line

    def put(self, kind: bytes, *texts: bytes) -> None:
        if not self._writer.is_closing():
            # In JSON a line break can only be white space.
            self._writer.write(b"".join([kind, *texts]).replace(b"\n", b" ").replace(b"\r", b" ") + b"\n")

    async def flush(self) -> bool:
        """False if `connect` has gone."""
        with contextlib.suppress(OSError):
            await self._writer.drain()
        return not self._writer.is_closing()

    async def is_there(self) -> bool:
        """After its input has ended, only a write can tell whether `connect` has gone."""
        self.put(frames.STILL_THERE)
        return await self.flush()

    def print_line(self, line: bytes) -> None:
        """To the client's stderr, unless the client is far behind."""
        if self._writer.transport.get_write_buffer_size() < _MOST_UNREAD_BYTES:
            self.put(frames.STDERR, line)

    def end(self, why: str) -> None:
        self.put(frames.ENDED, json.dumps(why).encode())

    def close(self) -> None:
        self._writer.close()


OnMessage = Callable[["LinkClient", bytes, bool], Awaitable[None]]
"""Takes a message, and whether it is the last of its answer."""


async def _drop(client: "LinkClient", message: bytes, last: bool) -> None:
    pass


class LinkClient(Client):
    """Takes the answer to one request of Streamable HTTP, and passes on the messages in it."""

    def __init__(self, on_message: OnMessage = _drop) -> None:
        super().__init__()
        self.status: int = 200
        self.rejected = False
        """The answer is the gateway's own rejection of the request."""
        self.session: str | None = None
        self.last_event: str | None = None
        self.retry_seconds: float | None = None
        self._on_message = on_message
        self._events = sse.Parser(sys.maxsize)

    def hang_up(self) -> None:
        self.gone = True
        self._interrupt()

    async def respond(self, status: int, headers: RawHeaders, body: Body, media_type: bytes = JSON) -> None:
        self.status, self.answered = status, True
        self._note_session(headers)
        if body and media_type == JSON:
            await self._on_message(self, _joined(body), True)

    async def open_stream(self, headers: RawHeaders | None = None) -> None:
        self.streaming = True
        self._note_session(headers or [])

    async def emit(self, events: Body) -> None:
        await self._pass_on(events, last=False)

    async def end_stream(self, last: Body = b"") -> None:
        if self.streaming and not self.answered:
            self.answered = True
            await self._pass_on(last, last=True)

    async def send_message(self, message: Body, status: int = 200, headers: RawHeaders | None = None) -> None:
        await self.respond(200 if self.streaming else status, headers or [], message)

    async def _pass_on(self, events: Body, *, last: bool) -> None:
        for event in self._events.feed(_joined(events)):
            if event.id is not None:
                self.last_event = event.id.decode(errors="replace")
            if event.retry is not None:
                self.retry_seconds = event.retry / 1000
            if event.is_message and event.data:
                await self._on_message(self, event.data, last)

    def _note_session(self, headers: RawHeaders) -> None:
        if session := dict(headers).get(SESSION.encode()):
            self.session = session.decode("latin-1")


def _joined(body: Body) -> bytes:
    return body if isinstance(body, bytes) else b"".join(body)
