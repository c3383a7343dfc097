"""Tells an MCP server's own rejection of a request from an HTTP error that anything on the way could have made.

A status alone proves nothing. A proxy can time out after it has forwarded a write, and then answer with the status of
its own error page: 404 if that page is missing, 403 if it cannot be read, 405 if it is a static file. A firewall can
block the response. The wordings here are those of the official SDKs and of their example servers.
"""

import re
from collections.abc import Sequence

from mcp_types import (
    CONNECTION_CLOSED,
    HEADER_MISMATCH,
    INTERNAL_ERROR,
    INVALID_REQUEST,
    PARSE_ERROR,
    REQUEST_TIMEOUT,
    UNSUPPORTED_PROTOCOL_VERSION,
)

from gateway.protocol import answers
from gateway.protocol.answers import Received
from gateway.protocol.jsonvalue import Json, as_object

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
        return code in _TRANSPORT_CODES and bool(_TRANSPORT_WORDING.match(answers.text_of(received.body)))
    if received and received.body.get("jsonrpc") == "2.0" and isinstance(code, int):
        # Whatever made it speaks MCP, and did not get as far as the request's id.
        needs_no_words = code == INVALID_REQUEST or status not in _CATCH_ALL_STATUSES
        return code != INTERNAL_ERROR and (
            needs_no_words or bool(_REJECTING_WORDS.match(answers.text_of(received.body)))
        )
    if status in (401, 403) and any(_BEARER.search(challenge) for challenge in challenges):
        return True
    if status in _INSIDE_A_BODY and _INSIDE_A_BODY[status] in body:
        return True
    return bool(_TRANSPORT_WORDING.match(body[:_LONGEST_WORDING].decode(errors="replace").strip()))
