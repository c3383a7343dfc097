"""The modern era: a child that takes all of one principal's requests."""

import asyncio
import time

from mcp_types import METHOD_NOT_FOUND

from gateway.protocol import jsonvalue
from gateway.protocol.answers import Received
from gateway.protocol.jsonvalue import Json, JsonObject, as_object
from gateway.upstreams.failures import MaybeSent, NotSent
from gateway.upstreams.stdio import responses
from gateway.upstreams.stdio.child import Child
from gateway.upstreams.stdio.conversation import (
    CANCELLED,
    PROGRESS,
    Conversation,
    Pending,
    meta_of,
    params_of,
    with_params,
)
from gateway.upstreams.transport import Response

DISCOVER_SECONDS = 3.0
"""From a child's start. Clients give up after 5 or 10 s, and must have fallen back to `initialize` by then."""
START_SECONDS = 120.0
"""A first `npx` or `uvx` has to download its server."""

_LEAST_DISCOVER_SECONDS = 0.5
_DISCOVER = "server/discover"
_LISTEN = "subscriptions/listen"
_SUBSCRIPTION = "io.modelcontextprotocol/subscriptionId"


class Shared(Conversation):
    def __init__(self, child: Child, principal: str) -> None:
        super().__init__(child, principal)
        self._started = time.monotonic()
        self._has_answered = False
        self._is_modern = False

    async def _post(self, message: JsonObject) -> Response:
        if message["method"] == _DISCOVER and not self._is_modern:
            return await self._discover(message)
        if not self._has_answered:
            await self._await_start(message)
        return await self._ask(message)

    async def _ask(self, request: JsonObject) -> Response:
        await self.child.ready()
        return await self._response(self._send(request))

    async def _discover(self, request: JsonObject) -> Response:
        """Some legacy servers crash or say nothing when asked before `initialize`. Any error lets a client go on."""
        try:
            async with asyncio.timeout(
                max(self._started + DISCOVER_SECONDS - time.monotonic(), _LEAST_DISCOVER_SECONDS)
            ):
                return await self._ask(request)
        except (TimeoutError, MaybeSent, NotSent) as error:
            text = f"The server did not answer {_DISCOVER}: {str(error) or 'it said nothing in time'}"
            return responses.error(200, METHOD_NOT_FOUND, text, request["id"])

    async def _await_start(self, request: JsonObject) -> None:
        """A write left in the pipe of a child that fails to start would be unknown, so a probe goes first."""
        envelope = {key: value for key, value in meta_of(request).items() if key.startswith("io.modelcontextprotocol/")}
        probe = {"jsonrpc": "2.0", "id": 0, "method": _DISCOVER, "params": {"_meta": envelope}}
        try:
            async with asyncio.timeout(min(START_SECONDS, self.child.patience)):
                await self._ask(probe)
        except (TimeoutError, MaybeSent) as error:
            raise NotSent(str(error) or f"its process did not answer {_DISCOVER}") from error

    def _for_child(self, request: JsonObject, pending: Pending) -> JsonObject:
        if pending.progress_token is not None:
            request = with_params(request, _meta=meta_of(request) | {"progressToken": pending.number})
        return super()._for_child(request, pending)

    def _for_caller(self, answer: JsonObject, pending: Pending) -> JsonObject:
        result = as_object(answer.get("result"))
        self._has_answered = True
        self._is_modern |= pending.method == _DISCOVER and bool(result)
        if _SUBSCRIPTION in as_object(result.get("_meta")):
            answer = answer | {"result": _for_subscriber(result, pending.id)}
        return super()._for_caller(answer, pending)

    def _hung_up(self, pending: Pending) -> None:
        if pending.number in self._pending and pending.method != _DISCOVER:
            params = {"requestId": pending.number, "reason": "The client hung up"}
            self._tell({"jsonrpc": "2.0", "method": CANCELLED, "params": params})
        super()._hung_up(pending)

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
        return pending is not None and pending.mailbox.offer(jsonvalue.encode(message))


def _for_subscriber(carrier: JsonObject, request_id: Json) -> JsonObject:
    return carrier | {"_meta": carrier["_meta"] | {_SUBSCRIPTION: request_id}}
