"""How an attempt ended, judged from the upstream's answer and by the policy's `no_effect` and `released_by`."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum, auto

from msgspec import Struct
from msgspec.structs import replace

from gateway.config.caller_headers import CallerHeaders, Use
from gateway.config.conditions import CannotEvaluate
from gateway.config.rules import Policy, Rule
from gateway.core import identity, proof
from gateway.core.call import Call
from gateway.core.identity import Intent
from gateway.core.operation import Operation, State
from gateway.core.proof import Wording
from gateway.protocol import messages
from gateway.protocol.jsonvalue import Json, JsonObject
from gateway.protocol.messages import Received
from gateway.times import format_time

REFUSED_BY_SDK = "the server refused the tool's name or its input"


class Ending(StrEnum):
    SUCCEEDED = auto()
    ERRORED = auto()
    NO_EFFECT = auto()
    ASKED_FOR_INPUT = auto()
    BECAME_TASK = auto()
    LOST = auto()


class Outcome(Struct, frozen=True, gc=False):
    ending: Ending
    detail: str | None = None
    answer: Received | None = None
    expects: bytes | None = None
    task: bytes | None = None
    tools_own: bool = True
    """False for an error in fetching a task's result, which is not the tool's own answer."""
    wording: Wording | None = None
    """The error is worded as an SDK's refusal. It has no effect only once that has been checked."""
    ends_legs: bool = False
    """The question that the operation waits on can no longer be answered, so the call must start again."""
    session_gone: bool = False
    """Its reply was lost, and so is the MCP session that it was sent in."""

    def state_of(self, operation: Operation) -> State:
        if self.ends_legs and operation.fallback is State.AWAITING_INPUT:
            return State.NOT_APPLIED
        return operation.fallback if self.ending is Ending.NO_EFFECT else _STATES[self.ending]


_STATES = {
    Ending.SUCCEEDED: State.SUCCEEDED,
    Ending.ERRORED: State.ERRORED,
    Ending.ASKED_FOR_INPUT: State.AWAITING_INPUT,
    Ending.BECAME_TASK: State.SENT,
    Ending.LOST: State.UNKNOWN,
}


def judge_reply(call: Call, request_id: Json, status: int, received: Received | None) -> Outcome:
    """For a whole HTTP reply that is no rejection, or with status 200 for the answer inside a stream."""
    if received and received.answers(request_id):
        is_error = received.body.get("error") is not None
        if status == 200 or (is_error and status >= 400):
            return judge_answer(call, received)
    if status != 200:
        return Outcome(Ending.LOST, f"the server answered HTTP {status}")
    return Outcome(Ending.LOST, "the server's reply was not an answer to it")


def judge_answer(call: Call, answer: Received) -> Outcome:
    response, intent = answer.body, call.intent
    if messages.asks_for_input(response):
        expects = identity.request_state_digest(response["result"].get("requestState"))
        return Outcome(Ending.ASKED_FOR_INPUT, answer=answer, expects=expects)
    if call.leg and proof.rejects_request_state(response):
        return Outcome(Ending.NO_EFFECT, "the server no longer takes an answer to its question", answer, ends_legs=True)
    if why := proof.asks_for_retry(response):
        return Outcome(Ending.NO_EFFECT, why, answer)
    if messages.failed(response):
        return replace(judge_final(answer), wording=proof.wording_of(response, intent.tool))
    if task := messages.task_in(response):
        handle = identity.task_digest(intent.upstream, task["taskId"])
        return Outcome(Ending.BECAME_TASK, answer=answer, task=handle)
    return judge_final(answer)


def judge_final(answer: Received) -> Outcome:
    return Outcome(Ending.ERRORED if messages.failed(answer.body) else Ending.SUCCEEDED, answer=answer)


Complain = Callable[[CannotEvaluate], None]


def variables_of(intent: Intent, operation: Operation, response: JsonObject | None) -> dict[str, Json]:
    """What conditions see of a write that was sent. With no response, those that need one cannot be evaluated."""
    facts = {"id": operation.id, "sent_at": format_time(operation.first_sent_at), "check": str(operation.checked)}
    answer = {"result": messages.value_of(response), "text": messages.text_of(response)} if response else {}
    return intent.variables | {"operation": facts | ({"key": operation.id} if operation.forwarded else {})} | answer


def with_no_effect(intent: Intent, rule: Rule, operation: Operation, outcome: Outcome, complain: Complain) -> Outcome:
    # The error of a later leg says nothing about the legs before it.
    whole = outcome.tools_own and operation.fallback is not State.AWAITING_INPUT
    if outcome.ending is Ending.ERRORED and outcome.answer and rule.no_effect and whole:
        try:
            if rule.no_effect.holds(variables_of(intent, operation, outcome.answer.body)):
                return replace(outcome, ending=Ending.NO_EFFECT, detail="its error matched the policy's no_effect")
        except CannotEvaluate as error:
            complain(error)
    return outcome


@dataclass(frozen=True, slots=True)
class Releaser:
    """A successful call of a tool that some rule's `released_by` names. It tells which earlier operations it undid."""

    tool: str
    headers: CallerHeaders
    policy: Policy
    variables: dict[str, Json]
    complain: Complain

    def may_release(self, tool: str) -> bool:
        variants = self.policy.rule_for(tool).variants
        return any(name == self.tool for rule in variants for name, _ in rule.released_by)

    def releases(self, earlier: Operation, run: str | None, arguments: JsonObject, response: JsonObject | None) -> bool:
        if self.headers.differing(earlier.headers, Use.ACCOUNT, Use.UNKNOWN):
            return False
        try:
            rule = self.policy.rule_for(earlier.tool).for_call(arguments, earlier.principal, run)
            when = dict(rule.released_by).get(self.tool)
            seen = {"args": arguments} | ({"result": messages.value_of(response)} if response else {})
            return when is not None and when.holds(self.variables | {"earlier": seen})
        except CannotEvaluate as error:
            self.complain(error)
            return False


def releaser(
    intent: Intent, operation: Operation, outcome: Outcome, policy: Policy, complain: Complain
) -> Releaser | None:
    if outcome.ending is Ending.SUCCEEDED and outcome.answer and intent.tool in policy.releasing_tools:
        return Releaser(
            intent.tool, intent.headers, policy, variables_of(intent, operation, outcome.answer.body), complain
        )
    return None
