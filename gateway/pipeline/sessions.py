"""The legacy era's session traffic, none of which may cut a write short: cancelling, ending and resuming."""

import asyncio
import contextlib
import re
from collections.abc import Callable

from mcp_types import INVALID_REQUEST
from msgspec.structs import replace

from gateway.catalog.cache import relay_listing
from gateway.core.decide import without_result
from gateway.core.operation import Operation, State
from gateway.db.database import LedgerUnavailable
from gateway.db.sql import Transaction
from gateway.ledger import delivery, queries
from gateway.pipeline import answers, notes, wait
from gateway.pipeline.exchange import Exchange
from gateway.pipeline.feed import parse_event_id
from gateway.pipeline.relay import relay
from gateway.pipeline.wait import WaiterRegistration
from gateway.protocol import jsonvalue, messages
from gateway.protocol.headers import LAST_EVENT, SESSION
from gateway.protocol.messages import Rejected
from gateway.upstreams.failures import UpstreamFailure

_END_POLL_SECONDS = 0.2
_END_SECONDS = 30
_NOTE_SECONDS = 2
# Claude Code says "user-cancel", and the specification's example is "User requested cancellation".
_BY_USER = re.compile(r"user[-_ ]?(cancel|request|abort|interrupt|stop)|\bby (the )?user\b", re.IGNORECASE)


async def cancel(exchange: Exchange) -> None:
    """A write that timed out runs on, and its outcome is kept for the retry. Any other cancellation is relayed."""
    params = exchange.message.params
    request, reason = jsonvalue.canonical(params.get("requestId")).decode(), params.get("reason")
    by_user = isinstance(reason, str) and _BY_USER.search(reason[:200]) and "time" not in reason[:200].lower()
    cancelled: list[Operation] = []

    def note(tx: Transaction) -> bool:
        cancelled[:] = delivery.cancel_for_user(tx, exchange.session, request) if by_user else ()
        return delivery.cancel(tx, exchange.session, request) or bool(cancelled)

    if not await _noted(exchange, note):
        return await relay(exchange)
    for operation in cancelled:
        await _stop(exchange, operation)
    return await exchange.caller.respond(202, [], b"")


async def _stop(exchange: Exchange, operation: Operation) -> None:
    """Tells the server, under the id by which it knows the call. A retry that joined that call has another."""
    if operation.state not in (State.SENT, State.UNKNOWN):
        return
    if operation.session == exchange.session:
        params = exchange.message.params | {"requestId": jsonvalue.decode(operation.request.encode())}
        body = jsonvalue.encode(exchange.message.body | {"params": params})
        await _tell_upstream(exchange, "POST", body)
    if give_up := exchange.gateway.sending.get(operation.id):
        give_up()


async def _tell_upstream(exchange: Exchange, method: str, body: bytes = b"") -> None:
    with contextlib.suppress(UpstreamFailure, TimeoutError):
        async with (
            asyncio.timeout(_END_SECONDS),
            exchange.upstream.send(exchange.principal, method, exchange.upstream_headers, body) as reply,
        ):
            await reply.drain()


async def end(exchange: Exchange) -> None:
    """DELETE. A server aborts the handlers of a session that ends, so it is told only once the writes have."""
    if SESSION not in exchange.headers or not await _noted(
        exchange, lambda tx: delivery.end_session(tx, exchange.session)
    ):
        return await relay(exchange)
    exchange.gateway.spawn(_end_after_writes(exchange))
    return await exchange.caller.respond(200, [], b"")


async def _noted(exchange: Exchange, went: Callable[[Transaction], bool]) -> bool:
    """Records that a caller went, even through an outage. True if writes are in flight, or if that cannot be known."""
    noted = exchange.gateway.ledger.write_with_retry(went)
    await asyncio.wait([noted], timeout=_NOTE_SECONDS)
    return not noted.done() or noted.cancelled() or noted.result()


async def _end_after_writes(exchange: Exchange) -> None:
    while True:
        await asyncio.sleep(_END_POLL_SECONDS)
        with contextlib.suppress(LedgerUnavailable):
            if not await exchange.gateway.ledger.read(lambda tx: delivery.requests_in_flight(tx, exchange.session)):
                break
    await _tell_upstream(exchange, "DELETE")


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
    with WaiterRegistration(exchange, operation, waiter) as place:
        await gateway.ledger.write(lambda tx: delivery.add(tx, operation, waiter), [operation.content])
        await exchange.caller.open_stream()
        try:
            async with exchange.caller.waiting(None):
                if feed := gateway.flights.get(operation.id):
                    await wait.follow(exchange, feed, position)
                stored = await wait.until_ended(exchange, operation, lambda stored: stored.handle is not None)
        except TimeoutError:
            return
        ended, response = stored.operation, stored.handle or stored.result
        if response:
            receipt = answers.receipt("executed", ended, stored.run, ended.protected_until)
            response = answers.replayed(exchange.message, response, receipt)
            await exchange.answer(notes.with_contradiction(response, ended))
        else:
            await exchange.refuse(without_result(ended))
        place.delivered(ended)
