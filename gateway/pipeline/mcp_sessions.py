"""The legacy era's session traffic, none of which may cut a write short: cancelling, ending and resuming."""

import asyncio
import contextlib
import re
from collections.abc import Callable

from msgspec.structs import replace

from gateway.core.decide import without_result
from gateway.core.operation import Operation, State
from gateway.db.database import LedgerUnavailable
from gateway.db.sql import Transaction
from gateway.features.windows import actions as windows
from gateway.features.windows.rules import SessionState
from gateway.ledger import outcomes, queries
from gateway.pipeline import answers, delivery, joining, notes
from gateway.pipeline.answers import Answer
from gateway.pipeline.delivery import WaiterRegistration
from gateway.pipeline.gateway import Gateway
from gateway.pipeline.relay import relay, relay_listing
from gateway.pipeline.request import Client, Request
from gateway.pipeline.send import parse_event_id
from gateway.protocol import jsonvalue, messages
from gateway.protocol.constants import INVALID_REQUEST
from gateway.protocol.headers import LAST_EVENT, SESSION
from gateway.protocol.messages import Rejected
from gateway.upstreams.transport import UpstreamFailure

_END_POLL_SECONDS = 0.2
_END_SECONDS = 30
_NOTE_SECONDS = 2
# Claude Code says "user-cancel", and the specification's example is "User requested cancellation".
_BY_USER = re.compile(r"user[-_ ]?(cancel|request|abort|interrupt|stop)|\bby (the )?user\b", re.IGNORECASE)


async def cancel(gateway: Gateway, request: Request, client: Client) -> Answer | None:
    """A write that timed out runs on, and its outcome is kept for the retry. Any other cancellation is relayed."""
    params = request.message.params
    request_id, reason = jsonvalue.canonical(params.get("requestId")).decode(), params.get("reason")
    by_user = isinstance(reason, str) and _BY_USER.search(reason[:200]) and "time" not in reason[:200].lower()
    cancelled: list[Operation] = []

    def note(tx: Transaction) -> bool:
        cancelled[:] = outcomes.cancel_for_user(tx, request.session, request_id) if by_user else ()
        return outcomes.cancel(tx, request.session, request_id) or bool(cancelled)

    if not await _noted(gateway, note):
        return await relay(gateway, request, client)
    for operation in cancelled:
        await _stop(gateway, request, operation)
    return Answer(status=202)


async def _stop(gateway: Gateway, request: Request, operation: Operation) -> None:
    """Tells the server, under the id by which it knows the call. A retry that joined that call has another."""
    if operation.state not in (State.SENT, State.UNKNOWN):
        return
    if operation.session == request.session:
        params = request.message.params | {"requestId": jsonvalue.decode(operation.request.encode())}
        body = jsonvalue.encode(request.message.body | {"params": params})
        await _tell_upstream(request, "POST", body)
    if (feed := gateway.writes_in_flight.get(operation.id)) and feed.cancel:
        feed.cancel()


async def _tell_upstream(request: Request, method: str, body: bytes = b"") -> None:
    with contextlib.suppress(UpstreamFailure, TimeoutError):
        async with (
            asyncio.timeout(_END_SECONDS),
            request.upstream.send(request.principal, method, request.upstream_headers, body) as reply,
        ):
            await reply.drain()


async def end(gateway: Gateway, request: Request, client: Client) -> Answer | None:
    """DELETE. A server aborts the handlers of a session that ends, so it is told only once the writes have."""
    windows.note(gateway, request, SessionState.CLOSED)
    if SESSION not in request.headers or not await _noted(
        gateway, lambda tx: outcomes.end_session(tx, request.session)
    ):
        return await relay(gateway, request, client)
    gateway.spawn(_end_after_writes(gateway, request))
    return Answer()


async def _noted(gateway: Gateway, went: Callable[[Transaction], bool]) -> bool:
    """Records that a caller went, even through an outage. True if writes are in flight, or if that cannot be known."""
    noted = gateway.ledger.write_with_retry(went)
    await asyncio.wait([noted], timeout=_NOTE_SECONDS)
    return not noted.done() or noted.cancelled() or noted.result()


async def _end_after_writes(gateway: Gateway, request: Request) -> None:
    while True:
        await asyncio.sleep(_END_POLL_SECONDS)
        with contextlib.suppress(LedgerUnavailable):
            if not await gateway.ledger.read(lambda tx: outcomes.requests_in_flight(tx, request.session)):
                break
    await _tell_upstream(request, "DELETE")


async def listen(gateway: Gateway, request: Request, client: Client) -> Answer | None:
    """GET: the upstream's own stream, or the rest of a write's."""
    place = parse_event_id(request.headers.get(LAST_EVENT, ""))
    if place is None:
        windows.note(gateway, request, SessionState.OPEN)
        try:
            return await relay_listing(gateway, request, client)
        finally:
            if client.gone and client.streaming:
                windows.note(gateway, request, SessionState.LEFT)
    await _resume(gateway, request, client, *place)
    return None


async def _resume(gateway: Gateway, request: Request, client: Client, operation_id: str, position: int) -> None:
    found = await gateway.ledger.read(lambda tx: queries.by_id(tx, operation_id))
    if found is None or found.operation.session != request.session:
        raise Rejected(400, INVALID_REQUEST, "this Last-Event-ID is not from this MCP session")
    operation = found.operation
    # From here on the request is that call again.
    call = {"id": jsonvalue.decode(operation.request.encode()), "params": {"name": operation.tool}}
    request = replace(request, message=replace(request.message, method=messages.TOOLS_CALL, is_request=True, **call))
    waiter = gateway.new_waiter(request)
    with WaiterRegistration(gateway, operation, waiter) as registration:
        await gateway.ledger.write(lambda tx: outcomes.add_waiter(tx, operation, waiter), [operation.content])
        await client.open_stream()
        try:
            async with client.waiting(None):
                if feed := gateway.writes_in_flight.get(operation.id):
                    await delivery.follow_feed(client, feed, position)
                stored = await joining.wait_until_ended(
                    gateway, request, client, operation, lambda now: now.handle is not None
                )
        except TimeoutError:
            return
        ended, answer = stored.operation, Answer(refusal=without_result(stored.operation))
        if response := stored.handle or stored.result:
            receipt = answers.receipt("executed", ended, stored.run, ended.protected_until)
            answer = Answer(notes.with_contradiction(answers.replayed(request.message, response, receipt), ended))
        await answers.send_rendered(request, client, answers.rendered(gateway, request, answer, found.run))
        if not client.gone:
            registration.delivered(ended)
