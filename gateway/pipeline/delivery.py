"""A client's side of a tools/call: waits for the outcome, gives the answer, and records what became of it."""

import asyncio
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from gateway.config.rules import Effect, Rule
from gateway.core.decide import Action, lost_reply
from gateway.core.identity import Call, Intent, RunContext
from gateway.core.operation import Operation, State
from gateway.core.outcome import Ending
from gateway.core.refusals import Cause, Refusal
from gateway.features.erasure.rules import TAGS, with_tags
from gateway.features.loops.rules import Loop, LoopWatch, loop_refusal, repeats_refusal
from gateway.features.modes import rules as mode_rules
from gateway.features.modes import store as mode_store
from gateway.features.probes import answer_actions, verdict_actions
from gateway.ledger import outcomes
from gateway.ledger.outcomes import Waiter
from gateway.ledger.runs import CallRecord
from gateway.pipeline import answers, doubts, notes
from gateway.pipeline.answers import Answer
from gateway.pipeline.claim import Claim
from gateway.pipeline.doubts import answer_once_settled
from gateway.pipeline.gateway import Gateway
from gateway.pipeline.request import Client, Request
from gateway.pipeline.run_cache import CachedRun
from gateway.pipeline.send import LEASE_LOST, AttemptResult, Feed, RecordedResult
from gateway.protocol import headers, jsonvalue
from gateway.protocol.jsonvalue import JsonObject
from gateway.protocol.messages import failed
from gateway.telemetry import capture, logs

_INVITATION_SECONDS = 1
_RETURN_SECONDS = 2
_DELIVERY_SECONDS = 5
_IN_SPAN = ("decision", "reason", "would", "operation", "run", "loop")


class ToolCall(Struct, frozen=True):
    """A tools/call, with all that the policy says of it before the ledger is asked."""

    request: Request
    run_context: RunContext
    intent: Intent
    named: Rule
    """The tool's whole rule, of which `rule` may be one case."""
    rule: Rule
    refusal: Refusal | None = None
    hindrance: Refusal | None = None
    """Why it cannot be sent. A retry must still learn what became of its write."""
    write: Call | None = None
    """None for a read."""


class WaiterRegistration:
    """A client's place among those who wait for an operation's outcome. It is given up exactly once."""

    def __init__(self, gateway: Gateway, operation: Operation | None, waiter: Waiter) -> None:
        self._gateway = gateway
        self._operation = operation
        self._waiter = waiter
        self._timer: asyncio.TimerHandle | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.leave()

    def _take(self) -> Operation | None:
        operation, self._operation = self._operation, None
        if self._timer:
            self._timer.cancel()
        return operation

    def delivered(self, told: Operation) -> None:
        if self._take():
            waiter = self._waiter
            self._gateway.ledger.write_later(
                lambda tx: outcomes.delivered(tx, told, waiter), [told.content], retry=True
            )

    def leave(self, *, invited: bool = False) -> asyncio.Future[bool] | None:
        """Records that the client left without the outcome. The future is false if it had already cancelled."""
        if (operation := self._take()) is None:
            return None
        return self._gateway.ledger.write_with_retry(
            lambda tx: outcomes.remove_waiter(tx, operation, self._waiter, invited=invited), [operation.content]
        )

    def leave_soon(self) -> None:
        """The outcome is ready. A client that has stopped reading its stream must not keep others from it."""
        if self._operation and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_DELIVERY_SECONDS, self.leave)

    def stay(self) -> None:
        """Takes back `leave_soon`, since the outcome is not ready after all."""
        if timer := self._timer:
            self._timer = None
            timer.cancel()

    async def is_still_wanted(self) -> bool:
        """Leaves an operation that had no effect. False if the client cancelled, and would not hear of another try."""
        left = self.leave()
        return left is not None and await asyncio.shield(left)

    def leave_after(self, seconds: float) -> None:
        """For a client that was told to come back in this many seconds for the rest of its stream."""
        later = WaiterRegistration(self._gateway, self._take(), self._waiter)
        asyncio.get_running_loop().call_later(seconds + _RETURN_SECONDS, later.leave)


class Delivery:
    """The one mutable thing about a call: how far it has got. Leaving the `with` reports it, answered or not."""

    registration: WaiterRegistration
    """Set by `follow`."""

    def __init__(self, gateway: Gateway, request: Request, client: Client) -> None:
        self.request = request
        self.client = client
        self.run: str | None = None
        self.receipt: JsonObject = {}
        self.warnings: list[str] = []
        self.would: str | None = None
        """In observe mode, what enforcing would have done."""
        self.hindrance: Refusal | None = None
        self.cached_run: CachedRun | None = None
        self.resends = 0
        """How often the gateway has tried the call again by itself."""
        self.sent: str | None = None
        """The id of the operation that this call has sent, if any."""
        self.doubt: Answer | None = None
        """What is true of the call if such a try cannot be claimed, or a check refuses it: an earlier one was sent."""
        self._gateway = gateway
        self._config = gateway.config
        self._call: ToolCall | None = None
        self._claim: Claim | None = None
        self._hold: verdict_actions.Hold | None = None
        self._record: CallRecord | None = None

    def __enter__(self) -> Self:
        self._gateway.clients_in_tool_call.add(self.client)
        return self

    def __exit__(self, *_: object) -> None:
        if self._claim:
            self.registration.leave()
        self._gateway.clients_in_tool_call.discard(self.client)
        if self._call and self._record is None:
            self._log_call(self._call, None, 0)
        self._report()

    async def begin(self, call: ToolCall) -> Answer | None:
        """Looks up the call's run. Gives the answer if the policy alone refuses the call."""
        context, loops = call.run_context, self._config.loops
        self._loops = LoopWatch(loops, call.intent, call.rule, self._gateway.clock(), observing=context.observing)
        self._loops.exempt |= call.request.message.is_further_leg
        self._call, self.request, self.run = call, call.request, context.run
        if loops or call.write is None or context.observing:
            self.cached_run = await self._gateway.run_cache.of(context, self._loops.call.at)
            self._loops.look_back(self.cached_run.recent)
        if call.refusal and (refusal := self.enforced(call.refusal)):
            return self.turn_down(call, refusal)
        self.hindrance = call.hindrance and self.enforced(call.hindrance)
        return None

    @property
    def loop(self) -> Loop | None:
        """The loop that this call would carry past its limit."""
        return self._loops.blocking

    def enforced(self, refusal: Refusal | None) -> Refusal | None:
        """The refusal, unless observe mode notes it and lets the call go ahead."""
        if refusal and self._call and mode_rules.overlooks(self._call.run_context, refusal):
            self._observe(self._call, refusal.cause.reason)
            return None
        return refusal

    def _observe(self, call: ToolCall, would: str) -> None:
        """Notes what enforcing would have done. Only the first refusal counts, since it would have ended the call."""
        if self.would is None:
            self.would, intent, run = would, call.intent, self.run
            self._gateway.ledger.write_later(
                lambda tx: mode_store.add(tx, intent.upstream, intent.tool, would, run), [mode_store.LOCK]
            )

    def turn_down(self, call: ToolCall, refusal: Refusal) -> Answer:
        """Refuses a call that no transaction has counted. It still counts toward its run's turns and calls."""
        self._gateway.call_recorder.add(call.run_context, call=True, traffic=call.run_context.traffic)
        return Answer(refusal=loop_refusal(self.loop) if self.loop and repeats_refusal(self.loop, refusal) else refusal)

    def follow(self, claim: Claim) -> None:
        """From here on the client waits for the claim's operation."""
        self._claim, self.run = claim, claim.run
        self.registration = WaiterRegistration(self._gateway, claim.awaited, claim.waiter)
        self.warnings += [claim.warning] if claim.warning else []
        self.sent = claim.decision.own.id if claim.sends else self.sent
        joins = claim.decision.action is Action.JOIN
        self._loops.exempt |= claim.free or joins
        if claim.would and self._call:
            self._observe(self._call, claim.would)
        if claim.sends or joins:
            # What the log says if the client hangs up.
            self.receipt = answers.receipt("replayed" if joins else "executed", claim.decision.operation, claim.run)

    async def wait_for_verdict(self, doubt: Operation, deadline: float | None) -> Operation:
        self._hold = self._hold or verdict_actions.Hold(self._gateway, self.request, self.client, deadline)
        self.registration.stay()
        operation = await self._hold.until_verdict(doubt)
        self.registration.leave_soon()
        return operation

    async def give(self, answer: Answer | None) -> None:
        """Sends the answer. With None, the client has had it from the upstream, or will come back for it."""
        if answer is None:
            return
        if self._claim and answer.refusal and answer.refusal.cause is Cause.IN_PROGRESS:
            # Ahead of the answer, so that the retry finds the outcome missed on any replica.
            left = self.registration.leave(invited=True)
            await asyncio.wait([left], timeout=_INVITATION_SECONDS) if left else None
        if self._claim and (answer.refusal or self._claim.call.rule.verify or self._claim.call.rule.learn):
            answer, seen = await answer_actions.with_what_was_seen(self._gateway, self.request, self._claim, answer)
            self.warnings += [seen] if seen else []
        answer = answers.rendered(self._gateway, self.request, answer, self.run)
        self.receipt, body = answer.receipt or self.receipt, None
        if answer.response is not None:
            body = jsonvalue.texts(answer.response)
            response = await self.conclude(answer, sum(map(len, body)))
            if response is not answer.response:
                answer, body = replace(answer, response=response), None
        await answers.send_rendered(self.request, self.client, answer, body)
        if self._claim and answer.tells and not self.client.gone:
            self.registration.delivered(answer.tells)

    async def conclude(self, answer: Answer, size: int) -> JsonObject:
        """Records the call in its run, and gives its response with any warnings. The same object if there are none."""
        call, response = self._call, answer.response or {}
        if call is None or self._record:
            return response
        self._log_call(call, answer, size)
        if self.cached_run and self._loops.may_count_later:
            await self._gateway.run_cache.publish(call.run_context, self.cached_run)
        if call.run_context.observing or not self.warnings:
            return response
        if answer.refusal:
            return notes.added_to_refusal(response, " ".join(self.warnings))
        return notes.added(response, " ".join(self.warnings), text_only=answer.known_retry)

    def _log_call(self, call: ToolCall, answer: Answer | None, size: int) -> None:
        """`answer` is None for a call that ended with none."""
        receipt, refusal, loop = self.receipt, answer.refusal if answer else None, None
        if answer:
            response = answer.stored or answer.response or {}
            executed = receipt.get("decision") == "executed"
            errored = receipt.get("state") in (State.ERRORED, State.NOT_APPLIED)
            self._loops.answer(self._gateway.clock(), response, refusal, executed=executed, errored=errored)
            loop, warning = self._loops.verdict(self.cached_run.recent, refusal) if self.cached_run else (None, None)
            self.warnings += [warning] if warning else []
        self._record = CallRecord(
            self._loops.call,
            receipt.get("decision", "rejected"),
            receipt.get("reason"),
            answer is not None and failed(answer.response or {}),
            call.rule.effect,
            call.rule.origin,
            receipt.get("operation"),
            call.intent.step,
            self.request.trace.id if self.request.trace else None,
            loop,
            self._captured(call, answer),
            refusal.cause.name.lower() if refusal else None,
        )
        self._gateway.run_cache.record(call.run_context, self.cached_run, self._record, 0 if refusal else size)

    def _captured(self, call: ToolCall, answer: Answer | None) -> JsonObject | None:
        rule, intent = call.rule, call.intent
        if not rule.capture:
            return None
        sensitive = self._config.sensitive_in(intent.upstream, intent.tool)
        # A replay may echo a value that only the first call had, and which the mask therefore cannot know.
        unsafe = answer and answer.stored and (rule.ignore or rule.key) and (sensitive or rule.capture.mask)
        shown = answer.response if answer and not (answer.refusal or unsafe) else None
        kept = capture.captured(rule.capture, sensitive, intent.arguments, shown)
        return with_tags(kept, rule.subject, intent, self._loops.call.content) if kept and rule.subject else kept

    def _report(self) -> None:
        request, call, trace = self.request, self._call, self.request.trace
        classified = call and call.rule.effect is not Effect.DENY and (self.would or not call.refusal)
        facts: JsonObject = {
            "decision": "rejected",
            "run": self.run,
            "would": self.would,
            **self.receipt,
            "url": None,
            "loop": self._record.loop if self._record else None,
            "principal": request.principal,
            "upstream": request.upstream.name,
            "tool": request.message.params["name"][:255],
            "effect": call.rule.effect if call and classified else None,
            "hung_up": self.client.gone or None,
            "trace_id": trace.id if trace else None,
        }
        logs.routine("decision", facts)
        self._gateway.metrics.decided(request.upstream.name, facts["decision"], facts.get("reason"), facts["loop"])
        if not (trace and trace.exported):
            return
        earlier = self._claim.decision.subject if self._claim and not self._claim.sends else None
        # Nothing is shown of another principal's operation.
        if earlier and earlier.principal == request.principal and earlier.trace_id and earlier.span_id:
            trace.link(earlier.trace_id, earlier.span_id)
        trace.span.attributes.update({f"onceward.{name}": facts[name] for name in _IN_SPAN if facts.get(name)})
        for name, value in (self._record.captured or {}).items() if self._record else ():
            if name != TAGS:
                trace.span.attributes[f"gen_ai.tool.call.{name}"] = jsonvalue.encode(value).decode()


CLAIM_AGAIN = Answer()
"""In place of an answer: the call is to be claimed afresh."""


async def answer_without_sending(gateway: Gateway, delivery: Delivery, claim: Claim) -> Answer:
    """For a claim that did not send. It may be the gateway's own second try at a call that it has sent."""
    decision, met = claim.decision, claim.decision.subject
    if met is None and delivery.doubt:
        return delivery.doubt
    if decision.action is Action.REPLAY and met and met.id == delivery.sent and met.state is State.SUCCEEDED:
        # The first try's answer came late, or another caller's resend brought it. That is no replay.
        return await answer_once_settled(gateway, delivery.request, claim, met)
    return await answers.answer_for(gateway, delivery.request, claim)


async def wait_for_attempt(
    gateway: Gateway, delivery: Delivery, claim: Claim, feed: Feed, deadline: float | None
) -> Answer | None:
    """What the sender of a write is told. None if the upstream paused its stream, for the client to resume."""
    sent, in_progress = feed.operation, Answer(refusal=Refusal(Cause.IN_PROGRESS, feed.operation))
    feed.on_recorded = delivery.registration.leave_soon
    try:
        async with delivery.client.waiting(deadline):
            recorded = await follow_feed(delivery.client, feed, may_pause=True)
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
    if (operation.forwarded or operation.probed) and _is_doubt(attempt, sent):
        if (settled := await doubts.settle(gateway, delivery, claim, deadline, operation, attempt)) is None:
            delivery.resends += 1
            unknown = Refusal(lost_reply(claim.call, operation, gateway.clock()), operation)
            delivery.doubt = Answer(refusal=unknown) if operation.forwarded else None
            return CLAIM_AGAIN
        operation = settled
    return await _told(gateway, delivery, claim, operation, attempt)


def _is_doubt(attempt: AttemptResult, sent: Operation) -> bool:
    if attempt.outcome.state_of(sent) is State.UNKNOWN:
        return _left_in_doubt(attempt, sent)
    return attempt.outcome.ending is Ending.ERRORED


async def _told(
    gateway: Gateway, delivery: Delivery, claim: Claim, operation: Operation, attempt: AttemptResult
) -> Answer:
    sent = claim.decision.own
    overruled = attempt.outcome.ending is Ending.ERRORED and operation.state is State.SUCCEEDED
    overruled &= not claim.request.run_context.observing
    late_answer = operation.state is State.SUCCEEDED and operation.has_result and _is_doubt(attempt, sent)
    if late_answer or (operation.owner is None and (overruled or _left_in_doubt(attempt, sent))):
        return await answer_once_settled(gateway, delivery.request, claim, operation)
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
    if status is None or (headers.is_outage(status) and not answered):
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
    return Answer(response, receipt, 200 if headers.is_outage(status) else status, attempt.headers)


async def follow_feed(
    client: Client, feed: Feed, position: int = 0, *, may_pause: bool = False
) -> RecordedResult | None:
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
