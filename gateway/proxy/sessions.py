"""The legacy era's session traffic, none of which may cut a write short: cancelling, ending and resuming."""

import asyncio
import contextlib
from collections.abc import Callable

from mcp_types import INVALID_REQUEST
from msgspec.structs import replace

from gateway.ledger import queries, waiters
from gateway.ledger.database import LedgerUnavailable
from gateway.ledger.sql import Transaction
from gateway.operations.decision import without_result
from gateway.protocol import jsonvalue, messages
from gateway.protocol.headers import LAST_EVENT, SESSION
from gateway.protocol.messages import Rejected
from gateway.proxy import replies, waiting
from gateway.proxy.catalog import relay_listing
from gateway.proxy.exchange import Exchange
from gateway.proxy.feed import parse_event_id
from gateway.proxy.relay import relay
from gateway.proxy.waiting import Place
from gateway.upstreams.failures import UpstreamFailure

_END_POLL_SECONDS = 0.2
_END_SECONDS = 30
_NOTE_SECONDS = 2


async def cancel(exchange: Exchange) -> None:
    """A cancelled write runs on, and its outcome is kept for the retry. Any other cancellation is relayed."""
    request = jsonvalue.canonical(exchange.message.params.get("requestId")).decode()
    is_write = await _noted(exchange, lambda tx: waiters.cancel(tx, exchange.session, request))
    await (exchange.caller.respond(202, [], b"") if is_write else relay(exchange))


async def end(exchange: Exchange) -> None:
    """DELETE. A server aborts the handlers of a session that ends, so it is told only once the writes have."""
    if SESSION not in exchange.headers or not await _noted(
        exchange, lambda tx: waiters.end_session(tx, exchange.session)
    ):
        return await relay(exchange)
    exchange.gateway.spawn(_end_after_writes(exchange))
    return await exchange.caller.respond(200, [], b"")


async def _noted(exchange: Exchange, went: Callable[[Transaction], bool]) -> bool:
    """Records that a caller went, even through an outage. True if writes are in flight, or if that cannot be known."""
    noted = exchange.gateway.ledger.insist(went)
    await asyncio.wait([noted], timeout=_NOTE_SECONDS)
    return not noted.done() or noted.cancelled() or noted.result()


async def _end_after_writes(exchange: Exchange) -> None:
    while True:
        await asyncio.sleep(_END_POLL_SECONDS)
        with contextlib.suppress(LedgerUnavailable):
            if not await exchange.gateway.ledger.read(lambda tx: waiters.requests_in_flight(tx, exchange.session)):
                break
    with contextlib.suppress(UpstreamFailure, TimeoutError):
        async with (
            asyncio.timeout(_END_SECONDS),
            exchange.upstream.send(exchange.principal, "DELETE", exchange.upstream_headers) as reply,
        ):
            await reply.drain()


async def listen(exchange: Exchange) -> None:
    """GET: the upstream's own stream, or the rest of a write's."""
    place = parse_event_id(exchange.headers.get(LAST_EVENT, ""))
    await (_resume(exchange, *place) if place else relay_listing(exchange))


async def _resume(exchange: Exchange, operation_id: str, position: int) -> None:
    gateway = exchange.gateway
    found = await gateway.ledger.read(lambda tx: queries.by_id(tx, operation_id))
    if found is None or found.operation.session != exchange.session:
        raise Rejected(400, INVALID_REQUEST, "this Last-Event-ID is not from this MCP session")
    operation = found.operation
    # From here on it is that call again.
    call = {"id": jsonvalue.decode(operation.request.encode()), "params": {"name": operation.tool}}
    exchange.message = replace(exchange.message, method=messages.TOOLS_CALL, **call)
    exchange.run, waiter = found.run, exchange.new_waiter()
    with Place(exchange, operation, waiter) as place:
        await gateway.ledger.write(lambda tx: waiters.add(tx, operation, waiter), [operation.content])
        await exchange.caller.open_stream()
        try:
            async with exchange.caller.waiting(None):
                if feed := gateway.flights.get(operation.id):
                    await waiting.follow(exchange, feed, position)
                stored = await waiting.until_ended(exchange, operation, lambda stored: stored.handle is not None)
        except TimeoutError:
            return
        ended, response = stored.operation, stored.handle or stored.result
        if response:
            receipt = replies.receipt("executed", ended, stored.run, ended.protected_until)
            await exchange.answer(replies.replayed(exchange.message, response, receipt))
        else:
            await exchange.refuse(without_result(ended))
        place.delivered(ended)
