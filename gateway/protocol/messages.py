"""JSON-RPC messages: a caller's request, which is read strictly, an upstream's answer, and tasks."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator, Iterable, Iterator
from itertools import islice
from types import NoneType

from msgspec import Struct
from msgspec.structs import replace

from gateway import slices
from gateway.protocol import jsonvalue, large
from gateway.protocol.constants import (
    CLIENT_CAPABILITIES_META_KEY,
    INVALID_PARAMS,
    INVALID_REQUEST,
    PARSE_ERROR,
    PROTOCOL_VERSION_META_KEY,
)
from gateway.protocol.jsonvalue import (
    BadJson,
    Json,
    JsonDocument,
    JsonObject,
    LoneSurrogate,
    Number,
    TooDeep,
    as_object,
    loose_key,
)
from gateway.protocol.large import LargeArray, LargeObject, LargeScalar
from gateway.protocol.scanning import KeyPath, Scan
from gateway.slices import Sliced

LONGEST_NAME = 255
_NOT_TEXT = re.compile("[\x00-\x1f\x7f\ud800-\udfff]")


def checked_name(value: object, what: str) -> str:
    """A run, step, key or the like, fit for an index and a log line. Raises ValueError."""
    if isinstance(value, int) and not isinstance(value, bool):
        value = str(value)
    if not isinstance(value, str) or not value:
        raise ValueError(f"{what} must be a string that is not empty")
    if len(value) > LONGEST_NAME:
        raise ValueError(f"{what} is {len(value)} characters long, and the limit is {LONGEST_NAME}")
    if _NOT_TEXT.search(value):
        raise ValueError(f"{what} must not contain control characters")
    return value


TOOLS_CALL = "tools/call"
PREFIX = "onceward/"
DEEPEST = 200

# The gateway's own error codes, outside the range that JSON-RPC reserves.
REFUSED = -31001
NOT_ALLOWED = -31002
NO_SUCH_UPSTREAM = -31003
GATEWAY_FAULT = -31004

_ID_TYPES, _OBJECT_OR_NULL = (str, int, Number, NoneType), (dict, NoneType)
_SMALL_BYTES = 32 * 1024
_SURROGATE_ESCAPE = re.compile(rb"\\u[dD]")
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
    is_request: bool = False
    is_further_leg: bool = False
    """Whether it answers an `input_required` result."""
    upstream_meta: JsonObject | None = None
    """`meta` without the gateway's own keys. Set only where `meta` is large, because removing them is then slow."""

    @property
    def modern(self) -> bool:
        """Whether the message is of a revision without MCP sessions: 2026-07-28 or later."""
        return PROTOCOL_VERSION_META_KEY in self.meta

    def with_params(self, params: JsonObject) -> "Message":
        """For params that have the same `_meta`."""
        body = self.body | {"params": params}
        raw = jsonvalue.encode(body)
        return replace(self, raw=raw, body=body, params=params, is_further_leg=is_further_leg(params))

    def invalid(self, text: str) -> Rejected:
        """The rejection for a bad parameter. Its status is 200, because older clients crash on any other."""
        return Rejected(200, INVALID_PARAMS, text, self.id)


NO_MESSAGE = Message(b"", {}, None, None, {}, {})
"""That of a GET or a DELETE."""


def parse(raw: bytes, deepest: int = DEEPEST) -> Message:
    """Raises Rejected."""
    try:
        body = jsonvalue.decode(raw)
        if not isinstance(raw, jsonvalue.JsonDocument):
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
    if _is_deeper(raw, body, deepest):
        raise TooDeep
    if _SURROGATE_ESCAPE.search(raw) and jsonvalue.has_lone_surrogate(body):
        raise LoneSurrogate


def _is_deeper(raw: bytes, body: Json, deepest: int) -> bool:
    # Each level takes two brackets.
    return len(raw) > 2 * deepest and raw.count(b"{") + raw.count(b"[") > deepest and jsonvalue.depth(body) > deepest


def _not_json(error: BadJson, deepest: int) -> Rejected:
    cause = f"it is nested more than {deepest} levels deep (limits.nesting)" if isinstance(error, TooDeep) else error
    return Rejected(400, PARSE_ERROR, f"the body is not valid JSON: {cause}")


def _validated(raw: bytes, body: Json) -> Message:
    if not isinstance(body, dict):
        if isinstance(body, list):
            raise Rejected(400, INVALID_REQUEST, "JSON-RPC batches are not supported; send one message in each request")
        raise Rejected(400, INVALID_REQUEST, "the body must be a JSON-RPC object")
    request_id, method, params = body.get("id"), body.get("method"), as_object(body.get("params"))
    if isinstance(request_id, bool) or not isinstance(request_id, _ID_TYPES):
        raise Rejected(400, INVALID_REQUEST, '"id" must be a string or a number')
    problem = _envelope_problem(body) or (method == TOOLS_CALL and _call_problem(body, params))
    if problem:
        raise Rejected(400, INVALID_REQUEST, problem, request_id)
    meta, is_request = as_object(params.get("_meta")), method is not None and request_id is not None
    return Message(raw, body, request_id, method, params, meta, is_request, is_further_leg(params))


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
    return encoded(message.body | {"params": params})


def encoded(message: JsonObject) -> bytes:
    """The message's JSON. A small one keeps its value, as a large one does, so that it is not parsed again."""
    text = jsonvalue.encode(message)
    return jsonvalue.document(text, message) if len(text) <= _SMALL_BYTES else text


def result_response(request_id: Json, result: JsonObject) -> JsonObject:
    return {"jsonrpc": "2.0", "id": request_id, "result": result}


def error_response(request_id: Json, code: int, text: str, data: Json = None) -> JsonObject:
    error = {"code": code, "message": text} if data is None else {"code": code, "message": text, "data": data}
    return {"jsonrpc": "2.0", "id": request_id, "error": error}


# Deep enough for any echo of a request, and shallow enough to encode again within Python's stack.
_DEEPEST_ANSWER = 2 * DEEPEST

NOTE = "onceward_note"
"""The field of `structuredContent` that holds the gateway's notes to the model. No upstream may set it."""

MOST_CHARACTERS = 16 * 1024 * 1024
MOST_VALUES = 100_000
"""This and MOST_CHARACTERS limit how much of a message a condition or a quotation reads."""
_MOST_BLOCKS = 10_000
_ARRAY_START = re.compile(rb"\s*\[")

TOO_LARGE: JsonObject = {"onceward/too_large": True}
"""What `value_of` gives for text that is past those limits."""


class CutText(str):
    """The start of a response's text, where the whole is past those limits."""


class Received(Struct, frozen=True, gc=False):
    """A message from an upstream. `raw` is the bytes as they came, unless something had to be removed."""

    raw: bytes
    body: JsonObject

    @property
    def is_response(self) -> bool:
        return "result" in self.body or "error" in self.body

    def answers(self, request_id: Json) -> bool:
        """Whether this is a well-formed result or error for that request."""
        body = self.body
        result, error = body.get("result"), body.get("error")
        well_formed = (isinstance(result, dict) and error is None) or (isinstance(error, dict) and result is None)
        if not well_formed or "method" in body:
            return False
        # The official clients take "7" for 7. An error under such an id may be a proxy's, and stays in doubt.
        return _same_id(body.get("id"), request_id) or (
            error is None and type(request_id) is int and body.get("id") == str(request_id)
        )

    def bears(self, request_id: Json) -> bool:
        """Whether the message has that request's id, as a string or a number, even if the rest is malformed."""
        return _same_id(self.body.get("id"), request_id) or str(self.body.get("id")) == str(request_id)


def _same_id(theirs: Json, ours: Json) -> bool:
    if type(theirs) is type(ours) and theirs == ours:
        return True
    as_text = isinstance(theirs, Number) or isinstance(ours, Number)
    return as_text and isinstance(theirs, Number | int) and jsonvalue.canonical(theirs) == jsonvalue.canonical(ours)


def receive(raw: bytes) -> Received | None:
    """The message with any forged `onceward/` keys removed, or None if it is not a JSON object."""
    if isinstance(raw, JsonDocument):
        # The ledger takes a document apart to store it, which pays only for a large one.
        text = raw if len(raw) > _SMALL_BYTES else bytes(raw)
        return Received(text, raw.value) if isinstance(raw.value, dict) else None
    try:
        body, changed = jsonvalue.decode(raw), False
    except BadJson:
        try:
            body, changed = jsonvalue.decode(raw, lenient=True), True
        except BadJson:
            return None
    if not isinstance(body, dict) or _is_deeper(raw, body, _DEEPEST_ANSWER):
        return None
    if b"onceward" in raw or b"\\u00" in raw:
        changed |= _remove_forgeries(body)
    return Received(jsonvalue.encode(body) if changed else raw, body)


def split_batch(raw: bytes) -> Iterable[bytes]:
    """The texts of the messages in an event or a line. Revision 2025-03-26 lets a server send several as an array."""
    return _items_of(raw) if _ARRAY_START.match(raw) else (raw,)


def _items_of(raw: bytes) -> Iterator[bytes]:
    with contextlib.suppress(BadJson, RecursionError):
        for item in jsonvalue.decode(raw, lenient=True) or ():
            # Only an object can be a message, and anything else may be slow to encode.
            yield jsonvalue.encode(item if isinstance(item, dict) else None)


async def receive_each(raw: bytes) -> AsyncIterator[Received]:
    """The messages in an event or a line of any size."""
    if is_large := jsonvalue.needs_scan(raw):
        raw = await scan_answer(raw, one_line=True)
    for text in split_batch(raw):
        if received := receive(text):
            yield received
        if is_large:
            await asyncio.sleep(0)


async def scan_answer(raw: bytes | bytearray, *, one_line: bool = False) -> JsonDocument:
    """Decodes and cleans a large text in slices, so that `receive` has nothing left to do. Empties a bytearray.

    The Document's value is None unless the text is a JSON object or array.
    """
    await asyncio.sleep(0)
    text = jsonvalue.document(raw, None)
    if isinstance(raw, bytearray):
        raw.clear()
    scan = Scan(text, _DEEPEST_ANSWER, clean=_remove_forgeries_at)
    try:
        value = await slices.run(scan.value())
    except BadJson:
        return text
    if not isinstance(value, dict | list):
        return text
    if scan.changed or (one_line and text.find(b"\n") >= 0):
        return jsonvalue.document(b"".join(jsonvalue.pieces(value)), value)
    text.value = value
    return text


async def comparable(value: Json) -> Json:
    """The value, with the canonical spelling of a large one prepared in slices so that comparing it is quick."""
    if isinstance(value, dict | list) and jsonvalue.is_heavy(value):
        # What no request could hold, such as NaN, is left as it is.
        with contextlib.suppress(BadJson):
            return await slices.run(Scan(b"".join(jsonvalue.pieces(value)), _DEEPEST_ANSWER, is_request=True).value())
    return value


def _remove_forgeries_at(path: KeyPath, contents: Json) -> bool:
    for key in reversed(path):
        contents = [contents] if key is None else {key: contents}
    bodies = contents if isinstance(contents, list) else [contents]
    return sum(_remove_forgeries(body) for body in bodies if isinstance(body, dict)) > 0


def _remove_forgeries(body: JsonObject) -> bool:
    """Removes the receipts and notes that only the gateway may write, and returns whether there were any."""
    places = [as_object(as_object(body.get("error")).get("data"))]
    pending: list[Json] = [body]
    while pending:
        value = pending.pop()
        if isinstance(value, list):
            pending.extend(value)
        elif isinstance(value, dict):
            places.append(as_object(value.get("_meta")))
            pending.extend(item for key, item in value.items() if key != "structuredContent")
    forged = [(place, key) for place in places for key in place if key.startswith(PREFIX)]
    # The answer to tasks/get holds the tool's result one level down.
    result = as_object(body.get("result"))
    structures = (as_object(one.get("structuredContent")) for one in (result, as_object(result.get("result"))))
    forged += [(structure, NOTE) for structure in structures if NOTE in structure]
    for place, key in forged:
        del place[key]
    return bool(forged)


def failed(response: JsonObject) -> bool:
    result = response.get("result")
    return response.get("error") is not None or (isinstance(result, dict) and result.get("isError") is True)


def is_further_leg(params: JsonObject) -> bool:
    """Whether a request answers an `input_required` result."""
    return params.get("requestState") is not None or params.get("inputResponses") is not None


def asks_for_input(response: JsonObject) -> bool:
    result = response.get("result")
    return isinstance(result, dict) and result.get("resultType") == "input_required"


def text_of(response: JsonObject) -> str:
    """A tool result's text blocks, or a JSON-RPC error's message. Past MOST_CHARACTERS the text is a CutText."""
    if response.get("error") is not None:
        message = _undecoded(response["error"], "message")
        if isinstance(message, LargeScalar) and message.is_string:
            message.start = message.start or _joined(message.characters(), MOST_CHARACTERS)
            return message.start
        return message if isinstance(message, str) else ""
    content = as_object(response.get("result")).get("content")
    if isinstance(content, LargeArray):
        return _joined(islice(_text_chunks(content), 1, None), MOST_CHARACTERS)
    texts = (as_object(block).get("text") for block in (content if isinstance(content, list) else ()))
    return "\n".join(text for text in texts if isinstance(text, str))


def error_with_message(error: JsonObject, suffix: str = "") -> JsonObject:
    """The JSON-RPC error with a `message` that is a string and ends in the suffix. A long one is not decoded."""
    message = _undecoded(error, "message")
    if isinstance(message, LargeScalar) and message.is_string:
        return error | {"message": LargeScalar([*message.parts[:-1], jsonvalue.encode(suffix)[1:-1], b'"'])}
    return error | {"message": (message if isinstance(message, str) else "") + suffix}


def _undecoded(value: Json, key: str) -> Json:
    return value.undecoded(key) if isinstance(value, LargeObject) else as_object(value).get(key)


def _joined(chunks: Iterator[str | None], most: int) -> str:
    """The chunks as one text. It is cut at a None, or once it has more than `most` characters."""
    kept: list[str] = []
    size = 0
    for chunk in chunks:
        if chunk is None or size > most:
            return CutText("".join(kept))
        kept.append(chunk)
        size += len(chunk)
    return "".join(kept)


def _text_chunks(content: LargeArray) -> Iterator[str | None]:
    """Each block's text after a line break, and None where there are too many blocks to go on."""
    for number, block in enumerate(content):
        text = _undecoded(block, "text")
        if number >= _MOST_BLOCKS:
            yield None
        elif isinstance(text, str):
            yield from ("\n", text)
        elif isinstance(text, LargeScalar) and text.is_string:
            yield "\n"
            yield from text.characters()


def quote(response: JsonObject, most: int) -> str:
    """The start of the response's text or, if it has none, of its structured content."""
    result = as_object(response.get("result"))
    content = result.get("content")
    text = (
        _joined(islice(_text_chunks(content), 1, None), most) if isinstance(content, LargeArray) else text_of(response)
    )
    if not text and (value := response.get("error") or result.get("structuredContent")) is not None:
        text = jsonvalue.start_of(value, 4 * most).decode(errors="ignore")
    return text[:most]


def value_of(response: JsonObject) -> Json:
    """What conditions see as `result`: the structured content, else the text as JSON, else the text."""
    if response.get("error") is not None:
        return response["error"]
    structured = as_object(response.get("result")).get("structuredContent")
    if structured is not None:
        return structured
    text = text_of(response)
    if isinstance(text, CutText):
        return TOO_LARGE
    if len(text) > MOST_VALUES and text.lstrip()[0:1] in ("[", "{") and sum(map(text.count, ",[{")) > MOST_VALUES:
        return TOO_LARGE
    try:
        return jsonvalue.decode(text.encode(errors="replace"))
    except BadJson:
        return text


TASKS_GET = "tasks/get"
TASKS_RESULT = "tasks/result"
ENDED_TASK_STATUSES = ("completed", "failed", "cancelled")

_TASKS_EXTENSION = "io.modelcontextprotocol/tasks"


def task_in(response: JsonObject) -> JsonObject | None:
    """The task, if this answer to a tools/call is a handle and not an outcome."""
    if not isinstance(result := response.get("result"), dict):
        return None
    if result.get("resultType") == "task":
        task = result
    elif "content" not in result or not result["content"]:
        task = as_object(result.get("task"))
    else:
        return None
    return task if isinstance(task.get("taskId"), str) else None


def accepts_task(message: Message, handle: JsonObject) -> bool:
    """Whether the sender of this call understands that stored handle as an answer."""
    if as_object(handle.get("result")).get("resultType") != "task":
        return not message.modern and message.params.get("task") is not None
    return _TASKS_EXTENSION in as_object(as_object(message.meta.get(CLIENT_CAPABILITIES_META_KEY)).get("extensions"))


def answer_in_task(state: JsonObject) -> JsonObject | None:
    """The tool's answer inside a modern task's state, once there is one."""
    if state.get("status") == "completed" and isinstance(state.get("result"), dict):
        return {"result": state["result"]}
    if state.get("status") == "failed" and isinstance(state.get("error"), dict):
        return {"error": state["error"]}
    return None


def task_state(task: JsonObject, answer: JsonObject | None, *, modern: bool) -> JsonObject:
    """The result of tasks/get for a task that is still working, or that ended with `answer`."""
    state = {key: value for key, value in task.items() if key not in ("statusMessage", "_meta")}
    if modern:
        state["resultType"] = "complete"
    if answer is None:
        return state | {"status": "working"}
    if not modern:
        return state | {"status": "failed" if failed(answer) else "completed"}
    if answer.get("error") is not None:
        return state | {"status": "failed", "error": answer["error"]}
    return state | {"status": "completed", "result": answer["result"]}


def poll_interval(task: JsonObject) -> float:
    """Seconds between polls of a task: what the server asks for, kept between 0.05 and 30."""
    wanted = task.get("pollIntervalMs", task.get("pollInterval"))
    return min(max(wanted if isinstance(wanted, int) else 1000, 50), 30_000) / 1000
