"""Reads and edits JSON that may have comments and trailing commas."""

import json
import re
from dataclasses import dataclass

from gateway.protocol.jsonvalue import Json
from gateway.tools.clients import editing
from gateway.tools.clients.editing import Keys
from gateway.tools.input_files import comments_in, strict_json, without_comments

_DECODER = json.JSONDecoder()
_BETWEEN = re.compile(r"[\s,:]*")
_COMMA = re.compile(r"\s*,")


def load(text: str) -> Json:
    """Of two members with one name the last counts, as it does for the clients. Raises ValueError."""
    strict = strict_json(text)
    return json.loads(strict) if strict.strip() else {}


def edited(text: str, keys: Keys, old: Json, new: Json) -> str:
    # A client may keep megabytes of history beside its servers, so only the one value is read at each step.
    found = _find(strict_json(text), keys)
    editor = _JsonEditor(text[found.value : found.end])
    editing.edit(editor, (), old, new)
    return text[: found.value] + editor.text + text[found.end :]


@dataclass(frozen=True)
class _Child:
    """A member or an item, and its positions in the text."""

    key: str | int
    start: int
    key_end: int
    value: int
    end: int


def _skip(strict: str, position: int) -> int:
    found = _BETWEEN.match(strict, position)
    return found.end() if found else position


def _children(strict: str, opening: int) -> list[_Child]:
    children: list[_Child] = []
    end = opening + 1
    while strict[start := _skip(strict, end)] not in "]}":
        key, key_end = _DECODER.raw_decode(strict, start) if strict[opening] == "{" else (len(children), start)
        value = _skip(strict, key_end)
        end = _DECODER.raw_decode(strict, value)[1]
        children.append(_Child(key, start, key_end, value, end))
    return children


def _find(strict: str, keys: Keys) -> _Child:
    start = _skip(strict, 0)
    found = _Child("", start, start, start, len(strict.rstrip()))
    for key in keys:
        found = {child.key: child for child in _children(strict, found.value)}[key]
    return found


def _spelled(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)


class _JsonEditor:
    def __init__(self, text: str) -> None:
        self.text = text

    def rename(self, keys: Keys, name: str) -> None:
        child = _find(strict_json(self.text), keys)
        self._put(child.start, child.key_end, _spelled(name))

    def replace(self, keys: Keys, value: Json) -> None:
        child = _find(strict_json(self.text), keys)
        self._put(child.value, child.end, _spelled(value))

    def insert(self, keys: Keys, value: Json, after: str | int | None) -> None:
        strict = strict_json(self.text)
        opening = _find(strict, keys[:-1]).value
        written = f"{_spelled(keys[-1])}: {_spelled(value)}" if isinstance(keys[-1], str) else _spelled(value)
        if not (siblings := _children(strict, opening)):
            return self._put(opening + 1, opening + 1, written)
        anchor = siblings[0] if after is None else _find(strict, (*keys[:-1], after))
        indent = re.search(r"\n[ \t]*\Z", self.text[: anchor.start])
        space = indent[0] if indent else " "
        if after is None:
            return self._put(anchor.start, anchor.start, f"{written},{space}")
        # A comment at the end of the anchor's line is about the anchor, and stays on that line.
        rest = re.match(r" *(,?) *(?=\n)", without_comments(self.text)[anchor.end :])
        if not (indent and rest and "\n" not in "".join(comments_in(self.text[anchor.end :])[:1])):
            return self._put(anchor.end, anchor.end, f",{space}{written}")
        self._put(anchor.end + rest.end(), anchor.end + rest.end(), f"{space}{written}{rest[1]}")
        return self._put(anchor.end, anchor.end, "" if rest[1] else ",")

    def remove(self, keys: Keys) -> None:
        strict, bare = strict_json(self.text), without_comments(self.text)
        child, siblings = _find(strict, keys), _children(strict, _find(strict, keys[:-1]).value)
        comma = _COMMA.match(bare, child.end)
        end = comma.end() if comma else child.end
        before, after = self.text[: child.start], self.text[end:]
        indent = re.search(r"\n[ \t]*\Z", before)
        if comments := comments_in(self.text[child.start : end]):
            before += "".join(comment + (indent[0] if indent else "\n") for comment in comments)
        if indent and after.startswith("\n"):
            before = before.rstrip(" \t").removesuffix("\n")
        elif comma or indent:
            after = after.lstrip(" ")
        else:
            before = before.rstrip(" ")
        self.text = before + after
        if not comma and child != siblings[0]:
            last_comma = bare.index(",", siblings[-2].end)
            self._put(last_comma, last_comma + 1, "")

    def _put(self, start: int, end: int, text: str) -> None:
        self.text = self.text[:start] + text + self.text[end:]
