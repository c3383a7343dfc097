"""Receipts, and the answers that carry them."""

from gateway.config.rules import Effect
from gateway.core.call import Call
from gateway.core.identity import differing_fields, without
from gateway.core.operation import Operation, State, Verification
from gateway.core.refusals import CONFLICTS, Cause, Refusal, how_to_release
from gateway.protocol import answers, jsonvalue, messages
from gateway.protocol.jsonvalue import Json, JsonObject, as_object
from gateway.protocol.messages import Message
from gateway.telemetry.masking import Mask
from gateway.times import format_time
from gateway.tools.authoring import patterns, yaml_text

RECEIPT = "onceward/receipt"

_LONGEST_QUOTE = 2000
_LONGEST_MASKED = 3_000_000
_MOST_FIELDS = 10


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


def refusal_receipt(refusal: Refusal, run: str | None) -> JsonObject:
    fields = receipt("refused", refusal.operation, run) | {"reason": refusal.cause.reason, "retry": refusal.retry}
    return fields if refusal.retry_after is None else fields | {"retry_after": refusal.retry_after}


def refused(message: Message, upstream: str, refusal: Refusal, receipt: JsonObject) -> JsonObject:
    """A tool's error for a tools/call, so that the model reads it. A JSON-RPC error for any other request."""
    if message.method != messages.TOOLS_CALL:
        text = refusal.text(upstream, "The call")
        return messages.error_response(message.id, messages.REFUSED, text, {RECEIPT: receipt})
    text = refusal.text(upstream, message.params["name"]) + (f" See {receipt['url']}" if "url" in receipt else "")
    result = {"content": [{"type": "text", "text": text}], "isError": True, "_meta": {RECEIPT: receipt}}
    return messages.result_response(message.id, result | {"resultType": "complete"} if message.modern else result)


def with_receipt(result: JsonObject, receipt: JsonObject) -> JsonObject:
    return result | {"_meta": as_object(result.get("_meta")) | {RECEIPT: receipt}}


def executed(response: JsonObject, receipt: JsonObject) -> JsonObject:
    """A JSON-RPC error is relayed as it came."""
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
            "error": error | {"message": answers.text_of(stored), "data": kept | {RECEIPT: receipt}},
        }
    result = with_receipt(stored["result"], receipt)
    if message.modern and "resultType" not in result:
        result = result | {"resultType": "complete"}
    return messages.result_response(message.id, result)


def repeat_note(call: Call, operation: Operation) -> str:
    if call.inferred and call.business is None and call.rule.effect is not Effect.ONCE:
        return (
            f"[onceward:replayed] This is the result of an identical call from {format_time(operation.sent_at)} "
            f"({operation.id}), whose answer may have been missed: nothing new was sent, so it does not reflect "
            "anything done since. To run the tool anew, make the same call again."
        )
    return " ".join([not_done_again(operation), *_advice(call, operation)])


def not_done_again(operation: Operation) -> str:
    return (
        f"[onceward:replayed] This call was already made at {format_time(operation.sent_at)} ({operation.id}). "
        "It was not done again: nothing new was sent, and this is the result from then."
    )


def _advice(call: Call, operation: Operation) -> list[str]:
    advice = [how_to_release(operation)] if operation.state is State.ERRORED else []
    if operation.checked is Verification.CONTRADICTED and not operation.accepted_by:
        advice.append("A check of the server's state has contradicted that answer, and an operator must look.")
    if call.rule.origin is None:
        key = yaml_text.scalar(patterns.literal(call.intent.tool))
        advice.append(
            f"No rule names this tool, so it is treated as a write. If it only reads, an operator can add the line "
            f"`{key}: read` under `tools` in the gateway's policy."
        )
    return advice


def explained(
    refusal: Refusal,
    call: Call,
    arguments: JsonObject | None,
    result: JsonObject | None,
    seen: JsonObject | None,
    mask: Mask,
) -> Refusal:
    """The refusal with what it has to say about the earlier operation's arguments or result."""
    earlier = refusal.operation
    if earlier is None:
        return refusal
    if refusal.cause in CONFLICTS:
        detail = _difference(call, earlier, arguments)
    elif refusal.cause is Cause.TURNED_OUT_APPLIED:
        detail = f"Its arguments were {_cut_json(mask(arguments))}. " if arguments is not None else ""
        detail += _quoted(result, mask)
    elif refusal.cause is Cause.ALREADY_APPLIED:
        detail = " ".join([_quoted(result, mask) or "No result is stored for it.", *_advice(call, earlier)])
    elif refusal.cause is Cause.SEEN_APPLIED and seen:
        detail = f"The state is: {_cut_json(mask(seen['state']))}"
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


def _quoted(result: JsonObject | None, mask: Mask) -> str:
    if result is None:
        return ""
    # Far more than is shown, so that the mask sees whole what the quotation would cut in two.
    text = answers.quote(result, _LONGEST_MASKED) or '""'
    return f"Its {'error' if answers.failed(result) else 'result'} was: {_cut(mask(text))}"


def _cut_json(value: Json) -> str:
    return _cut(jsonvalue.start_of(value, 4 * _LONGEST_QUOTE + 4).decode(errors="ignore"))


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}…"
