"""Recognises the errors that the official SDKs and FastMCP give before a tool's handler runs.

A handler can throw any of these texts after it has committed. So a wording is only a hint, which
`proxy/proofs.py` holds against what the server lists.
"""

import re
from enum import Enum, auto

from mcp_types import INVALID_PARAMS, MISSING_REQUIRED_CLIENT_CAPABILITY, URL_ELICITATION_REQUIRED

from gateway.protocol import answers
from gateway.protocol.jsonvalue import JsonObject, as_object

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
    """For a tool's error, or a JSON-RPC error."""
    if says_not_initialized(response):
        return Wording.NOT_INITIALIZED
    error = as_object(response.get("error"))
    # Ruby puts its wording in `data`.
    texts = [text for text in (answers.text_of(response), error.get("data")) if isinstance(text, str)]
    for wording, source in _WORDINGS:
        pattern = _PREFIX + f"({source.replace('{tool}', re.escape(tool))})"
        if any(re.match(pattern, text, re.IGNORECASE) for text in texts):
            return wording
    return Wording.SOME_VALIDATOR if error.get("code") == INVALID_PARAMS else None


def says_not_initialized(response: JsonObject) -> bool:
    return response.get("error") is not None and bool(_NOT_INITIALIZED.match(answers.text_of(response)))


def asks_for_retry(response: JsonObject) -> str | None:
    """Why the call was not taken up, if this is an error by which the protocol has the client send it again."""
    error = as_object(response.get("error"))
    code, wanted = error.get("code"), as_object(error.get("data")).get("elicitations")
    if code == URL_ELICITATION_REQUIRED and isinstance(wanted, list) and wanted:
        return "the server wants the user to visit a page first"
    # A handler can raise this code too, but resolvers run ahead of it.
    if code == MISSING_REQUIRED_CLIENT_CAPABILITY and " capability required by resolver " in answers.text_of(response):
        return "the server needs a capability that the client did not declare"
    return None


def rejects_request_state(response: JsonObject) -> bool:
    """The Python, TypeScript and Ruby SDKs check a requestState before any handler runs."""
    error = as_object(response.get("error"))
    marked = error.get("data") in ({"reason": "invalid_request_state"}, _EXPIRED_STATE)
    return error.get("code") == INVALID_PARAMS and marked
