"""A request's way through the gateway. Start reading at `handle_call`."""

import dataclasses

from msgspec.structs import replace

from gateway.catalog import cache
from gateway.config.rules import Effect, Rule
from gateway.core.decide import Action
from gateway.core.identity import Call, Intent, case_for, identify
from gateway.core.refusals import Cause, Refusal
from gateway.db.database import LedgerUnavailable
from gateway.features.elicitation import actions as elicitation
from gateway.features.modes import rules as mode_rules
from gateway.features.modes.settings import Mode
from gateway.features.repeats import actions as repeat_actions
from gateway.features.repeats import rules as repeat_rules
from gateway.features.windows import actions as windows
from gateway.features.windows.rules import SessionState
from gateway.pipeline import mcp_sessions, send, sign_in
from gateway.pipeline.answers import Answer, send_answer
from gateway.pipeline.claim import Claimant
from gateway.pipeline.delivery import CLAIM_AGAIN, Delivery, ToolCall, answer_without_sending, wait_for_attempt
from gateway.pipeline.gateway import Gateway
from gateway.pipeline.joining import wait_for_joined
from gateway.pipeline.read import forward_read, forward_unrecorded
from gateway.pipeline.relay import relay, relay_listing
from gateway.pipeline.request import Client, HungUp, Request, parse_call, with_key_and_step
from gateway.pipeline.task_requests import about_task
from gateway.protocol import messages
from gateway.protocol.constants import INVALID_REQUEST
from gateway.protocol.headers import SESSION
from gateway.protocol.messages import Rejected
from gateway.telemetry import logs
from gateway.telemetry.otel import Trace
from gateway.upstreams.transport import SessionGone


async def handle_call(gateway: Gateway, request: Request, client: Client) -> None:
    """A tools/call, from its rule to its answer."""
    with Delivery(gateway, request, client) as delivery:
        call = await classify(gateway, request)
        if refused := await delivery.begin(call):
            return await delivery.give(refused)
        if call.write is None:
            return await delivery.give(await forward_read(gateway, call, delivery))

        claimant = Claimant(
            gateway, call.request, client, call.write, call.run_context, delivery.hindrance, delivery.loop
        )
        while True:
            try:
                claim = await claimant.claim()  # One transaction: find, decide, check, apply the mode, record.
            except LedgerUnavailable as error:
                return await delivery.give(delivery.doubt or await forward_unrecorded(gateway, call, delivery, error))
            if await claimant.obtain(claim):  # A probe's answer, or a pause, was needed first.
                continue
            delivery.follow(claim)
            if claim.sends:  # The attempt belongs to the operation, and outlives the client.
                feed = send.launch(gateway, call.request, claim)
                answer = await wait_for_attempt(gateway, delivery, claim, feed, claimant.deadline)
            elif claim.decision.action is Action.JOIN:
                answer = await wait_for_joined(gateway, delivery, claim, claimant.deadline)
            else:  # Replay, refuse, hold or shadow.
                answer = await answer_without_sending(gateway, delivery, claim)
            if answer is CLAIM_AGAIN:  # The attempt had no effect, or its forwarded key makes another safe.
                claimant.start_again()
                continue
            if answer and (answer.refusal or answer.stored):  # The person at the client may decide otherwise.
                decided = await elicitation.consult(gateway, request, delivery, claim, answer)
                if isinstance(decided, Call):
                    claimant.start_again(decided)
                    continue
                answer = decided
            return await delivery.give(answer)


async def classify(gateway: Gateway, request: Request) -> ToolCall:
    """Finds the call's rule and mode, and a write's identities. Raises Rejected or SessionGone."""
    declined, repeated, refusal = False, None, None
    if request.message.is_further_leg:
        request, declined = elicitation.without_reply(gateway, request)
    if request.message.params["name"] == repeat_rules.TOOL:
        request, repeated, refusal = await repeat_actions.confirmed_call(gateway, request)
    (run_context, intent), upstream = parse_call(gateway.config, request), request.upstream.config
    # What a principal may use is not policy, and holds in every mode.
    if refusal or not request.agent.grant.has_tool(intent.upstream, intent.tool):
        denied, refusal = Rule(Effect.DENY), refusal or Refusal(Cause.DENIED, detail=" for this caller")
        return ToolCall(request, run_context, intent, denied, denied, refusal)

    named = upstream.policy.rule_for(intent.tool)
    if upstream.trust_annotations and named.origin is None:
        named = await cache.rule_from_annotations(gateway.catalog_for(request), request.upstream_session, intent.tool)
    rule, refusal = _case_for(named, intent)
    mode = upstream.mode_for(rule, request.agent)
    if mode is Mode.OBSERVE:
        run_context = replace(run_context, observing=True)
    call = ToolCall(request, run_context, intent, named, rule, refusal)
    if refusal and not run_context.observing:
        return call

    if intent.tool in upstream.pins:
        changed = await cache.check_pin(gateway.catalog_for(request), request.upstream_session, intent.tool)
        call = replace(call, hindrance=changed)
    if rule.effect is Effect.READ:
        return call
    intent = _with_call_id(request, replace(intent, shadow=mode is Mode.SHADOW, declined=declined))
    if repeated:
        return _as_write(call, replace(intent, repeats=repeated.id, key=repeated.key, step=repeated.step))
    return _as_write(call, with_key_and_step(request, intent))


def _case_for(named: Rule, intent: Intent) -> tuple[Rule, Refusal | None]:
    rule, refusal = case_for(named, intent)
    if refusal is None or (rule.effect is Effect.READ and not named.cases):
        return rule, refusal
    if rule.effect is not Effect.DENY:
        logs.warning("condition_failed", tool=intent.tool, rule=named.origin, cause=refusal.detail.partition(": ")[2])
    # If the gateway only observes, the call goes ahead, and is recorded as the most cautious kind of write.
    return dataclasses.replace(rule, effect=Effect.ONCE), refusal


def _as_write(call: ToolCall, intent: Intent) -> ToolCall:
    params = call.request.message.params
    if call.run_context.observing:
        write, refusal = mode_rules.identify_observed(intent, call.rule, params, call.named)
    else:
        found = identify(intent, call.rule, params, named=call.named)
        write, refusal = (found, None) if isinstance(found, Call) else (None, found)
    return replace(call, intent=intent, write=write, refusal=call.refusal or refusal)


def _with_call_id(request: Request, intent: Intent) -> Intent:
    """Adds the id that the application, Claude Code or Codex gives to the model's call."""
    meta = request.message.meta
    own = meta.get("onceward/call")
    found = own or meta.get("claudecode/toolUseId") or meta.get("callId")
    return replace(intent, call_id=found, call_id_is_unique=bool(own)) if isinstance(found, str) else intent


async def handle(gateway: Gateway, request: Request, client: Client) -> None:
    """Any request. Raises Rejected, which the front answers, or HungUp."""
    if request.message.is_request:
        trace = Trace(gateway.span_export, gateway.metrics, request.upstream.name, request.message, request.headers)
        request = replace(request, trace=trace)
    try:
        await _within_limits(gateway, request, client)
    except SessionGone:
        # A 404 has the client start a new MCP session.
        windows.note(gateway, request, SessionState.LOST)
        raise Rejected(404, INVALID_REQUEST, "there is no such MCP session", request.message.id) from None
    except Rejected as rejection:
        request.trace_response(rejection.response)
        raise
    except HungUp:
        raise
    except Exception as error:
        await _send_internal_error(gateway, request, client, error)
    finally:
        if client.status == 404:
            windows.note(gateway, request, SessionState.LOST)
        if request.trace:
            request.trace.span.end()


async def _within_limits(gateway: Gateway, request: Request, client: Client) -> None:
    """Responses, notifications and DELETE are never refused: they are how work in flight gets to its end."""
    message, limiter, limits = request.message, gateway.limiter, gateway.config.limits
    share: tuple[str, ...]
    if request.method == "GET" or message.method == "subscriptions/listen":
        share, most, what = ("streams", request.principal), limits.open_streams, "streams open (limits.open_streams)"
    elif message.is_request:
        share, most = ("calls", request.principal, request.upstream.name), limits.calls_in_flight
        what = "calls in flight to {} (limits.calls_in_flight)"
    else:
        return await _dispatch(gateway, request, client)
    try:
        if limiter.hold(share) > most:
            excess = f"has {most} of this caller's {what.format(request.upstream.name)}"
        elif limiter.within_rate(request.principal, limits):
            return await _dispatch(gateway, request, client)
        else:
            excess = f"takes {limits.calls_per_second} calls a second from this caller (limits.calls_per_second)"
    finally:
        limiter.release(share)
    logs.info("overloaded", principal=request.principal, upstream=request.upstream.name, cause=excess)
    if not message.is_request:
        raise Rejected(429, messages.REFUSED, f"the gateway {excess}", headers=[(b"retry-after", b"1")])
    overloaded = Refusal(Cause.OVERLOADED, detail=excess, retry_after=1)
    return await send_answer(gateway, request, client, Answer(refusal=overloaded))


async def _dispatch(gateway: Gateway, request: Request, client: Client) -> None:
    if "requestState" in request.message.params:
        if isinstance(resumed := await sign_in.resumed(gateway, request, client), Refusal):
            return await send_answer(gateway, request, client, Answer(refusal=resumed))
        request = resumed
    message = request.message
    if SESSION in request.headers:
        request = await windows.in_its_lane(gateway, request)
    if message.method == messages.TOOLS_CALL:
        return await handle_call(gateway, request, client)
    if request.method == "GET":
        answer = await mcp_sessions.listen(gateway, request, client)
    elif request.method == "DELETE":
        answer = await mcp_sessions.end(gateway, request, client)
    elif message.method is None and elicitation.take_response(gateway, request):
        answer = Answer(status=202)
    elif message.method == "notifications/cancelled":
        elicitation.withdraw(gateway, request)
        answer = await mcp_sessions.cancel(gateway, request, client)
    elif message.method == "tools/list":
        answer = await relay_listing(gateway, request, client)
    elif str(message.method).startswith("tasks/") and "taskId" in message.params:
        answer = await about_task(gateway, request, client)
    else:
        answer = await relay(gateway, request, client)
    return await send_answer(gateway, request, client, answer) if answer else None


async def _send_internal_error(gateway: Gateway, request: Request, client: Client, error: Exception) -> None:
    message, outage = request.message, isinstance(error, LedgerUnavailable)
    if not outage:
        logs.fault("request_failed", error, method=message.method)
    if client.answered:
        return None
    if outage and message.is_request:
        return await send_answer(gateway, request, client, Answer(refusal=Refusal(Cause.LEDGER_UNAVAILABLE)))
    cause = "cannot reach its ledger" if outage else "failed while it handled this request, and has logged why"
    text = f"Onceward {cause}. The same request is safe to repeat."
    response = messages.error_response(message.id, messages.GATEWAY_FAULT, text)
    return await send_answer(gateway, request, client, Answer(response, status=200 if message.is_request else 503))
