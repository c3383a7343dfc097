"""Passes through everything that is not a write, as it arrives."""

from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from gateway.core.refusals import Cause, Refusal
from gateway.fronts.http_client import JSON
from gateway.pipeline import privacy
from gateway.pipeline.exchange import Exchange
from gateway.protocol import answers, jsonvalue, messages
from gateway.protocol.answers import Received
from gateway.protocol.headers import RawHeaders
from gateway.protocol.jsonvalue import JsonObject
from gateway.telemetry import tracing
from gateway.telemetry.spans import Span
from gateway.upstreams.failures import MaybeSent, NotSent, TooLarge, UpstreamFailure
from gateway.upstreams.upstream import Reply

Amend = Callable[[Received], Awaitable[JsonObject | None]]
"""Sees each response before the caller does, and may give another in its place."""

_TEXT = b"text/plain; charset=utf-8"


class _Outage(MaybeSent):
    def __init__(self, reply: Reply) -> None:
        super().__init__(f"it answered HTTP {reply.status}")
        self.status, self.retry_after = reply.status, reply.retry_after


def is_outage(status: int) -> bool:
    """Statuses that are about the gateway's own standing with the upstream. Clients would misread them, or die."""
    return status in (401, 403, 407, 429) or status >= 500 or 300 <= status < 400


async def relay(exchange: Exchange, amend: Amend | None = None, *, is_write: bool = False) -> None:
    """`is_write`: in observe mode, with no ledger. A failure then proves nothing about its effect."""
    if exchange.seal.secret:
        await privacy.inbound(exchange)
    span, headers, body = exchange.outbound()
    upstream = exchange.upstream
    try:
        async with (
            exchange.caller.waiting(exchange.deadline(upstream.config.timeout)),
            upstream.send(exchange.principal, exchange.http_method, headers, body) as reply,
        ):
            await (_relay_stream if reply.is_stream else _relay_whole)(exchange, reply, span, amend)
    except (UpstreamFailure, TimeoutError) as error:
        span.error = str(error.status) if isinstance(error, _Outage) else type(error).__name__
        cause = str(error) or "it did not answer in time"
        if is_write and not isinstance(error, NotSent) and not exchange.caller.answered:
            await exchange.refuse(Refusal(Cause.REPLY_LOST_UNRECORDED, detail=cause))
        else:
            await _unavailable(exchange, cause, error.retry_after if isinstance(error, _Outage) else None)
    finally:
        span.end()


async def _relay_whole(exchange: Exchange, reply: Reply, span: Span, amend: Amend | None) -> None:
    message = exchange.message
    body = await reply.read()
    received = answers.receive(body) if body else None
    if received and received.answers(message.id) and message.is_request:
        body = await _seen(exchange, received, span, amend)
        await pass_on(exchange, 200 if is_outage(reply.status) else reply.status, reply.headers, body, JSON)
    elif is_outage(reply.status):
        raise _Outage(reply)
    elif received:
        await pass_on(exchange, reply.status, reply.headers, received.raw, JSON)
    elif message.is_request and reply.status < 300:
        raise MaybeSent("its reply was not JSON-RPC")
    else:
        await pass_on(exchange, reply.status, reply.headers, body)


async def pass_on(exchange: Exchange, status: int, headers: RawHeaders, body: bytes, media_type: bytes = _TEXT) -> None:
    """What is not JSON goes as plain text: an upstream's HTML must not run under the gateway's origin."""
    await exchange.caller.respond(status, exchange.for_caller(headers), body, media_type)


async def _relay_stream(exchange: Exchange, reply: Reply, span: Span, amend: Amend | None) -> None:
    caller, message = exchange.caller, exchange.message
    if message.method != messages.TOOLS_CALL:
        caller.wait_forever()
    await caller.open_stream(exchange.for_caller(reply.headers))
    resumable = False
    try:
        async for event, received in reply.events():
            resumable |= bool(event.id) and not message.modern
            if received and received.is_response:
                event = replace(event, data=await _seen(exchange, received, span, amend))
                if message.is_request and received.answers(message.id):
                    await caller.end_stream(event.texts())
                    return await reply.drain()
            await caller.emit(event.texts())
    except MaybeSent as error:
        if not resumable or isinstance(error, TooLarge):
            raise
    if message.is_request and not resumable:
        raise MaybeSent("its stream ended with no answer")
    return None


async def _seen(exchange: Exchange, received: Received, span: Span, amend: Amend | None) -> bytes:
    tracing.note_response(span, received.body)
    exchange.note(received.body)
    response = (await amend(received) if amend else None) or received.body
    if exchange.seal.secret:
        response = await privacy.outbound(exchange, response)
    return received.raw if response is received.body else jsonvalue.encode(response)


async def _unavailable(exchange: Exchange, cause: str, retry_after: int | None = None) -> None:
    caller, message = exchange.caller, exchange.message
    if caller.answered:
        return
    if message.is_request:
        await exchange.refuse(Refusal(Cause.UPSTREAM_UNAVAILABLE, detail=cause, retry_after=retry_after))
    elif message.method is not None:
        # A notification promises no delivery, and an error status would end an older client's whole connection.
        await caller.respond(202, [], b"")
    elif not caller.streaming:
        text = f"[onceward:upstream_unavailable] The server {exchange.upstream.name} is unavailable: {cause}."
        await exchange.answer(messages.error_response(None, messages.REFUSED, text), 502)
