"""The caller's side of one HTTP request: its body, its answer, and its hanging up."""

import asyncio
from typing import Any, Self

from mcp_types import INVALID_REQUEST
from starlette.types import Receive, Send

from gateway.protocol import sse
from gateway.protocol.headers import RawHeaders
from gateway.protocol.messages import Rejected
from gateway.proxy.connections import Wire

JSON = b"application/json"
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class HungUp(Exception):
    pass


class Caller:
    def __init__(self, receive: Receive, send: Send, wire: Wire) -> None:
        self._wire = wire
        self.gone = False
        self.streaming = False
        self.answered = False
        self._receive = receive
        self._send = send
        self._dismissed = False
        self._deadline: float | None = None
        self._patience: asyncio.Timeout | None = None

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
        self.gone = not self.answered
        self._lose_patience()

    def dismiss(self) -> None:
        """Makes every wait time out now, because the gateway is stopping."""
        self._dismissed = True
        self._lose_patience()

    def _lose_patience(self) -> None:
        if self._patience and not self._patience.expired() and not self.answered:
            self._patience.reschedule(0)

    def waiting(self, deadline: float | None) -> Self:
        """Interrupts an `async with` with HungUp, or with TimeoutError at `deadline` on the event loop's clock."""
        self._deadline = deadline
        return self

    async def __aenter__(self) -> None:
        self._patience = await asyncio.Timeout(0 if self.gone or self._dismissed else self._deadline).__aenter__()

    async def __aexit__(self, *raised: Any) -> None:
        patience, self._patience = self._patience, None
        try:
            await patience.__aexit__(*raised) if patience else None
        except TimeoutError:
            if self.gone:
                raise HungUp from None
            raise
        if self.gone and isinstance(raised[1], TimeoutError):
            raise HungUp from None

    def wait_forever(self) -> None:
        """Drops the deadline of the enclosing `waiting`."""
        if self._patience and not (self._patience.expired() or self.gone or self._dismissed):
            self._patience.reschedule(None)

    async def respond(self, status: int, headers: RawHeaders, body: bytes, media_type: bytes = JSON) -> None:
        headers = [header for header in headers if header[0] != b"content-type"]
        if body:
            headers.append((b"content-type", media_type))
        if status not in (204, 304):
            headers.append((b"content-length", b"%d" % len(body)))
        self.answered = True
        # No body is written for a HEAD, so its head must not wait. The endpoint never answers a HEAD with 200.
        self._wire.body_follows = status == 200
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        await self._send({"type": "http.response.body", "body": body})

    async def open_stream(self, headers: RawHeaders | None = None) -> None:
        if not self.streaming:
            self.streaming = True
            await self._send({"type": "http.response.start", "status": 200, "headers": headers or _STREAM_HEADERS})

    async def emit(self, data: bytes) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def answer(self, message: bytes, status: int = 200, headers: RawHeaders | None = None) -> None:
        """Gives the last message: as the end of the stream if one is open, else as JSON."""
        if self.streaming:
            await self.end_stream(sse.Event(message, b"message").encode())
        else:
            await self.respond(status, headers or [], message)

    async def end_stream(self, last: bytes = b"") -> None:
        if self.streaming and not self.answered:
            self.answered = True
            await self._send({"type": "http.response.body", "body": last})
