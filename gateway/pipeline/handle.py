"""A tools/call: classified, then taken as a read or as a write."""

import dataclasses

from msgspec.structs import replace

from gateway.catalog import cache
from gateway.config.rules import Effect, Mode, Rule
from gateway.core.call import Call, RunContext, classify, identify
from gateway.core.identity import Intent
from gateway.core.refusals import Cause, Refusal
from gateway.features.loops.rules import carries_on, loop_refusal
from gateway.features.modes import actions as mode_actions
from gateway.features.plans import store as plan_store
from gateway.pipeline import metadata, reporting
from gateway.pipeline.exchange import Exchange
from gateway.pipeline.read import read
from gateway.pipeline.watch import Watch
from gateway.pipeline.writes import write
from gateway.telemetry import logs


async def call_tool(exchange: Exchange) -> None:
    exchange.gateway.calling.add(exchange.caller)
    effect = None
    try:
        run_context = metadata.visit_of(exchange)
        exchange.run = run_context.run
        intent = metadata.intent_of(exchange, run_context.run)
        # What a principal may use is not policy, and holds in every mode.
        if not exchange.agent.grant.has_tool(intent.upstream, intent.tool):
            watch = await _watch(exchange, run_context, intent, Rule(Effect.DENY))
            return await _turn_down(exchange, watch, Refusal(Cause.DENIED, detail=" for this caller"))
        named = await cache.rule_for(exchange, intent.tool)
        rule, refusal = _classify(named, intent)
        mode = exchange.upstream.config.mode_for(rule, exchange.agent)
        if mode is Mode.OBSERVE:
            exchange.observing, run_context = True, replace(run_context, observing=True)
        watch = await _watch(exchange, run_context, intent, rule)
        if (refusal := refusal or _barred(watch)) and await _stopped(exchange, watch, refusal):
            return None
        effect, changed = rule.effect, await cache.check_pin(exchange, intent.tool)
        if effect is Effect.READ:
            return None if await _stopped(exchange, watch, changed) else await read(exchange, watch, named)
        # A retry must still learn what became of its write, whatever has become of the tool since.
        hindrance = None if changed is None or mode_actions.overlooks(exchange, changed) else changed
        call = await _identify(exchange, watch, named, rule, shadow=mode is Mode.SHADOW)
        return await write(exchange, watch, call, hindrance) if call else None
    finally:
        exchange.gateway.calling.discard(exchange.caller)
        reporting.report(exchange, effect)


def _classify(named: Rule, intent: Intent) -> tuple[Rule, Refusal | None]:
    rule, refusal = classify(named, intent)
    if refusal is None:
        return rule, None
    if rule.effect is Effect.READ and not named.cases:
        return rule, refusal
    if rule.effect is not Effect.DENY:
        logs.warning("condition_failed", tool=intent.tool, rule=named.origin, cause=refusal.detail.partition(": ")[2])
    # If the gateway only observes, the call goes ahead, and is recorded as the most cautious kind of write.
    return dataclasses.replace(rule, effect=Effect.ONCE), refusal


def _barred(watch: Watch) -> Refusal | None:
    """A write is held against the plan when it is claimed, so that a retry still learns what became of it."""
    plan = watch.standing.plan if watch.standing and watch.reads else None
    return plan_store.BARRED if plan and plan.bars(watch.intent.upstream, watch.intent.tool) else None


async def _watch(exchange: Exchange, run_context: RunContext, intent: Intent, rule: Rule) -> Watch:
    watch = exchange.watch = Watch(
        exchange.gateway, run_context, intent, rule, exchange.trace.id if exchange.trace else None
    )
    watch.exempt |= metadata.is_further_leg(exchange)
    watch.silent = exchange.observing
    await watch.begin()
    return watch


async def _identify(exchange: Exchange, watch: Watch, named: Rule, rule: Rule, *, shadow: bool) -> Call | None:
    intent = metadata.with_keys(exchange, watch.intent)
    intent = watch.intent = replace(intent, shadow=True) if shadow else intent
    params = exchange.message.params
    if exchange.observing:
        rule = dataclasses.replace(rule, answer_within=None)
    call = identify(intent, rule, params, named=named)
    if isinstance(call, Refusal) and not await _stopped(exchange, watch, call):
        call = identify(
            intent, dataclasses.replace(rule, key=None, require_key=False, forward_key=None), params, named=named
        )
    return call if isinstance(call, Call) else None


async def _stopped(exchange: Exchange, watch: Watch, refusal: Refusal | None) -> bool:
    if refusal is None or mode_actions.overlooks(exchange, refusal):
        return False
    await _turn_down(exchange, watch, refusal)
    return True


async def _turn_down(exchange: Exchange, watch: Watch, refusal: Refusal) -> None:
    """A refused call still counts toward its run's turns and calls."""
    exchange.gateway.call_recorder.add(watch.run_context, call=True, traffic=watch.run_context.traffic)
    await exchange.refuse(loop_refusal(watch.loop) if watch.loop and carries_on(watch.loop, refusal) else refusal)
