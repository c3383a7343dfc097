"""Presents a server with only the HTTP+SSE transport of 2024 as one that speaks Streamable HTTP.

Such a session is one GET stream. Its first event names a URL to post messages to, and every answer comes on the stream.
"""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from gateway.protocol import jsonvalue, sse
from gateway.protocol.headers import SESSION
from gateway.protocol.jsonvalue import Json, JsonObject
from gateway.protocol.messages import Received
from gateway.telemetry import logs
from gateway.upstreams.http.requests import Outgoing, Requests, ServerRoute, discard, within_origin
from gateway.upstreams.stdio import responses
from gateway.upstreams.stdio.conversation import PROGRESS, meta_of, params_of
from gateway.upstreams.stdio.responses import MessageQueue
from gateway.upstreams.transport import MaybeSent, NotSent, Response, TooLarge, decoded
from gateway.upstreams.upstream import Reply

SESSION_PREFIX = "onceward-sse-"
"""Starts the ids of these sessions, so that one from before a restart is not taken for an id of the server's."""

IDLE_SECONDS = 30 * 60
_ENDPOINT_SECONDS = 10
_MOST_SESSIONS = 1000
_MOST_ABANDONED = 10_000

_Events = AsyncIterator[tuple[sse.Event, Received | None]]


@dataclass(eq=False)
class _Waiting:
    request: JsonObject
    queue: MessageQueue = field(default_factory=MessageQueue)

    @property
    def reaches_client(self) -> bool:
        return self.request["method"] != "initialize" and not str(self.request["id"]).startswith("onceward_")


class _Session:
    def __init__(self, requests: Requests, principal: str, route: ServerRoute) -> None:
        self.id = SESSION_PREFIX + secrets.token_urlsafe(24)
        self.principal = principal
        self.last_used = time.monotonic()
        self._requests = requests
        self._route = route
        self._waiting: dict[str, _Waiting] = {}
        self._abandoned: set[str] = set()
        """The ids of requests that nobody waits for, and that the server may yet answer."""
        self._unrequested = MessageQueue()
        """For the client's GET stream, or until it has one."""
        self._has_listener = False

    @property
    def in_use(self) -> bool:
        return self._has_listener or bool(self._waiting)

    async def post(self, headers: Mapping[str, str], body: bytes, message: JsonObject, *, is_read: bool) -> Response:
        """Raises NotSent or MaybeSent."""
        own_headers = {name: value for name, value in headers.items() if name != SESSION}
        request = Outgoing(self._route, self.principal, "POST", own_headers, body)
        if "method" not in message or message.get("id") is None:
            return await self._requests.send(request, is_read=is_read)
        if (key := _key(message["id"])) in self._waiting or key in self._abandoned:
            # Else a write could be recorded with the other request's answer.
            raise NotSent("it has yet to answer an earlier request with this id")
        waiting = self._waiting[key] = _Waiting(message)
        if waiting.reaches_client and not self._has_listener:
            self._unrequested.move_to(waiting.queue)
        try:
            accepted = await self._requests.send(request, is_read=is_read)
            if accepted.status >= 300 and waiting.queue.answer is None:
                self._stop_waiting(key, waiting, may_be_answered=accepted.status >= 500)
                return accepted
            await discard(accepted)
            await waiting.queue.wait()
        except BaseException as error:
            self._stop_waiting(key, waiting, may_be_answered=not isinstance(error, NotSent))
            raise
        if waiting.queue.answer is None or waiting.queue.has_messages:
            return responses.EventStream(waiting.queue, lambda: self._stop_waiting(key, waiting, may_be_answered=True))
        return responses.json_body(waiting.queue.answer)

    def listen(self) -> Response:
        """A new GET stream takes over from the last."""
        earlier, queue = self._unrequested, MessageQueue()
        earlier.move_to(queue)
        earlier.close()
        self._unrequested, self._has_listener = queue, True

        def hung_up() -> None:
            self._has_listener &= self._unrequested is not queue
            self.last_used = time.monotonic()

        return responses.EventStream(queue, hung_up)

    async def read(self, events: _Events) -> None:
        """Until the server's stream ends, or this is cancelled. Then no request can be answered any more."""
        failure = MaybeSent("its event stream ended")
        try:
            async for _, received in events:
                if received:
                    self._deliver(received)
                if len(self._abandoned) > _MOST_ABANDONED:
                    break
        except TooLarge as error:
            for waiting in self._waiting.values():
                if error.excerpt.bears(waiting.request["id"]):
                    waiting.queue.close(error)
                    self._waiting = {key: other for key, other in self._waiting.items() if other is not waiting}
        except MaybeSent as error:
            failure = error
        finally:
            self._unrequested.close()
            while self._waiting:
                self._waiting.popitem()[1].queue.close(failure)

    def _deliver(self, received: Received) -> None:
        message = received.body
        if "method" not in message:
            self._abandoned.discard(key := _key(message.get("id")))
            if answered := self._waiting.pop(key, None):
                self.last_used = time.monotonic()
                answered.queue.close(received.raw)
            return
        streams = [waiting for waiting in self._waiting.values() if waiting.reaches_client]
        if message["method"] == PROGRESS:
            token = params_of(message).get("progressToken")
            streams = [waiting for waiting in streams if meta_of(waiting.request).get("progressToken") == token]
        elif self._has_listener:
            streams = []
        (streams[-1].queue if streams else self._unrequested).offer(received.raw)

    def _stop_waiting(self, key: str, waiting: _Waiting, *, may_be_answered: bool) -> None:
        if self._waiting.get(key) is waiting:
            del self._waiting[key]
            self._abandoned |= {key} if may_be_answered else set()


def _key(request_id: Json) -> str:
    """The official SDKs take "7" for 7."""
    return request_id if isinstance(request_id, str) else jsonvalue.canonical(request_id).decode()


class SseSessions:
    """One upstream's."""

    def __init__(self, requests: Requests, largest_answer: int) -> None:
        self._requests = requests
        self._largest_answer = largest_answer
        self._open: dict[str, tuple[_Session, asyncio.Task[None]]] = {}

    async def begin(self, initialize: Outgoing) -> Response | None:
        """The answer to `initialize` in a new session. None if the server lacks this transport. Raises as `send`."""
        if (session := await self._open_session(initialize)) is None:
            return None
        begun = False
        try:
            message = await decoded(initialize.body)
            response = await session.post(initialize.headers, initialize.body, message, is_read=True)
            if begun := response.status == 200:
                response.headers.append((SESSION.encode(), session.id.encode()))
            return response
        finally:
            if not begun:
                self._end(session.id)

    async def send(
        self, principal: str, method: str, headers: Mapping[str, str], body: bytes, *, is_read: bool
    ) -> Response:
        """For a request in one of these sessions. Raises NotSent or MaybeSent."""
        message = await decoded(body)
        session, _ = self._open.get(headers[SESSION], (None, None))
        if session is None or session.principal != principal:
            return responses.no_such_session()
        session.last_used = time.monotonic()
        if method == "GET":
            return session.listen()
        if method == "DELETE":
            self._end(session.id)
            return responses.empty(200)
        return await session.post(headers, body, message, is_read=is_read)

    async def close(self) -> None:
        readers = [reader for _, reader in self._open.values()]
        for name in list(self._open):
            self._end(name)
        await asyncio.gather(*readers, return_exceptions=True)

    async def _open_session(self, initialize: Outgoing) -> _Session | None:
        headers = {name: value for name, value in initialize.headers.items() if name != "content-type"}
        route = replace(initialize.route, confirmed=False)
        request = Outgoing(route, initialize.principal, "GET", headers | {"accept": "text/event-stream"})
        with contextlib.ExitStack() as on_failure, contextlib.suppress(MaybeSent, TimeoutError):
            async with asyncio.timeout(_ENDPOINT_SECONDS):
                stream = await self._requests.send(request, is_read=True)
                on_failure.callback(stream.close)
                reply = Reply(stream, self._largest_answer)
                events = reply.events()
                if not reply.is_stream or (endpoint := await _endpoint_in(events)) is None:
                    return None
            if (url := within_origin(route.url, endpoint)) is None:
                raise NotSent("it wants its messages posted to another origin, which is not followed")
            self._make_room()
            session = _Session(self._requests, initialize.principal, replace(route, url=url))
            reader = asyncio.create_task(self._read(session, events))
            reader.add_done_callback(lambda _: stream.close())
            self._open[session.id] = session, reader
            self._end_if_idle(session.id)
            on_failure.pop_all()
            return session
        return None

    async def _read(self, session: _Session, events: _Events) -> None:
        with logs.log_and_continue("sse_session_failed"):
            await session.read(events)
        self._open.pop(session.id, None)

    def _end(self, name: str) -> None:
        if ended := self._open.pop(name, None):
            ended[1].cancel()

    def _end_if_idle(self, name: str) -> None:
        """Many clients go without ending their session, and each one holds a connection to the server."""
        if name not in self._open:
            return
        session = self._open[name][0]
        left = IDLE_SECONDS if session.in_use else session.last_used + IDLE_SECONDS - time.monotonic()
        if left > 0:
            asyncio.get_running_loop().call_later(left, self._end_if_idle, name)
        else:
            self._end(name)

    def _make_room(self) -> None:
        if len(self._open) < _MOST_SESSIONS:
            return
        if not (idle := [session for session, _ in self._open.values() if not session.in_use]):
            raise NotSent(f"the gateway has {_MOST_SESSIONS} event streams open to it")
        self._end(min(idle, key=lambda session: session.last_used).id)


async def _endpoint_in(events: _Events) -> str | None:
    async for event, _ in events:
        if event.name == b"endpoint":
            return (event.data or b"").decode(errors="replace").strip()
    return None
