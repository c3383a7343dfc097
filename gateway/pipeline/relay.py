"""Passes through everything that is not a write, as it arrives, and keeps one principal's state from another."""

from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from gateway.catalog import cache, listing
from gateway.core.identity import task_digest
from gateway.core.refusals import Cause, Refusal, unavailable_text
from gateway.ledger import task_owners
from gateway.pipeline.answers import Answer
from gateway.pipeline.gateway import Gateway
from gateway.pipeline.request import Client, Request, deadline_in
from gateway.protocol import jsonvalue, messages
from gateway.protocol.headers import SESSION, is_outage
from gateway.protocol.jsonvalue import Json, JsonObject, as_object
from gateway.protocol.messages import Received, lookalike
from gateway.telemetry import otel
from gateway.upstreams.transport import MaybeSent, NotSent, TooLarge, UpstreamFailure
from gateway.upstreams.upstream import Reply

Amend = Callable[[Received], Awaitable[JsonObject | None]]
"""Sees each response before the client does, and may give another in its place."""

_STATE = "requestState"


class _Outage(MaybeSent):
    def __init__(self, reply: Reply) -> None:
        super().__init__(f"it answered HTTP {reply.status}")
        self.status, self.retry_after = reply.status, reply.retry_after


async def relay(
    gateway: Gateway, request: Request, client: Client, amend: Amend | None = None, *, is_write: bool = False
) -> Answer | None:
    """Gives the answer that is still to be sent, or None if the upstream's has been relayed.

    `is_write`: in observe mode, with no ledger. A failure then proves nothing about its effect.
    """
    if request.seal.secret:
        request = await _unsealed(gateway, request)
    span, headers, body = request.outbound()

    async def for_client(received: Received) -> bytes:
        otel.note_response(span, received.body)
        if span.error:  # Only a failure marks a span, so a success is not looked at twice.
            request.trace_response(received.body)
        response = (await amend(received) if amend else None) or received.body
        if request.seal.secret:
            response = await _sealed(gateway, request, response)
        return received.raw if response is received.body else jsonvalue.encode(response)

    try:
        async with (
            client.waiting(deadline_in(request.upstream.config.timeout)),
            request.upstream.send(request.principal, request.method, headers, body, is_read=not is_write) as reply,
        ):
            if request.message.method == "initialize":
                gateway.capabilities.note(request, dict(reply.headers).get(SESSION.encode(), b"").decode("latin-1"))
            return await (_relay_stream if reply.is_stream else _relay_whole)(request, client, reply, for_client)
    except (UpstreamFailure, TimeoutError) as error:
        span.error = str(error.status) if isinstance(error, _Outage) else type(error).__name__
        return None if client.answered else _after_failure(request, client, error, is_write=is_write)
    finally:
        span.end()


async def relay_listing(gateway: Gateway, request: Request, client: Client) -> Answer | None:
    """For tools/list, and for a GET, on whose stream a resumed tools/list may end."""

    async def as_listed(received: Received) -> JsonObject | None:
        page, upstream = as_object(received.body.get("result")), request.upstream.config
        if not isinstance(page.get("tools"), list):
            return None
        if upstream.trust_annotations or upstream.pins:
            cache.learn(gateway.catalog_for(request), upstream, listing.named_tools(page))
        private, continued = gateway.config.has_agents, bool(request.message.params.get("cursor"))
        shown = await listing.page_for(request.agent, upstream, page, private=private, continued=continued)
        return received.body | {"result": shown}

    return await relay(gateway, request, client, as_listed)


_ForClient = Callable[[Received], Awaitable[bytes]]


async def _relay_whole(request: Request, client: Client, reply: Reply, for_client: _ForClient) -> Answer | None:
    message, headers = request.message, request.for_client(reply.headers)
    body = await reply.read()
    received = messages.receive(body) if body else None
    if received and received.answers(message.id) and message.is_request:
        await client.respond(200 if is_outage(reply.status) else reply.status, headers, await for_client(received))
    elif is_outage(reply.status):
        raise _Outage(reply)
    elif received:
        await client.respond(reply.status, headers, received.raw)
    elif message.is_request and reply.status < 300:
        raise MaybeSent("its reply was not JSON-RPC")
    else:
        return Answer(status=reply.status, headers=reply.headers, text=body)
    return None


async def _relay_stream(request: Request, client: Client, reply: Reply, for_client: _ForClient) -> Answer | None:
    message = request.message
    if message.method != messages.TOOLS_CALL:
        client.wait_forever()
    await client.open_stream(request.for_client(reply.headers))
    resumable = False
    try:
        async for event, received in reply.events():
            resumable |= bool(event.id) and not message.modern
            if received and received.is_response:
                event = replace(event, data=await for_client(received))
                if message.is_request and received.answers(message.id):
                    await client.end_stream(event.texts())
                    await reply.drain()
                    return None
            await client.emit(event.texts())
    except MaybeSent as error:
        if not resumable or isinstance(error, TooLarge):
            raise
    if message.is_request and not resumable:
        raise MaybeSent("its stream ended with no answer")
    return None


def _after_failure(request: Request, client: Client, error: Exception, *, is_write: bool) -> Answer | None:
    cause = str(error) or "it did not answer in time"
    if is_write and not isinstance(error, NotSent):
        return Answer(refusal=Refusal(Cause.REPLY_LOST_UNRECORDED, detail=cause))
    if request.message.is_request:
        retry_after = error.retry_after if isinstance(error, _Outage) else None
        return Answer(refusal=Refusal(Cause.UPSTREAM_UNAVAILABLE, detail=cause, retry_after=retry_after))
    if request.message.method is not None:
        # A notification promises no delivery, and an error status would end an older client's whole connection.
        return Answer(status=202)
    text = unavailable_text(request.upstream.name, cause)
    return None if client.streaming else Answer(messages.error_response(None, messages.REFUSED, text), status=502)


async def _unsealed(gateway: Gateway, request: Request) -> Request:
    """With the upstream's own requestState. Raises Rejected or LedgerUnavailable."""
    message = request.message
    watched = as_object(message.params.get("notifications"))
    if problem := lookalike(message.params, (_STATE, "taskId", "notifications")) or lookalike(watched, ("taskIds",)):
        raise message.invalid(problem)
    wanted = [message.params["taskId"]] if "taskId" in message.params else watched.get("taskIds")
    if isinstance(wanted, list) and len(await _owned(gateway, request, wanted)) < len(wanted):
        raise message.invalid("there is no such task")
    if (sealed := message.params.get(_STATE)) is None:
        return request
    state = request.seal.open(_STATE, sealed) if isinstance(sealed, str) else None
    if state is None:
        raise message.invalid("this requestState was not given to this caller")
    return request.with_params({_STATE: state})


async def _sealed(gateway: Gateway, request: Request, response: JsonObject) -> JsonObject:
    """The same object if there is nothing to change. Raises LedgerUnavailable."""
    result, principal = as_object(response.get("result")), request.principal
    if messages.asks_for_input(response) and isinstance(result.get(_STATE), str):
        return response | {"result": result | {_STATE: request.seal.close(_STATE, result[_STATE])}}
    if isinstance(listed := result.get("tasks"), list) and request.message.method in ("tasks/list", None):
        own = await _owned(gateway, request, [as_object(task).get("taskId") for task in listed])
        return response | {
            "result": result | {"tasks": [task for task in listed if as_object(task).get("taskId") in own]}
        }
    # An answer about a task is no proof that the task is the asker's.
    if not str(request.message.method).startswith("tasks/") and (task := messages.task_in(response)):
        digest = task_digest(request.upstream.name, task["taskId"])
        await gateway.ledger.write(lambda tx: task_owners.add(tx, principal, digest), [digest])
    return response


async def _owned(gateway: Gateway, request: Request, task_ids: list[Json]) -> list[str]:
    digests = [(name, task_digest(request.upstream.name, name)) for name in task_ids if isinstance(name, str)]
    return await gateway.ledger.read(
        lambda tx: [name for name, digest in digests if task_owners.owns(tx, request.principal, digest)]
    )
