"""The MCP endpoint: hands each HTTP request to the pipeline, and writes its answer."""

import asyncio
from collections.abc import Awaitable, Iterator

from starlette.types import ASGIApp, Receive, Scope, Send

from gateway import libraries
from gateway.auth.authentication import Denied
from gateway.config.config import Principal
from gateway.fronts.connections import CONNECTION_KEY, Connection
from gateway.fronts.repeated_headers import RepeatedHeaders
from gateway.pipeline.gateway import Gateway
from gateway.pipeline.handle import handle
from gateway.pipeline.request import JSON, Body, Client, HungUp, Request
from gateway.protocol import headers as http
from gateway.protocol import jsonvalue, messages
from gateway.protocol.constants import INVALID_REQUEST
from gateway.protocol.headers import RawHeaders
from gateway.protocol.messages import NO_MESSAGE, Rejected
from gateway.telemetry import logs
from gateway.upstreams.upstream import Upstream

PATH = "/mcp"

_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
_PIECE_BYTES = 128 * 1024


def route(gateway: Gateway, other_routes: ASGIApp, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
    if scope["path"] == PATH or scope["path"].startswith(f"{PATH}/"):
        return serve(gateway, scope, receive, send)
    return other_routes(scope, receive, send)


async def serve(gateway: Gateway, scope: Scope, receive: Receive, send: Send) -> None:
    connection: Connection = scope["state"][CONNECTION_KEY]
    client = HttpClient(receive, send, connection, takes_body=scope["method"] != "HEAD")
    gateway.clients.add(client)
    connection.on_hangup.add(hang_up := client.hang_up)
    try:
        await handle(gateway, await _accept(gateway, scope, client, connection.repeated_headers), client)
    except HungUp:
        return
    except Rejected as rejection:
        if rejection.status != 200:
            logs.info("rejected", status=rejection.status, cause=str(rejection))
        await client.send_message(jsonvalue.encode(rejection.response), rejection.status, rejection.headers)
    finally:
        gateway.clients.discard(client)
        connection.on_hangup.discard(hang_up)
        if client.streaming:
            await client.end_stream()


async def _accept(gateway: Gateway, scope: Scope, client: "HttpClient", repeated: RepeatedHeaders) -> Request:
    """Authenticates the caller and parses its request. Raises Rejected."""
    headers, method, query = repeated.by_name(scope["headers"]), scope["method"], scope["query_string"]
    access, agent = gateway.authenticator, await _authenticate(gateway, scope, headers)
    if method not in ("POST", "GET", "DELETE"):
        raise Rejected(
            405,
            INVALID_REQUEST,
            "an MCP endpoint takes POST, GET and DELETE",
            headers=[(b"allow", b"GET, POST, DELETE")],
        )
    body = await client.body(gateway.config.limits.request_size)
    message = NO_MESSAGE
    if method == "POST":
        http.check_content(headers)
        nesting = gateway.config.limits.nesting
        if jsonvalue.needs_scan(body):
            message = await messages.parse_large(body, nesting)
        else:
            message = messages.parse(body, nesting)
        if not http.is_plainly_routed(message, headers):
            await libraries.load(http.SDK_ROUTING)
            http.check_routing(message, headers)
    if gateway.authenticator is not access:
        # The policy was edited while the body was on its way, or being read.
        agent = await _authenticate(gateway, scope, headers)
    upstream = _upstream_at(gateway, agent, scope["path"])
    seal = gateway.authenticator.seal(agent.name, upstream.name)
    if http.SESSION in headers:
        session = seal.open(http.SESSION, headers[http.SESSION])
        if session is None:
            raise Rejected(404, INVALID_REQUEST, "there is no such MCP session", message.id)
        headers[http.SESSION] = session
    forwarded, identifying = repeated.to_upstream(upstream.config.caller_headers, headers)
    return Request(agent, agent.name, upstream, seal, message, headers, forwarded, identifying, method, query)


async def _authenticate(gateway: Gateway, scope: Scope, headers: dict[str, str]) -> Principal:
    try:
        gateway.authenticator.check_origin(headers)
        return await gateway.authenticator.agent(headers)
    except Denied as denial:
        challenge = [(b"www-authenticate", gateway.authenticator.challenge(headers, scope["path"]).encode())]
        raise Rejected(
            denial.status, messages.NOT_ALLOWED, str(denial), headers=challenge if denial.status == 401 else None
        ) from None


def _upstream_at(gateway: Gateway, agent: Principal, path: str) -> Upstream:
    name = path.removeprefix(PATH).removeprefix("/").removesuffix("/")
    if not name and len(gateway.upstreams) == 1:
        (name,) = gateway.upstreams
    if name not in gateway.upstreams:
        known = ", ".join(f"{PATH}/{name}" for name in gateway.upstreams if agent.grant.has_upstream(name))
        raise Rejected(
            404, messages.NO_SUCH_UPSTREAM, f"there is no upstream at this path (this gateway serves {known})"
        )
    if not agent.grant.has_upstream(name):
        raise Rejected(403, messages.NOT_ALLOWED, f"{agent.name} may not use the upstream {name}")
    return gateway.upstreams[name]


class HttpClient(Client):
    """The caller's side of one HTTP request: its body, its answer, and its hanging up."""

    def __init__(self, receive: Receive, send: Send, connection: Connection, *, takes_body: bool) -> None:
        super().__init__()
        self._takes_body = takes_body
        self._connection = connection
        self._receive = receive
        self._send = send
        self._writing = False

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
        self.gone = self._writing or not self.answered
        self._interrupt()

    async def respond(self, status: int, headers: RawHeaders, body: Body, media_type: bytes = JSON) -> None:
        size = _size_of(body)
        headers = [header for header in headers if header[0] != b"content-type"]
        if size:
            headers.append((b"content-type", media_type))
        if status not in (204, 304):
            headers.append((b"content-length", b"%d" % size))
        self.status, self.answered = status, True
        self._connection.body_follows = self._takes_body
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        await self._write(body, size, last=True)

    async def open_stream(self, headers: RawHeaders | None = None) -> None:
        if not self.streaming:
            self.streaming = True
            await self._send({"type": "http.response.start", "status": 200, "headers": headers or _STREAM_HEADERS})

    async def emit(self, events: Body) -> None:
        await self._write(events, _size_of(events), last=False)

    async def end_stream(self, last: Body = b"") -> None:
        if self.streaming and not self.answered:
            self.answered = True
            await self._write(last, _size_of(last), last=True)

    async def _write(self, body: Body, size: int, *, last: bool) -> None:
        """A large body goes out no faster than it is read. A caller that leaves before its end is `gone`."""
        self._writing = True
        if size <= _PIECE_BYTES:
            text = body if isinstance(body, bytes) else b"".join(body)
            await self._send({"type": "http.response.body", "body": text, "more_body": not last})
        else:
            await self._write_large([body] if isinstance(body, bytes) else body, size, last=last)
        self._writing = False

    async def _write_large(self, texts: list[bytes], size: int, *, last: bool) -> None:
        self._connection.answer_bytes = size
        try:
            for piece in _in_pieces(texts):
                if self.gone:
                    return
                size -= len(piece)
                await self._send({"type": "http.response.body", "body": piece, "more_body": bool(size) or not last})
                if size:
                    await asyncio.sleep(0)
        except asyncio.CancelledError:
            # Nothing can follow half a message.
            self._connection.transport.abort()
            self.gone = True
            raise
        finally:
            self._connection.answer_bytes = 0


def _size_of(body: Body) -> int:
    return len(body) if isinstance(body, bytes) else sum(map(len, body))


def _in_pieces(texts: list[bytes]) -> Iterator[bytes]:
    waiting = bytearray()
    for text in texts:
        for start in range(0, len(text), _PIECE_BYTES):
            if len(waiting) >= _PIECE_BYTES:
                yield bytes(waiting)
                waiting.clear()
            waiting += text[start : start + _PIECE_BYTES]
    yield bytes(waiting)
