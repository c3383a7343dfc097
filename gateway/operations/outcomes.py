"""How an attempt ended, judged from what the upstream answered."""

from enum import StrEnum, auto

from msgspec import Struct
from msgspec.structs import replace

from gateway.operations import identity, sdk_errors
from gateway.operations.calls import Call
from gateway.operations.sdk_errors import Wording
from gateway.operations.states import Operation, State
from gateway.protocol import answers, tasks
from gateway.protocol.answers import Received
from gateway.protocol.jsonvalue import Json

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
    """False for an error that may be about fetching the tool's answer, and not be that answer."""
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
    if answers.asks_for_input(response):
        expects = identity.request_state_digest(response["result"].get("requestState"))
        return Outcome(Ending.ASKED_FOR_INPUT, answer=answer, expects=expects)
    if call.leg and sdk_errors.rejects_request_state(response):
        return Outcome(Ending.NO_EFFECT, "the server no longer takes an answer to its question", answer, ends_legs=True)
    if why := sdk_errors.asks_for_retry(response):
        return Outcome(Ending.NO_EFFECT, why, answer)
    if answers.failed(response):
        return replace(judge_final(answer), wording=sdk_errors.wording_of(response, intent.tool))
    if task := tasks.handle_in(response):
        handle = identity.task_digest(intent.upstream, task["taskId"])
        return Outcome(Ending.BECAME_TASK, answer=answer, task=handle)
    return judge_final(answer)


def judge_final(answer: Received) -> Outcome:
    return Outcome(Ending.ERRORED if answers.failed(answer.body) else Ending.SUCCEEDED, answer=answer)
