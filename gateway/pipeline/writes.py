"""A write, from its claim to its answer."""

import asyncio
import contextlib

from msgspec.structs import replace

from gateway.core.call import Call
from gateway.core.decide import Action, Decision, lost_reply, outcome_for
from gateway.core.operation import Operation, State
from gateway.core.outcome import Ending
from gateway.core.refusals import Cause, Refusal
from gateway.db.database import LedgerUnavailable
from gateway.features.modes import actions as mode_actions
from gateway.ledger import queries
from gateway.ledger.queries import StoredOperation
from gateway.pipeline import answers, claiming, notes, send, wait
from gateway.pipeline.claim import ClaimResult
from gateway.pipeline.exchange import Exchange
from gateway.pipeline.feed import AttemptResult
from gateway.pipeline.relay import is_outage, pass_on, relay
from gateway.pipeline.wait import WaiterRegistration
from gateway.pipeline.watch import Watch
from gateway.protocol import answers as protocol_answers
from gateway.protocol import tasks
from gateway.protocol.jsonvalue import JsonObject
from gateway.telemetry.masking import Mask


async def write(exchange: Exchange, watch: Watch, call: Call, hindrance: Refusal | None) -> None:
    """`hindrance` is what it gets in place of being sent."""
    run_context, deadline = watch.run_context, exchange.deadline(call.rule.answer_within)
    while True:
        try:
            claimed = await claiming.claim(
                exchange, call, run_context, hindrance=hindrance, loop=watch.loop, deadline=deadline
            )
        except LedgerUnavailable as error:
            cause = Cause.LEDGER_IN_DOUBT if error.advice else Cause.LEDGER_UNAVAILABLE
            refusal = Refusal(cause, detail=error.advice or "")
            if watch.in_shadow or not mode_actions.overlooks(exchange, refusal):
                return await exchange.refuse(refusal)
            exchange.receipt = {"decision": "forwarded"}
            return await relay(exchange, is_write=True)
        verdict = claimed.verdict
        exchange.run = verdict.run
        if verdict.would:
            mode_actions.note(exchange, verdict.would)
        decision, operation = verdict.decision, verdict.decision.operation
        if not decision.sends:
            exchange.earlier = operation or (decision.refusal.operation if decision.refusal else None)
        watch.exempt = watch.exempt or verdict.free or decision.action is Action.JOIN
        watch.warnings += [verdict.warning] if verdict.warning else []
        if operation and operation.state is State.SHADOWED:
            return await mode_actions.answer(exchange, verdict, operation, claimed.sight)
        with WaiterRegistration(exchange, verdict.awaited, claimed.waiter) as place:
            try:
                if decision.sends and operation:
                    return await _send(exchange, verdict.call, operation, claimed.term, place, deadline)
                if decision.action is not Action.JOIN or operation is None:
                    return await _tell(exchange, call, verdict, place)
                if await _join(exchange, call, decision, operation, place, deadline):
                    return None
            except TimeoutError:
                return await _in_progress(exchange, operation, place)
        # What it joined had no effect, so nothing stands in its way now.
        run_context = replace(run_context, counted=True)


async def _send(
    exchange: Exchange, call: Call, sent: Operation, term: int, place: WaiterRegistration, deadline: float | None
) -> None:
    feed = send.launch(exchange, call, sent, term)
    feed.on_landing = place.hurry
    exchange.receipt = answers.receipt("executed", sent, exchange.run)
    async with exchange.caller.waiting(deadline):
        landing = await wait.follow(exchange, feed, may_pause=True)
    if landing is None:
        place.leave_after(feed.paused_for or 0)
    elif landing.arrival is None:
        await _in_progress(exchange, sent, place)
    elif landing.arrival.outcome.session_gone and landing.operation.state is State.UNKNOWN and sent.never_twice:
        # Without a 404 the client would stay in its dead session. When it sends the call again, it meets the doubt.
        await pass_on(exchange, 404, [], b"Session not found")
    elif landing.operation.owner is None and _left_in_doubt(landing.arrival, sent):
        await _tell_verdict(exchange, call, landing.operation, place)
    else:
        await _report(exchange, call, landing.operation, landing.arrival)
        # The ledger may have moved on since this attempt ended, to an outcome that the caller has not been told.
        if landing.arrival.outcome.state_of(sent) is landing.operation.state:
            place.delivered(landing.operation)


def _left_in_doubt(arrival: AttemptResult, sent: Operation) -> bool:
    """A second send that is turned away says nothing about the first. A 404 is relayed, to have a session renewed."""
    unknown = arrival.outcome.state_of(sent) is State.UNKNOWN
    return unknown and (arrival.outcome.ending is Ending.LOST or (sent.forwarded is not None and arrival.status != 404))


async def _tell_verdict(exchange: Exchange, call: Call, settled: Operation, place: WaiterRegistration) -> None:
    """Its reply was lost, and a probe or an operator has since said what happened."""
    if settled.state is State.NOT_APPLIED:
        return await exchange.refuse(Refusal(Cause.NOT_APPLIED, settled))
    stored = None
    with contextlib.suppress(LedgerUnavailable):
        stored = await exchange.gateway.ledger.read_inline(lambda tx: queries.by_id(tx, settled.id))
    if stored and stored.result:
        # Its answer has come after all.
        exchange.receipt = answers.receipt("executed", settled, exchange.run, settled.protected_until)
        response = answers.replayed(exchange.message, stored.result, exchange.receipt)
        await exchange.answer(_checked(exchange, response, settled))
        return place.delivered(settled)
    unanswered, seen = replace(settled, has_result=False), stored.seen if stored else None
    decision = outcome_for(call, unanswered, exchange.gateway.clock(), repeat=False)
    return await _tell(exchange, call, ClaimResult(decision, exchange.run or "", 0, call, settled, seen=seen), place)


async def _report(exchange: Exchange, call: Call, operation: Operation, arrival: AttemptResult) -> None:
    """Tells the sender how its own attempt ended."""
    outcome, status = arrival.outcome, arrival.status
    answered = outcome.answer is not None and outcome.answer.answers(exchange.message.id)
    exchange.receipt = answers.receipt("executed", operation, exchange.run, operation.protected_until)
    if exchange.observing:
        exchange.receipt |= {"mode": "observe"} | ({"would": exchange.would} if exchange.would else {})
    if _left_in_doubt(arrival, operation):
        await exchange.refuse(Refusal(lost_reply(call, operation, exchange.gateway.clock()), operation))
    elif outcome.answer is None and outcome.ending is not Ending.NO_EFFECT:
        await exchange.refuse(Refusal(Cause.RESULT_TOO_LARGE, operation))
    elif outcome is send.LEASE_LOST:
        await exchange.refuse(Refusal(Cause.LEDGER_UNAVAILABLE, operation))
    elif status is None or (is_outage(status) and not answered):
        await exchange.refuse(Refusal(Cause.UPSTREAM_UNAVAILABLE, operation, outcome.detail or "", arrival.retry_after))
    elif outcome.answer:
        response = answers.executed(outcome.answer.body, exchange.receipt)
        if answered:
            response = _checked(exchange, response, operation)
        if status == 200:
            response = response | {"jsonrpc": "2.0", "id": exchange.message.id}
        await exchange.answer(response, 200 if is_outage(status) else status, arrival.headers)
    else:
        await pass_on(exchange, status, arrival.headers, arrival.body)


async def _join(
    exchange: Exchange,
    call: Call,
    joined: Decision,
    operation: Operation,
    place: WaiterRegistration,
    deadline: float | None,
) -> bool:
    """Waits for the operation in flight, and gives its answer. False if the call should now be decided afresh."""

    def has_handle(stored: StoredOperation) -> bool:
        return stored.handle is not None and tasks.takes_handle(exchange.message, stored.handle)

    exchange.receipt = answers.receipt("replayed", operation, exchange.run)
    async with exchange.caller.waiting(deadline):
        stored = await wait.until_ended(exchange, operation, has_handle)
    ended = stored.operation
    if ended.state is State.NOT_APPLIED:
        async with exchange.caller.waiting(deadline):
            left = place.leave()
            still_wanted = await asyncio.shield(left) if left else False
        if still_wanted:
            return False
        # It was cancelled while it waited. Nobody would hear the outcome of sending it now.
        await exchange.refuse(Refusal(Cause.NOT_APPLIED, ended))
        return True
    if ended.state is State.SENT:
        decision, result = Decision(Action.REPLAY, ended), stored.handle
    else:
        decision, result = outcome_for(call, ended, exchange.gateway.clock(), repeat=joined.repeat), stored.result
    await _tell(
        exchange,
        call,
        ClaimResult(decision, exchange.run or stored.run, 0, call, ended, result, seen=stored.seen),
        place,
    )
    return True


async def _tell(exchange: Exchange, call: Call, verdict: ClaimResult, place: WaiterRegistration) -> None:
    """Answers a call that is not sent."""
    decision, operation, result = verdict.decision, verdict.decision.operation, verdict.result
    if decision.action is Action.REJECT_STATE:
        raise exchange.message.invalid(
            "this requestState was not given to this caller for this call, or it has expired"
        )
    if decision.refusal:
        config = exchange.gateway.config
        sensitive = config.sensitive_in(call.intent.upstream, call.intent.tool)
        if earlier := decision.refusal.operation:
            sensitive += config.sensitive_in(earlier.upstream, earlier.tool)
        mask = Mask(sensitive, call.intent.arguments, verdict.arguments, result, verdict.seen)
        seen = (
            verdict.seen if config.probes_are_open_to(exchange.agent, call.intent.upstream, call.intent.tool) else None
        )
        await exchange.refuse(answers.explained(decision.refusal, call, verdict.arguments, result, seen, mask))
    elif decision.action is Action.REPLAY and result is None:
        await exchange.refuse(Refusal(Cause.RESULT_EXPIRED, operation))
    elif (
        operation is None or result is None or (protocol_answers.asks_for_input(result) and not exchange.message.modern)
    ):
        return await _in_progress(exchange, operation, place)
    else:
        exchange.receipt = answers.receipt("replayed", operation, exchange.run, decision.protected_until)
        await _replay(exchange, call, operation, await _owed_handle(exchange, operation) or result, decision.repeat)
    if verdict.awaited:
        place.delivered(verdict.awaited)
    return None


async def _replay(exchange: Exchange, call: Call, operation: Operation, result: JsonObject, repeat: bool) -> None:
    """`repeat`: the caller may have had this answer before, and so is told that nothing was done again."""
    known_retry = not repeat or _has_its_key_or_step(call, operation)
    if exchange.watch:
        exchange.watch.stored, exchange.watch.known_retry = result, known_retry
    response = _checked(exchange, answers.replayed(exchange.message, result, exchange.receipt), operation)
    if repeat:
        response = notes.added(response, answers.repeat_note(call, operation), text_only=known_retry)
    await exchange.answer(response)


def _has_its_key_or_step(call: Call, operation: Operation) -> bool:
    if call.intent.key is not None:
        return call.intent.key == operation.key
    # Through a business key, a call can meet the step of that name in another run.
    in_its_run = call.business is None or call.primary.digest == operation.identity
    return call.intent.step is not None and call.intent.step == operation.step and in_its_run


def _checked(exchange: Exchange, response: JsonObject, operation: Operation) -> JsonObject:
    return response if exchange.observing else notes.with_contradiction(response, operation)


async def _owed_handle(exchange: Exchange, operation: Operation) -> JsonObject | None:
    """A legacy call that asks for a task must get a handle, even when the task has ended."""
    if operation.task is None or exchange.message.modern or exchange.message.params.get("task") is None:
        return None
    stored = await exchange.gateway.ledger.read(lambda tx: queries.by_id(tx, operation.id))
    return stored.handle if stored and stored.handle and tasks.takes_handle(exchange.message, stored.handle) else None


async def _in_progress(exchange: Exchange, operation: Operation | None, place: WaiterRegistration) -> None:
    await place.leave_invited()
    await exchange.refuse(Refusal(Cause.IN_PROGRESS, operation))
