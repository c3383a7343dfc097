"""A proxy between a trial's gateway and the real upstreams, which records writes and injects faults."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncGenerator

from aiohttp import web

from gateway.config.config import Config, StdioServer
from gateway.core.outcome import is_rejection
from gateway.protocol import jsonvalue, messages
from gateway.protocol.headers import SESSION, is_outage
from gateway.protocol.jsonvalue import JsonObject, as_object
from gateway.protocol.messages import TOOLS_CALL, Received
from gateway.tools.drill.configuration import LOOPBACK
from gateway.tools.drill.faults import BreakConnection, Injector
from gateway.tools.drill.writes import RelayedWrite, WriteClassifier, WriteStatus
from gateway.upstreams.transport import MaybeSent, NotSent
from gateway.upstreams.upstream import Reply, Upstream

_PRINCIPAL = "drill"
_PER_HOP = ("host", "content-length", "connection", "transfer-encoding")
# The gateway takes this, under HTTP 429, as proof that nothing was done.
_NOT_SENT = {"jsonrpc": "2.0", "id": None, "error": {"code": -32000, "message": "Too Many Requests"}}

_SessionKey = tuple[str, str | None]


class Relay:
    def __init__(
        self, config: Config, classifier: WriteClassifier, injector: Injector, writes: list[RelayedWrite]
    ) -> None:
        self.unreachable: str | None = None
        """The cause of the latest failure to get an answer from an upstream."""
        self._config = config
        self._classifier = classifier
        self._injector = injector
        self._writes = writes
        # The relay adds the upstreams' credentials, so its path is a secret.
        self._path = f"/{secrets.token_urlsafe(16)}"
        self._upstreams: dict[str, Upstream] = {}
        self._unanswered: dict[tuple[_SessionKey, bytes], RelayedWrite] = {}
        self._in_flight: set[asyncio.Task[web.StreamResponse]] = set()

    @property
    def busy(self) -> bool:
        return bool(self._in_flight)

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncGenerator[str]:
        """Starts the relay and yields its URL. Each upstream is at URL/NAME."""
        runner = web.ServerRunner(web.Server(self._handle, handler_cancellation=True), shutdown_timeout=0.1)
        await runner.setup()
        try:
            await web.TCPSite(runner, LOOPBACK.host, 0).start()
            yield f"http://{LOOPBACK.host}:{runner.addresses[0][1]}{self._path}"
        finally:
            await runner.cleanup()
            for task in self._in_flight:
                task.cancel()
            await asyncio.gather(*self._in_flight, return_exceptions=True)
            await asyncio.gather(*(upstream.close() for upstream in self._upstreams.values()))

    def disown_children(self) -> list[Upstream]:
        """Hands over the stdio servers, which would die with a real gateway. The next request starts new ones."""
        names = [name for name, upstream in self._upstreams.items() if isinstance(upstream.config.server, StdioServer)]
        return [self._upstreams.pop(name) for name in names]

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        path, _, name = request.path.rpartition("/")
        if not secrets.compare_digest(path.encode(errors="replace"), self._path.encode()):
            return web.Response(status=404)
        body = await request.content.read()
        message = as_object(jsonvalue.decode(body)) if body else {}
        is_call = message.get("method") == TOOLS_CALL
        write = self._classifier.write_in(name, message["params"], request.headers) if is_call else None
        if write is None:
            if is_call:
                await self._injector.before_read()
            return await self._forward(request, name, body, message, None)
        self._writes.append(write)
        # A write is followed to its end, whatever becomes of the gateway.
        self._in_flight.add(task := asyncio.create_task(self._forward(request, name, body, message, write)))
        task.add_done_callback(self._in_flight.discard)
        return await asyncio.shield(task)

    async def _forward(
        self, request: web.BaseRequest, name: str, body: bytes, message: JsonObject, write: RelayedWrite | None
    ) -> web.StreamResponse:
        headers = {key.lower(): value for key, value in request.headers.items() if key.lower() not in _PER_HOP}
        session, status = (name, headers.get(SESSION)), WriteStatus.NO_EFFECT
        if name not in self._upstreams:
            self._upstreams[name] = Upstream(self._config.upstreams[name], self._config.limits.result_size)
        try:
            if write:
                self._injector.before_write(write)
                self._unanswered[session, jsonvalue.canonical(message.get("id"))] = write
            status = WriteStatus.IN_DOUBT
            async with self._upstreams[name].send(_PRINCIPAL, request.method, headers, body) as reply:
                if reply.is_stream:
                    return await self._stream(request, reply, session, to_the_end=write is not None)
                if request.method == "POST" and (is_outage(reply.status) or reply.status == 404):
                    self.unreachable = f"{name} answered HTTP {reply.status}"
                whole = await reply.read()
                received = messages.receive(whole)
                if is_rejection(message.get("id"), reply.status, whole, received, reply.challenges):
                    status = WriteStatus.NO_EFFECT
                await self._record_response(session, received)
                response = web.Response(status=reply.status, headers=_headers_of(reply), body=whole)
                response.headers.extend(("www-authenticate", value.decode("latin-1")) for value in reply.challenges)
                return response
        except NotSent as error:
            status, self.unreachable = WriteStatus.NO_EFFECT, f"{name} failed: {error}"
            return web.json_response(_NOT_SENT, status=429)
        except (BreakConnection, MaybeSent, ConnectionError) as error:
            if isinstance(error, MaybeSent):
                self.unreachable = f"{name} failed: {error}"
            if request.transport:
                request.transport.abort()
            return web.Response()
        finally:
            # A stream that is resumed may yet bring its answer.
            if write and write.status is WriteStatus.PENDING:
                write.status = status

    async def _stream(
        self, request: web.BaseRequest, reply: Reply, session: _SessionKey, *, to_the_end: bool
    ) -> web.StreamResponse:
        response = web.StreamResponse(headers=_headers_of(reply))
        ignored_errors = (ConnectionError,) if to_the_end else ()
        with contextlib.suppress(*ignored_errors):
            await response.prepare(request)
        async for event, received in reply.events():
            answered = await self._record_response(session, received)
            with contextlib.suppress(*ignored_errors):
                await response.write(event.encode())
            if answered and to_the_end:
                break
        return response

    async def _record_response(self, session: _SessionKey, received: Received | None) -> bool:
        """Records a response, and returns whether it answers a write. Raises BreakConnection."""
        if received is None or not received.is_response:
            return False
        response = received.body
        self._classifier.learn(session[0], response)
        write = self._unanswered.pop((session, jsonvalue.canonical(response.get("id"))), None)
        if write is None:
            return False
        write.answer = response
        if messages.failed(response):
            write.status = WriteStatus.IN_DOUBT
        elif messages.asks_for_input(response):
            write.status = WriteStatus.NO_EFFECT
        else:
            write.status = WriteStatus.APPLIED
            await self._injector.after_commit(write)
        return True


def _headers_of(reply: Reply) -> list[tuple[str, str]]:
    return [(name.decode("latin-1"), value.decode("latin-1")) for name, value in reply.headers]
