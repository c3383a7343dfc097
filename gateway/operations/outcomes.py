"""How an attempt ended, judged from what the upstream answered."""

import re
from enum import StrEnum, auto

from mcp_types import HEADER_MISMATCH, INVALID_PARAMS, PARSE_ERROR, UNSUPPORTED_PROTOCOL_VERSION
from msgspec import Struct

from gateway.operations import identity
from gateway.operations.calls import Call
from gateway.operations.states import Operation, State
from gateway.protocol import answers, tasks
from gateway.protocol.answers import Received
from gateway.protocol.jsonvalue import Json, JsonObject, as_object

TURNED_AWAY = frozenset({400, 401, 403, 404, 405, 406, 413, 415, 429})
REFUSED_BY_SDK = "the server refused the tool's name or its input"

# What the official SDKs say before any handler runs. A handler's own error must never fit one of these, so each is
# anchored at the start, and carries the tool's name where the SDK gives it.
_SDK_REFUSALS = (
    r"Unknown tool: '?{tool}'?\Z",
    r"Error executing tool {tool}: \d+ validation errors? for {tool}Arguments\n",
    r"Input validation error: ",
    r"(MCP error -32602: )?Tool {tool} (not found|disabled)\Z",
    r"(MCP error -32602: )?(Input validation error: )?Invalid arguments for tool {tool}: ",
)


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

    def state_of(self, operation: Operation) -> State:
        return operation.fallback if self.ending is Ending.NO_EFFECT else _STATES[self.ending]


_STATES = {
    Ending.SUCCEEDED: State.SUCCEEDED,
    Ending.ERRORED: State.ERRORED,
    Ending.ASKED_FOR_INPUT: State.AWAITING_INPUT,
    Ending.BECAME_TASK: State.SENT,
    Ending.LOST: State.UNKNOWN,
}


def judge_reply(call: Call, request_id: Json, status: int, received: Received | None) -> Outcome:
    """For a whole HTTP reply, or with status 200 for the answer inside a stream."""
    error = as_object(received.body.get("error")) if received else {}
    ours = received is not None and received.answers(request_id)
    bears_id = received is not None and received.bears(request_id)
    # Under HTTP 200 and this id the request was read and dispatched, so such a code is a handler's own.
    at_the_door = status == 400 or (not bears_id and (status == 200 or status in TURNED_AWAY))
    if at_the_door and error.get("code") in (PARSE_ERROR, HEADER_MISMATCH, UNSUPPORTED_PROTOCOL_VERSION):
        return Outcome(Ending.NO_EFFECT, "the server could not read the request", received)
    if received and ours and (status == 200 or (error and status >= 400)):
        return judge_answer(call, received)
    # A result under an error status, or a mangled error with this id, shows that something got past the door.
    if status in TURNED_AWAY and not bears_id:
        return Outcome(Ending.NO_EFFECT, f"it answered HTTP {status}", received)
    if status != 200:
        return Outcome(Ending.LOST, f"the server answered HTTP {status}")
    return Outcome(Ending.LOST, "the server's reply was not an answer to it")


def judge_answer(call: Call, answer: Received) -> Outcome:
    response, intent = answer.body, call.intent
    if answers.asks_for_input(response):
        expects = identity.request_state_digest(response["result"].get("requestState"))
        return Outcome(Ending.ASKED_FOR_INPUT, answer=answer, expects=expects)
    if answers.failed(response) and _refused_by_sdk(response, intent.tool):
        return Outcome(Ending.NO_EFFECT, REFUSED_BY_SDK, answer)
    if not answers.failed(response) and (task := tasks.handle_in(response)):
        handle = identity.task_digest(intent.upstream, task["taskId"])
        return Outcome(Ending.BECAME_TASK, answer=answer, task=handle)
    return judge_final(answer)


def judge_final(answer: Received) -> Outcome:
    return Outcome(Ending.ERRORED if answers.failed(answer.body) else Ending.SUCCEEDED, answer=answer)


def _refused_by_sdk(response: JsonObject, tool: str) -> bool:
    if response.get("error") is not None and response["error"].get("code") != INVALID_PARAMS:
        return False
    text = answers.text_of(response)
    return any(re.match(pattern.replace("{tool}", re.escape(tool)), text) for pattern in _SDK_REFUSALS)
