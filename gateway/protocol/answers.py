"""Reads what an upstream sends, trusting none of it."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator, Iterator
from itertools import islice

from msgspec import Struct

from gateway import slices
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import BadJson, Document, Json, JsonObject, Number, as_object
from gateway.protocol.large import LargeArray, LargeObject, LargeScalar
from gateway.protocol.messages import DEEPEST, PREFIX
from gateway.protocol.scanning import KeyPath, Scan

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
        return well_formed and "method" not in body and _same_id(body.get("id"), request_id)

    def bears(self, request_id: Json) -> bool:
        """Whether the message has that request's id, as a string or a number, even if the rest is malformed."""
        return _same_id(self.body.get("id"), request_id) or str(self.body.get("id")) == str(request_id)


def _same_id(theirs: Json, ours: Json) -> bool:
    if isinstance(theirs, Number) or isinstance(ours, Number):
        return isinstance(theirs, Number | int) and jsonvalue.canonical(theirs) == jsonvalue.canonical(ours)
    return type(theirs) is type(ours) and bool(theirs == ours)


def receive(raw: bytes) -> Received | None:
    """The message with any forged `onceward/` keys removed, or None if it is not a JSON object."""
    if isinstance(raw, Document):
        return Received(raw, raw.value) if isinstance(raw.value, dict) else None
    try:
        body, changed = jsonvalue.decode(raw), False
    except BadJson:
        try:
            body, changed = jsonvalue.decode(raw, lenient=True), True
        except BadJson:
            return None
    if not isinstance(body, dict):
        return None
    if raw.count(b"{") + raw.count(b"[") > _DEEPEST_ANSWER and jsonvalue.depth(body) > _DEEPEST_ANSWER:
        return None
    if b"onceward" in raw or b"\\u00" in raw:
        changed |= _remove_forgeries(body)
    return Received(jsonvalue.encode(body) if changed else raw, body)


def split_batch(raw: bytes) -> Iterator[bytes]:
    """The texts of the messages in an event or a line. Revision 2025-03-26 lets a server send several as an array."""
    if not _ARRAY_START.match(raw):
        yield raw
        return
    with contextlib.suppress(BadJson, RecursionError):
        for item in jsonvalue.decode(raw, lenient=True) or ():
            # Only an object can be a message, and anything else may be slow to encode.
            yield jsonvalue.encode(item if isinstance(item, dict) else None)


async def receive_each(raw: bytes) -> AsyncIterator[Received]:
    """The messages in an event or a line of any size."""
    if is_large := jsonvalue.needs_scan(raw):
        raw = await scanned(raw, one_line=True)
    for text in split_batch(raw):
        if received := receive(text):
            yield received
        if is_large:
            await asyncio.sleep(0)


async def scanned(raw: bytes | bytearray, *, one_line: bool = False) -> Document:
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


def asks_for_input(response: JsonObject) -> bool:
    return bool(as_object(response.get("result")).get("resultType") == "input_required")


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
