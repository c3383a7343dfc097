"""Makes the read that a probe names."""

import asyncio
from dataclasses import replace
from functools import partial

from gateway.config.cel_inputs import LIMIT
from gateway.config.conditions import CannotEvaluate
from gateway.config.config import StdioServer
from gateway.config.rules import Effect
from gateway.core.identity import Intent, case_for, digest
from gateway.core.outcome import Wording, wording_of
from gateway.features.probes.rules import (
    ProbeReading,
    evaluated,
)
from gateway.features.probes.settings import Probe
from gateway.features.probes.state_rules import says_not_found
from gateway.pipeline.gateway import Gateway
from gateway.protocol import jsonvalue, messages
from gateway.protocol.headers import SESSION
from gateway.protocol.jsonvalue import Json, JsonObject
from gateway.protocol.messages import TOOLS_CALL
from gateway.telemetry import logs
from gateway.times import SECOND
from gateway.upstreams.sessions import UpstreamSession
from gateway.upstreams.transport import SessionGone, UpstreamFailure

_PATIENCE = 10 * SECOND


async def read(gateway: Gateway, intent: Intent, callers_session: UpstreamSession | None = None) -> ProbeReading:
    """`callers_session` is the caller's own MCP session, which is tried first: a server may keep its state for each."""
    upstream = gateway.upstreams.get(intent.upstream)
    if upstream is None:
        return ProbeReading(failure=f"there is no upstream {intent.upstream}")
    rule, refusal = case_for(upstream.config.policy.rule_for(intent.tool), intent)
    if refusal or rule.effect is not Effect.READ:
        return ProbeReading(failure=f"the policy does not allow {intent.tool} as a read with these arguments")
    try:
        async with asyncio.timeout(min(upstream.config.timeout, _PATIENCE) / 1000):
            own = partial(gateway.sessions.to, upstream, intent.principal, intent.headers.for_probes)
            session = (
                callers_session
                if callers_session and callers_session.reaches(upstream, intent.headers.for_probes)
                else await own()
            )
            try:
                return await _ask(gateway, session, intent)
            except SessionGone:
                return await _ask(gateway, await own(), intent)
    except UpstreamFailure as error:
        return ProbeReading(failure=f"{intent.tool} failed: {error}")
    except TimeoutError:
        return ProbeReading(failure=f"{intent.tool} did not answer in time")


async def _ask(gateway: Gateway, session: UpstreamSession, intent: Intent) -> ProbeReading:
    mirrored = await gateway.param_headers.headers(session, intent.tool, intent.arguments)
    try:
        answer = await session.ask(TOOLS_CALL, {"name": intent.tool, "arguments": intent.arguments}, mirrored)
    except UpstreamFailure:
        # Servers have many ways of saying that they have forgotten a session.
        gateway.sessions.forget(session)
        raise
    if answer.body.get("error") is not None:
        gateway.sessions.forget(session)
    process = digest(session.headers.get(SESSION)).hex()[:16] if is_stdio(session) else None
    return replace(_reading(intent.tool, answer.body), process=process)


def is_stdio(session: UpstreamSession) -> bool:
    return isinstance(session.upstream.config.server, StdioServer)


def _reading(tool: str, response: JsonObject) -> ProbeReading:
    if messages.failed(response):
        about_the_tool = wording_of(response, tool) is Wording.NO_SUCH_TOOL
        not_found = says_not_found(messages.text_of(response)) and not about_the_tool
        return ProbeReading(failure=f"{tool} answered with an error", not_found=not_found)
    result = response["result"]
    answered = isinstance(result.get("content"), list) or result.get("structuredContent") is not None
    if not answered or messages.asks_for_input(response) or messages.task_in(response):
        return ProbeReading(failure=f"{tool} gave no result")
    state = messages.value_of(response)
    if state is messages.TOO_LARGE:
        return ProbeReading(failure=f"{tool} gave too much ({LIMIT})")
    is_plain = result.get("structuredContent") is None and isinstance(state, str) and not jsonvalue.is_heavy(result)
    return ProbeReading(state, blocks=result["content"] if is_plain else None)


async def ask(
    gateway: Gateway, write: Intent, probe: Probe, variables: dict[str, Json], callers_session: UpstreamSession | None
) -> ProbeReading:
    try:
        arguments = evaluated(probe.args, variables)
    except CannotEvaluate as error:
        logs.warning("condition_failed", tool=write.tool, cause=str(error))
        return ProbeReading(failure=str(error))
    upstream = probe.upstream or write.upstream
    intent = Intent(write.principal, upstream, probe.tool, arguments, write.run, headers=write.headers)
    reading = await read(gateway, intent, callers_session)
    return replace(reading, state=await messages.comparable(reading.state))
