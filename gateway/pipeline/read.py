"""A read: counted against its run, and always forwarded."""

import contextlib

from msgspec.structs import replace

from gateway.config.rules import Effect, Rule
from gateway.core import identity
from gateway.core.call import Call, identify
from gateway.core.identity import Intent
from gateway.core.operation import State
from gateway.core.refusals import Cause, Refusal
from gateway.db.database import LedgerUnavailable
from gateway.features.budgets import store as budget_store
from gateway.features.loops.rules import loop_refusal
from gateway.features.modes import actions as mode_actions
from gateway.ledger import matching, runs
from gateway.pipeline import metadata
from gateway.pipeline.exchange import Exchange
from gateway.pipeline.relay import relay
from gateway.pipeline.watch import Watch
from gateway.protocol import answers
from gateway.protocol.answers import Received
from gateway.protocol.jsonvalue import Json, JsonObject
from gateway.protocol.messages import Rejected


async def read(exchange: Exchange, watch: Watch, named: Rule) -> None:
    gateway, run_context, intent = exchange.gateway, watch.run_context, watch.intent
    if gateway.stopping:
        return await exchange.refuse(Refusal(Cause.OVERLOADED, detail="is stopping"))
    if refusal := await _objection(exchange, watch, named):
        return await exchange.refuse(refusal)
    if watch.loop and not watch.loop.of_refusals and not mode_actions.overlooks(exchange, loop_refusal(watch.loop)):
        return await exchange.refuse(loop_refusal(watch.loop))

    async def conclude(received: Received) -> JsonObject | None:
        if not received.answers(exchange.message.id):
            return None
        if _is_limited(watch) and answers.asks_for_input(received.body):
            leg = _leg(intent, received.body["result"].get("requestState"))
            with contextlib.suppress(LedgerUnavailable):
                await gateway.ledger.write(
                    lambda tx: budget_store.expect_leg(tx, run_context, leg), runs.locks_of(run_context)
                )
        return await watch.conclude(received.body, exchange.receipt, None, len(received.raw))

    exchange.receipt = {"decision": "forwarded"}
    return await relay(exchange, conclude)


async def _objection(exchange: Exchange, watch: Watch, named: Rule) -> Refusal | None:
    """Counts the call, and gives the refusal that is to be enforced."""
    tallies, run_context = exchange.gateway.call_recorder, watch.run_context
    try:
        held = await _was_a_write(exchange, watch.intent, named)
        if held and not mode_actions.overlooks(exchange, held):
            tallies.add(run_context, unread=True)
            return held
        refusal = await _admit(exchange, watch)
        # Its usage has been counted, whatever the verdict.
        run_context = replace(run_context, usage=None) if refusal else run_context
    except LedgerUnavailable:
        refusal = _known_stop(watch) or Refusal(Cause.LEDGER_UNAVAILABLE)
    if refusal and mode_actions.overlooks(exchange, refusal):
        tallies.add(run_context, call=True, traffic=run_context.traffic)
        return None
    return refusal


async def _was_a_write(exchange: Exchange, intent: Intent, named: Rule) -> Refusal | None:
    """Making a tool a read does not free a call to it whose outcome is still open."""
    if (intent.server_id, intent.tool) not in exchange.gateway.unresolved_tools:
        return None
    with contextlib.suppress(Rejected):
        intent = metadata.with_keys(exchange, intent)
    call = identify(intent, Rule(Effect.READ), {}, named=named)
    found = (
        await exchange.gateway.ledger.write(lambda tx: matching.under_other_rules(tx, call))
        if isinstance(call, Call)
        else []
    )
    for earlier in (match.operation for match in found):
        if earlier.state in (State.SENT, State.UNKNOWN) and earlier.principal == intent.principal:
            return Refusal(Cause.HELD_BACK if earlier.state is State.UNKNOWN else Cause.IN_PROGRESS, earlier)
    return None


def _is_limited(watch: Watch) -> bool:
    return watch.run_context.allowance.limits_reads or (watch.standing is not None and watch.standing.limited)


def _known_stop(watch: Watch) -> Refusal | None:
    return watch.standing.stop.refusal if watch.standing and watch.standing.stop else None


async def _admit(exchange: Exchange, watch: Watch) -> Refusal | None:
    gateway, run_context = exchange.gateway, watch.run_context
    continues, state = metadata.is_further_leg(exchange), exchange.message.params.get("requestState")
    if not _is_limited(watch):
        stop = _known_stop(watch)
        gateway.call_recorder.add(
            run_context, call=not (continues or stop), unread=True, traffic=0 if stop else run_context.traffic
        )
        return stop
    own_state = exchange.seal.open("requestState", state) if isinstance(state, str) else state
    leg = _leg(watch.intent, own_state) if continues else None
    admitted = await gateway.ledger.write(
        lambda tx: budget_store.admit_read(tx, run_context, leg), runs.locks_of(run_context), brief=True
    )
    exchange.run = admitted.run
    watch.warnings += [admitted.warning] if admitted.warning else []
    return admitted.refusal


def _leg(intent: Intent, request_state: Json) -> bytes:
    state = identity.request_state_digest(request_state).hex()
    return identity.digest("read leg", intent.upstream, intent.tool, intent.arguments, state)
