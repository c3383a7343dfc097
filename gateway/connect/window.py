"""One attached `connect`: takes its client's lines through the pipeline, and gives each request exactly one answer."""

import asyncio
import contextlib
import itertools
from collections.abc import Coroutine
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from gateway.config.config import StdioServer
from gateway.connect import frames
from gateway.connect.exchange import Exchange
from gateway.connect.link import Link, LinkClient
from gateway.connect.server_requests import RenewedIds
from gateway.core.outcome import is_rejection
from gateway.core.refusals import unavailable_text
from gateway.pipeline.gateway import Gateway
from gateway.protocol import jsonvalue, messages
from gateway.protocol.constants import INVALID_REQUEST
from gateway.protocol.jsonvalue import Json, JsonObject, as_object
from gateway.protocol.messages import Message, Rejected
from gateway.telemetry import logs
from gateway.upstreams.stdio.conversation import CANCELLED
from gateway.upstreams.stdio.output import LongLine

_INITIALIZE, _INITIALIZED, _LISTEN = "initialize", "notifications/initialized", "subscriptions/listen"
_HARMLESS = (_INITIALIZE, _LISTEN, "ping", "/discover", "/list", "/get", "/read", "/complete", "/setLevel", "subscribe")
"""How the methods end that may be sent again if the gateway dies."""
_DIED = "Onceward's gateway stopped before it answered. The same request is safe to repeat."
_OWN_ID = "onceward-roots-"
_ROOTS_SECONDS = 10
_RESUME_SECONDS = 1.0
_RESUME_TRIES = 5
_LARGEST_CHECKED = 64 << 10


@dataclass(eq=False)
class _OpenRequest:
    number: int
    message: Message
    client: LinkClient = field(default_factory=LinkClient)
    """That of its latest trip through the pipeline."""
    session: str | None = None
    """The MCP session of that trip."""
    may_renew: bool = True
    closed: bool = False


def _error_for(request: Message, error: JsonObject) -> bytes:
    return jsonvalue.encode({"jsonrpc": "2.0", "id": request.id, "error": error})


class Window:
    def __init__(self, gateway: Gateway, link: Link, exchange: Exchange, set_up: dict[str, str]) -> None:
        self.input_ended = False
        self.exchange = exchange
        self.link = link
        self._gateway = gateway
        self._set_up = set_up
        """The lines that a new MCP session must be sent, the first of which is `initialize`."""
        self._needs_session = bool(set_up)
        self._session_lock = asyncio.Lock()
        """Held while a session is set up. It is fair, so messages pass it in the order in which they came."""
        self._renewed_ids: RenewedIds | None = None
        self._open: set[_OpenRequest] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._listener: asyncio.Task[None] | None = None
        self._roots_known = True
        self._own_ids = itertools.count()
        self._roots_answer: tuple[str, asyncio.Future[Json]] | None = None

    async def serve(self) -> None:
        """Returns when the client has gone and its writes have ended."""
        try:
            numbers = itertools.count()
            async for line in self.link.lines(self._gateway.config.limits.request_size):
                await self._take(next(numbers), line)
            self.input_ended = True
            await self._finish_open_requests()
        finally:
            self.link.close()
            self._stop_listening()
        await self.exchange.close()

    async def _finish_open_requests(self) -> None:
        """A script may close its output and still read. A client that is quitting will not."""
        while self._tasks:
            gone = not await self.link.is_there()
            for request in list(self._open):
                if gone or request.message.method == _LISTEN:
                    self._give_up(request)
            await asyncio.wait(self._tasks, timeout=0.2) if self._tasks else None

    # ---- From the client

    async def _take(self, number: int, line: bytes | LongLine) -> None:
        try:
            message = await self._parsed(line)
        except Rejected as rejection:
            self.link.put(frames.TAKEN)
            self.link.put(frames.MESSAGE, jsonvalue.encode(rejection.response))
            return
        if message.is_request and self._gateway.stopping:
            # It stays open, and `connect` takes it to the next gateway.
            self.link.put(frames.OPENED)
            return
        if message.is_request:
            died = messages.error_response(message.id, messages.GATEWAY_FAULT, _DIED)
            self.link.put(frames.OPENED, b"" if str(message.method).endswith(_HARMLESS) else jsonvalue.encode(died))
            self._open.add(request := _OpenRequest(number, message))
            self._spawn(self._answer(request))
            return
        self.link.put(frames.TAKEN)
        if message.method is None and str(message.id).startswith(_OWN_ID):
            self._take_roots(message)
            return
        if message.method is None and self._renewed_ids:
            if response := self._renewed_ids.to_server(message):
                self._spawn(self._tell(response))
            return
        if message.method == CANCELLED:
            cancelled = [it for it in self._open if jsonvalue.same(it.message.id, message.params.get("requestId"))]
            for request in cancelled:
                self._give_up(request)
            if _INITIALIZE not in self._set_up:
                # With no session, hanging up is the cancellation.
                return
        self._spawn(self._tell(message))

    async def _parsed(self, line: bytes | LongLine) -> Message:
        """Raises Rejected."""
        limits = self._gateway.config.limits
        if not isinstance(line, LongLine):
            return (
                await messages.parse_large(line, limits.nesting)
                if jsonvalue.needs_scan(line)
                else messages.parse(line, limits.nesting)
            )
        cause = f"it is larger than the limit of {limits.request_size} bytes (limits.request_size)"
        rejection = Rejected(413, INVALID_REQUEST, cause, line.id)
        if line.excerpt.is_answer:
            # It is the server that waits.
            return messages.parse(jsonvalue.encode(rejection.response))
        raise rejection

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := self._gateway.spawn(work))
        task.add_done_callback(self._tasks.discard)

    async def _tell(self, message: Message) -> None:
        """A notification, or a response."""
        if message.method == _INITIALIZED:
            async with self._session_lock:
                # A session that is still to be renewed will be told so then.
                if not self._needs_session:
                    await self._begin_listening(message)
            return
        if message.method == "notifications/roots/list_changed":
            self._roots_known = False
        if message.method is not None:
            async with self._session_lock:
                pass
        await self.exchange.send(LinkClient(), message)

    async def _answer(self, request: _OpenRequest) -> None:
        try:
            with logs.log_and_continue("request_failed"):
                # Until `connect` can know that the request was taken, it would send it to the next gateway too.
                if await self.link.flush():
                    await (self._initialize if request.message.method == _INITIALIZE else self._ask)(request)
        finally:
            if not (request.closed or self._gateway.stopping):
                self._fail(request, self._unavailable(request.client.status))

    def _unavailable(self, status: int) -> JsonObject:
        name = self.exchange.place.entry.upstream
        cause = f"it answered HTTP {status}" if status >= 300 else "it gave no answer"
        return {"code": messages.REFUSED, "message": unavailable_text(name, cause)}

    def _fail(self, request: _OpenRequest, error: JsonObject) -> None:
        self._close(request, _error_for(request.message, error))

    async def _ask(self, request: _OpenRequest) -> None:
        """A 404 means that the server has lost the session. A stdio client cannot start another, so it is done here."""
        for request.may_renew in (True, False):
            async with self._session_lock:
                if self._needs_session and not request.message.modern and (error := await self._renew_session()):
                    self._fail(request, error)
                    return
                if request.message.method == messages.TOOLS_CALL and not self._roots_known:
                    await self._learn_roots()
            request.session = self.exchange.session
            await self._send(request)
            if request.closed or request.client.status != 404 or request.session is None:
                return
            self._note_lost_session(request)

    def _note_lost_session(self, request: _OpenRequest) -> None:
        self._needs_session |= self.exchange.session == request.session

    async def _send(self, request: _OpenRequest) -> None:
        """Sends the request, and asks for the rest of a stream that ends before the answer."""
        if request.closed:
            return
        request.client = client = LinkClient(partial(self._from_server, request, False))
        await self.exchange.send(client, request.message)
        last_event, pause, failures = client.last_event, client.retry_seconds, 0
        while last_event and not (request.closed or request.message.modern) and failures < _RESUME_TRIES:
            await asyncio.sleep(_RESUME_SECONDS if pause is None else pause)
            if request.closed:
                return
            request.may_renew = False
            request.client = client = LinkClient(partial(self._from_server, request, True))
            await self.exchange.send(client, method="GET", last_event=last_event)
            failures = 0 if client.streaming else failures + 1
            last_event, pause = client.last_event or last_event, client.retry_seconds or pause
        if last_event:
            # It was sent once, whatever has become of its session since.
            client.status = 200

    def _give_up(self, request: _OpenRequest) -> None:
        request.client.hang_up()
        self._close(request, b"")

    def _close(self, request: _OpenRequest, answer: bytes) -> None:
        if not request.closed:
            request.closed = True
            self._open.discard(request)
            self.link.put(frames.CLOSED, b"%d " % request.number, answer)

    # ---- To the client

    async def _from_server(
        self, request: _OpenRequest, resumed: bool, client: LinkClient, text: bytes, last: bool
    ) -> None:
        message = request.message
        if request.closed:
            return
        if client.status == 404 and request.may_renew and request.session:
            if client.rejected or not self._may_have_run(message, text):
                return
            self._note_lost_session(request)
        # A large answer has been checked by the pipeline, and reading it again would hold other windows up.
        checked = resumed or (last and (len(text) <= _LARGEST_CHECKED or message.method == _INITIALIZE))
        received = messages.receive(text) if checked else None
        answers = received is not None and received.answers(message.id)
        if not answers and (resumed or not last):
            await self._unasked(client, text, last)
            return
        if checked and not answers:
            # Over HTTP, an error about the request as a whole may bear no id.
            if not (error := as_object(received and received.body.get("error"))):
                return
            text = _error_for(message, error)
        elif received and not messages.failed(received.body):
            self._note_success(message, client, received.body)
        self._close(request, text)
        # An answer counts as heard only if a client that still writes is there to read it.
        if not await self.link.flush() or self.input_ended:
            client.gone = True
        elif resumed:
            asyncio.get_running_loop().call_later(_RESUME_SECONDS, client.dismiss)

    def _may_have_run(self, message: Message, text: bytes) -> bool:
        """A 404 that answers a write may be its handler's own error, which can come after the effect."""
        received = messages.receive(text) if self.exchange.may_write(message) else None
        return bool(received and received.answers(message.id) and not is_rejection(message.id, 404, text, received))

    async def _unasked(self, client: LinkClient, text: bytes, last: bool) -> None:
        """A request or a notification of the server's."""
        if client.streaming and client.status == 200:
            self.link.put(frames.MESSAGE, self._renewed_ids.to_client(text) if self._renewed_ids else text)
            if not await self.link.flush():
                client.hang_up()

    # ---- The MCP session

    async def _initialize(self, request: _OpenRequest) -> None:
        async with self._session_lock:
            self._stop_listening()
            await self.exchange.end_session()
            self._set_up, self._needs_session, self._renewed_ids = {}, False, None
            await self._send(request)

    def _note_success(self, message: Message, client: LinkClient, response: JsonObject) -> None:
        """Keeps what a later session must be told again."""
        method, uri = str(message.method), message.params.get("uri")
        if method == _INITIALIZE:
            self._note_session(message, client, response)
        if method == "resources/unsubscribe":
            self._set_up.pop(f"resources/subscribe {uri}", None)
        elif method in (_INITIALIZE, "logging/setLevel", "resources/subscribe") and not message.modern:
            self._set_up[f"{method} {uri}" if uri else method] = message.raw.decode()
        else:
            return
        self.link.put(frames.SET_UP, jsonvalue.encode(self._set_up))

    def _note_session(self, initialize: Message, client: LinkClient, response: JsonObject) -> None:
        version = as_object(response.get("result")).get("protocolVersion")
        self.exchange.session = client.session
        self.exchange.version = version if isinstance(version, str) and version.isprintable() else None
        has_roots = as_object(initialize.params.get("capabilities")).get("roots") is not None
        self._roots_known = not (has_roots and isinstance(self.exchange.place.server, StdioServer))

    async def _renew_session(self) -> JsonObject | None:
        """After the server or an earlier gateway has died. Gives the error if it fails."""
        error: JsonObject = {}
        self._renewed_ids = RenewedIds()
        initialize, *others = (messages.parse(line.encode()) for line in self._set_up.values())

        async def begun(client: LinkClient, text: bytes, last: bool) -> None:
            received = messages.receive(text)
            if received and received.answers(initialize.id) and not messages.failed(received.body):
                self._note_session(initialize, client, received.body)
                self._needs_session = False
            elif received:
                error.update(as_object(received.body.get("error")))

        await self.exchange.send(client := LinkClient(begun), initialize)
        if self._needs_session:
            return error or self._unavailable(client.status)
        await self._begin_listening(messages.parse(jsonvalue.encode({"jsonrpc": "2.0", "method": _INITIALIZED})))
        for message in others:
            await self.exchange.send(LinkClient(), message)
        return None

    async def _begin_listening(self, initialized: Message) -> None:
        await self.exchange.send(LinkClient(), initialized)
        self._stop_listening()
        self._listener = self._gateway.spawn(self.exchange.listen(self._unasked))

    def _stop_listening(self) -> None:
        if self._listener:
            self._listener.cancel()

    async def _learn_roots(self) -> None:
        """The roots say which project a call is for, so they are needed before its first try as before its retry."""
        self._roots_known = True
        own_id, answer = self._roots_answer = f"{_OWN_ID}{next(self._own_ids)}", asyncio.Future[Json]()
        self.link.put(frames.MESSAGE, jsonvalue.encode({"jsonrpc": "2.0", "id": own_id, "method": "roots/list"}))
        with contextlib.suppress(TimeoutError):
            if isinstance(roots := await asyncio.wait_for(answer, 0 if self.input_ended else _ROOTS_SECONDS), list):
                self.exchange.use_roots(roots)

    def _take_roots(self, response: Message) -> None:
        if self._roots_answer and self._roots_answer[0] == response.id and not self._roots_answer[1].done():
            self._roots_answer[1].set_result(as_object(response.body.get("result")).get("roots"))
