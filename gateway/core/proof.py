"""Recognises the errors that the official SDKs and FastMCP give before a tool's handler runs.

A handler can throw any of these texts after it has committed. So a wording is only a hint, which
`pipeline/proofs.py` holds against what the server lists.
"""

import re
from collections.abc import Sequence
from enum import Enum, auto

from mcp_types import (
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

from gateway.protocol import messages
from gateway.protocol.jsonvalue import Json, JsonObject, as_object
from gateway.protocol.messages import Received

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
