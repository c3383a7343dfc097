"""Sends one HTTP request through aiohttp, exactly once, and tells a failure before its first byte from any other."""

import asyncio
import contextlib
import functools
import re
from collections.abc import Callable
from typing import Any, cast

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.connector import Connection
from aiohttp.http import HttpProcessingError
from yarl import URL

from gateway.config.config import HttpServer
from gateway.upstreams import network
from gateway.upstreams.transport import MaybeSent, NotSent

_CONNECT_SECONDS = 10
_CLOSE_SECONDS = 0.2
_CHUNK_BYTES = 256 * 1024
_MAX_HEAD_BYTES = 512 * 1024
_FORBIDDEN_IN_HEADER = re.compile(r"[\x00-\x08\x0a-\x1f\x7f\ud800-\udfff]")
_BROKE_BEFORE_ANSWER = "the connection broke before the server answered"


class Connections:
    """To one server's host."""

    def __init__(self, server: HttpServer, timeout: int) -> None:
        self._server = server
        # Connecting must time out first, and by itself: only that timeout proves that nothing was sent.
        self._timeout = aiohttp.ClientTimeout(total=None, connect=min(_CONNECT_SECONDS, timeout / 2000))
        self._sessions: dict[str, aiohttp.ClientSession] = {}
        """By scheme, since a redirect may lead from http to https, which has a proxy of its own."""
        self._closed = False

    async def request(self, method: str, url: URL, headers: dict[str, str], body: bytes) -> "HttpResponse":
        """Raises NotSent or MaybeSent. It may change `headers`."""
        # Whatever the headers hold, the server must find one request, which ends where the body does.
        headers.pop("transfer-encoding", None)
        headers.pop("content-length", None)
        if _FORBIDDEN_IN_HEADER.search("".join([*headers, *headers.values()])):
            raise NotSent("a header for it holds a line break or a NUL, or another control character")
        if not headers.get("user-agent"):
            headers["user-agent"] = network.USER_AGENT
        if self._closed:
            raise NotSent("no connection could be made to it")
        session = self._sessions.get(url.scheme) or self._sessions.setdefault(url.scheme, self._new_session(url))
        payload = aiohttp.BytesPayload(body) if body else None
        skipped = None if "content-type" in headers else ("content-type",)
        try:
            response = await session.request(
                method, url, headers=headers, data=payload, allow_redirects=False, skip_auto_headers=skipped
            )
        except aiohttp.ClientError:
            raise MaybeSent(_BROKE_BEFORE_ANSWER) from None
        return HttpResponse(response)

    def _new_session(self, url: URL) -> aiohttp.ClientSession:
        """Raises NotSent, so that a bad CA file is read again for the next request."""
        proxy = network.proxy_for(self._server, url)
        trust = network.trust_for(self._server) if "https" in (url.scheme, proxy and proxy.scheme) else True
        return aiohttp.ClientSession(
            connector=_Connector(ssl=trust, limit=0, keepalive_timeout=self._server.idle_timeout / 1000),
            request_class=_BareRequest,
            response_class=_GuardedResponse,
            timeout=self._timeout,
            proxy=proxy,
            cookie_jar=aiohttp.DummyCookieJar(),
            max_field_size=_MAX_HEAD_BYTES,
        )

    async def close(self) -> None:
        self._closed = True
        for session in self._sessions.values():
            # It closes every socket at once, and then waits, also for responses that are still being read.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(session.close(), _CLOSE_SECONDS)


class HttpResponse:
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self.status = response.status
        self.headers = [(name.lower(), value.rstrip(b" \t")) for name, value in response.raw_headers]
        self._response = cast(_GuardedResponse, response)
        self._read_ahead = b""

    def values_of(self, header: bytes) -> list[str]:
        return [value.decode(errors="replace") for name, value in self.headers if name == header]

    async def peek(self) -> bytes:
        """The start of the body, which `chunk` will still give. Raises MaybeSent."""
        start = b""
        while len(start) < _CHUNK_BYTES and (chunk := await self.chunk()):
            start += chunk
        self._read_ahead = start
        return start

    async def chunk(self) -> bytes:
        if chunk := self._read_ahead:
            self._read_ahead = b""
            return chunk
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
        """Raises NotSent: this is the only step of a request that comes before its first byte, a tunnel included."""
        try:
            return await super().connect(*args, **kwargs)
        except TimeoutError:
            raise NotSent("connecting to it timed out") from None
        except aiohttp.ClientHttpProxyError as error:
            raise NotSent(f"the proxy would not connect to it (HTTP {error.status})") from None
        except aiohttp.ClientProxyConnectionError:
            raise NotSent("no connection could be made to its proxy") from None
        except aiohttp.ClientConnectorCertificateError:
            raise NotSent("no TLS connection could be made to it, as its certificate is not trusted") from None
        except aiohttp.ClientSSLError:
            raise NotSent("no TLS connection could be made to it") from None
        except (aiohttp.ClientError, HttpProcessingError, OSError, UnicodeError):
            raise NotSent("no connection could be made to it") from None


class _BareRequest(aiohttp.ClientRequest):
    """Adds no Accept or Accept-Encoding. `skip_auto_headers` does the same, but copies all headers for each request."""

    DEFAULT_HEADERS = {}  # noqa: RUF012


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
