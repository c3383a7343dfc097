"""What a child says, in the form of Streamable HTTP."""

from collections.abc import Callable

from gateway.protocol import jsonvalue, messages, sse
from gateway.protocol.headers import RawHeaders
from gateway.protocol.jsonvalue import Json
from gateway.upstreams.stdio.mailbox import Mailbox
from gateway.upstreams.transport import Response


def empty(status: int) -> Response:
    return _Whole(status, [], b"")


def whole(body: bytes, status: int = 200) -> Response:
    return _Whole(status, [(b"content-type", b"application/json")], body)


def error(status: int, code: int, text: str, request_id: Json = None) -> Response:
    return whole(jsonvalue.encode(messages.error_response(request_id, code, text)), status)


class _Whole:
    def __init__(self, status: int, headers: RawHeaders, body: bytes) -> None:
        self.status, self.headers, self._body = status, headers, body

    async def chunk(self) -> bytes:
        body, self._body = self._body, b""
        return body

    def close(self) -> None:
        self._body = b""


class Stream:
    def __init__(self, mailbox: Mailbox, on_close: Callable[[], None]) -> None:
        self.status = 200
        self.headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
        self._mailbox, self._on_close, self._ended = mailbox, on_close, False

    async def chunk(self) -> bytes:
        message = None if self._ended else await self._mailbox.take()
        if message is None and not self._ended:
            message, self._ended = self._mailbox.answer, True
        return b"" if message is None else sse.Event(message).encode()

    def close(self) -> None:
        self._on_close()
