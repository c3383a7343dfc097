"""A legacy child serves one client's MCP session, and a modern child serves all of one principal's requests."""

import asyncio
import secrets
import time
from collections.abc import Awaitable

from gateway.bounded import BoundedDict
from gateway.protocol import jsonvalue, messages
from gateway.protocol.constants import METHOD_NOT_FOUND
from gateway.protocol.headers import SESSION
from gateway.protocol.jsonvalue import Json, JsonObject, as_object
from gateway.protocol.messages import Received
from gateway.upstreams.stdio import responses
from gateway.upstreams.stdio.child import Child
from gateway.upstreams.stdio.conversation import (
    CANCELLED,
    PROGRESS,
    Conversation,
    PendingRequest,
    meta_of,
    params_of,
    with_params,
)
from gateway.upstreams.stdio.responses import MessageQueue
from gateway.upstreams.transport import MaybeSent, NotSent, Response

_CANCELLABLE = 1024
"""How many of the latest requests a cancellation can name. It often comes after its sender has hung up."""
_PART_OF_A_CALL = ("sampling/", "elicitation/", "notifications/message")
_KEEP_ALIVE_SECONDS = 30
"""Node and most proxies end a stream that is silent for some minutes, and its client would then seem to have gone."""
_CALLS = (messages.TOOLS_CALL, "prompts/get", "resources/read")


class LegacyConversation(Conversation):
    def __init__(self, child: Child, principal: str) -> None:
        super().__init__(child, principal)
        self.id = secrets.token_urlsafe(24)
        self._accepted = False
        self._closing: str | None = None
        self._sent_as = BoundedDict[bytes, int](_CANCELLABLE)
        self._listener: MessageQueue | None = None
        self._backlog = MessageQueue()
        """What the child said while no stream was open, such as the roots/list that follows the handshake."""

    @property
    def open(self) -> bool:
        return self._closing is None and self.child.alive

    @property
    def has_listener(self) -> bool:
        return self._listener is not None

    async def begin(self, initialize: JsonObject) -> Response:
        begun = False
        if self._roots is not None:
            initialize = with_params(initialize, capabilities={"roots": {}})
        try:
            response = await self.post(initialize)
            if begun := self._accepted:
                response.headers.append((SESSION.encode(), self.id.encode()))
            return response
        finally:
            if not begun:
                self.close("its MCP session never began")

    def listen(self) -> Response:
        """A new GET stream takes over from the last, whose client may have gone without a sign."""
        queue = MessageQueue()
        if self._listener:
            self._listener.move_to(queue)
            self._listener.close()
        self._backlog.move_to(queue)
        self._listener = queue

        def hung_up() -> None:
            if self._listener is queue:
                self._listener, self.last_used = None, time.monotonic()
                queue.move_to(self._backlog)

        return responses.EventStream(queue, hung_up, _KEEP_ALIVE_SECONDS)

    def close(self, cause: str) -> None:
        """Ends the child, as soon as no tool call is waited on."""
        self._closing = cause
        if not any(pending.method == messages.TOOLS_CALL for pending in self._pending.values()):
            self.child.stop(cause)

    async def _post(self, message: JsonObject) -> Response:
        await self.child.ready()
        if "method" in message and message.get("id") is not None:
            return await self._response(self._send(message))
        if message.get("method") == CANCELLED:
            number = self._sent_as.get(jsonvalue.canonical(params_of(message).get("requestId")))
            if number is None:
                return responses.empty(202)
            message = with_params(message, requestId=number)
        self._write(message)
        return responses.empty(202)

    def _send(self, request: JsonObject) -> PendingRequest:
        pending = super()._send(request)
        self._sent_as.put(jsonvalue.canonical(pending.id), pending.number)
        if self._backlog.has_messages and _reaches_client(pending):
            self._backlog.move_to(pending.queue)
        return pending

    def _for_caller(self, answer: JsonObject, pending: PendingRequest) -> JsonObject:
        self._accepted |= pending.method == "initialize" and not messages.failed(answer)
        return answer

    def _route(self, received: Received) -> bool:
        message, queue = received.body, self._queue_for(received.body)
        if queue is self._backlog and "id" in message and (result := self._own_answer(message["method"])) is not None:
            self._try_write(messages.result_response(message["id"], result))
            return True
        return queue.offer(received.raw)

    def _own_answer(self, method: str) -> JsonObject | None:
        """For a request that no client can take now. Some servers stop if a ping goes unanswered."""
        if method == "roots/list" and self._roots is not None:
            return {"roots": self._roots}
        return {} if method == "ping" else None

    @property
    def _roots(self) -> Json:
        return self.child.behalf and self.child.behalf.roots

    def _queue_for(self, message: JsonObject) -> MessageQueue:
        """Only progress says which request it is about. The rest goes where the client is likeliest to be reading."""
        streams = [pending for pending in self._pending.values() if _reaches_client(pending)]
        if message["method"] == PROGRESS:
            token = repr(params_of(message).get("progressToken"))
            for pending in reversed(streams):
                if repr(pending.progress_token) == token:
                    return pending.queue
        calls = [pending for pending in streams if pending.method in _CALLS]
        if len(calls) == 1 and message["method"].startswith(_PART_OF_A_CALL):
            return calls[0].queue
        return self._listener or ((calls or streams)[-1].queue if streams else self._backlog)

    def _finish(self, pending: PendingRequest, ending: bytes | MaybeSent | None) -> None:
        super()._finish(pending, ending)
        if self._closing:
            self.close(self._closing)

    def _on_child_exit(self, cause: str) -> None:
        super()._on_child_exit(cause)
        if self._listener:
            self._listener.close()


def _reaches_client(pending: PendingRequest) -> bool:
    """A client cannot answer before it has the session's id, and never sees the gateway's own requests."""
    return pending.method != "initialize" and not str(pending.id).startswith("onceward_")


DISCOVER_SECONDS = 3.0
"""Counted from a child's start. Clients give up after 5 or 10 s, and must have fallen back to `initialize` by then."""
START_SECONDS = 120.0
"""A first `npx` or `uvx` has to download its server."""

_MIN_DISCOVER_SECONDS = 0.5
_DISCOVER = "server/discover"
_LISTEN = "subscriptions/listen"
_SUBSCRIPTION = "io.modelcontextprotocol/subscriptionId"


class ModernConversation(Conversation):
    def __init__(self, child: Child, principal: str) -> None:
        super().__init__(child, principal)
        self._started = time.monotonic()
        self._has_answered = False
        self.is_modern = False

    def _post(self, message: JsonObject) -> Awaitable[Response]:
        if message["method"] == _DISCOVER and not self.is_modern:
            return self._discover(message)
        return self._ask(message) if self._has_answered else self._ask_once_started(message)

    async def _ask(self, request: JsonObject) -> Response:
        await self.child.ready()
        return await self._response(self._send(request))

    async def _discover(self, request: JsonObject) -> Response:
        """Some legacy servers crash or say nothing when asked before `initialize`. Any error lets a client go on."""
        seconds = max(self._started + DISCOVER_SECONDS - time.monotonic(), _MIN_DISCOVER_SECONDS)
        try:
            # A client of `connect` has its own patience with a slow start, as it had with no gateway.
            async with asyncio.timeout(None if self.child.behalf else seconds):
                return await self._ask(request)
        except (TimeoutError, MaybeSent, NotSent) as error:
            text = f"The server did not answer {_DISCOVER}: {str(error) or 'it said nothing in time'}"
            return responses.error(200, METHOD_NOT_FOUND, text, request["id"])

    async def _ask_once_started(self, request: JsonObject) -> Response:
        """A write left in the pipe of a child that fails to start would be unknown, so a probe goes first."""
        envelope = {key: value for key, value in meta_of(request).items() if key.startswith("io.modelcontextprotocol/")}
        probe = {"jsonrpc": "2.0", "id": 0, "method": _DISCOVER, "params": {"_meta": envelope}}
        try:
            async with asyncio.timeout(min(START_SECONDS, self.child.send_timeout)):
                await self._ask(probe)
        except (TimeoutError, MaybeSent) as error:
            raise NotSent(str(error) or f"its process did not answer {_DISCOVER}") from error
        return await self._ask(request)

    def _for_child(self, request: JsonObject, pending: PendingRequest) -> JsonObject:
        if pending.progress_token is None:
            return request
        return with_params(request, _meta=meta_of(request) | {"progressToken": pending.number})

    def _for_caller(self, answer: JsonObject, pending: PendingRequest) -> JsonObject:
        result = as_object(answer.get("result"))
        self._has_answered = True
        self.is_modern |= pending.method == _DISCOVER and bool(result)
        if "_meta" in result and _SUBSCRIPTION in as_object(result["_meta"]):
            return answer | {"result": _for_subscriber(result, pending.id)}
        return answer

    def _on_caller_gone(self, pending: PendingRequest) -> None:
        if pending.number in self._pending and pending.method != _DISCOVER:
            params = {"requestId": pending.number, "reason": "The client hung up"}
            self._try_write({"jsonrpc": "2.0", "method": CANCELLED, "params": params})
        super()._on_caller_gone(pending)

    def _route(self, received: Received) -> bool:
        message, params = received.body, params_of(received.body)
        if "id" in message:
            return False
        if message["method"] == CANCELLED:
            # On stdio this is how a server ends a subscription.
            if (pending := self._find(params.get("requestId"))) and pending.method == _LISTEN:
                self._finish(pending, MaybeSent("it ended the subscription"))
            return True
        if _SUBSCRIPTION in meta_of(message):
            if pending := self._find(meta_of(message)[_SUBSCRIPTION]):
                message = message | {"params": _for_subscriber(params, pending.id)}
        elif message["method"] == PROGRESS:
            if pending := self._find(params.get("progressToken")):
                message = with_params(message, progressToken=pending.progress_token)
        else:
            # A log message does not say whose it is, so it is passed on only where there is no doubt.
            candidates = [pending for pending in self._pending.values() if pending.method not in (_LISTEN, _DISCOVER)]
            pending = candidates[0] if len(candidates) == 1 else None
        return pending is not None and pending.queue.offer(jsonvalue.encode(message))


def _for_subscriber(carrier: JsonObject, request_id: Json) -> JsonObject:
    return carrier | {"_meta": carrier["_meta"] | {_SUBSCRIPTION: request_id}}
