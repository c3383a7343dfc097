"""Tells a caller what probes saw: as a success where the effect is there, and as evidence where there is a doubt."""

import contextlib
import math

from msgspec.structs import replace

from gateway.catalog import cache
from gateway.config.conditions import CannotEvaluate
from gateway.config.rules import Effect, Rule
from gateway.core.operation import Operation, State, Verification
from gateway.core.refusals import Cause, Refusal
from gateway.db.database import LedgerUnavailable
from gateway.features.probes import learn_actions
from gateway.features.probes import store as probe_store
from gateway.features.probes.result_rules import acknowledgement, is_owed_a_success
from gateway.features.probes.rules import DOUBTS, evaluated
from gateway.features.probes.settings import WHOLE_RESULT
from gateway.features.probes.state_rules import WHOLE, added_record
from gateway.features.probes.verdict_actions import seconds_to_verdict
from gateway.ledger import details
from gateway.ledger.details import OperationDetails
from gateway.pipeline import answers, explaining, notes, rejections
from gateway.pipeline.answers import Answer
from gateway.pipeline.claim import Claim
from gateway.pipeline.gateway import Gateway
from gateway.pipeline.request import Request
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import Json, JsonObject, as_object
from gateway.telemetry import logs
from gateway.telemetry.masking import Mask
from gateway.times import format_time
from gateway.upstreams.transport import UpstreamFailure

_CHECKING = (Cause.REPLY_LOST_CHECKING, Cause.HELD_BACK_CHECKING)


async def with_what_was_seen(gateway: Gateway, request: Request, claim: Claim, answer: Answer) -> tuple[Answer, str]:
    """The answer, and a note to add to it, which may be empty."""
    refusal = answer.refusal
    about = refusal.operation if refusal else answer.tells or claim.decision.operation
    if about is None or about.principal != request.principal or about.was_turned_away:
        return answer, ""
    with contextlib.suppress(LedgerUnavailable):
        if refusal and is_owed_a_success(claim.call, refusal, repeat=claim.decision.repeat):
            return await _as_success(gateway, request, claim, answer, about), ""
        missed = refusal and refusal.cause is Cause.TURNED_OUT_APPLIED and not about.has_result
        if (about.state in DOUBTS or missed) and (about.probed or claim.call.rule.learn):
            return await _with_evidence(gateway, request, claim, answer, about)
    return answer, ""


def _shown(gateway: Gateway, request: Request, stored: OperationDetails) -> JsonObject:
    """What was last seen, masked. Empty for a caller who may not make that read."""
    config, place = gateway.config, (stored.operation.upstream, stored.operation.tool)
    if not (stored.seen and config.may_see_probe_answers(request.agent, *place)):
        return {}
    mask = Mask(config.sensitive_in(*place), stored.intent.arguments, stored.response, stored.seen)
    return {name: mask(value) for name, value in stored.seen.items()}


def _in_words(shown: JsonObject) -> str:
    """The server's words come last in any note, so that they cannot pass for the gateway's."""
    if not shown:
        return ""
    change = f"What changed: {explaining.cut_json(shown['change'])} " if shown.get("change") else ""
    return change + (
        "No such record is found." if shown["state"] is None else f"The state is: {explaining.cut_json(shown['state'])}"
    )


async def _with_evidence(
    gateway: Gateway, request: Request, claim: Claim, answer: Answer, doubt: Operation
) -> tuple[Answer, str]:
    if not claim.sends and not doubt.probed and doubt.state in DOUBTS:
        await learn_actions.look_briefly(gateway, doubt, request.upstream_session)
    stored, looks = await gateway.ledger.read_inline(
        lambda tx: (details.details_of(tx, doubt.id), probe_store.history_of(tx, doubt))
    )
    left = seconds_to_verdict(gateway.config, stored)
    if answer.refusal and answer.refusal.cause in _CHECKING and left and left > 0:
        answer = replace(answer, refusal=Refusal(answer.refusal.cause, doubt, retry_after=math.ceil(left)))
    if not (shown := _shown(gateway, request, stored)):
        return answer, ""
    words = ["[onceward:seen] The gateway has read the server's state since that call."]
    if doubt.state is not State.SUCCEEDED:
        why = next((f" ({it.detail})" for it in looks[-1:] if it.detail), "")
        words += ["Nothing has changed so far."] if shown.get("change") == {} else []
        words += [f"This does not prove whether the call took effect{why}."]
    return answer, " ".join([*words, _in_words(shown)])


async def _as_success(gateway: Gateway, request: Request, claim: Claim, refused: Answer, applied: Operation) -> Answer:
    """The refusal stays only where a success would break the tool's output schema."""
    stored = await gateway.ledger.read_inline(lambda tx: details.details_of(tx, applied.id))
    shown, again = _shown(gateway, request, stored), "" if claim.sends else " It was not done again."
    by_probe = applied.checked is not Verification.UNCHECKED or not applied.accepted_by
    checked = "the gateway has checked its state" if by_probe else "a person has confirmed it"
    when = f", once, at {format_time(applied.sent_at)}"
    if applied.effect is Effect.IDEMPOTENT and applied.checked is Verification.UNCHECKED and not applied.accepted_by:
        when, checked = "", "an identical call has since succeeded"
    note = (
        f"[onceward:confirmed] {applied.tool} did happen{when} ({applied.id}). "
        f"The server's reply did not say so, but {checked}.{again} Carry on from here."
    )
    text = f"{note} {_in_words(shown)}".strip()
    built = _built(claim.call.rule, stored)
    try:
        schema = await _output_schema(gateway, request, applied.tool)
        structure = await _structure(schema, built, shown.get("state"), text)
    except (UpstreamFailure, TimeoutError):
        return refused
    result: JsonObject = {"content": [{"type": "text", "text": text}]}
    if structure is None and schema is not None:
        return refused
    if structure is not None:
        result = notes.in_structure(result | {"structuredContent": structure}, text)
    if built is not None and structure is built:
        # A client that reads only text takes the first block for the result.
        result["content"].insert(0, {"type": "text", "text": jsonvalue.encode(built).decode()})
    receipt = answers.receipt("executed" if claim.sends else "replayed", applied, claim.run, applied.protected_until)
    response = answers.replayed(request.message, {"result": result}, receipt)
    return Answer(answers.with_contradiction(claim, response, applied), receipt, tells=refused.tells)


async def _output_schema(gateway: Gateway, request: Request, tool: str) -> JsonObject | None:
    """Raises UpstreamFailure or TimeoutError, if the tool is known to have one that cannot be had."""
    catalog, session = gateway.catalog_for(request), request.upstream_session
    listed = catalog.tools.get(tool)
    if not (listed.structured if listed else await cache.promises_structure(catalog, session, tool)):
        return None
    return next((as_object(it.get("outputSchema")) for it in await rejections.definitions_of(request, tool)), None)


def _built(rule: Rule, stored: OperationDetails) -> JsonObject | None:
    """What `verify.result` makes of the state."""
    if not (rule.verify and rule.verify.result and stored.seen):
        return None
    added = added_record((it["from"], it["to"]) for it in stored.seen.get("change", {}).values())
    seen = {"state": stored.seen["state"]} | ({"added": added} if added else {})
    try:
        fields = evaluated(rule.verify.result, stored.variables | seen)
    except CannotEvaluate as error:
        logs.warning("condition_failed", tool=stored.operation.tool, cause=str(error))
        return None
    whole = fields.get(WHOLE_RESULT, fields)
    return whole if isinstance(whole, dict) else {WHOLE: whole}


async def _structure(schema: JsonObject | None, built: JsonObject | None, state: Json, text: str) -> JsonObject | None:
    """The first structured result that the schema takes. No value in it is made up."""
    if schema is None:
        return built
    declared, required = as_object(schema.get("properties")), schema.get("required")
    # An order's `id` must not pass for a refund's, so the state serves only where the schema describes all of it.
    described = state if isinstance(state, dict) and state.keys() <= declared.keys() else None
    needed = list(map(str, required)) if isinstance(required, list) else []
    said = acknowledgement(schema, text)
    for structure in (built, described, built and said | built, said):
        if structure is None or any(name not in structure for name in needed):
            continue
        if not await rejections.breaks_schema(schema, structure):
            return structure
    return None
