"""Remembers the values of `sensitive` fields that one upstream's children have handled, to mask their output."""

import json
import re
from collections.abc import Callable, Iterator
from urllib.parse import quote, quote_plus

from gateway.config.config import UpstreamConfig
from gateway.config.rules import ArgumentPath
from gateway.protocol.jsonvalue import Json
from gateway.telemetry.masking import Mask

HIDDEN = "***"

# Servers cut, wrap and escape what they print, so any stretch of a value that is this long is masked.
_STRETCH = 6
_MOST_REMEMBERED = 100_000
# Past these, the work would hold other callers up.
_LARGEST_MESSAGE = 64 << 10
_LARGEST_SEARCHED = 4 << 20
_MOST_IN_A_MESSAGE = 16 << 10


class SensitiveValues:
    """Shared by the children, since a probe or an undo takes a value to another process than its write's."""

    def __init__(self, config: Callable[[], UpstreamConfig]) -> None:
        self._config = config
        self._fields_of: tuple[UpstreamConfig, tuple[ArgumentPath, ...]] | None = None
        self._newer: set[str] = set()
        self._older: set[str] = set()

    @property
    def fields(self) -> tuple[ArgumentPath, ...]:
        """Those of all of the upstream's tools, under the policy as it is now."""
        config = self._config()
        if self._fields_of is None or self._fields_of[0] is not config:
            rules = (it for layer in config.policy.layers for rule in layer.rules.values() for it in rule.variants)
            self._fields_of = config, (*config.sensitive, *(path for rule in rules for path in rule.sensitive))
        return self._fields_of[1]

    def learn(self, message: Json, raw: bytes) -> bool:
        """False if the message may hold more than can be remembered."""
        if not self.fields:
            return True
        if len(raw) > _LARGEST_MESSAGE:
            return len(raw) <= _LARGEST_SEARCHED and not self._may_be_in(raw)
        values = set(Mask(self.fields).values_in(message))
        if sum(map(len, values)) > _MOST_IN_A_MESSAGE:
            return False
        if len(self._newer) > _MOST_REMEMBERED:
            self._older, self._newer = self._newer, set()
        for spelling in {it for value in values for it in _spellings(value)}:
            starts = range(max(len(spelling) - _STRETCH, 0) + 1)
            self._newer.update(spelling[start : start + _STRETCH].lower() for start in starts)
        return True

    def _may_be_in(self, raw: bytes) -> bool:
        names = (re.findall(r"[a-z_]+", ".".join(path).lower()) or [""] for path in self.fields)
        text = raw.lower()
        return any(words[-1].encode() in text for words in names)

    def masked(self, line: str) -> str:
        if not (self.fields or self._newer):
            return line
        hidden = {place for start, end in self._found(line) for place in range(start, end)}
        kept = (
            "" if at in hidden and at - 1 in hidden else HIDDEN if at in hidden else it for at, it in enumerate(line)
        )
        # A server may also print such a field with a value that no message has held.
        return str(Mask(self.fields)("".join(kept)))

    def _found(self, line: str) -> Iterator[tuple[int, int]]:
        for start in range(len(line)):
            for end in range(start + 1, min(start + _STRETCH, len(line)) + 1):
                text = line[start:end].lower()
                # A value of under four characters would be found inside many words that have nothing to do with it.
                inside = end - start < 4 and (line[start - 1 : start].isalnum() or line[end : end + 1].isalnum())
                if (text in self._newer or text in self._older) and not inside:
                    yield start, end


def _spellings(value: str) -> set[str]:
    """As it is, in JSON, in Python's and a URL's escapes, line by line, and without a number's separators."""
    raw = value.encode(errors="replace")
    found = {value, json.dumps(value)[1:-1], repr(value)[1:-1], repr(raw)[2:-1], quote(raw, safe=""), quote_plus(raw)}
    found |= {*map(str.strip, value.splitlines()), re.sub(r"(?<=[0-9])[ -](?=[0-9])", "", value)}
    return {it for it in found if it.strip()}
