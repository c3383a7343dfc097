"""A tools/call: classified, then taken as a read or as a write."""

import dataclasses

from msgspec.structs import replace

from gateway.budgets.visits import Visit
from gateway.ledger import plans
from gateway.operations.calls import Call, classify, identify
from gateway.operations.identity import Intent
from gateway.operations.refusals import Cause, Refusal, carries_on, loop_refusal
from gateway.policy.rules import Effect, Mode, Rule
from gateway.proxy import catalog, metadata, observing, reporting
from gateway.proxy.exchange import Exchange
from gateway.proxy.reads import read
from gateway.proxy.watch import Watch
from gateway.proxy.writes import write
from gateway.telemetry import logs


async def call_tool(exchange: Exchange) -> None:
    exchange.gateway.calling.add(exchange.caller)
    effect = None
    try:
        visit = metadata.visit_of(exchange)
        exchange.run = visit.run
        intent = metadata.intent_of(exchange, visit.run)
        # What a principal may use is not policy, and holds in every mode.
        if not exchange.agent.grant.has_tool(intent.upstream, intent.tool):
            watch = await _watch(exchange, visit, intent, Rule(Effect.DENY))
            return await _turn_down(exchange, watch, Refusal(Cause.DENIED, detail=" for this caller"))
        named = await catalog.rule_for(exchange, intent.tool)
        rule, refusal = _classify(named, intent)
        mode = exchange.upstream.config.mode_for(rule, exchange.agent)
        if mode is Mode.OBSERVE:
            exchange.observing, visit = True, replace(visit, observing=True)
        watch = await _watch(exchange, visit, intent, rule)
        if (refusal := refusal or _barred(watch)) and await _stopped(exchange, watch, refusal):
            return None
        effect, changed = rule.effect, await catalog.check_pin(exchange, intent.tool)
        if effect is Effect.READ:
            return None if await _stopped(exchange, watch, changed) else await read(exchange, watch, named)
        # A retry must still learn what became of its write, whatever has become of the tool since.
        hindrance = None if changed is None or observing.overlooks(exchange, changed) else changed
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
    return plans.BARRED if plan and plan.bars(watch.intent.upstream, watch.intent.tool) else None


async def _watch(exchange: Exchange, visit: Visit, intent: Intent, rule: Rule) -> Watch:
    watch = exchange.watch = Watch(exchange.gateway, visit, intent, rule, exchange.trace.id if exchange.trace else None)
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
    if refusal is None or observing.overlooks(exchange, refusal):
        return False
    await _turn_down(exchange, watch, refusal)
    return True


async def _turn_down(exchange: Exchange, watch: Watch, refusal: Refusal) -> None:
    """A refused call still counts toward its run's turns and calls."""
    exchange.gateway.tallies.add(watch.visit, call=True, traffic=watch.visit.traffic)
    await exchange.refuse(loop_refusal(watch.loop) if watch.loop and carries_on(watch.loop, refusal) else refusal)
