"""Turns a child's messages into Streamable HTTP responses."""

import asyncio
from collections import deque
from collections.abc import Callable

from gateway.protocol import jsonvalue, messages, sse
from gateway.protocol.constants import INVALID_REQUEST
from gateway.protocol.headers import RawHeaders
from gateway.protocol.jsonvalue import Json
from gateway.upstreams.transport import MaybeSent, Response

MAX_MESSAGES = 4096
MAX_BYTES = 4 << 20


class MessageQueue:
    """The messages on their way from a child to one HTTP response.

    When full, it refuses messages. Making the child wait instead would let one slow reader stall every other.
    """

    def __init__(self) -> None:
        self._messages: deque[bytes] = deque()
        self._size = 0
        self._reader: asyncio.Future[None] | None = None
        self._closed = False
        self._failure: MaybeSent | None = None
        self.answer: bytes | None = None

    @property
    def has_messages(self) -> bool:
        return bool(self._messages)

    def offer(self, message: bytes) -> bool:
        if len(self._messages) >= MAX_MESSAGES or self._size >= MAX_BYTES:
            return False
        self._messages.append(message)
        self._size += len(message)
        self._wake()
        return True

    def move_to(self, other: "MessageQueue") -> None:
        while self._messages and other.offer(self._messages[0]):
            self._size -= len(self._messages.popleft())

    def close(self, ending: bytes | MaybeSent | None = None) -> None:
        """There is always room for the answer, or for why none will come."""
        if isinstance(ending, bytes):
            self.answer = ending
        else:
            self._failure = ending
        self._closed = True
        self._wake()

    def _wake(self) -> None:
        if self._reader and not self._reader.done():
            self._reader.set_result(None)

    async def wait(self) -> None:
        """Waits until there is a message or the queue is closed. Only one task may wait. Raises MaybeSent."""
        while not (self._messages or self._closed):
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        if self._failure and not self._messages:
            raise self._failure

    async def take(self) -> bytes | None:
        """The next message ahead of the answer, or None after the last. Raises MaybeSent."""
        await self.wait()
        if not self._messages:
            return None
        self._size -= len(self._messages[0])
        return self._messages.popleft()


def empty(status: int) -> Response:
    return _CompleteResponse(status, [], b"")


def json_body(body: bytes, status: int = 200) -> Response:
    return _CompleteResponse(status, [(b"content-type", b"application/json")], body)


def error(status: int, code: int, text: str, request_id: Json = None) -> Response:
    return json_body(jsonvalue.encode(messages.error_response(request_id, code, text)), status)


def no_such_session() -> Response:
    return error(404, INVALID_REQUEST, "Session not found: send initialize to start a new one")


class _CompleteResponse:
    def __init__(self, status: int, headers: RawHeaders, body: bytes) -> None:
        self.status, self.headers, self._body = status, headers, body

    async def chunk(self) -> bytes:
        body, self._body = self._body, b""
        return body

    def close(self) -> None:
        self._body = b""


class EventStream:
    def __init__(self, queue: MessageQueue, on_close: Callable[[], None], keep_alive: float | None = None) -> None:
        """`keep_alive`: after so many seconds of silence it sends a comment."""
        self._keep_alive = keep_alive
        self.status = 200
        self.headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
        self._queue, self._on_close, self._ended = queue, on_close, False

    async def chunk(self) -> bytes:
        try:
            async with asyncio.timeout(self._keep_alive):
                message = None if self._ended else await self._queue.take()
        except TimeoutError:
            return sse.Event(comment=b"").encode()
        if message is None and not self._ended:
            message, self._ended = self._queue.answer, True
        return b"" if message is None else sse.Event(message).encode()

    def close(self) -> None:
        self._on_close()
