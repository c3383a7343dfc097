"""One MCP server, spoken to in Streamable HTTP. Requests to a URL go through aiohttp, and none is ever sent twice."""

import asyncio
import contextlib
import email.utils
import functools
import re
import ssl
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from pathlib import Path
from typing import Any, cast

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.connector import Connection
from aiohttp.http import HttpProcessingError
from msgspec.structs import replace
from yarl import URL

from gateway.config.config import HttpServer, UpstreamConfig
from gateway.protocol import jsonvalue, messages, sse
from gateway.protocol.excerpts import Excerpt
from gateway.protocol.headers import SESSION, media_type, to_caller
from gateway.protocol.jsonvalue import Json, JsonObject
from gateway.protocol.messages import Received
from gateway.upstreams.oauth import Tokens
from gateway.upstreams.stdio import StdioTransport
from gateway.upstreams.transport import MaybeSent, NotSent, Response, SessionGone, TooLarge, Transport

# How long a stream may stay open after its answer and still leave a connection that can be used again.
_LINGER_SECONDS = 0.1
_SLICE_BYTES = 16 * 1024


class Reply:
    """An upstream's HTTP response. Reading it raises MaybeSent."""

    def __init__(self, response: Response, largest: int) -> None:
        self.status = response.status
        self.headers = to_caller(response.headers)
        """The headers that may go on to the caller."""
        content_type = b", ".join([value for name, value in self.headers if name == b"content-type"])
        self.is_stream = self.status == 200 and media_type(content_type.decode("latin-1")) == "text/event-stream"
        self._response = response
        self._largest = largest

    @property
    def challenges(self) -> list[bytes]:
        """The WWW-Authenticate headers, which never go on to the caller."""
        return [value for name, value in self._response.headers if name == b"www-authenticate"]

    @property
    def retry_after(self) -> int | None:
        value = dict(self._response.headers).get(b"retry-after", b"").decode("latin-1")
        try:
            moment = (
                time.time() + int(value) if value.isdigit() else email.utils.parsedate_to_datetime(value).timestamp()
            )
        except (ValueError, OverflowError):
            return None
        return max(0, round(moment - time.time()))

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
        return await messages.scan_answer(body) if jsonvalue.needs_scan(body) else bytes(body)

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


def _transport_for(current: Callable[[], UpstreamConfig], largest_answer: int) -> Transport:
    config = current()
    if isinstance(config.server, HttpServer):
        return HttpTransport(config.server, config.timeout)
    return StdioTransport(config.name, config.server, largest_answer, config.timeout, current)


class Upstream:
    def __init__(self, config: UpstreamConfig, largest_answer: int) -> None:
        self.config = config
        self.name = config.name
        self.largest_answer = largest_answer
        self._transport = _transport_for(lambda: self.config, largest_answer)

    @contextlib.asynccontextmanager
    async def send(
        self, principal: str, method: str, headers: Mapping[str, str], body: bytes = b""
    ) -> AsyncGenerator[Reply]:
        """Entering the block raises NotSent or MaybeSent."""
        with contextlib.closing(await self._transport.send(principal, method, headers, body)) as response:
            yield Reply(response, self.largest_answer)

    async def ask(self, principal: str, headers: Mapping[str, str], request: JsonObject) -> Received:
        """The answer to a request of the gateway's own. Raises NotSent or MaybeSent."""
        async with self.send(principal, "POST", headers, jsonvalue.encode(request)) as reply:
            if answer := await reply.answer_to(request["id"]):
                return answer
        if reply.status == 404 and SESSION in headers:
            raise SessionGone("it does not know this MCP session")
        raise MaybeSent(f"the server gave no answer to {request['method']} (HTTP {reply.status})")

    async def close(self) -> None:
        await self._transport.aclose()


_CONNECT_SECONDS = 10
_TOKEN_SECONDS = 10
_CLOSE_SECONDS = 0.2
_CHUNK_BYTES = 256 * 1024
_MAX_HEAD_BYTES = 512 * 1024
_FORBIDDEN_IN_HEADER = re.compile(r"[\x00-\x08\x0a-\x1f\x7f\ud800-\udfff]")
_BROKE_BEFORE_ANSWER = "the connection broke before the server answered"


class HttpTransport:
    def __init__(self, server: HttpServer, timeout: int) -> None:
        self._server = server
        self._url = URL(server.url).with_user(None)
        # Connecting must time out first, and by itself: only that timeout proves that nothing was sent.
        self._timeout = aiohttp.ClientTimeout(total=None, connect=min(_CONNECT_SECONDS, timeout / 2000))
        # Getting a token and then connecting must both fit in a write's timeout.
        self._tokens = Tokens(server.oauth, min(_TOKEN_SECONDS, timeout / 4000)) if server.oauth else None
        self._session: aiohttp.ClientSession | None = None
        self._closed = False

    async def send(self, principal: str, method: str, headers: Mapping[str, str], body: bytes) -> "HttpResponse":
        headers = {**headers, **self._server.headers}
        # Whatever the headers hold, the server must find one request, which ends where the body does.
        headers.pop("transfer-encoding", None)
        headers.pop("content-length", None)
        if _FORBIDDEN_IN_HEADER.search("".join([*headers, *headers.values()])):
            raise NotSent("a header for it holds a line break or a NUL, or another control character")
        token = await self._tokens.get(self._token_trust) if self._tokens else None
        if token:
            headers["authorization"] = token.authorization
        if self._closed:
            raise NotSent("no connection could be made to it")
        self._session = self._session or self._new_session()
        try:
            response = await self._session.request(
                method, self._url, headers=headers, data=body or None, allow_redirects=False
            )
        except aiohttp.ClientError:
            raise MaybeSent(_BROKE_BEFORE_ANSWER) from None
        if self._tokens and token and response.status == 401:
            # Only the next request gets a new token. Whether this one may go again is for the ledger to say.
            self._tokens.drop(token)
        return HttpResponse(response)

    def _new_session(self) -> aiohttp.ClientSession:
        """Raises NotSent, so that a bad CA file is read again for the next request."""
        ca, secure = self._server.ca, self._url.scheme == "https"
        trust = (_ca_trust(ca, system_too=False) if ca else system_trust()) if secure else True
        return aiohttp.ClientSession(
            connector=_Connector(ssl=trust, limit=0, keepalive_timeout=self._server.idle_timeout / 1000),
            response_class=_GuardedResponse,
            timeout=self._timeout,
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("accept", "accept-encoding", "content-type", "user-agent"),
            max_field_size=_MAX_HEAD_BYTES,
        )

    @functools.cached_property
    def _token_trust(self) -> ssl.SSLContext:
        """A private server often takes the tokens of a public issuer."""
        return _ca_trust(self._server.ca, system_too=True) if self._server.ca else system_trust()

    async def aclose(self) -> None:
        self._closed = True
        if self._tokens:
            await self._tokens.close()
        if self._session:
            # It closes every socket at once, and then waits, also for responses that are still being read.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._session.close(), _CLOSE_SECONDS)


class HttpResponse:
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self.status = response.status
        self.headers = [(name.lower(), value.rstrip(b" \t")) for name, value in response.raw_headers]
        self._response = cast(_GuardedResponse, response)

    async def chunk(self) -> bytes:
        content = self._response.content
        try:
            chunk = content.read_nowait(_CHUNK_BYTES)
            if not chunk and not content.is_eof():
                self._response.reader_caught_up()
                chunk = await content.read(_CHUNK_BYTES)
                self._response.reader_is_behind = True
        except (aiohttp.ClientError, HttpProcessingError, RuntimeError):
            raise MaybeSent("the connection broke in the middle of the server's answer") from None
        if len(chunk) == _CHUNK_BYTES:
            # One small packet may inflate to many chunks, and reading those never waits.
            await asyncio.sleep(0)
        return chunk

    def close(self) -> None:
        self._response.reader_caught_up()
        self._response.close()


class _Connector(aiohttp.TCPConnector):
    async def connect(self, *args: Any, **kwargs: Any) -> Connection:
        """Raises NotSent: this is the only step of a request that comes before its first byte."""
        try:
            return await super().connect(*args, **kwargs)
        except TimeoutError:
            raise NotSent("connecting to it timed out") from None
        except aiohttp.ClientConnectorCertificateError:
            raise NotSent("no TLS connection could be made to it, as its certificate is not trusted") from None
        except aiohttp.ClientSSLError:
            raise NotSent("no TLS connection could be made to it") from None
        except (aiohttp.ClientError, OSError, UnicodeError):
            raise NotSent("no connection could be made to it") from None


class _GuardedResponse(aiohttp.ClientResponse):
    reader_is_behind = False
    """Some of the body may have arrived and not been read."""
    report_loss: Callable[[], None] | None = None
    """Set if the connection was lost meanwhile. Tells aiohttp so."""

    def reader_caught_up(self) -> None:
        report_loss, self.report_loss, self.reader_is_behind = self.report_loss, None, False
        if report_loss:
            report_loss()

    async def start(self, connection: Connection) -> aiohttp.ClientResponse:
        """Waits for the response's head. Raises MaybeSent."""
        protocol, transport = connection.protocol, connection.transport
        if protocol is None or transport is None:
            raise MaybeSent(_BROKE_BEFORE_ANSWER)
        guard = transport.get_protocol()
        if not isinstance(guard, _ConnectionGuard):
            transport.set_protocol(guard := _ConnectionGuard(transport, protocol))
        guard.response, guard.head_bytes = self, 0
        try:
            await super().start(connection)
            if self.status < 200:
                raise MaybeSent(_BROKE_BEFORE_ANSWER)
        except BaseException as error:
            # A plain close would go on sending a request that has been given up.
            transport.abort()
            if isinstance(error, aiohttp.ClientError | OSError):
                # On seeing an error of its own, aiohttp would send a GET or a DELETE again.
                raise MaybeSent(_BROKE_BEFORE_ANSWER) from None
            raise
        if self.status >= 400 or transport.get_write_buffer_size():
            # The server may have stopped reading, and would take the rest of this request for the next one.
            self.content.on_eof(transport.abort)
        self.reader_is_behind = True
        return self


class _ConnectionGuard(asyncio.Protocol):
    """Stands between the socket and aiohttp, to end a connection on which aiohttp would wait for ever or be misled."""

    response: _GuardedResponse
    head_bytes: int

    def __init__(self, transport: asyncio.Transport, protocol: ResponseHandler) -> None:
        self._transport, self._protocol = transport, protocol
        if transport.get_extra_info("ssl_object"):
            # When the server closes, uvloop drops what it has read and not yet decrypted, so it must not read ahead.
            transport.set_read_buffer_limits(high=1, low=0)  # type: ignore[attr-defined]

    def data_received(self, data: bytes) -> None:
        if self.response.content is not None:
            if self.response.content.is_eof():
                # aiohttp would take what arrives on an idle connection for the next request's answer.
                return self._transport.abort()
        elif not len(self._protocol):
            # No message is waiting to be read, so all that came before was interim responses or an unfinished head.
            if self.head_bytes > _MAX_HEAD_BYTES:
                return self._transport.abort()
            self.head_bytes += len(data)
        return self._protocol.data_received(data)

    def connection_lost(self, error: Exception | None) -> None:
        if self.response.reader_is_behind and not self.response.content.is_eof():
            # Once told, aiohttp drops what has not been read, which may be the whole answer.
            self.response.report_loss = functools.partial(self.connection_lost, error)
            return
        self._protocol.connection_lost(error)
        content, failure = self.response.content, self._protocol.exception()
        if content is not None and not content.is_eof() and isinstance(failure, HttpProcessingError):
            # aiohttp closes the connection at a malformed chunk, and does not tell the body's reader.
            content.set_exception(failure)

    def pause_writing(self) -> None:
        self._protocol.pause_writing()

    def resume_writing(self) -> None:
        self._protocol.resume_writing()


@functools.cache
def system_trust() -> ssl.SSLContext:
    return ssl.create_default_context()


def _ca_trust(ca: Path, *, system_too: bool) -> ssl.SSLContext:
    """Raises NotSent, which is shown to callers and so does not give the path."""
    try:
        context = ssl.create_default_context(cafile=ca)
    except ssl.SSLError:
        raise NotSent("the file that its ca setting names holds no PEM certificate") from None
    except OSError as error:
        raise NotSent(f"the file that its ca setting names cannot be read ({error.strerror})") from None
    if system_too:
        context.load_default_certs()
    return context
