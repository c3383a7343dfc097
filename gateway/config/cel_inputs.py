"""Gives CEL the parts of its variables that an expression names, within limits."""

import math
import re
from collections.abc import Iterator
from typing import Any

from gateway.protocol.answers import MOST_CHARACTERS, MOST_VALUES, TOO_LARGE, CutText
from gateway.protocol.jsonvalue import Json, Number, starting_with
from gateway.protocol.large import Large, LargeObject, LargeScalar

Wanted = dict[str, Any]
"""The named fields, each with its own. None stands for all of one, and no fields for only whether it is there."""

LIMIT = f"a condition can read at most {MOST_VALUES:,} values and {MOST_CHARACTERS:,} characters"

_NAME = r"[A-Za-z_][A-Za-z0-9_]*+"
_TOKEN = re.compile(
    r"""//[^\n]*|`[^`]*`|[bB]?[rR](?P<raw>"{3}|'{3}|["']).*?(?P=raw)"""
    r"""|[bB]?(?P<quote>"{3}|'{3}|["'])(?:\\.|[^\\])*?(?P=quote)"""
    rf"""|(?P<path>{_NAME}(?:\s*\.\s*{_NAME}|\[(?:"[\w ./-]*"|'[\w ./-]*')\])*)(?P<call>\s*\()?|[()]""",
    re.DOTALL,
)
_FIELD = re.compile(rf"""({_NAME})|\[["']([^"']*)["']\]""")


class PastLimit(Exception):
    pass


def tokens(source: str, start: int = 0) -> Iterator[re.Match[str]]:
    """Its paths and parentheses, apart from any in strings or comments."""
    return (token for token in _TOKEN.finditer(source, start) if token["path"] or token[0] in "()")


def fields_of(path: str) -> list[str]:
    return [name or quoted for name, quoted in _FIELD.findall(path)]


def wanted_by(source: str) -> Wanted:
    """It may name more than the expression reads, and never less."""
    wanted: Wanted = {}
    in_has = -1
    for token in tokens(source):
        if token["path"] == "has" and token["call"]:
            in_has = token.end()
        elif token["path"]:
            only_presence = token.start() == in_has and source.startswith(")", token.end()) and not token["call"]
            fields = fields_of(token["path"])
            _add(wanted, fields[:-1] if token["call"] else fields, only_presence)
    return wanted


def _add(wanted: Wanted, fields: list[str], only_presence: bool) -> None:
    if len(fields) == 1 and not only_presence:
        wanted[fields[0]] = None
    elif fields and (inner := wanted.setdefault(fields[0], {})) is not None:
        _add(inner, fields[1:], only_presence)


class Converter:
    """For one evaluation. Raises PastLimit, or ValueError for a value that CEL would misread."""

    def __init__(self) -> None:
        self._values, self._characters = MOST_VALUES, MOST_CHARACTERS

    @property
    def values(self) -> int:
        """How many it has converted."""
        return MOST_VALUES - self._values

    def convert(self, value: Json, wanted: Wanted | None) -> Json:
        if wanted == {}:
            return True
        if wanted is None or not isinstance(value, dict):
            # A value that is no object has no fields, and CEL fails in the same way on any other.
            return self._whole(value) if wanted is None else None
        if value is TOO_LARGE:
            raise PastLimit
        # A server that cuts strings at NUL would take such a key for the field.
        if any(starting_with(value, f"{name}\0") for name in wanted):
            raise ValueError
        return {
            name: True if inner == {} else self.convert(self._member(value, name), inner)
            for name, inner in wanted.items()
            if name in value
        }

    def _member(self, value: dict[str, Json], name: str) -> Json:
        if isinstance(value, LargeObject) and isinstance(text := value.undecoded(name), LargeScalar):
            _check_size(text)
        return value[name]

    def _spend(self, values: int, characters: int) -> None:
        self._values -= values
        self._characters -= characters
        if self._values < 0 or self._characters < 0:
            raise PastLimit

    def _whole(self, value: Json) -> Json:
        if not isinstance(value, Large):
            return self._converted(value)
        # A call meets several conditions, which often read the same list.
        if value.for_conditions is None:
            _check_size(value)
            own = Converter()
            value.for_conditions = own._converted(value), own.values, MOST_CHARACTERS - own._characters
        converted, values, characters = value.for_conditions
        self._spend(values, characters)
        return converted

    def _converted(self, value: Json) -> Json:
        kind = type(value)
        if kind is int:
            return value if -(2**63) <= value < 2**63 else float(value)
        if kind is Number:
            return _number(value)
        if isinstance(value, str):
            self._spend(0, len(value))
            if kind is CutText:
                raise PastLimit
            # CEL cuts a string at NUL, and cannot take a lone surrogate, on which `encode` raises.
            if "\0" in value or not (value.isascii() or value.encode()):
                raise ValueError
        elif isinstance(value, list):
            self._spend(len(value), 0)
            return [self._converted(item) for item in value]
        elif isinstance(value, dict):
            if value is TOO_LARGE:
                raise PastLimit
            self._spend(len(value), 0)
            return {self._converted(key): self._converted(item) for key, item in value.items()}
        return value


def _check_size(value: Large) -> None:
    """Refuses, without decoding it, what is far past the limits."""
    is_string = isinstance(value, LargeScalar) and value.is_string
    if value.size > MOST_CHARACTERS * (3 if is_string else 2):
        raise PastLimit


def _number(number: Number) -> int | float:
    text = number.canonical()
    value = int(text) if text.lstrip("-").isdigit() else float(text)
    if not math.isfinite(value):
        raise ValueError
    return value if -(2**63) <= value < 2**63 else float(value)
