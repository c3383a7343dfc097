"""Hides the values of sensitive fields in what is shown of a call."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator

from gateway.config.rules import ArgumentPath
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import BadJson, Json, Number
from gateway.protocol.mask_limits import LEFT_OUT, may_hold, within_limits

MASK = "[masked]"

# Shorter values would be found inside text that has nothing to do with them.
_SHORTEST_ECHO = 4
_MOST_ECHOES = 200

# Lists are looked through anyway, so what JSONPath and jq say about them can be left out.
_NOTATION = re.compile(r"^(\$|result)\.|\[[\d*]*\]|\.\d+(?=\.|$)")
_SINGLE_QUOTED = re.compile(r"'((?:[^'\\]|\\.)*+)'")
_DECODER = json.JSONDecoder(strict=False, parse_int=str, parse_float=str)


class Mask:
    """A field is matched at any depth, in any letter case, and in text that is or quotes JSON.

    What it holds in any of `sources` is also masked wherever it is quoted, since servers echo their arguments.
    `blind`: a source is missing, so any text may quote one.
    """

    def __init__(
        self,
        fields: Iterable[ArgumentPath],
        *sources: Json,
        patterns: Iterable[re.Pattern[str]] = (),
        blind: bool = False,
    ) -> None:
        written = {".".join(path).casefold() for path in fields}
        self._fields = written | {_NOTATION.sub("", field).removesuffix(".*") for field in written}
        # A star stands for a map's key, or for a list's item, which has no name.
        places = (re.escape(f".{field}").replace(r"\.\*", r"(?:\.[^.]*)?") for field in self._fields)
        self._place = re.compile(rf"(?:{'|'.join(places)})\Z")
        names = "|".join(re.escape(field.rpartition(".")[2]) for field in self._fields)
        self._quoted_name = re.compile(rf"""["'](?:{names})\\*["']\s*:\s*""", re.IGNORECASE)
        self._patterns = list(patterns)
        self._blind = blind
        left_out: list[Json] = []
        sources = tuple(within_limits(source, left_out) for source in sources if self._fields)
        found = {text for source in sources for text in self._secrets(source, "", hidden=False)}
        if left_out and (LEFT_OUT in found or may_hold(left_out, (it.rpartition(".")[2] for it in self._fields))):
            self._blind = True
        found |= {jsonvalue.encode(text).decode()[1:-1] for text in found}
        self._echoes = sorted((text for text in found if len(text) >= _SHORTEST_ECHO), key=len, reverse=True)

    def __call__(self, value: Json) -> Json:
        if not (self._fields or self._patterns):
            return value
        try:
            return self._masked(within_limits(value, []), "")
        except RecursionError:
            return MASK

    def values_in(self, source: Json) -> Iterator[str]:
        """What the fields hold there, however short."""
        return self._secrets(source, "", hidden=False)

    def _hides(self, place: str) -> bool:
        return bool(self._fields and self._place.search(place))

    def _quoted(self, text: str) -> Iterator[tuple[int, int, Json]]:
        """Where a field's value starts and ends in text that is not JSON as a whole, and the value.

        Its place cannot be told there, so a field's last name is enough.
        """
        end = 0
        while self._fields and (name := self._quoted_name.search(text, end)):
            value, end = _value_at(text, name.end())
            yield name.end(), end, value

    def _secrets(self, value: Json, place: str, *, hidden: bool) -> Iterator[str]:
        pending = [(value, place, hidden)]
        while pending:
            value, place, hidden = pending.pop()
            if isinstance(value, dict):
                inner = ((item, f"{place}.{name.casefold()}") for name, item in value.items())
                pending += [(item, at, hidden or self._hides(at)) for item, at in inner]
            elif isinstance(value, list):
                pending += [(item, place, hidden) for item in value]
            elif hidden and isinstance(value, str | int | Number) and not isinstance(value, bool):
                yield str(value)
            elif (inside := _json_in(value)) is not None:
                pending.append((inside, place, hidden))
            elif isinstance(value, str):
                pending += [(item, place, True) for _, _, item in self._quoted(value)]

    def _masked(self, value: Json, place: str) -> Json:
        if isinstance(value, dict):
            places = ((name, f"{place}.{name.casefold()}") for name in value)
            return {self._text(name): MASK if self._hides(at) else self._masked(value[name], at) for name, at in places}
        if isinstance(value, list):
            return [self._masked(item, place) for item in value]
        if (inside := _json_in(value)) is not None:
            masked = jsonvalue.encode(self._masked(inside, place))
            return self._text(value if masked == jsonvalue.encode(inside) else masked.decode())
        if isinstance(value, str | int | Number) and (text := self._prose(str(value))) != str(value):
            return text
        return value

    def _prose(self, text: str) -> str:
        kept, after = [], 0
        for start, end, _ in self._quoted(text):
            kept.append(text[after:start])
            after = end
        return self._text(f'"{MASK}"'.join([*kept, text[after:]]))

    def _text(self, text: str) -> str:
        if self._blind or len(self._echoes) > _MOST_ECHOES:
            return MASK
        for secret in self._echoes:
            text = text.replace(secret, MASK)
        for pattern in self._patterns:
            text = pattern.sub(MASK, text)
        return text


def _value_at(text: str, start: int) -> tuple[Json, int]:
    """And where it ends. One that cannot be read, as when it is cut short, takes the rest of the text."""
    if quoted := _SINGLE_QUOTED.match(text, start):
        return quoted[1], quoted.end()
    try:
        return _DECODER.raw_decode(text, start)
    except (ValueError, RecursionError):
        return None, len(text)


def _json_in(value: Json) -> Json:
    if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
        with contextlib.suppress(BadJson):
            return jsonvalue.decode(value.encode(errors="replace"), lenient=True)
    return None
