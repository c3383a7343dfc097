"""A write that the gateway makes with no client: an approved call, or an undo. It goes the way of any other."""

from gateway.catalog import cache
from gateway.config.config import Principal
from gateway.config.rules import Effect
from gateway.core.identity import Intent, RunContext, case_for, identify
from gateway.core.operation import Operation
from gateway.core.refusals import Cause, Refusal
from gateway.features.modes.settings import Mode
from gateway.ledger.runs import Run
from gateway.pipeline.claim import Claimant
from gateway.pipeline.delivery import WaiterRegistration
from gateway.pipeline.gateway import Gateway
from gateway.pipeline.request import Client, Request
from gateway.pipeline.send import launch
from gateway.protocol import jsonvalue, messages
from gateway.upstreams.transport import UpstreamFailure


async def send(
    gateway: Gateway, agent: Principal, run: Run, intent: Intent, *, only: str | None = None
) -> Operation | Refusal:
    """Sends a call that has no client, and returns its operation when the attempt ends. The agent can collect it.

    `only` is the held operation that it must be. Raises LedgerUnavailable.
    """
    try:
        request = await _request_for(gateway, agent, intent)
        catalog, session, upstream = gateway.catalog_for(request), request.upstream_session, request.upstream.config
        named = upstream.policy.rule_for(intent.tool)
        if upstream.trust_annotations and named.origin is None:
            named = await cache.rule_from_annotations(catalog, session, intent.tool)
        changed = await cache.check_pin(catalog, session, intent.tool)
    except (UpstreamFailure, TimeoutError) as error:
        return Refusal(Cause.UPSTREAM_UNAVAILABLE, detail=str(error) or "it did not answer in time")
    rule, refusal = case_for(named, intent)
    if refusal or rule.effect is Effect.READ or upstream.mode_for(rule, agent) is Mode.SHADOW:
        return refusal or Refusal(Cause.DENIED, detail=" to be sent as a write")
    call = identify(intent, rule, {}, named=named)
    if isinstance(call, Refusal):
        return call

    run_context = RunContext(
        run.principal, run.name, counted=True, allowance=gateway.config.allowance_of(run.principal)
    )
    claimant = Claimant(gateway, request, Client(), call, run_context, hindrance=changed, only=only)
    while await claimant.obtain(claim := await claimant.claim()):
        pass
    with WaiterRegistration(gateway, claim.awaited, claim.waiter):
        if not claim.sends:
            return claim.decision.operation or claim.decision.refusal or Refusal(Cause.IN_PROGRESS)
        feed = launch(gateway, request, claim)
        while feed.recorded is None or feed.undecided:
            await feed.changed()
        return feed.recorded.operation


async def _request_for(gateway: Gateway, agent: Principal, intent: Intent) -> Request:
    if (upstream := gateway.upstreams.get(intent.upstream)) is None:
        raise UpstreamFailure("the configuration no longer has it")
    session = await gateway.sessions.tried(upstream, agent.name, intent.headers.for_probes)
    headers, body = await session.request(messages.TOOLS_CALL, {"name": intent.tool, "arguments": intent.arguments})
    headers |= await gateway.param_headers.headers(session, intent.tool, intent.arguments)
    seal = gateway.authenticator.seal(agent.name, upstream.name)
    return Request.of(agent, upstream, seal, messages.parse(jsonvalue.encode(body)), headers)
