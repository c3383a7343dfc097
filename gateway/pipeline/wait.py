"""A client's wait for an operation's outcome: from its own attempt, or from one that it joined, on any replica."""

import asyncio
import contextlib
from collections.abc import Callable

from msgspec.structs import replace

from gateway.core.decide import Action, Decision, lost_reply, outcome_for
from gateway.core.operation import Operation, State
from gateway.core.outcome import Ending
from gateway.core.refusals import Cause, Refusal
from gateway.db.database import LedgerUnavailable
from gateway.ledger import queries
from gateway.ledger.queries import StoredOperation
from gateway.pipeline import answers
from gateway.pipeline.answers import Answer
from gateway.pipeline.attempt import AttemptResult
from gateway.pipeline.claim import Claim
from gateway.pipeline.delivery import Delivery
from gateway.pipeline.gateway import Gateway
from gateway.pipeline.request import Client, Request
from gateway.pipeline.send import LEASE_LOST, Feed, RecordedResult
from gateway.protocol import messages

_FIRST_PAUSE_SECONDS = 0.01
_LONGEST_PAUSE_SECONDS = 0.25


async def for_attempt(
    gateway: Gateway, delivery: Delivery, claim: Claim, feed: Feed, deadline: float | None
) -> Answer | None:
    """What the sender of a write is told. None if the upstream paused its stream, for the client to resume."""
    sent, in_progress = feed.operation, Answer(refusal=Refusal(Cause.IN_PROGRESS, feed.operation))
    feed.on_recorded = delivery.registration.leave_soon
    try:
        async with delivery.client.waiting(deadline):
            recorded = await follow(delivery.client, feed, may_pause=True)
    except TimeoutError:
        return in_progress
    if recorded is None:
        delivery.registration.leave_after(feed.paused_for or 0)
        return None
    operation, attempt = recorded.operation, recorded.attempt
    if attempt is None:
        return in_progress
    if attempt.outcome.session_gone and operation.state is State.UNKNOWN and sent.never_twice:
        # Without a 404 the client would stay in its dead session. When it sends the call again, it meets the doubt.
        return Answer(status=404, text=b"Session not found")
    if operation.owner is None and _left_in_doubt(attempt, sent):
        return await _settled_since(gateway, delivery.request, claim, operation)
    answer = _how_it_ended(gateway, delivery, claim, operation, attempt)
    # The ledger may have moved on since this attempt ended, to an outcome that the client has not been told.
    return replace(answer, tells=operation) if attempt.outcome.state_of(sent) is operation.state else answer


def _left_in_doubt(attempt: AttemptResult, sent: Operation) -> bool:
    """A second send that is turned away says nothing about the first. A 404 is relayed, to have a session renewed."""
    unknown = attempt.outcome.state_of(sent) is State.UNKNOWN
    return unknown and (attempt.outcome.ending is Ending.LOST or (sent.forwarded is not None and attempt.status != 404))


def _how_it_ended(
    gateway: Gateway, delivery: Delivery, claim: Claim, operation: Operation, attempt: AttemptResult
) -> Answer:
    outcome, status, message = attempt.outcome, attempt.status, delivery.request.message
    answered = outcome.answer is not None and outcome.answer.answers(message.id)
    if _left_in_doubt(attempt, operation):
        return Answer(refusal=Refusal(lost_reply(claim.call, operation, gateway.clock()), operation))
    if outcome.answer is None and outcome.ending is not Ending.NO_EFFECT:
        return Answer(refusal=Refusal(Cause.RESULT_TOO_LARGE, operation))
    if outcome is LEASE_LOST:
        return Answer(refusal=Refusal(Cause.LEDGER_UNAVAILABLE, operation))
    if status is None or (answers.is_outage(status) and not answered):
        return Answer(refusal=Refusal(Cause.UPSTREAM_UNAVAILABLE, operation, outcome.detail or "", attempt.retry_after))

    receipt = answers.receipt("executed", operation, claim.run, operation.protected_until)
    if claim.request.run_context.observing:
        receipt |= {"mode": "observe"} | ({"would": delivery.would} if delivery.would else {})
    if outcome.answer is None:
        return Answer(None, receipt, status, attempt.headers, text=attempt.body)
    response = answers.executed(outcome.answer.body, receipt)
    if answered:
        response = answers.with_contradiction(claim, response, operation)
    if status == 200:
        response = response | {"jsonrpc": "2.0", "id": message.id}
    return Answer(response, receipt, 200 if answers.is_outage(status) else status, attempt.headers)


async def _settled_since(gateway: Gateway, request: Request, claim: Claim, settled: Operation) -> Answer:
    """The reply was lost, and a probe or an operator has since said what happened."""
    if settled.state is State.NOT_APPLIED:
        return Answer(refusal=Refusal(Cause.NOT_APPLIED, settled))
    stored = None
    with contextlib.suppress(LedgerUnavailable):
        stored = await gateway.ledger.read_inline(lambda tx: queries.by_id(tx, settled.id))
    if stored and stored.result:
        # The answer has come after all.
        receipt = answers.receipt("executed", settled, claim.run, settled.protected_until)
        response = answers.replayed(request.message, stored.result, receipt)
        return Answer(answers.with_contradiction(claim, response, settled), receipt, tells=settled)
    decision = outcome_for(claim.call, replace(settled, has_result=False), gateway.clock(), repeat=False)
    ended = replace(claim, decision=decision, awaited=settled, seen=stored.seen if stored else None)
    return await answers.answer_for(gateway, request, ended)


async def for_joined(gateway: Gateway, delivery: Delivery, claim: Claim, deadline: float | None) -> Answer | None:
    """The answer of the operation in flight that the call joined. None if that had no effect."""
    request, client, joined = delivery.request, delivery.client, claim.decision.own

    def has_handle(stored: StoredOperation) -> bool:
        return stored.handle is not None and messages.accepts_task(request.message, stored.handle)

    try:
        async with client.waiting(deadline):
            stored = await until_ended(gateway, request, client, joined, has_handle)
            ended = stored.operation
            if ended.state is State.NOT_APPLIED:
                left = delivery.registration.leave()
                still_wanted = left is not None and await asyncio.shield(left)
                # If it was cancelled while it waited, nobody would hear the outcome of sending it now.
                return None if still_wanted else Answer(refusal=Refusal(Cause.NOT_APPLIED, ended))
    except TimeoutError:
        return Answer(refusal=Refusal(Cause.IN_PROGRESS, joined))
    if ended.state is State.SENT:
        decision, result = Decision(Action.REPLAY, ended), stored.handle
    else:
        decision, result = outcome_for(claim.call, ended, gateway.clock(), repeat=claim.decision.repeat), stored.result
    finished = replace(claim, decision=decision, awaited=ended, result=result, seen=stored.seen)
    return await answers.answer_for(gateway, request, finished)


async def follow(client: Client, feed: Feed, position: int = 0, *, may_pause: bool = False) -> RecordedResult | None:
    """Passes a write's stream on to the client until its outcome is recorded. None if the upstream paused it first."""
    while True:
        if feed.headers is not None and not client.streaming:
            await client.open_stream(feed.headers)
        position, events = feed.after(position)
        if events:
            await client.emit(events)
        elif feed.recorded or (may_pause and feed.paused_for):
            return feed.recorded
        else:
            await feed.changed()


async def until_ended(
    gateway: Gateway,
    request: Request,
    client: Client,
    operation: Operation,
    enough: Callable[[StoredOperation], bool] | None = None,
) -> StoredOperation:
    """Watches the ledger until the operation is no longer in flight, or `enough` holds. It waits out an outage."""
    pause = _FIRST_PAUSE_SECONDS
    while True:
        feed = gateway.flights.get(operation.id)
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
