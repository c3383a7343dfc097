"""How an attempt ended, judged from the upstream's answer and by the policy's conditions.

The official SDKs and FastMCP give some errors before a tool's handler runs. But a handler can throw the same text after
it has committed, so a `Wording` is only a hint, which `pipeline/rejections.py` holds against what the server lists.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, StrEnum, auto

from msgspec import Struct
from msgspec.structs import replace

from gateway.config.conditions import CannotEvaluate, Expression
from gateway.config.config import Policy
from gateway.config.rules import Effect, OnRepeat, Rule
from gateway.core import errors, identity
from gateway.core.identity import Call, Intent
from gateway.core.operation import ErrorKind, Operation, State
from gateway.protocol import jsonvalue, messages
from gateway.protocol.constants import (
    CONNECTION_CLOSED,
    HEADER_MISMATCH,
    INTERNAL_ERROR,
    INVALID_PARAMS,
    INVALID_REQUEST,
    MISSING_REQUIRED_CLIENT_CAPABILITY,
    PARSE_ERROR,
    REQUEST_TIMEOUT,
    UNSUPPORTED_PROTOCOL_VERSION,
    URL_ELICITATION_REQUIRED,
)
from gateway.protocol.headers import CallerHeaders, Use
from gateway.protocol.jsonvalue import Json, JsonObject, as_object
from gateway.protocol.messages import Received
from gateway.times import format_time

_EXPIRED_STATE = "Invalid or expired requestState"


class Wording(Enum):
    NO_SUCH_TOOL = auto()
    NOT_INITIALIZED = auto()
    STRICT_VALIDATOR = auto()
    """Bad arguments, from a validator that takes nothing which breaks the schema."""
    COERCING_VALIDATOR = auto()
    """Bad arguments, from pydantic or zod, which may take "5" for 5, and which name each field that they refuse."""
    SOME_VALIDATOR = auto()
    """Bad arguments, in words that do not show what checked them."""
    BINDING_OR_HANDLER = auto()
    """The C# SDK has one text for a handler's exception, and for arguments that do not fit its parameters."""


_PREFIX = r"(MCP error -32602: |Invalid params: )?"
_WORDINGS = (
    (Wording.NO_SUCH_TOOL, r"(Unknown tool|Tool not found):? ['\"]?({tool}|invalid_tool_name)['\"]?\.?\Z"),
    (Wording.NO_SUCH_TOOL, r"Tool (['\"]?{tool}['\"]? )?(not found|disabled)\Z"),
    (Wording.COERCING_VALIDATOR, r"Error executing tool {tool}: \d+ validation errors? for \w+Arguments\n"),
    (Wording.COERCING_VALIDATOR, r"(Error calling tool '{tool}': )?\d+ validation errors? for call\[.*\](\n|\Z)"),
    (Wording.COERCING_VALIDATOR, r"(Input validation error: )?Invalid arguments for tool {tool}: "),
    # Go, Java, Rust and PHP
    (Wording.STRICT_VALIDATOR, r"validating \"arguments\": "),
    (Wording.STRICT_VALIDATOR, r"Tool \({tool}\) input validation failed: "),
    (Wording.STRICT_VALIDATOR, r"failed to deserialize parameters: "),
    (Wording.STRICT_VALIDATOR, r"Invalid parameters for tool '{tool}': "),
    (Wording.SOME_VALIDATOR, r"(Input )?validation (error|failed)|(Invalid|Missing required) (arguments|param|input)"),
    (Wording.SOME_VALIDATOR, r"Tool '{tool}' parameter validation failed"),
    (Wording.BINDING_OR_HANDLER, r"An error occurred invoking '{tool}'\.\Z"),
)
_NOT_INITIALIZED = re.compile(
    r"(MCP error -\d+: )?((Bad|Invalid) Request: )?(Server|Session) (is )?not initialized\Z"
    r"|Received request before initialization was complete\Z"
    r"|method \"[\w/]+\" is invalid during session initialization\Z"
    # Python 1.x says no more than this.
    r"|Invalid request parameters\Z",
    re.IGNORECASE,
)


def wording_of(response: JsonObject, tool: str) -> Wording | None:
    """Which SDK refusal a tool's error or a JSON-RPC error is worded as, if any."""
    if says_not_initialized(response):
        return Wording.NOT_INITIALIZED
    error = as_object(response.get("error"))
    # Ruby puts its wording in `data`.
    texts = [text for text in (messages.text_of(response), error.get("data")) if isinstance(text, str)]
    for wording, source in _WORDINGS:
        pattern = _PREFIX + f"({source.replace('{tool}', re.escape(tool))})"
        if any(re.match(pattern, text, re.IGNORECASE) for text in texts):
            return wording
    return Wording.SOME_VALIDATOR if error.get("code") == INVALID_PARAMS else None


def says_not_initialized(response: JsonObject) -> bool:
    return response.get("error") is not None and bool(_NOT_INITIALIZED.match(messages.text_of(response)))


def asks_for_retry(response: JsonObject) -> str | None:
    """Why the call was not taken up, if this is an error by which the protocol has the client send it again."""
    error = as_object(response.get("error"))
    code, wanted = error.get("code"), as_object(error.get("data")).get("elicitations")
    if code == URL_ELICITATION_REQUIRED and isinstance(wanted, list) and wanted:
        return "the server wants the user to visit a page first"
    # A handler can raise this code too, but resolvers run ahead of it.
    if code == MISSING_REQUIRED_CLIENT_CAPABILITY and " capability required by resolver " in messages.text_of(response):
        return "the server needs a capability that the client did not declare"
    return None


def rejects_request_state(response: JsonObject) -> bool:
    """The Python, TypeScript and Ruby SDKs check a requestState before any handler runs."""
    error = as_object(response.get("error"))
    marked = error.get("data") in ({"reason": "invalid_request_state"}, _EXPIRED_STATE)
    return error.get("code") == INVALID_PARAMS and marked


_STATUSES = frozenset({400, 401, 403, 404, 405, 406, 413, 415, 421, 429})
_CATCH_ALL_STATUSES = (400, 403, 404)
"""An MCP proxy may give these for any failure, so its error must also be worded as a rejection."""
_UNREADABLE = (PARSE_ERROR, HEADER_MISMATCH, UNSUPPORTED_PROTOCOL_VERSION)
# The SDKs' transports use the last two for any rejection, whatever their names say.
_TRANSPORT_CODES = (INVALID_REQUEST, CONNECTION_CLOSED, REQUEST_TIMEOUT)
_LONGEST_WORDING = 4096

_TRANSPORT_WORDING = re.compile(
    "|".join(
        (
            r"((Not Found|Unauthorized): )?Session not found",
            r"Not Found: (Invalid or expired session ID|Session has been terminated)",
            r"session (is closing|user mismatch)$",
            r"Invalid or missing session ID$",
            r"(Bad Request: )?(Server|Session) not initialized$",
            r"Bad Request: (No valid session ID|Missing session ID|Session ID (is )?required)",
            r"Bad Request: (A new session can only|(The )?Mcp-Session-Id header)",
            r"Bad Request: Unsupported (MCP-)?protocol.version",
            r"Not Acceptable: Client must accept|Accept must contain",
            r"(Unsupported Media Type: )?Content-Type must be '?application/json",
            r"(Forbidden: )?Invalid (Host|Origin|Content-Type) header",
            r"Forbidden: ((Host|Origin) header is not allowed|The currently authenticated user does not match)",
            r"Request body (too large|exceeds \d+ bytes)$",
            # Go's token check, which sends a challenge only if it is given a metadata URL or scopes.
            r"(no bearer token|invalid token|token expired|token missing expiration|insufficient scope)$",
        )
    ),
    re.IGNORECASE,
)
_REJECTING_WORDS = re.compile(
    r"bad request|not found|not acceptable|unsupported|method not allowed|forbidden|unauthori[sz]ed|authentication"
    r"|invalid (request|session|or expired|host|origin|token|api key)|missing|(payload|request body) too large"
    r"|too many requests|rate limit|(a valid|no valid|unknown) session|session (not found|(has )?expired|id)",
    re.IGNORECASE,
)
# The Java SDK sends its exception as JSON, and the TypeScript examples leave a large body to Express's error page.
_INSIDE_A_BODY = {404: b'"message":"Session not found: ', 413: b"<pre>PayloadTooLargeError: request entity too large"}
_BEARER = re.compile(rb"(^|,)\s*(Bearer|DPoP)\b", re.IGNORECASE)


def is_rejection(
    request_id: Json, status: int, body: bytes, received: Received | None, challenges: Sequence[bytes] = ()
) -> bool:
    """Whether a whole HTTP reply proves that no handler saw the request. `challenges`: its WWW-Authenticate headers."""
    if received and received.body.get("result") is not None:
        return False
    code = as_object(received.body.get("error")).get("code") if received else None
    # With this id the request was read, so the error may be a handler's own.
    was_read = received is not None and received.bears(request_id)
    if code in _UNREADABLE and (status == 400 or (not was_read and (status == 200 or status in _STATUSES))):
        return True
    if status not in _STATUSES:
        return False
    if received and was_read:
        return code in _TRANSPORT_CODES and bool(_TRANSPORT_WORDING.match(messages.text_of(received.body)))
    if received and received.body.get("jsonrpc") == "2.0" and isinstance(code, int):
        # Whatever made it speaks MCP, and did not get as far as the request's id.
        needs_no_words = (status, code) == (400, INVALID_REQUEST) or status not in _CATCH_ALL_STATUSES
        return code != INTERNAL_ERROR and (
            needs_no_words or bool(_REJECTING_WORDS.match(messages.text_of(received.body)))
        )
    if status in (401, 403) and any(_BEARER.search(challenge) for challenge in challenges):
        # A proxy can add that header to every page of its own.
        return not body.lstrip().startswith(b"<")
    if status in _INSIDE_A_BODY and _INSIDE_A_BODY[status] in body:
        return True
    return bool(_TRANSPORT_WORDING.match(body[:_LONGEST_WORDING].decode(errors="replace").strip()))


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
    error: ErrorKind | None = None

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
    if call.leg and rejects_request_state(response):
        return Outcome(Ending.NO_EFFECT, "the server no longer takes an answer to its question", answer, ends_legs=True)
    if why := asks_for_retry(response):
        return Outcome(Ending.NO_EFFECT, why, answer)
    if messages.failed(response):
        return replace(judge_final(answer), wording=wording_of(response, intent.tool))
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
    return (
        intent.variables
        | {"operation": facts | ({"key": operation.forwarded_key} if operation.forwarded else {})}
        | answer
    )


_STARTS_AS_AN_ERROR = re.compile(r"\s*Error(?![a-z])")


def judge_by_rule(intent: Intent, rule: Rule, operation: Operation, outcome: Outcome, complain: Complain) -> Outcome:
    """The outcome after `error_when` and `no_effect`, with the kind of its error."""
    if outcome.answer is None or outcome.ending not in (Ending.SUCCEEDED, Ending.ERRORED):
        return outcome
    response = outcome.answer.body

    def holds(condition: Expression) -> bool:
        try:
            return condition.holds(variables_of(intent, operation, response))
        except CannotEvaluate as error:
            complain(error)
            return False

    text = messages.text_of(response)
    by_default = rule.effect is Effect.ONCE and _STARTS_AS_AN_ERROR.match(text)
    if outcome.ending is Ending.SUCCEEDED and not (holds(rule.error_when) if rule.error_when else by_default):
        return outcome
    # The error of a later leg says nothing about the legs before it.
    whole = outcome.tools_own and operation.fallback is not State.AWAITING_INPUT
    if rule.no_effect and whole and holds(rule.no_effect):
        detail = "its error matched the policy's no_effect"
        return replace(outcome, ending=Ending.NO_EFFECT, detail=detail, error=ErrorKind.TURNED_AWAY)
    given = () if jsonvalue.is_wide(intent.arguments) else intent.arguments.values()
    text = text or messages.quote(response, errors.LONGEST)
    kind = errors.kind_of(text, given)
    was_in_doubt = operation.fallback is State.UNKNOWN or operation.error is ErrorKind.IN_DOUBT
    if was_in_doubt and operation.forwarded and errors.puts_off(text):
        kind = ErrorKind.IN_DOUBT
    return replace(outcome, ending=Ending.ERRORED, error=_with_earlier_attempts(kind, rule, operation, whole=whole))


def _with_earlier_attempts(kind: ErrorKind, rule: Rule, operation: Operation, *, whole: bool) -> ErrorKind:
    if kind is ErrorKind.TURNED_AWAY:
        # A second send that is turned away says nothing about the first.
        if operation.fallback is State.UNKNOWN:
            kind = ErrorKind.IN_DOUBT
        elif operation.fallback is State.ERRORED:
            kind = operation.error or ErrorKind.OTHER
        elif not whole:
            kind = ErrorKind.OTHER
    # Where any repeat can be confirmed, the model that reads the error is the judge of it.
    return ErrorKind.OTHER if kind is ErrorKind.IN_DOUBT and rule.on_repeat is OnRepeat.CONFIRM else kind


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
            rule = identity.matching_case(self.policy.rule_for(earlier.tool), arguments, earlier.principal, run)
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
