"""Waits for an operation that another call has in flight, on this replica or any other."""

import asyncio
import contextlib
from collections.abc import Callable

from msgspec.structs import replace

from gateway.core.decide import Action, Decision, outcome_for
from gateway.core.operation import Operation, State
from gateway.core.refusals import Cause, Refusal
from gateway.db.database import LedgerUnavailable
from gateway.features.probes.rules import DOUBTS
from gateway.ledger import queries
from gateway.ledger.queries import StoredOperation
from gateway.pipeline.answers import Answer
from gateway.pipeline.claim import Claim
from gateway.pipeline.delivery import CLAIM_AGAIN, Delivery, answer_without_sending
from gateway.pipeline.gateway import Gateway
from gateway.pipeline.request import Client, Request
from gateway.protocol import messages

_FIRST_PAUSE_SECONDS = 0.01
_LONGEST_PAUSE_SECONDS = 0.25


async def wait_for_joined(gateway: Gateway, delivery: Delivery, claim: Claim, deadline: float | None) -> Answer:
    """The answer of the operation in flight that the call joined, or CLAIM_AGAIN if that had no effect."""
    request, client, joined = delivery.request, delivery.client, claim.decision.own

    def has_handle(stored: StoredOperation) -> bool:
        return stored.handle is not None and messages.accepts_task(request.message, stored.handle)

    try:
        async with client.waiting(deadline):
            stored = await wait_until_ended(gateway, request, client, joined, has_handle)
        ended = stored.operation
        waits = ended.probed and ended.state in DOUBTS and not ended.was_turned_away
        if waits and (await delivery.wait_for_verdict(ended, deadline)).revision != ended.revision:
            async with client.waiting(deadline):
                stored = await wait_until_ended(gateway, request, client, joined, has_handle)
            ended = stored.operation
        if ended.state is State.NOT_APPLIED:
            async with client.waiting(deadline):
                still_wanted = await delivery.registration.is_still_wanted()
            return CLAIM_AGAIN if still_wanted else Answer(refusal=Refusal(Cause.NOT_APPLIED, ended))
    except TimeoutError:
        return Answer(refusal=Refusal(Cause.IN_PROGRESS, joined))
    if ended.state is State.SENT:
        decision, result = Decision(Action.REPLAY, ended), stored.handle
    else:
        decision, result = outcome_for(claim.call, ended, gateway.clock(), repeat=claim.decision.repeat), stored.result
    finished = replace(claim, decision=decision, awaited=ended, result=result, seen=stored.seen)
    return await answer_without_sending(gateway, delivery, finished)


async def wait_until_ended(
    gateway: Gateway,
    request: Request,
    client: Client,
    operation: Operation,
    enough: Callable[[StoredOperation], bool] | None = None,
) -> StoredOperation:
    """Watches the ledger until the operation is no longer in flight, or `enough` holds. It waits out an outage."""
    pause = _FIRST_PAUSE_SECONDS
    while True:
        feed = gateway.writes_in_flight.get(operation.id)
        if feed is None or feed.recorded:
            await asyncio.sleep(pause)
        else:
            if feed.has_question and feed.operation.session == request.session and not request.message.modern:
                # The call that began it has gone, and only this MCP session can give the upstream its answer.
                await client.open_stream()
                await client.emit(feed.after(feed.passed_on)[1])
            await feed.changed(_LONGEST_PAUSE_SECONDS)
            if feed.recorded is None:
                continue
        with contextlib.suppress(LedgerUnavailable):
            stored = await gateway.ledger.read_inline(lambda tx: queries.by_id(tx, operation.id))
            if stored and (stored.operation.state is not State.SENT or (enough and enough(stored))):
                return stored
        pause = min(pause * 1.5, _LONGEST_PAUSE_SECONDS)
