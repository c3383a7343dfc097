"""The answers that the gateway gives: refusals, replays, and the receipts that they carry."""

from msgspec import Struct
from msgspec.structs import replace

from gateway.core.decide import Action, may_confirm
from gateway.core.identity import Call
from gateway.core.operation import Operation, State, Verification
from gateway.core.refusals import Cause, Refusal
from gateway.features.modes.actions import shadow_result
from gateway.ledger import queries
from gateway.links import Links
from gateway.pipeline import notes, sign_in
from gateway.pipeline.claim import Claim
from gateway.pipeline.explaining import confirm_token, explained, replay_note
from gateway.pipeline.gateway import Gateway
from gateway.pipeline.request import Body, Client, Request
from gateway.protocol import jsonvalue, messages
from gateway.protocol.headers import RawHeaders
from gateway.protocol.jsonvalue import JsonObject, as_object
from gateway.protocol.messages import Message
from gateway.times import format_time

RECEIPT = "onceward/receipt"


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
        return Answer(refusal=explained(gateway, request, claim, decision.refusal), tells=claim.awaited)
    if decision.action is Action.REPLAY and result is None:
        return Answer(refusal=Refusal(Cause.RESULT_EXPIRED, operation), tells=claim.awaited)
    if operation is None or result is None or (messages.asks_for_input(result) and not message.modern):
        return Answer(refusal=Refusal(Cause.IN_PROGRESS, operation))

    result = await _owed_handle(gateway, message, operation) or result
    fields = receipt("replayed", operation, claim.run, decision.protected_until)
    token = confirm_token(gateway, request, operation) if may_confirm(claim.call, operation) else None
    fields |= {"confirm": token} if token else {}
    link = Links(gateway.url).operation(operation.id)
    if decision.repeat and not token and claim.call.exclusive_identities and operation.state is State.ERRORED:
        fields["url"] = link
    response = with_contradiction(claim, replayed(message, result, fields), operation)
    known_retry = not decision.repeat or decision.by_call_id or _has_its_key_or_step(claim.call, operation)
    if decision.repeat:
        response = notes.added(response, replay_note(claim.call, operation, link, token), text_only=known_retry)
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
