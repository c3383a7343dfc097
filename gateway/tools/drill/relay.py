"""Stands between a trial's gateway and the real upstreams, keeps the books, and lets an injector get in the way."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncGenerator

from aiohttp import web

from gateway.config.config import Config, StdioServer
from gateway.core.proof import is_rejection
from gateway.pipeline.relay import is_outage
from gateway.protocol import answers, jsonvalue
from gateway.protocol.answers import Received
from gateway.protocol.headers import SESSION
from gateway.protocol.jsonvalue import JsonObject, as_object
from gateway.protocol.messages import TOOLS_CALL
from gateway.tools.drill.books import Fate, Write
from gateway.tools.drill.classifying import Classifier
from gateway.tools.drill.injection import Cut, Injector
from gateway.tools.drill.scratch import LOOPBACK
from gateway.upstreams.failures import MaybeSent, NotSent
from gateway.upstreams.upstream import Reply, Upstream

_PRINCIPAL = "drill"
_PER_HOP = ("host", "content-length", "connection", "transfer-encoding")
# The gateway takes this, under HTTP 429, as proof that nothing was done.
_NOT_SENT = {"jsonrpc": "2.0", "id": None, "error": {"code": -32000, "message": "Too Many Requests"}}

_Session = tuple[str, str | None]


class Relay:
    def __init__(self, config: Config, classifier: Classifier, injector: Injector, writes: list[Write]) -> None:
        self.unreachable: str | None = None
        """Why an upstream gave no answer, the last time that one gave none."""
        self._config = config
        self._classifier = classifier
        self._injector = injector
        self._writes = writes
        # It adds the upstreams' credentials, so only who knows this path may use it.
        self._path = f"/{secrets.token_urlsafe(16)}"
        self._upstreams: dict[str, Upstream] = {}
        self._unanswered: dict[tuple[_Session, bytes], Write] = {}
        self._carrying: set[asyncio.Task[web.StreamResponse]] = set()

    @property
    def busy(self) -> bool:
        return bool(self._carrying)

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncGenerator[str]:
        """Gives its URL, below which each upstream has its name."""
        runner = web.ServerRunner(web.Server(self._handle, handler_cancellation=True), shutdown_timeout=0.1)
        await runner.setup()
        try:
            await web.TCPSite(runner, LOOPBACK.host, 0).start()
            yield f"http://{LOOPBACK.host}:{runner.addresses[0][1]}{self._path}"
        finally:
            await runner.cleanup()
            for task in self._carrying:
                task.cancel()
            await asyncio.gather(*self._carrying, return_exceptions=True)
            await asyncio.gather(*(upstream.close() for upstream in self._upstreams.values()))

    def disown_children(self) -> list[Upstream]:
        """The stdio servers, which would die with a gateway. The next request starts new ones."""
        names = [name for name, it in self._upstreams.items() if isinstance(it.config.server, StdioServer)]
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
            return await self._carry(request, name, body, message, None)
        self._writes.append(write)
        # A write is followed to its end, whatever becomes of the gateway.
        self._carrying.add(task := asyncio.create_task(self._carry(request, name, body, message, write)))
        task.add_done_callback(self._carrying.discard)
        return await asyncio.shield(task)

    async def _carry(
        self, request: web.BaseRequest, name: str, body: bytes, message: JsonObject, write: Write | None
    ) -> web.StreamResponse:
        headers = {key.lower(): value for key, value in request.headers.items() if key.lower() not in _PER_HOP}
        session, fate = (name, headers.get(SESSION)), Fate.NO_EFFECT
        if name not in self._upstreams:
            self._upstreams[name] = Upstream(self._config.upstreams[name], self._config.limits.result_size)
        try:
            if write:
                self._injector.before_write(write)
                self._unanswered[session, jsonvalue.canonical(message.get("id"))] = write
            fate = Fate.IN_DOUBT
            async with self._upstreams[name].send(_PRINCIPAL, request.method, headers, body) as reply:
                if reply.is_stream:
                    return await self._stream(request, reply, session, to_the_end=write is not None)
                if request.method == "POST" and (is_outage(reply.status) or reply.status == 404):
                    self.unreachable = f"{name} answered HTTP {reply.status}"
                whole = await reply.read()
                received = answers.receive(whole)
                if is_rejection(message.get("id"), reply.status, whole, received, reply.challenges):
                    fate = Fate.NO_EFFECT
                await self._note(session, received)
                response = web.Response(status=reply.status, headers=_headers_of(reply), body=whole)
                response.headers.extend(("www-authenticate", it.decode("latin-1")) for it in reply.challenges)
                return response
        except NotSent as error:
            fate, self.unreachable = Fate.NO_EFFECT, f"{name} failed: {error}"
            return web.json_response(_NOT_SENT, status=429)
        except (Cut, MaybeSent, ConnectionError) as error:
            if isinstance(error, MaybeSent):
                self.unreachable = f"{name} failed: {error}"
            if request.transport:
                request.transport.abort()
            return web.Response()
        finally:
            # A stream that is resumed may yet bring its answer.
            if write and write.fate is Fate.PENDING:
                write.fate = fate

    async def _stream(
        self, request: web.BaseRequest, reply: Reply, session: _Session, *, to_the_end: bool
    ) -> web.StreamResponse:
        response = web.StreamResponse(headers=_headers_of(reply))
        overlooked = (ConnectionError,) if to_the_end else ()
        with contextlib.suppress(*overlooked):
            await response.prepare(request)
        async for event, received in reply.events():
            answered = await self._note(session, received)
            with contextlib.suppress(*overlooked):
                await response.write(event.encode())
            if answered and to_the_end:
                break
        return response

    async def _note(self, session: _Session, received: Received | None) -> bool:
        """Whether it answers a write. Raises Cut."""
        if received is None or not received.is_response:
            return False
        response = received.body
        self._classifier.learn(session[0], response)
        write = self._unanswered.pop((session, jsonvalue.canonical(response.get("id"))), None)
        if write is None:
            return False
        write.answer = response
        if answers.failed(response):
            write.fate = Fate.IN_DOUBT
        elif answers.asks_for_input(response):
            write.fate = Fate.NO_EFFECT
        else:
            write.fate = Fate.APPLIED
            await self._injector.after_commit(write)
        return True


def _headers_of(reply: Reply) -> list[tuple[str, str]]:
    return [(name.decode("latin-1"), value.decode("latin-1")) for name, value in reply.headers]
