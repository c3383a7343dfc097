"""The caller's side of one HTTP request: its body, its answer, and its hanging up."""

import asyncio
from collections.abc import Iterator

from mcp_types import INVALID_REQUEST
from starlette.types import Receive, Send

from gateway.fronts.connections import Wire
from gateway.pipeline.request import JSON, Body, Client, HungUp
from gateway.protocol.headers import RawHeaders
from gateway.protocol.messages import Rejected

_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
_SENT_AT_ONCE = 128 * 1024


class HttpClient(Client):
    def __init__(self, receive: Receive, send: Send, wire: Wire) -> None:
        super().__init__()
        self._wire = wire
        self._receive = receive
        self._send = send
        self._unsent = False

    async def body(self, largest: int) -> bytes:
        """Raises Rejected or HungUp."""
        chunks, size = [], 0
        while True:
            event = await self._receive()
            if event["type"] == "http.disconnect":
                raise HungUp
            chunks.append(event.get("body", b""))
            if (size := size + len(chunks[-1])) > largest:
                raise Rejected(
                    413, INVALID_REQUEST, f"the body is larger than the limit of {largest} bytes (limits.request_size)"
                )
            if not event.get("more_body"):
                return b"".join(chunks)

    def hang_up(self) -> None:
        self.gone = self._unsent or not self.answered
        self._interrupt()

    async def respond(self, status: int, headers: RawHeaders, body: Body, media_type: bytes = JSON) -> None:
        size = len(body) if isinstance(body, bytes) else sum(map(len, body))
        headers = [header for header in headers if header[0] != b"content-type"]
        if size:
            headers.append((b"content-type", media_type))
        if status not in (204, 304):
            headers.append((b"content-length", b"%d" % size))
        self.answered = True
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        await self._write(body, last=True)

    async def open_stream(self, headers: RawHeaders | None = None) -> None:
        if not self.streaming:
            self.streaming = True
            await self._send({"type": "http.response.start", "status": 200, "headers": headers or _STREAM_HEADERS})

    async def emit(self, events: Body) -> None:
        await self._write(events, last=False)

    async def end_stream(self, last: Body = b"") -> None:
        if self.streaming and not self.answered:
            self.answered = True
            await self._write(last, last=True)

    async def _write(self, body: Body, *, last: bool) -> None:
        """A large body goes out no faster than it is read. A caller that leaves before its end is `gone`."""
        texts = [body] if isinstance(body, bytes) else body
        self._unsent = True
        if (size := sum(map(len, texts))) <= _SENT_AT_ONCE:
            await self._send({"type": "http.response.body", "body": b"".join(texts), "more_body": not last})
        else:
            await self._write_large(texts, size, last=last)
        self._unsent = False

    async def _write_large(self, texts: list[bytes], size: int, *, last: bool) -> None:
        try:
            with self._wire.sending(size):
                for piece in _in_pieces(texts):
                    if self.gone:
                        return
                    size -= len(piece)
                    await self._send({"type": "http.response.body", "body": piece, "more_body": bool(size) or not last})
                    if size:
                        await asyncio.sleep(0)
        except asyncio.CancelledError:
            # Nothing can follow half a message.
            self._wire.abort()
            self.gone = True
            raise


def _in_pieces(texts: list[bytes]) -> Iterator[bytes]:
    waiting = bytearray()
    for text in texts:
        for start in range(0, len(text), _SENT_AT_ONCE):
            if len(waiting) >= _SENT_AT_ONCE:
                yield bytes(waiting)
                waiting.clear()
            waiting += text[start : start + _SENT_AT_ONCE]
    yield bytes(waiting)
