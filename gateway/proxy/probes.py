"""Asks an upstream about its state, through a tool that the policy calls a read."""

import asyncio
from collections.abc import Sequence
from functools import partial

from gateway.operations.calls import classify
from gateway.operations.identity import Intent
from gateway.operations.sights import Reading, Sight, evaluated, sight_of, unmet
from gateway.policy.caller_headers import CallerHeaders
from gateway.policy.cel_inputs import LIMIT
from gateway.policy.checks import Probe
from gateway.policy.conditions import CannotEvaluate, prepare
from gateway.policy.plans import Condition
from gateway.policy.rules import Effect, Rule
from gateway.protocol import answers, tasks
from gateway.protocol.jsonvalue import Json, JsonObject
from gateway.protocol.messages import TOOLS_CALL
from gateway.proxy.gateway import Gateway
from gateway.telemetry import logs
from gateway.times import SECOND
from gateway.upstreams.failures import SessionGone, UpstreamFailure
from gateway.upstreams.lines import Line

_PATIENCE = 10 * SECOND


async def read(gateway: Gateway, intent: Intent, via: Line | None = None) -> Reading:
    """`via` is the caller's own MCP session, which is tried first: a server may keep its state for each."""
    upstream = gateway.upstreams.get(intent.upstream)
    if upstream is None:
        return Reading(failure=f"there is no upstream {intent.upstream}")
    rule, refusal = classify(upstream.config.policy.rule_for(intent.tool), intent)
    if refusal or rule.effect is not Effect.READ:
        return Reading(failure=f"the policy does not allow {intent.tool} as a read with these arguments")
    try:
        async with asyncio.timeout(min(upstream.config.timeout, _PATIENCE) / 1000):
            own = partial(gateway.lines.to, upstream, intent.principal, intent.headers.for_probes)
            line = via if via and via.reaches(upstream, intent.headers.for_probes) else await own()
            try:
                return await _ask(gateway, line, intent)
            except SessionGone:
                return await _ask(gateway, await own(), intent)
    except UpstreamFailure as error:
        return Reading(failure=f"{intent.tool} failed: {error}")
    except TimeoutError:
        return Reading(failure=f"{intent.tool} did not answer in time")


async def _ask(gateway: Gateway, line: Line, intent: Intent) -> Reading:
    mirrored = await gateway.mirrors.headers(line, intent.tool, intent.arguments)
    try:
        answer = await line.ask(TOOLS_CALL, {"name": intent.tool, "arguments": intent.arguments}, mirrored)
    except UpstreamFailure:
        # Servers have many ways of saying that they have forgotten a session.
        gateway.lines.forget(line)
        raise
    if answer.body.get("error") is not None:
        gateway.lines.forget(line)
    return _reading(intent.tool, answer.body)


def _reading(tool: str, response: JsonObject) -> Reading:
    if answers.failed(response):
        return Reading(failure=f"{tool} answered with an error")
    result = response["result"]
    answered = isinstance(result.get("content"), list) or result.get("structuredContent") is not None
    if not answered or answers.asks_for_input(response) or tasks.handle_in(response):
        return Reading(failure=f"{tool} gave no result")
    state = answers.value_of(response)
    return Reading(failure=f"{tool} gave too much ({LIMIT})") if state is answers.TOO_LARGE else Reading(state)


async def ask(gateway: Gateway, write: Intent, probe: Probe, variables: dict[str, Json], via: Line | None) -> Reading:
    try:
        arguments = evaluated(probe.args, variables)
    except CannotEvaluate as error:
        logs.warning("condition_failed", tool=write.tool, cause=str(error))
        return Reading(failure=str(error))
    upstream = probe.upstream or write.upstream
    intent = Intent(write.principal, upstream, probe.tool, arguments, write.run, headers=write.headers)
    reading = await read(gateway, intent, via)
    return Reading(await answers.comparable(reading.state), reading.failure)


async def test(
    gateway: Gateway,
    principal: str,
    run: str | None,
    headers: CallerHeaders,
    condition: Condition,
    via: Line | None = None,
) -> tuple[bool | None, str]:
    """Whether one of a plan's conditions holds, or None if that cannot be told, and the same in words."""
    upstream = condition.upstream or next(iter(gateway.upstreams))
    intent = Intent(principal, upstream, condition.tool, condition.args, run, headers=headers)
    reading = await read(gateway, intent, via)
    try:
        holds = None if reading.failure else condition.compiled.holds(prepare(**intent.variables, state=reading.state))
    except CannotEvaluate as error:
        return None, str(error)
    return holds, reading.failure or f"`{condition.require}` is {str(holds).lower()} for what {condition.tool} gives"


async def look_ahead(gateway: Gateway, intent: Intent, rule: Rule, start: Sequence[Condition], via: Line) -> Sight:
    for condition in start:
        holds, words = await test(gateway, intent.principal, intent.run, intent.headers, condition, via)
        if not holds:
            return unmet(f"a start condition of the run's plan is not met: {words}")
    reading = await ask(gateway, intent, rule.before, intent.variables, via) if rule.before else None
    return sight_of(intent, rule, reading)
