"""Whom a call is about, the tags that record it without the name, and finding that name in text."""

import json
import re
import unicodedata

from gateway.config.conditions import CannotEvaluate, Expression
from gateway.core.identity import Intent, digest
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import Json, JsonObject, Number
from gateway.telemetry import logs

ERASED = "[erased]"
TAGS = "subjects"
"""The member of a stored capture that holds its tags, since the capture itself may be masked or cut."""

_TAG_BYTES = 16
_MOST_TAGS = 1000
"""A call about more subjects gets no tags, and is found by its stored arguments."""
_SHORTEST_DISTINCTIVE = 6


def name_of(value: str | int | Number) -> str:
    """One spelling for 7, 7.0 and "7", which servers take for the same customer."""
    if isinstance(value, Number):
        return value.text if "e" in (whole := value.canonical()) else whole
    return unicodedata.normalize("NFC", str(value).strip())


def names_in(expression: Expression, variables: JsonObject) -> set[str]:
    """The subjects that a rule's expression gives. Null and empty text are nobody. Raises CannotEvaluate."""
    names, pending = set(), [expression.json_value(variables)]
    while pending:
        value = pending.pop()
        if isinstance(value, list):
            pending.extend(iter(value))
        elif isinstance(value, str | int | Number) and not isinstance(value, bool):
            names.add(name_of(value))
        elif value is not None:
            raise CannotEvaluate(f"`{expression.source}` gave neither text, a number nor a list of them")
    return names - {""}


def tag(name: str, content: bytes) -> bytes:
    """Salted with the call's content, so that one subject's calls cannot be linked without guessing the name."""
    return digest("subject", content.hex(), name)[:_TAG_BYTES]


def tags_for(expression: Expression, intent: Intent, content: bytes) -> bytes | None:
    """What a call's row keeps of its subjects. An expression that fails does not stop the call."""
    try:
        names = names_in(expression, intent.variables)
    except CannotEvaluate as error:
        logs.warning("condition_failed", tool=intent.tool, cause=str(error))
        return None
    return b"".join(sorted(tag(name, content) for name in names)) if 0 < len(names) <= _MOST_TAGS else None


def with_tags(captured: JsonObject, expression: Expression, intent: Intent, content: bytes) -> JsonObject:
    tags = tags_for(expression, intent, content)
    return captured | {TAGS: tags.hex()} if tags else captured


class Subject:
    """The one that is being erased."""

    def __init__(self, value: str | int | Number) -> None:
        self.name = name_of(value)
        self.is_distinctive = len(self.name) >= _SHORTEST_DISTINCTIVE
        """A shorter name, such as 7, turns up by chance in what is not about the subject."""
        # A result's text is often JSON itself, so the name may have been escaped twice.
        spellings = {self.name, unicodedata.normalize("NFD", self.name)}
        for _ in range(2):
            spellings |= {json.dumps(it, ensure_ascii=only)[1:-1] for it in spellings for only in (True, False)}
        either = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
        self._anywhere = re.compile(either, re.IGNORECASE)
        self._as_word = re.compile(rf"(?:(?<![A-Za-z0-9])|(?<=\\[nrt]))(?:{either})(?![A-Za-z0-9])", re.IGNORECASE)

    def is_among(self, tags: bytes | None, content: bytes) -> bool:
        return tags is not None and tag(self.name, content) in tags

    def is_named_in(self, value: Json) -> bool:
        """Whether the name stands as a word anywhere in the value, in any case."""
        if value is None:
            return False
        text = value if isinstance(value, str) else jsonvalue.encode(value).decode()
        # The first search is many times faster, and usually settles it.
        return bool(self._anywhere.search(text) and self._as_word.search(text))

    def is_surely_named_in(self, value: Json) -> bool:
        return self.is_distinctive and self.is_named_in(value)

    def taken_out_of(self, text: str) -> str:
        return (self._anywhere if self.is_distinctive else self._as_word).sub(ERASED, text)
