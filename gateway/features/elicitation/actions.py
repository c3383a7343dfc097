"""Puts a question to the person at the client, and applies the reply.

Before 2026-07-28 the question is a request on the call's own stream, and the call waits for the response. Since then it
is an `input_required` result, and the client makes the call again with the reply. Either way, a question that gets
no explicit answer leaves the refusal as it was.
"""

import asyncio
import base64
import contextlib
import getpass
import secrets

import msgspec
from msgspec.structs import replace

from gateway.auth.authentication import Seal
from gateway.core.identity import Call, identify
from gateway.db.database import LedgerUnavailable
from gateway.features.elicitation import rules, store
from gateway.features.elicitation.rules import Question
from gateway.features.elicitation.settings import Matter
from gateway.pipeline import answers
from gateway.pipeline.answers import Answer
from gateway.pipeline.claim import Claim
from gateway.pipeline.delivery import Delivery
from gateway.pipeline.gateway import Gateway
from gateway.pipeline.request import Client, Request, deadline_in
from gateway.protocol import jsonvalue, messages, sse
from gateway.protocol.jsonvalue import Json, JsonObject, as_object
from gateway.times import MINUTE

MARK = "onceward/question/"
"""Starts the id of a question on a stream, and the requestState of one in a result."""

_WAITS = 10 * MINUTE
_NAME = "onceward_question"
_DECLINED = "[onceward:declined] The user was asked about this call, and said no."


async def consult(
    gateway: Gateway, as_received: Request, delivery: Delivery, claim: Claim, answer: Answer
) -> Answer | Call:
    """The call to decide afresh, if the person has decided. Else what the client is told: `answer`, or the question."""
    request, call = delivery.request, claim.call
    if (prepared := await _prepare(gateway, request, claim, answer)) is None:
        return answer
    question, form = prepared
    # Other callers must not wait for this one while the person thinks.
    delivery.registration.leave()
    if request.message.modern:
        asked, reply = _reply_in(gateway, as_received)
        # An answer to another question counts for nothing, but shows that a person is there to be asked this one.
        if asked is None or (not question.is_same_as(asked) and rules.choice_in(asked.matter, reply) is not None):
            return _input_required(gateway, request, question, form, claim)
    else:
        waits = min(call.rule.answer_within or _WAITS, _WAITS)
        asked, reply = question, await _ask_on_stream(gateway, request, delivery.client, form, waits)
    if (goes_ahead := rules.choice_in(asked.matter, reply)) is None:
        delivery.warnings += [_DECLINED] if rules.is_a_no(reply, gateway.clock() - asked.asked_at) else []
        return answer
    return await _decide(gateway, request, call, question, goes_ahead=goes_ahead) or answer


async def _prepare(
    gateway: Gateway, request: Request, claim: Claim, answer: Answer
) -> tuple[Question, JsonObject] | None:
    call, config = claim.call, gateway.config
    found = rules.matter_of(call, claim.decision, answer.refusal)
    if found is None or request.message.is_further_leg or call.intent.shadow or claim.request.run_context.observing:
        return None
    matter, subject = found
    allowed = matter in rules.matters_for(config, request.agent, personal=gateway.personal)
    if not (allowed and rules.takes_forms(gateway.capabilities.of(request))):
        return None
    with contextlib.suppress(LedgerUnavailable):
        prepared = await gateway.ledger.read(lambda tx: store.prepare(tx, config, request.agent, matter, subject))
        if prepared:
            text, seen = prepared
            return Question(matter, subject.id, seen, gateway.clock()), rules.form(matter, text)
    return None


async def _decide(
    gateway: Gateway, request: Request, call: Call, question: Question, *, goes_ahead: bool
) -> Call | None:
    """Records the decision. None if the operation has changed since the person was shown it."""
    person = _person(gateway, request)
    if not await gateway.ledger.write(lambda tx: store.record(tx, question, person, goes_ahead=goes_ahead)):
        return None
    if question.matter is not Matter.REPEATS:
        return replace(call, intent=replace(call.intent, declined=not goes_ahead))
    intent = replace(call.intent, repeats=question.operation, confirmed_by=person)
    repeat = identify(intent, call.rule, {}, named=call.named)
    return repeat if isinstance(repeat, Call) else None


def _input_required(gateway: Gateway, request: Request, question: Question, form: JsonObject, claim: Claim) -> Answer:
    state = _seal(gateway, request).close(MARK, base64.urlsafe_b64encode(msgspec.json.encode(question)).decode())
    result = {"resultType": "input_required", "inputRequests": {_NAME: form}, "requestState": MARK + state}
    receipt = answers.receipt("asked", claim.decision.subject, claim.run)
    return Answer(messages.result_response(request.message.id, answers.with_receipt(result, receipt)), receipt)


def _state_in(request: Request) -> str | None:
    state = request.message.params.get("requestState")
    return state.removeprefix(MARK) if isinstance(state, str) and state.startswith(MARK) else None


def _reply_in(gateway: Gateway, request: Request) -> tuple[Question | None, Json]:
    """The question that the call has come back from, and the client's reply unless that is too late."""
    state = _state_in(request)
    if not (opened := state and _seal(gateway, request).open(MARK, state)):
        return None, None
    question = msgspec.json.decode(base64.urlsafe_b64decode(opened), type=Question)
    in_time = gateway.clock() < question.asked_at + _WAITS
    return question, as_object(request.message.params.get("inputResponses")).get(_NAME) if in_time else None


def without_reply(gateway: Gateway, request: Request) -> tuple[Request, bool]:
    """The call as it was first made, and whether it has come back from a question with no leave to be sent.

    "It did not happen" gives leave only once it is recorded. The write may have turned out to be applied meanwhile.
    """
    if _state_in(request) is None:
        return request, False
    asked, reply = _reply_in(gateway, request)
    return request.as_first_made(), not (
        asked and asked.matter is not Matter.UNKNOWNS and rules.choice_in(asked.matter, reply)
    )


async def _ask_on_stream(gateway: Gateway, request: Request, client: Client, form: JsonObject, waits: int) -> Json:
    question_id = MARK + secrets.token_hex(12)
    # The wait ends with a response under the question's id, or with a cancellation of the call.
    keys = [_key(request, question_id), _key(request, request.message.id)]
    reply: asyncio.Future[Json] = asyncio.get_running_loop().create_future()
    gateway.open_questions.update(dict.fromkeys(keys, reply))
    try:
        await client.open_stream()
        await _emit(client, {"id": question_id} | form)
        with contextlib.suppress(TimeoutError):
            async with client.waiting(deadline_in(waits)):
                return await reply
        await _emit(client, {"method": "notifications/cancelled", "params": {"requestId": question_id}})
        return None
    finally:
        for key in keys:
            gateway.open_questions.pop(key, None)


def take_response(gateway: Gateway, request: Request) -> bool:
    """Whether a response is to a question of the gateway's, and so is not for the upstream. A late one is dropped."""
    message = request.message
    if not (isinstance(message.id, str) and message.id.startswith(MARK)):
        return False
    if (reply := gateway.open_questions.get(_key(request, message.id))) and not reply.done():
        reply.set_result(message.body.get("result"))
    return True


def withdraw(gateway: Gateway, request: Request) -> None:
    """For a cancellation: a reply that comes after its call was given up must send nothing."""
    key = _key(request, request.message.params.get("requestId"))
    if (reply := gateway.open_questions.get(key)) and not reply.done():
        reply.set_exception(TimeoutError())


def _person(gateway: Gateway, request: Request) -> str:
    """The actor in the record: who decided, and how."""
    own = gateway.personal and not gateway.config.has_agents
    return f"{getpass.getuser() if own else f'the user of {request.principal}'} (by elicitation)"


def _seal(gateway: Gateway, request: Request) -> Seal:
    return gateway.authenticator.own_seal(request.principal, request.upstream.name)


def _key(request: Request, message_id: Json) -> bytes:
    return request.session + jsonvalue.canonical(message_id)


async def _emit(client: Client, message: JsonObject) -> None:
    await client.emit(sse.Event(data=jsonvalue.encode({"jsonrpc": "2.0"} | message)).encode())
