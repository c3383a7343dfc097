"""What a model is told of the earlier call that stopped its own, and of how to go on."""

import glob
import json
import re

from gateway.core.identity import Call, differing_fields, without
from gateway.core.operation import Operation, State, Verification
from gateway.core.refusals import CONFLICTS, Cause, Refusal, how_to_release
from gateway.features.repeats import rules as repeat_rules
from gateway.links import Links
from gateway.pipeline.claim import Claim
from gateway.pipeline.gateway import Gateway
from gateway.pipeline.request import Request
from gateway.protocol import jsonvalue, messages
from gateway.protocol.jsonvalue import Json, JsonObject
from gateway.telemetry.masking import Mask
from gateway.text import shortened
from gateway.times import format_time

_LONGEST_QUOTE = 2000
_LONGEST_MASKED = 3_000_000
_MOST_FIELDS = 10


def replay_note(call: Call, operation: Operation, link: str, token: str | None) -> str:
    if token:
        return f"{not_done_again(operation)} {_how_to_confirm(token)}"
    if not call.exclusive_identities:
        return (
            f"[onceward:replayed] This is the result of an identical call from {format_time(operation.sent_at)} "
            f"({operation.id}), whose answer may have been missed: nothing new was sent, so it does not reflect "
            "anything done since. To run the tool anew, make the same call again."
        )
    return " ".join([not_done_again(operation), *_advice(call, operation, link)])


def not_done_again(operation: Operation) -> str:
    return (
        f"[onceward:replayed] This call was already made at {format_time(operation.sent_at)} ({operation.id}). "
        "It was not done again: nothing new was sent, and this is the result from then."
    )


def _advice(call: Call, operation: Operation, link: str) -> list[str]:
    advice = [how_to_release(link)] if operation.state is State.ERRORED else []
    if operation.checked is Verification.CONTRADICTED and not operation.accepted_by:
        advice.append("A check of the server's state has contradicted that answer, and an operator must look.")
    return advice + _without_a_rule(call)


def _without_a_rule(call: Call) -> list[str]:
    if call.rule.origin is not None:
        return []
    tool = call.intent.tool
    key = tool if re.fullmatch(r"[A-Za-z_][\w.-]*", tool, re.ASCII) else json.dumps(glob.escape(tool))
    return [
        f"No rule names this tool, so it is treated as a write. If it only reads, an operator can add the line "
        f"`{key}: read` under `tools` in the gateway's policy."
    ]


def confirm_token(gateway: Gateway, request: Request, operation: Operation) -> str:
    return repeat_rules.token_for(gateway.authenticator.secret, request.principal, operation.id)


def _how_to_confirm(token: str) -> str:
    return f'If you do mean to run it once more, call {repeat_rules.TOOL} with {{"confirm": "{token}"}}.'


def _unconfirmed(call: Call, earlier: Operation, token: str, quoted: str) -> Refusal:
    """The server's words come last, so that they cannot pass for the gateway's."""
    caution = "If this was only a retry, go by the earlier answer."
    if earlier.state is State.ERRORED:
        caution = "" if earlier.was_turned_away else "An error can come after the effect, so look before you confirm."
    words = [_how_to_confirm(token), caution, *_without_a_rule(call), "The earlier answer may be out of date.", quoted]
    return Refusal(Cause.REPEAT_UNCONFIRMED, earlier, " ".join(filter(None, words)), confirm=token)


def _with_which_arguments(call: Call, earlier: JsonObject | None) -> str:
    """Under `ignore` or a business key, a corrected call meets the one that it corrects."""
    fields = differing_fields(earlier, call.intent.arguments) if earlier is not None else []
    names = _cut(", ".join(fields[:_MOST_FIELDS]))
    return f"A repeat has the earlier call's arguments, without your changes to: {names}. " if fields else ""


def explained(gateway: Gateway, request: Request, claim: Claim, refusal: Refusal) -> Refusal:
    """The refusal with what it has to say about the earlier operation's arguments or result."""
    if (earlier := refusal.operation) is None:
        return refusal
    config, call, arguments, result = gateway.config, claim.call, claim.arguments, claim.result
    upstream, tool = call.intent.upstream, call.intent.tool
    sensitive = config.sensitive_in(upstream, tool) + config.sensitive_in(earlier.upstream, earlier.tool)
    mask = Mask(sensitive, call.intent.arguments, arguments, result, claim.seen)
    seen = claim.seen if config.may_see_probe_answers(request.agent, upstream, tool) else None
    if refusal.cause is Cause.REPEAT_UNCONFIRMED:
        if result is None:
            return Refusal(Cause.RESULT_EXPIRED, earlier)
        quoted = f"{_with_which_arguments(call, arguments)}{_quoted(earlier, result, mask)}"
        return _unconfirmed(call, earlier, confirm_token(gateway, request, earlier), quoted)
    if refusal.cause in CONFLICTS:
        detail = _difference(call, earlier, arguments)
    elif refusal.cause is Cause.TURNED_OUT_APPLIED:
        detail = f"Its arguments were {cut_json(mask(arguments))}. " if arguments is not None else ""
        detail += _quoted(earlier, result, mask)
    elif refusal.cause is Cause.ALREADY_APPLIED:
        advice = _advice(call, earlier, Links(gateway.url).operation(earlier.id))
        detail = " ".join([_quoted(earlier, result, mask) or "No result is stored for it.", *advice])
    elif refusal.cause is Cause.SEEN_APPLIED and seen:
        detail = f"The state is: {cut_json(mask(seen['state']))}"
    else:
        return refusal
    return Refusal(refusal.cause, earlier, detail)


def _difference(call: Call, earlier: Operation, arguments: JsonObject | None) -> str:
    if earlier.tool != call.intent.tool:
        return f"That one called {earlier.tool}."
    if arguments is None:
        return ""
    fields = differing_fields(without(arguments, call.rule.ignore), without(call.intent.arguments, call.rule.ignore))
    more = f" and {len(fields) - _MOST_FIELDS} more" if len(fields) > _MOST_FIELDS else ""
    return f"They differ in: {_cut(', '.join(fields[:_MOST_FIELDS]))}{more}." if fields else ""


def _quoted(earlier: Operation, result: JsonObject | None, mask: Mask) -> str:
    if result is None:
        return ""
    # Far more than is shown, so that the mask sees whole what the quotation would cut in two.
    text = messages.quote(result, _LONGEST_MASKED) or '""'
    return f"Its {'error' if earlier.state is State.ERRORED else 'result'} was: {_cut(mask(text))}"


def cut_json(value: Json) -> str:
    return _cut(jsonvalue.start_of(value, 4 * _LONGEST_QUOTE + 4).decode(errors="ignore"))


def _cut(text: str) -> str:
    return shortened(text, _LONGEST_QUOTE)
