"""One MCP server, spoken to in Streamable HTTP whatever its transport is. No write is ever sent twice."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Mapping
from contextlib import AbstractAsyncContextManager

from msgspec.structs import replace

from gateway.config.config import HttpServer, UpstreamConfig
from gateway.protocol import jsonvalue, messages, sse
from gateway.protocol.excerpts import Excerpt
from gateway.protocol.headers import PLACE, SESSION, WINDOW, RawHeaders, media_type, to_caller
from gateway.protocol.jsonvalue import Json, JsonObject
from gateway.protocol.messages import Received
from gateway.upstreams.oauth.store import SignInStore
from gateway.upstreams.retry_after import seconds_to_wait
from gateway.upstreams.stdio import StdioTransport
from gateway.upstreams.transport import MaybeSent, Response, SessionGone, TooLarge, Transport
from gateway.upstreams.windows import WindowTransports

# How long a stream may stay open after its answer and still leave a connection that can be used again.
_LINGER_SECONDS = 0.1
_SLICE_BYTES = 16 * 1024
_JSON = (b"content-type", b"application/json")
"""Most replies have exactly this header, and so need no parsing to show that they are not streams."""


def _is_event_stream(headers: RawHeaders) -> bool:
    content_type = b", ".join([value for name, value in headers if name == b"content-type"])
    return media_type(content_type.decode("latin-1")) == "text/event-stream"


class Reply:
    """An upstream's HTTP response. Reading it raises MaybeSent."""

    def __init__(self, response: Response, largest: int) -> None:
        # The official clients read a body under any success, and some frameworks answer each POST with 201.
        self.status = 200 if response.status in (201, 203) else response.status
        self.headers = to_caller(response.headers)
        """The headers that may go on to the caller."""
        self.is_stream = self.status == 200 and _JSON not in self.headers and _is_event_stream(self.headers)
        self._response = response
        self._largest = largest

    @property
    def challenges(self) -> list[bytes]:
        """The WWW-Authenticate headers, which never go on to the caller."""
        return [value for name, value in self._response.headers if name == b"www-authenticate"]

    @property
    def retry_after(self) -> int | None:
        return seconds_to_wait(dict(self._response.headers).get(b"retry-after", b"").decode("latin-1"))

    async def read(self) -> bytes:
        """The whole body. A large one is parsed here in slices, with forged gateway fields removed."""
        body = bytearray()
        while chunk := await self._response.chunk():
            if isinstance(chunk, jsonvalue.JsonDocument) and not body and len(chunk) <= self._largest:
                # A stdio server's answer, which has been read already.
                return chunk
            body += chunk
            if len(body) > self._largest:
                raise TooLarge(await self._skip_rest(await _excerpt_of(body)))
        return await messages.scan_answer(body) if jsonvalue.needs_scan(body) else _out_of_array(bytes(body))

    async def _skip_rest(self, excerpt: Excerpt) -> Excerpt:
        while chunk := await self._response.chunk():
            excerpt.add(chunk)
            if excerpt.endless:
                break
        return excerpt

    async def events(self) -> AsyncIterator[tuple[sse.Event, Received | None]]:
        """Each event of a stream, and its message if it has one, with forged gateway fields removed from both."""
        parser = sse.Parser(self._largest)
        while chunk := await self._response.chunk():
            for start in range(0, len(chunk), _SLICE_BYTES):
                if start:
                    await asyncio.sleep(0)
                try:
                    events = parser.feed(chunk[start : start + _SLICE_BYTES])
                except sse.EventTooLarge as error:
                    raise TooLarge(error.excerpt) from None
                for event in events:
                    if not (event.is_message and event.data):
                        yield event, None
                    elif len(event.data) > _SLICE_BYTES or not event.data.startswith(b"{"):
                        async for pair in _messages_in(event, event.data):
                            yield pair
                    else:
                        received = messages.receive(event.data)
                        yield replace(event, data=received.raw if received else b""), received

    async def answer_to(self, request_id: Json) -> Received | None:
        """The answer to one request, or None. Every other message in the reply is skipped."""
        if not self.is_stream:
            received = messages.receive(await self.read())
            return received if received and received.answers(request_id) else None
        async for _, received in self.events():
            if received and received.answers(request_id):
                await self.drain()
                return received
        return None

    async def drain(self) -> None:
        """Briefly reads to the end of the body, so that the connection can be used again."""
        with contextlib.suppress(TimeoutError, MaybeSent):
            async with asyncio.timeout(_LINGER_SECONDS):
                while await self._response.chunk():
                    pass


def _out_of_array(body: bytes) -> bytes:
    """The TypeScript client takes an answer that comes in an array, as 2025-03-26 allowed."""
    if not body.lstrip().startswith(b"["):
        return body
    responses = [it.raw for it in map(messages.receive, messages.split_batch(body)) if it and it.is_response]
    return responses[0] if len(responses) == 1 else body


async def _messages_in(event: sse.Event, data: bytes) -> AsyncIterator[tuple[sse.Event, Received | None]]:
    """An event for each message. Only the last has the id: a caller that resumes from it must have had them all."""
    last = None
    async for received in messages.receive_each(data):
        if last:
            yield sse.Event(last.raw, event.name), last
        last = received
    yield replace(event, data=last.raw if last else b""), last


async def _excerpt_of(body: bytearray) -> Excerpt:
    excerpt = Excerpt(b"")
    while body:
        excerpt.add(bytes(body[: 16 * _SLICE_BYTES]))
        del body[: 16 * _SLICE_BYTES]
        await asyncio.sleep(0)
    return excerpt


class _OpenReply:
    """Gives the reply and closes it afterwards. Every call comes here, and `asynccontextmanager` costs more."""

    def __init__(self, sending: Awaitable[Response], largest: int) -> None:
        self._sending, self._largest = sending, largest

    async def __aenter__(self) -> Reply:
        self._response = await self._sending
        return Reply(self._response, self._largest)

    async def __aexit__(self, *_: object) -> None:
        self._response.close()


class Upstream:
    def __init__(
        self, config: UpstreamConfig, largest_answer: int, sign_ins: SignInStore | None = None, secret: bytes = b""
    ) -> None:
        """`secret` is one that all replicas have."""
        self.config = config
        self.name = config.name
        self.largest_answer = largest_answer
        self.sign_ins = sign_ins
        self._secret = secret
        self._transport = (
            self.transport_to(config.server)
            if isinstance(config.server, HttpServer)
            else StdioTransport(config.name, config.server, largest_answer, config.timeout, lambda: self.config)
        )
        self.windows = WindowTransports()

    def transport_to(self, server: HttpServer) -> Transport:
        """A new transport to this upstream at a URL, which a client of `onceward connect` may give."""
        # A gateway with only stdio servers starts faster without aiohttp.
        from gateway.upstreams.http.transport import HttpTransport

        return HttpTransport(
            server, self.config.timeout, self.name, self.largest_answer, self._account_in, self.sign_ins, self._secret
        )

    def send(
        self, principal: str, method: str, headers: Mapping[str, str], body: bytes = b"", *, is_read: bool = False
    ) -> AbstractAsyncContextManager[Reply]:
        """For an `async with`. Raises NotSent or MaybeSent. A tools/call is taken for a write unless `is_read`."""
        transport = self._transport
        if WINDOW in headers or PLACE in headers:
            transport, headers = self.windows.route(headers)
        return _OpenReply(transport.send(principal, method, headers, body, is_read=is_read), self.largest_answer)

    async def ask(self, principal: str, headers: Mapping[str, str], request: JsonObject) -> Received:
        """The answer to a request of the gateway's own, which is never a write. Raises NotSent or MaybeSent."""
        async with self.send(principal, "POST", headers, jsonvalue.encode(request), is_read=True) as reply:
            if answer := await reply.answer_to(request["id"]):
                return answer
        if reply.status == 404 and SESSION in headers:
            raise SessionGone("it does not know this MCP session")
        raise MaybeSent(f"the server gave no answer to {request['method']} (HTTP {reply.status})")

    async def close(self) -> None:
        await asyncio.gather(self._transport.aclose(), self.windows.close())

    def _account_in(self, headers: Mapping[str, str]) -> dict[str, str]:
        """The headers that may pick the account. A forwarded key is not one of them, and is for its write alone."""
        keys = {rule.forward_key.header for rule in self.config.policy.all_variants if rule.forward_key}
        picking = self.config.caller_headers.of(headers).for_probes
        return {name: value for name, value in picking.items() if name not in keys}
