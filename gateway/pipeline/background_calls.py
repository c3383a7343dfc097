"""A write that the gateway makes with no caller: an approved call, or an undo. It goes the way of any other."""

from starlette.types import Message

from gateway.catalog import cache
from gateway.config.config import Principal
from gateway.config.rules import Effect, Mode
from gateway.core.call import RunContext, classify, identify
from gateway.core.identity import Intent
from gateway.core.operation import Operation
from gateway.core.refusals import Cause, Refusal
from gateway.fronts.connections import Wire
from gateway.fronts.http_client import Caller
from gateway.ledger.runs import Run
from gateway.pipeline import claiming
from gateway.pipeline import send as pipeline_send
from gateway.pipeline.exchange import Exchange
from gateway.pipeline.gateway import Gateway
from gateway.pipeline.wait import WaiterRegistration
from gateway.protocol import jsonvalue, messages
from gateway.protocol.messages import Rejected
from gateway.upstreams.failures import UpstreamFailure


async def send(
    gateway: Gateway, agent: Principal, run: Run, intent: Intent, *, only: str | None = None
) -> Operation | Refusal:
    """The operation that it is, once its attempt has ended. Nobody has heard of it, so the agent can collect it.

    `only` is the held operation that it must be. Raises LedgerUnavailable.
    """
    try:
        exchange = await _exchange(gateway, agent, intent)
        named, changed = await cache.rule_for(exchange, intent.tool), await cache.check_pin(exchange, intent.tool)
    except (UpstreamFailure, Rejected, TimeoutError) as error:
        return Refusal(Cause.UPSTREAM_UNAVAILABLE, detail=str(error) or "it did not answer in time")
    rule, refusal = classify(named, intent)
    if refusal or rule.effect is Effect.READ or exchange.upstream.config.mode_for(rule, agent) is Mode.SHADOW:
        return refusal or Refusal(Cause.DENIED, detail=" to be sent as a write")
    call = identify(intent, rule, {}, named=named)
    if isinstance(call, Refusal):
        return call
    run_context = RunContext(
        run.principal, run.name, counted=True, allowance=gateway.config.allowance_of(run.principal)
    )
    claimed = await claiming.claim(exchange, call, run_context, hindrance=changed, only=only)
    verdict, decision = claimed.verdict, claimed.verdict.decision
    with WaiterRegistration(exchange, verdict.awaited, claimed.waiter):
        if not (decision.sends and decision.operation):
            return decision.operation or decision.refusal or Refusal(Cause.IN_PROGRESS)
        feed = pipeline_send.launch(exchange, verdict.call, decision.operation, claimed.term)
        while feed.landing is None or feed.undecided:
            await feed.changed()
        return feed.landing.operation


async def _exchange(gateway: Gateway, agent: Principal, intent: Intent) -> Exchange:
    if (upstream := gateway.upstreams.get(intent.upstream)) is None:
        raise UpstreamFailure("the configuration no longer has it")
    line = await gateway.sessions.tried(upstream, agent.name, intent.headers.for_probes)
    headers, body = line.request(messages.TOOLS_CALL, {"name": intent.tool, "arguments": intent.arguments})
    headers |= await gateway.param_headers.headers(line, intent.tool, intent.arguments)
    message = messages.parse(jsonvalue.encode(body))
    return Exchange(gateway, Caller(_silence, _ignore, Wire()), agent, upstream, "POST", headers, b"", message)


async def _silence() -> Message:
    return {"type": "http.disconnect"}


async def _ignore(_: Message) -> None:
    """There is nobody to answer."""
