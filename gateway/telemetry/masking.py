"""Hides the values of sensitive fields in what is shown of a call."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator

from gateway.config.fields import ArgumentPath
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import BadJson, Json, Number
from gateway.protocol.large import LargeObject, LargeScalar

MASK = "[masked]"
LEFT_OUT = "[too large to mask, and so not shown]"

# Shorter values would be found inside text that has nothing to do with them.
_SHORTEST_ECHO = 4
_MOST_ECHOES = 200
# Within these limits a large object is shown member by member, so that only its large members are left out.
_MOST_MEMBERS = 50
_MOST_LEVELS = 3
_MOST_DOTS = 50

# Every item of a list is searched, so the indexes of JSONPath and jq notation are dropped from a field's path.
_NOTATION = re.compile(r"^(\$|result)\.|\[[\d*]*\]|\.\d+(?=\.|$)")
_SINGLE_QUOTED = re.compile(r"'((?:[^'\\]|\\.)*+)'")
_ESCAPED_LETTER = re.compile(rb"\\u00[2-7]")
_DECODER = json.JSONDecoder(strict=False, parse_int=str, parse_float=str)


class Mask:
    """Replaces the values of fields, which are matched at any depth, in any letter case, and inside JSON in text.

    The values that those fields have in `sources` are also masked wherever they are quoted, because servers echo
    their arguments. Pass `blind` when a source is missing: any text might quote a secret, so all text is masked.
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
        paths = (re.escape(f".{field}").replace(r"\.\*", r"(?:\.[^.]*)?") for field in self._fields)
        self._sensitive_path = re.compile(rf"(?:{'|'.join(paths)})\Z")
        names = "|".join(re.escape(field.rpartition(".")[2]) for field in self._fields)
        self._quoted_name = re.compile(rf"""["'](?:{names})\\*["']\s*:\s*""", re.IGNORECASE)
        self._patterns = list(patterns)
        self._blind = blind
        left_out: list[Json] = []
        sources = tuple(_without_large_parts(source, left_out) for source in sources if self._fields)
        found = {text for source in sources for text in self._secrets(source, "", hidden=False)}
        if left_out and (LEFT_OUT in found or may_hold(left_out, (field.rpartition(".")[2] for field in self._fields))):
            self._blind = True
        found |= {jsonvalue.encode(text).decode()[1:-1] for text in found}
        self._echoes = sorted((text for text in found if len(text) >= _SHORTEST_ECHO), key=len, reverse=True)

    def __call__(self, value: Json) -> Json:
        if not (self._fields or self._patterns):
            return value
        try:
            return self._masked(_without_large_parts(value, []), "")
        except RecursionError:
            return MASK

    def values_in(self, source: Json) -> Iterator[str]:
        """The values of the sensitive fields in the source, however short."""
        return self._secrets(source, "", hidden=False)

    def _is_sensitive(self, path: str) -> bool:
        return bool(self._fields and self._sensitive_path.search(path))

    def _hides(self, path: str, name: str) -> bool:
        """A name with dots, as in a probe's `change`, stands for a path, and any field along that may be sensitive."""
        parts = name.casefold().split(".", _MOST_DOTS)
        return any(self._is_sensitive(".".join([path, *parts[: end + 1]])) for end in range(len(parts)))

    def _fields_in_text(self, text: str) -> Iterator[tuple[int, int, Json]]:
        """The start, end and value of each sensitive field in text that is not JSON as a whole.

        Such text shows no paths, so the last name of a field's path is enough to match.
        """
        end = 0
        while self._fields and (name := self._quoted_name.search(text, end)):
            value, end = _value_at(text, name.end())
            yield name.end(), end, value

    def _secrets(self, value: Json, path: str, *, hidden: bool) -> Iterator[str]:
        pending = [(value, path, hidden)]
        while pending:
            value, path, hidden = pending.pop()
            if isinstance(value, dict):
                pending += [
                    (item, f"{path}.{name.casefold()}", hidden or self._hides(path, name))
                    for name, item in value.items()
                ]
            elif isinstance(value, list):
                pending += [(item, path, hidden) for item in value]
            elif hidden and isinstance(value, str | int | Number) and not isinstance(value, bool):
                yield str(value)
            elif (inside := _json_in(value)) is not None:
                pending.append((inside, path, hidden))
            elif isinstance(value, str):
                pending += [(item, path, True) for _, _, item in self._fields_in_text(value)]

    def _masked(self, value: Json, path: str) -> Json:
        if isinstance(value, dict):
            paths = ((name, f"{path}.{name.casefold()}") for name in value)
            return {
                self._masked_echoes(name): MASK if self._hides(path, name) else self._masked(value[name], at)
                for name, at in paths
            }
        if isinstance(value, list):
            return [self._masked(item, path) for item in value]
        if (inside := _json_in(value)) is not None:
            masked = jsonvalue.encode(self._masked(inside, path))
            return self._masked_echoes(value if masked == jsonvalue.encode(inside) else masked.decode())
        if isinstance(value, str | int | Number) and (text := self._masked_fields_in_text(str(value))) != str(value):
            return text
        return value

    def _masked_fields_in_text(self, text: str) -> str:
        kept, after = [], 0
        for start, end, _ in self._fields_in_text(text):
            kept.append(text[after:start])
            after = end
        return self._masked_echoes(f'"{MASK}"'.join([*kept, text[after:]]))

    def _masked_echoes(self, text: str) -> str:
        if self._blind or len(self._echoes) > _MOST_ECHOES:
            return MASK
        for secret in self._echoes:
            text = text.replace(secret, MASK)
        for pattern in self._patterns:
            text = pattern.sub(MASK, text)
        return text


def _value_at(text: str, start: int) -> tuple[Json, int]:
    """The value that starts there, and its end. A value that cannot be read takes the rest of the text."""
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


def _without_large_parts(value: Json, left_out: list[Json], levels: int = _MOST_LEVELS) -> Json:
    """The value with LEFT_OUT in place of its large parts, which are appended to `left_out`."""
    if not jsonvalue.is_heavy(value):
        return value.decoded() if isinstance(value, LargeScalar) else value
    if levels and isinstance(value, dict) and len(value) <= _MOST_MEMBERS:
        member = value.undecoded if isinstance(value, LargeObject) else value.get
        lighter = {name: _without_large_parts(member(name), left_out, levels - 1) for name in value}
        if not jsonvalue.is_heavy(lighter):
            return lighter
    left_out.append(value)
    return LEFT_OUT


def may_hold(values: list[Json], names: Iterable[str]) -> bool:
    """Whether a field of one of these casefolded names could be anywhere in the values."""
    wanted = [name.encode() for name in names if name != "*"]
    if values and not all(re.fullmatch(rb"[\w -]+", name) for name in wanted):
        return True
    tail = b""
    for text in jsonvalue.pieces(values):
        lower = tail + text.lower()
        if any(name in lower for name in wanted) or (b"\\" in lower and _ESCAPED_LETTER.search(lower)):
            return True
        tail = lower[-256:]
    return False
