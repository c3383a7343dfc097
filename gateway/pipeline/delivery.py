"""Gives a tools/call its answer, and records what became of it: in the ledger, the log, the metrics and its span."""

import asyncio
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from gateway.config.rules import Effect, Rule
from gateway.core.call import Call, RunContext
from gateway.core.decide import Action
from gateway.core.identity import Intent
from gateway.core.operation import Operation
from gateway.core.refusals import Cause, Refusal
from gateway.features.loops.rules import Loop, LoopWatch, loop_refusal, repeats_refusal
from gateway.features.modes import rules as mode_rules
from gateway.features.modes import store as mode_store
from gateway.ledger import waiters
from gateway.ledger.call_log import CallRecord
from gateway.ledger.waiters import Waiter
from gateway.pipeline import answers, notes
from gateway.pipeline.answers import Answer
from gateway.pipeline.claim import Claim
from gateway.pipeline.gateway import Gateway
from gateway.pipeline.request import Client, Request
from gateway.pipeline.run_cache import CachedRun
from gateway.protocol import jsonvalue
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
            self._gateway.ledger.write_later(lambda tx: waiters.delivered(tx, told, waiter), [told.content], retry=True)

    def leave(self, *, invited: bool = False) -> asyncio.Future[bool] | None:
        """Without the outcome. The future is false if the client had cancelled already."""
        if (operation := self._take()) is None:
            return None
        return self._gateway.ledger.write_with_retry(
            lambda tx: waiters.leave(tx, operation, self._waiter, invited=invited), [operation.content]
        )

    def leave_soon(self) -> None:
        """The outcome is ready. A client that has stopped reading its stream must not keep others from it."""
        if self._operation and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_DELIVERY_SECONDS, self.leave)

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
        self._gateway = gateway
        self._config = gateway.config
        self._call: ToolCall | None = None
        self._claim: Claim | None = None
        self._record: CallRecord | None = None

    def __enter__(self) -> Self:
        self._gateway.calling.add(self.client)
        return self

    def __exit__(self, *_: object) -> None:
        if self._claim:
            self.registration.leave()
        self._gateway.calling.discard(self.client)
        if self._call and self._record is None:
            self._log_call(self._call, None, 0)
        self._report()

    async def begin(self, call: ToolCall) -> Answer | None:
        """Looks up the call's run. Gives the answer if the policy alone refuses the call."""
        context, loops = call.run_context, self._config.loops
        self._loops = LoopWatch(loops, call.intent, call.rule, self._gateway.clock(), observing=context.observing)
        self._loops.exempt |= call.request.is_further_leg
        self._call, self.run = call, context.run
        if loops or call.write is None or context.observing:
            self.cached_run = await self._gateway.run_cache.of(context, self._loops.call.at)
            self._loops.look_back(self.cached_run.recent)
        if refusal := self.enforced(call.refusal):
            return self.turn_down(call, refusal)
        self.hindrance = self.enforced(call.hindrance)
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
        """Only the first counts: enforcing would have stopped the call there."""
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
        joins = claim.decision.action is Action.JOIN
        self._loops.exempt |= claim.free or joins
        if claim.would and self._call:
            self._observe(self._call, claim.would)
        if claim.sends or joins:
            # What the log says if the client hangs up.
            self.receipt = answers.receipt("replayed" if joins else "executed", claim.decision.operation, claim.run)

    async def give(self, answer: Answer | None) -> None:
        """None: the client has had its answer from the upstream, or will come back for it."""
        if answer is None:
            return
        if self._claim and answer.refusal and answer.refusal.cause is Cause.IN_PROGRESS:
            # Ahead of the answer, so that the retry finds the outcome missed on any replica.
            left = self.registration.leave(invited=True)
            await asyncio.wait([left], timeout=_INVITATION_SECONDS) if left else None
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
            self._loops.answer(self._gateway.clock(), response, refusal, executed=receipt.get("decision") == "executed")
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
        return capture.captured(rule.capture, sensitive, intent.arguments, shown)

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
            trace.span.attributes[f"gen_ai.tool.call.{name}"] = jsonvalue.encode(value).decode()
