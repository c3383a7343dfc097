"""The answers that the gateway gives: refusals, replays, and the receipts that they carry."""

import glob
import json
import re

from msgspec import Struct
from msgspec.structs import replace

from gateway.core.decide import Action, may_confirm
from gateway.core.identity import Call, differing_fields, without
from gateway.core.operation import Operation, State, Verification
from gateway.core.refusals import CONFLICTS, Cause, Refusal, how_to_release
from gateway.features.modes.actions import shadow_result
from gateway.features.repeats import rules as repeat_rules
from gateway.ledger import queries
from gateway.links import Links
from gateway.pipeline import notes, sign_in
from gateway.pipeline.claim import Claim
from gateway.pipeline.gateway import Gateway
from gateway.pipeline.request import Body, Client, Request
from gateway.protocol import jsonvalue, messages
from gateway.protocol.headers import RawHeaders
from gateway.protocol.jsonvalue import Json, JsonObject, as_object
from gateway.protocol.messages import Message
from gateway.telemetry.masking import Mask
from gateway.text import shortened
from gateway.times import format_time

RECEIPT = "onceward/receipt"

_LONGEST_QUOTE = 2000
_LONGEST_MASKED = 3_000_000
_MOST_FIELDS = 10


class Answer(Struct, frozen=True):
    """What a client is to be told: a JSON-RPC response, a refusal that `rendered` turns into one, or plain text."""

    response: JsonObject | None = None
    receipt: JsonObject = {}
    status: int = 200
    headers: RawHeaders = []
    text: bytes = b""
    refusal: Refusal | None = None
    tells: Operation | None = None
    """The operation whose outcome the client has heard, once it has this answer."""
    stored: JsonObject | None = None
    """The response that is being replayed, before any note."""
    known_retry: bool = False
    """The client is owed the first answer's structure, unchanged."""


async def send_answer(gateway: Gateway, request: Request, client: Client, answer: Answer) -> None:
    """For any request but a tools/call, whose answer goes through its Delivery."""
    await send_rendered(request, client, rendered(gateway, request, answer, None))


def rendered(gateway: Gateway, request: Request, answer: Answer, run: str | None) -> Answer:
    """Gives a refusal its receipt and its response."""
    if (refusal := answer.refusal) is None or answer.response is not None:
        return answer
    refusal = sign_in.restated(gateway, request, refusal)
    fields = receipt("refused", refusal.operation, run) | {"reason": refusal.cause.reason, "retry": refusal.retry}
    if refusal.retry_after is not None:
        fields["retry_after"] = refusal.retry_after
    if refusal.confirm:
        fields["confirm"] = refusal.confirm
    if refusal.cause is Cause.SIGN_IN_REQUIRED:
        fields |= {"url": link} if (link := sign_in.link_for(gateway, request)) else {}
        # A user who has just turned the link down is not offered it again.
        if refusal is not answer.refusal and (asking := sign_in.elicitation(gateway, request, refusal, fields)):
            return replace(answer, response=asking, receipt=fields)
    elif refusal.needs_a_person and (refusal.operation or run):
        held = refusal.cause is Cause.APPROVAL_REQUIRED
        fields["url"] = Links(gateway.url).about(fields | {"principal": request.principal}, approval=held)
    return replace(answer, response=_refused(request.message, request.upstream.name, refusal, fields), receipt=fields)


async def send_rendered(request: Request, client: Client, answer: Answer, body: Body | None = None) -> None:
    """`body` is the response, if it has been encoded already."""
    headers = request.for_client(answer.headers)
    if answer.response is None and client.streaming:
        # A question to the person has opened a stream, which has no room for an HTTP status.
        text = f"The server answered HTTP {answer.status}. The same call is safe to repeat."
        answer = replace(answer, response=messages.error_response(request.message.id, messages.REFUSED, text))
    if answer.response is None:
        # An upstream's HTML must not run under the gateway's origin.
        return await client.respond(answer.status, headers, answer.text, b"text/plain; charset=utf-8")
    request.trace_response(answer.response)
    return await client.send_message(body or jsonvalue.texts(answer.response), answer.status, headers)


async def answer_for(gateway: Gateway, request: Request, claim: Claim) -> Answer:
    """The answer to a write that is not sent. Raises Rejected."""
    decision, operation, result, message = claim.decision, claim.decision.operation, claim.result, request.message
    if decision.action is Action.REJECT_STATE:
        raise message.invalid("this requestState was not given to this caller for this call, or it has expired")
    if operation and operation.state is State.SHADOWED:
        fields = receipt("shadowed", operation, claim.run)
        made_up = with_receipt(await shadow_result(gateway, request, claim, operation), fields)
        complete = {"resultType": "complete"} if message.modern else {}
        return Answer(messages.result_response(message.id, made_up | complete), fields)
    if decision.refusal:
        return Answer(refusal=_explained(gateway, request, claim, decision.refusal), tells=claim.awaited)
    if decision.action is Action.REPLAY and result is None:
        return Answer(refusal=Refusal(Cause.RESULT_EXPIRED, operation), tells=claim.awaited)
    if operation is None or result is None or (messages.asks_for_input(result) and not message.modern):
        return Answer(refusal=Refusal(Cause.IN_PROGRESS, operation))

    result = await _owed_handle(gateway, message, operation) or result
    fields = receipt("replayed", operation, claim.run, decision.protected_until)
    token = _token(gateway, request, operation) if may_confirm(claim.call, operation) else None
    fields |= {"confirm": token} if token else {}
    link = Links(gateway.url).operation(operation.id)
    if decision.repeat and not token and claim.call.exclusive_identities and operation.state is State.ERRORED:
        fields["url"] = link
    response = with_contradiction(claim, replayed(message, result, fields), operation)
    known_retry = not decision.repeat or decision.by_call_id or _has_its_key_or_step(claim.call, operation)
    if decision.repeat:
        note = (
            f"{not_done_again(operation)} {_how_to_confirm(token)}"
            if token
            else repeat_note(claim.call, operation, link)
        )
        response = notes.added(response, note, text_only=known_retry)
    return Answer(response, fields, tells=claim.awaited, stored=result, known_retry=known_retry)


def with_contradiction(claim: Claim, response: JsonObject, operation: Operation) -> JsonObject:
    noted = operation.checked is Verification.CONTRADICTED and not claim.request.run_context.observing
    return notes.with_contradiction(response, operation) if noted else response


def _has_its_key_or_step(call: Call, operation: Operation) -> bool:
    if call.intent.key is not None:
        return call.intent.key == operation.key
    # Through a business key, a call can meet the step of that name in another run.
    in_its_run = call.business is None or call.primary.digest == operation.identity
    return call.intent.step is not None and call.intent.step == operation.step and in_its_run


async def _owed_handle(gateway: Gateway, message: Message, operation: Operation) -> JsonObject | None:
    """A legacy call that asks for a task must get a handle, even when the task has ended."""
    if operation.task is None or message.modern or message.params.get("task") is None:
        return None
    stored = await gateway.ledger.read(lambda tx: queries.by_id(tx, operation.id))
    return stored.handle if stored and stored.handle and messages.accepts_task(message, stored.handle) else None


def receipt(
    decision: str, operation: Operation | None, run: str | None, protected_until: int | None = None
) -> JsonObject:
    fields: JsonObject = {"decision": decision}
    if operation:
        fields |= {"operation": operation.id, "state": operation.state}
    if operation and operation.probed:
        fields["check"] = operation.checked
    if run:
        fields["run"] = run
    if protected_until and operation and operation.state in (State.SUCCEEDED, State.ERRORED):
        fields["protected_until"] = format_time(protected_until)
    return fields


def _refused(message: Message, upstream: str, refusal: Refusal, receipt: JsonObject) -> JsonObject:
    """A tool's error for a tools/call, so that the model reads it. A JSON-RPC error for any other request."""
    if message.method != messages.TOOLS_CALL:
        text = refusal.text(upstream, "The call", receipt.get("url"))
        return messages.error_response(message.id, messages.REFUSED, text, {RECEIPT: receipt})
    text = refusal.text(upstream, message.params["name"], receipt.get("url"))
    text += f" See {receipt['url']}" if receipt.get("url", "") not in text else ""
    result = {"content": [{"type": "text", "text": text}], "isError": True, "_meta": {RECEIPT: receipt}}
    return messages.result_response(message.id, result | {"resultType": "complete"} if message.modern else result)


def with_receipt(result: JsonObject, receipt: JsonObject) -> JsonObject:
    return result | {"_meta": as_object(result.get("_meta")) | {RECEIPT: receipt}}


def executed(response: JsonObject, receipt: JsonObject) -> JsonObject:
    """The upstream's response with its receipt. A JSON-RPC error is relayed as it came."""
    result = response.get("result")
    return response | {"result": with_receipt(result, receipt)} if isinstance(result, dict) else response


def replayed(message: Message, stored: JsonObject, receipt: JsonObject) -> JsonObject:
    """A stored response under this request's id, in the era of this request."""
    if (error := stored.get("error")) is not None:
        data = error.get("data")
        kept = data if isinstance(data, dict) else {} if data is None else {"data": data}
        return {
            "jsonrpc": "2.0",
            "id": message.id,
            "error": messages.error_with_message(error) | {"data": kept | {RECEIPT: receipt}},
        }
    result = with_receipt(stored["result"], receipt)
    if message.modern and "resultType" not in result:
        result = result | {"resultType": "complete"}
    return messages.result_response(message.id, result)


def repeat_note(call: Call, operation: Operation, link: str) -> str:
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


def _token(gateway: Gateway, request: Request, operation: Operation) -> str:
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


def _explained(gateway: Gateway, request: Request, claim: Claim, refusal: Refusal) -> Refusal:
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
        return _unconfirmed(call, earlier, _token(gateway, request, earlier), quoted)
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
