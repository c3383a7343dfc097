"""Forwards a read unless a stop, plan or budget refuses it, and handles a write while the ledger is down."""

import contextlib

from msgspec.structs import replace

from gateway.config.rules import Effect, Rule
from gateway.core.identity import Call, Intent, digest, identify, request_state_digest
from gateway.core.operation import State
from gateway.core.refusals import Cause, Refusal
from gateway.db.database import LedgerUnavailable
from gateway.features.budgets import store as budget_store
from gateway.features.loops import rules as loop_rules
from gateway.features.plans import store as plan_store
from gateway.ledger import matching, runs
from gateway.pipeline.answers import Answer, rendered
from gateway.pipeline.claim import claim_read
from gateway.pipeline.delivery import Delivery, ToolCall
from gateway.pipeline.gateway import Gateway
from gateway.pipeline.relay import relay
from gateway.pipeline.request import with_key_and_step
from gateway.protocol.jsonvalue import Json, JsonObject
from gateway.protocol.messages import Received, Rejected, asks_for_input


async def forward_read(gateway: Gateway, call: ToolCall, delivery: Delivery) -> Answer | None:
    """None once the upstream's answer has been relayed."""
    cached, intent, run_context = delivery.cached_run, call.intent, call.run_context
    barred = cached and cached.plan and cached.plan.forbids(intent.upstream, intent.tool)
    if refusal := (delivery.enforced(plan_store.BARRED) if barred else None) or delivery.hindrance:
        return delivery.turn_down(call, refusal)
    if gateway.stopping:
        return Answer(refusal=Refusal(Cause.OVERLOADED, detail="is stopping"))
    budgeted = run_context.allowance.limits_reads or (cached is not None and cached.limited)
    if refusal := await _check_and_count(gateway, call, delivery, budgeted=budgeted):
        return Answer(refusal=refusal)

    async def conclude(received: Received) -> JsonObject | None:
        if not received.answers(call.request.message.id):
            return None
        if budgeted and asks_for_input(received.body):
            leg = _leg(intent, received.body["result"].get("requestState"))
            with contextlib.suppress(LedgerUnavailable):
                locks = runs.locks_of(run_context)
                await gateway.ledger.write(lambda tx: budget_store.expect_leg(tx, run_context, leg), locks)
        answer = _in_a_loop(gateway, call, delivery, received.body) if delivery.loop else None
        return await delivery.conclude(answer or Answer(received.body), len(received.raw))

    delivery.receipt = {"decision": "forwarded"}
    return await relay(gateway, call.request, delivery.client, conclude)


def _in_a_loop(gateway: Gateway, call: ToolCall, delivery: Delivery, response: JsonObject) -> Answer | None:
    """The refusal for an answer that only continues a loop. None for news."""
    if not (gateway.config.loops and delivery.cached_run):
        return None
    summary = loop_rules.summary_of(call.intent, call.rule, gateway.clock())
    found = loop_rules.refusal_after_read(gateway.config.loops, delivery.cached_run.recent, summary, response)
    if (refusal := delivery.enforced(found)) is None:
        return None
    answer = rendered(gateway, call.request, Answer(refusal=refusal, stored=response), delivery.run)
    delivery.receipt = answer.receipt
    return answer


async def forward_unrecorded(
    gateway: Gateway, call: ToolCall, delivery: Delivery, outage: LedgerUnavailable
) -> Answer | None:
    """A write while the ledger is down. It is refused, unless the gateway only observes."""
    cause = Cause.LEDGER_IN_DOUBT if outage.advice else Cause.LEDGER_UNAVAILABLE
    refusal = Refusal(cause, detail=outage.advice or "")
    in_shadow = call.intent.shadow or (delivery.cached_run is not None and delivery.cached_run.shadow)
    if in_shadow or delivery.enforced(refusal):
        return Answer(refusal=refusal)
    delivery.receipt = {"decision": "forwarded"}
    return await relay(gateway, call.request, delivery.client, is_write=True)


async def _check_and_count(gateway: Gateway, call: ToolCall, delivery: Delivery, *, budgeted: bool) -> Refusal | None:
    """A read with no budget needs no transaction: its run's stop is cached, and it is counted in the background."""
    recorder, run_context, cached = gateway.call_recorder, call.run_context, delivery.cached_run
    stop = cached.stop.refusal if cached and cached.stop else None
    try:
        if gateway.unresolved_tools and (held := delivery.enforced(await _refusal_for_open_write(gateway, call))):
            recorder.add(run_context, count_usage=True)
            return held
        if budgeted:
            refusal = await _claim(gateway, call, delivery)
        else:
            counts, traffic = not (call.request.message.is_further_leg or stop), 0 if stop else run_context.traffic
            recorder.add(run_context, call=counts, count_usage=True, traffic=traffic)
            refusal = stop
        # Its usage has been counted, whatever the verdict.
        run_context = replace(run_context, usage=None) if refusal else run_context
    except LedgerUnavailable:
        refusal = stop or Refusal(Cause.LEDGER_UNAVAILABLE)
    if refusal and delivery.enforced(refusal) is None:
        recorder.add(run_context, call=True, traffic=run_context.traffic)
        return None
    return refusal


async def _claim(gateway: Gateway, call: ToolCall, delivery: Delivery) -> Refusal | None:
    request, state = call.request, call.request.message.params.get("requestState")
    own_state = request.seal.open("requestState", state) if isinstance(state, str) else state
    leg = _leg(call.intent, own_state) if request.message.is_further_leg else None
    delivery.run, refusal, warning = await gateway.ledger.write(
        lambda tx: claim_read(tx, call.intent, call.rule, call.run_context, leg),
        runs.locks_of(call.run_context),
        brief=True,
    )
    delivery.warnings += [warning] if warning else []
    return refusal


async def _refusal_for_open_write(gateway: Gateway, call: ToolCall) -> Refusal | None:
    """Making a tool a read does not free a call to it whose outcome is still open."""
    intent = call.intent
    if (intent.server_id, intent.tool) not in gateway.unresolved_tools:
        return None
    with contextlib.suppress(Rejected):
        intent = with_key_and_step(call.request, intent)
    write = identify(intent, Rule(Effect.READ), {}, named=call.named)
    if not isinstance(write, Call):
        return None
    for match in await gateway.ledger.write(lambda tx: matching.under_other_rules(tx, write)):
        earlier = match.operation
        if earlier.state in (State.SENT, State.UNKNOWN) and earlier.principal == intent.principal:
            return Refusal(Cause.HELD_BACK if earlier.state is State.UNKNOWN else Cause.IN_PROGRESS, earlier)
    return None


def _leg(intent: Intent, request_state: Json) -> bytes:
    return digest("read leg", intent.upstream, intent.tool, intent.arguments, request_state_digest(request_state).hex())
