"""Puts the gateway's notes where the model will see them, whichever part of a result its client shows.

Some clients show only the text, and others only `structuredContent` where there is any.
`catalog/output_schemas.py` makes room for the note in each listed output schema.
"""

from gateway.core.operation import Operation, Verification
from gateway.protocol import jsonvalue, messages
from gateway.protocol.jsonvalue import JsonObject, as_object
from gateway.protocol.messages import NOTE

_SUCCEEDED_ALL_THE_SAME = "The tool reported success. This answer is marked as an error only so that you see this note."


def added(response: JsonObject, note: str, *, text_only: bool = False) -> JsonObject:
    """`text_only`: for a known retry, whose caller is owed the very structure that the first call got."""
    if response.get("error") is not None:
        return response | {"error": messages.error_with_message(response["error"], f"\n\n{note}")}
    if messages.asks_for_input(response) or messages.task_in(response):
        return response
    result, structure = response["result"], response["result"].get("structuredContent")
    if text_only:
        return response | {"result": _with_last_block(result, note)}
    if structure is not None and not isinstance(structure, dict):
        return _as_error(response, note if messages.failed(response) else f"{note} {_SUCCEEDED_ALL_THE_SAME}")
    return response | {"result": in_structure(_with_last_block(result, note), note)}


def added_to_refusal(refusal: JsonObject, note: str) -> JsonObject:
    """A refusal stays one text block. One that is put as an elicitation has none."""
    if "content" not in as_object(refusal.get("result")):
        return refusal
    return refusal | {"result": refusal["result"] | {"content": [_block(f"{messages.text_of(refusal)} {note}")]}}


def in_structure(result: JsonObject, note: str) -> JsonObject:
    """A result with no structure is given none, since some clients would then hide its text."""
    structure = result.get("structuredContent")
    if not isinstance(structure, dict):
        return result
    earlier = structure.get(NOTE)
    return result | {"structuredContent": structure | {NOTE: f"{earlier} {note}" if earlier else note}}


def with_contradiction(response: JsonObject, operation: Operation) -> JsonObject:
    """The operation's answer, made an error if a probe has contradicted it and no operator has accepted that."""
    if operation.checked is not Verification.CONTRADICTED or operation.accepted_by:
        return response
    note = (
        f"[onceward:contradicted] The gateway has checked the server's state for {operation.id}, and it does not agree "
        "with this answer. This run takes no more writes. Do not try again: stop, and report it."
    )
    is_success = not (messages.failed(response) or messages.asks_for_input(response) or messages.task_in(response))
    return _as_error(response, note) if is_success else added(response, note)


def _as_error(response: JsonObject, note: str) -> JsonObject:
    """An error whose first block has the note and quotes the whole result."""
    result = response["result"]
    if jsonvalue.is_heavy(result):
        # Quoting it would mean decoding all of it, so its blocks stay as they are, after the note.
        result = result | {"content": [_block(note)] + _blocks(result), "isError": True}  # noqa: RUF005
        if not isinstance(structure := result.get("structuredContent"), dict | None):
            result = result | {"structuredContent": {"result": structure}}
        return response | {"result": in_structure(result, note)}
    result = dict(result)
    text, structure = messages.text_of(response), result.get("structuredContent")
    quotes = [f"The server's answer was: {text}"] if text else []
    if structure is not None:
        quotes.append(f"Its structured content was: {jsonvalue.encode(structure).decode()}")
    if not isinstance(structure, dict):
        result.pop("structuredContent", None)
    others = [block for block in _blocks(result) if not _is_text(block)]
    result |= {"content": [_block("\n\n".join([note, *quotes])), *others], "isError": True}
    return response | {"result": in_structure(result, note)}


def _with_last_block(result: JsonObject, note: str) -> JsonObject:
    return result | {"content": _blocks(result) + [_block(note)]}  # noqa: RUF005


def _blocks(result: JsonObject) -> list[JsonObject]:
    content = result.get("content")
    return content if isinstance(content, list) else []


def _is_text(block: JsonObject) -> bool:
    return isinstance(as_object(block).get("text"), str)


def _block(text: str) -> JsonObject:
    return {"type": "text", "text": text}
