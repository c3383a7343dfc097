"""Which HTTP headers cross the gateway, and whether a request's headers agree with its body."""

from collections.abc import Iterable, Mapping

from mcp.shared.inbound import (
    NAME_BEARING_METHODS,
    InboundLadderRejection,
    classify_inbound_request,
    decode_header_value,
)
from mcp_types import HEADER_MISMATCH, INVALID_REQUEST, PROTOCOL_VERSION_META_KEY

from gateway.protocol.messages import Message, Rejected

RawHeaders = list[tuple[bytes, bytes]]

SESSION = "mcp-session-id"
VERSION = "mcp-protocol-version"
LAST_EVENT = "last-event-id"

_HOP_BY_HOP = frozenset(
    "connection keep-alive te trailer transfer-encoding upgrade content-length content-encoding".split()
)
_OVERRIDES = frozenset("x-http-method x-http-method-override x-method-override x-original-url x-rewrite-url".split())
_NOT_TO_UPSTREAM = _HOP_BY_HOP | _OVERRIDES | {"host", "origin", "expect", "accept-encoding", "idempotency-key"}
_NOT_TO_CALLER = {
    name.encode() for name in (*_HOP_BY_HOP, *"date server set-cookie www-authenticate location alt-svc".split())
}
_NEVER_REPEATED = frozenset(
    b"mcp-protocol-version mcp-method mcp-name mcp-session-id last-event-id host origin authorization "
    b"content-type idempotency-key onceward-run onceward-step onceward-group onceward-turn".split()
)


def by_name(raw: Iterable[tuple[bytes, bytes]]) -> dict[str, str]:
    """The headers by name. Raises Rejected if one that must be single is repeated: readers differ on which counts."""
    headers: dict[str, str] = {}
    for raw_name, raw_value in raw:
        name = raw_name.decode("latin-1")
        try:
            value = raw_value.decode().strip(" \t")
        except UnicodeDecodeError:
            value = raw_value.decode("latin-1").strip(" \t")
        if name not in headers:
            headers[name] = value
        elif raw_name in _NEVER_REPEATED:
            raise Rejected(400, HEADER_MISMATCH, f"the {name} header appears more than once")
        else:
            headers[name] += ", " + value
    return headers


def to_upstream(headers: Mapping[str, str]) -> dict[str, str]:
    """The caller's headers without the hop-by-hop ones. The upstream's HeaderRules then remove credentials."""
    kept = {
        name: value
        for name, value in headers.items()
        if name not in _NOT_TO_UPSTREAM and not name.startswith(("onceward-", "proxy-"))
    }
    if "content-type" in kept:
        # A charset would let the upstream decode other text than the gateway checked.
        kept["content-type"] = "application/json"
    return kept


def to_caller(raw: Iterable[tuple[bytes, bytes]]) -> RawHeaders:
    return [
        (name, value)
        for name, value in raw
        if name not in _NOT_TO_CALLER and not name.startswith((b"onceward-", b"proxy-", b"access-control-"))
    ]


def media_type(content_type: str) -> str:
    return content_type.partition(";")[0].strip().lower()


def check_content(headers: Mapping[str, str]) -> None:
    """Raises Rejected unless the body is announced as plain JSON."""
    if media_type(headers.get("content-type", "")) != "application/json":
        raise Rejected(415, INVALID_REQUEST, "the Content-Type must be application/json")
    if headers.get("content-encoding", "identity").lower() != "identity":
        raise Rejected(415, INVALID_REQUEST, "compressed request bodies are not supported")


def check_routing(message: Message, headers: Mapping[str, str]) -> None:
    """Raises Rejected if the headers name another method, tool or version than the body does."""
    problem = None
    name_key = NAME_BEARING_METHODS.get(message.method or "")
    if headers.get("mcp-method", message.method) != message.method:
        problem = "the mcp-method header does not match the body's method"
    elif (
        name_key and "mcp-name" in headers and decode_header_value(headers["mcp-name"]) != message.params.get(name_key)
    ):
        problem = f"the mcp-name header does not match the body's params.{name_key}"
    elif message.modern and message.is_request and not _has_routing_headers(message, headers):
        # Only a mismatch is refused here. Other faults, such as an unknown version, are left to the upstream.
        verdict = classify_inbound_request(message.body, headers=headers)
        if isinstance(verdict, InboundLadderRejection) and verdict.code == HEADER_MISMATCH:
            problem = verdict.message
    if problem:
        raise Rejected(400, HEADER_MISMATCH, problem, message.id)


def _has_routing_headers(message: Message, headers: Mapping[str, str]) -> bool:
    version = message.meta[PROTOCOL_VERSION_META_KEY]
    return "mcp-method" in headers and "mcp-name" in headers and VERSION in headers and headers[VERSION] == version
