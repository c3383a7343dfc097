"""Reads one JSON-RPC message from a caller, refusing any that an upstream could read differently."""

from types import NoneType

from mcp_types import INVALID_PARAMS, INVALID_REQUEST, PARSE_ERROR, PROTOCOL_VERSION_META_KEY
from msgspec import Struct
from msgspec.structs import replace

from gateway import slices
from gateway.protocol import jsonvalue, large
from gateway.protocol.jsonvalue import BadJson, Json, JsonObject, LoneSurrogate, Number, TooDeep, as_object, loose_key
from gateway.protocol.scanning import Scan
from gateway.slices import Sliced

TOOLS_CALL = "tools/call"
PREFIX = "onceward/"
DEEPEST = 200

# The gateway's own error codes, outside the range that JSON-RPC reserves.
REFUSED = -31001
NOT_ALLOWED = -31002
NO_SUCH_UPSTREAM = -31003
GATEWAY_FAULT = -31004

_ID_TYPES, _OBJECT_OR_NULL = (str, int, Number, NoneType), (dict, NoneType)
_ENVELOPE_KEYS = ("jsonrpc", "id", "method", "params")
_CALL_KEYS = ("name", "arguments", "_meta", "requestState", "inputResponses", "task")


class Rejected(Exception):
    """A request that goes no further, with the HTTP status and JSON-RPC error that it gets."""

    def __init__(
        self,
        status: int,
        code: int,
        text: str,
        request_id: Json = None,
        *,
        headers: list[tuple[bytes, bytes]] | None = None,
    ) -> None:
        super().__init__(text)
        self.status = status
        self.headers = headers
        self.response = error_response(request_id, code, f"Onceward did not send this request: {text}")


class Message(Struct, frozen=True, gc=False):
    raw: bytes
    body: JsonObject
    id: Json
    method: str | None
    params: JsonObject
    meta: JsonObject
    upstream_meta: JsonObject | None = None
    """`meta` without the gateway's own keys. Set only where `meta` is large, because removing them is then slow."""

    @property
    def is_request(self) -> bool:
        return self.method is not None and self.id is not None

    @property
    def modern(self) -> bool:
        """Whether the message is of a revision without MCP sessions: 2026-07-28 or later."""
        return PROTOCOL_VERSION_META_KEY in self.meta

    def invalid(self, text: str) -> Rejected:
        """The rejection for a bad parameter. Its status is 200, because older clients crash on any other."""
        return Rejected(200, INVALID_PARAMS, text, self.id)


def parse(raw: bytes, deepest: int = DEEPEST) -> Message:
    """Raises Rejected."""
    try:
        body = jsonvalue.decode(raw)
        if not isinstance(raw, jsonvalue.Document):
            _check_depth_and_text(raw, body, deepest)
    except BadJson as error:
        raise _not_json(error, deepest) from None
    return _validated(raw, body)


async def parse_large(raw: bytes, deepest: int) -> Message:
    """Like `parse`, for a body that `jsonvalue.needs_scan`."""
    try:
        message = _validated(raw, await slices.run(Scan(raw, deepest, is_request=True).value()))
    except BadJson as error:
        raise _not_json(error, deepest) from None
    if isinstance(message.meta, large.LargeObject):
        return replace(message, upstream_meta=await slices.run(_without_own_keys(message.meta)))
    return message


def _without_own_keys(meta: large.LargeObject) -> Sliced[JsonObject]:
    parts = []
    for part in meta.parts:
        if kept := large.part_without(part, lambda key: key.startswith(PREFIX)):
            parts.append(kept)
        yield
    return large.LargeObject(parts)


def _check_depth_and_text(raw: bytes, body: Json, deepest: int) -> None:
    if raw.count(b"{") + raw.count(b"[") > deepest and jsonvalue.depth(body) > deepest:
        raise TooDeep
    if (b"\\ud" in raw or b"\\uD" in raw) and jsonvalue.has_lone_surrogate(body):
        raise LoneSurrogate


def _not_json(error: BadJson, deepest: int) -> Rejected:
    cause = f"it is nested more than {deepest} levels deep (limits.nesting)" if isinstance(error, TooDeep) else error
    return Rejected(400, PARSE_ERROR, f"the body is not valid JSON: {cause}")


def _validated(raw: bytes, body: Json) -> Message:
    if isinstance(body, list):
        raise Rejected(400, INVALID_REQUEST, "JSON-RPC batches are not supported; send one message in each request")
    if not isinstance(body, dict):
        raise Rejected(400, INVALID_REQUEST, "the body must be a JSON-RPC object")
    request_id, method, params = body.get("id"), body.get("method"), as_object(body.get("params"))
    if isinstance(request_id, bool) or not isinstance(request_id, _ID_TYPES):
        raise Rejected(400, INVALID_REQUEST, '"id" must be a string or a number')
    problem = _envelope_problem(body) or (method == TOOLS_CALL and _call_problem(body, params))
    if problem:
        raise Rejected(400, INVALID_REQUEST, problem, request_id)
    return Message(raw, body, request_id, method, params, as_object(params.get("_meta")))


def _envelope_problem(body: JsonObject) -> str | None:
    if problem := lookalike(body, _ENVELOPE_KEYS):
        return problem
    if body.get("jsonrpc") != "2.0":
        return '"jsonrpc" must be "2.0"'
    if "method" not in body:
        return None if "result" in body or "error" in body else 'the message has no "method", "result" or "error"'
    method = body["method"]
    if not isinstance(method, str):
        return '"method" must be a string'
    if body.get("result") is not None or body.get("error") is not None:
        return 'a message with a "method" cannot have a "result" or an "error" too'
    if method != TOOLS_CALL and loose_key(method) == TOOLS_CALL:
        return f'the method must be spelled exactly "{TOOLS_CALL}"'
    return None


def _call_problem(body: JsonObject, params: JsonObject) -> str | None:
    if body.get("id") is None:
        return 'a tools/call needs an "id"'
    if not isinstance(params.get("name"), str):
        return 'a tools/call needs "params.name", a string'
    for key in ("arguments", "_meta"):
        if not isinstance(params.get(key), _OBJECT_OR_NULL):
            return f'"params.{key}" must be an object'
    return lookalike(params, _CALL_KEYS)


def lookalike(value: JsonObject, keys: tuple[str, ...]) -> str | None:
    """Some decoders, Go's among them, match keys loose_key, and would take `Name` in place of `name`."""
    for key in jsonvalue.keys_like(value, keys):
        if key not in keys:
            loose = loose_key(key)
            for known in keys:
                if loose == known.lower():
                    return f'a key differs from "{known}" only in letter case or padding'
    return None


def for_upstream(message: Message, added_meta: JsonObject) -> bytes:
    """The body to send upstream: without the fields that are meant for the gateway, and with `added_meta`."""
    params, meta = message.params, message.upstream_meta
    if meta is None:
        meta = {key: value for key, value in message.meta.items() if not key.startswith(PREFIX)}
    keyed = message.method == TOOLS_CALL and "idempotencyKey" in params
    malformed = not (
        isinstance(message.body.get("params"), _OBJECT_OR_NULL) and isinstance(params.get("_meta"), _OBJECT_OR_NULL)
    )
    if malformed or not (added_meta or keyed or len(meta) < len(message.meta)):
        return message.raw
    meta = meta | added_meta
    params = params | {"_meta": meta} if meta else jsonvalue.without(params, ("_meta",))
    if keyed:
        params = jsonvalue.without(params, ("idempotencyKey",))
    return jsonvalue.encode(message.body | {"params": params})


def result_response(request_id: Json, result: JsonObject) -> JsonObject:
    return {"jsonrpc": "2.0", "id": request_id, "result": result}


def error_response(request_id: Json, code: int, text: str, data: Json = None) -> JsonObject:
    error = {"code": code, "message": text} if data is None else {"code": code, "message": text, "data": data}
    return {"jsonrpc": "2.0", "id": request_id, "error": error}
