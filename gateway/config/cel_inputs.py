"""Gives CEL the parts of its variables that an expression names, within limits."""

import math
import re
from collections.abc import Iterator
from typing import Any

from gateway.protocol.jsonvalue import Json, Number, starting_with
from gateway.protocol.large import Large, LargeObject, LargeScalar
from gateway.protocol.messages import MOST_CHARACTERS, MOST_VALUES, TOO_LARGE, CutText

UsedFields = dict[str, Any]
"""A tree of field names. A leaf is None if the whole value is read, and {} if only its presence is tested."""

LIMIT = f"a condition can read at most {MOST_VALUES:,} values and {MOST_CHARACTERS:,} characters"

_NAME = r"[A-Za-z_][A-Za-z0-9_]*+"
_TOKEN = re.compile(
    r"""//[^\n]*|`[^`]*`|[bB]?[rR](?P<raw>"{3}|'{3}|["']).*?(?P=raw)"""
    r"""|[bB]?(?P<quote>"{3}|'{3}|["'])(?:\\.|[^\\])*?(?P=quote)"""
    rf"""|(?P<path>{_NAME}(?:\s*\.\s*{_NAME}|\[(?:"[\w ./-]*"|'[\w ./-]*')\])*)(?P<call>\s*\()?|[()]""",
    re.DOTALL,
)
_FIELD = re.compile(rf"""({_NAME})|\[["']([^"']*)["']\]""")


class InputTooLarge(Exception):
    pass


def tokens(source: str, start: int = 0) -> Iterator[re.Match[str]]:
    """The paths and parentheses in CEL source, other than those in strings or comments."""
    return (token for token in _TOKEN.finditer(source, start) if token["path"] or token[0] in "()")


def fields_of(path: str) -> list[str]:
    return [name or quoted for name, quoted in _FIELD.findall(path)]


def fields_used_by(source: str) -> UsedFields:
    """The result may name more than the expression reads, but never less."""
    used: UsedFields = {}
    in_has = -1
    for token in tokens(source):
        if token["path"] == "has" and token["call"]:
            in_has = token.end()
        elif token["path"]:
            only_presence = token.start() == in_has and source.startswith(")", token.end()) and not token["call"]
            fields = fields_of(token["path"])
            _add(used, fields[:-1] if token["call"] else fields, only_presence)
    return used


def _add(used: UsedFields, fields: list[str], only_presence: bool) -> None:
    if len(fields) == 1 and not only_presence:
        used[fields[0]] = None
    elif fields and (inner := used.setdefault(fields[0], {})) is not None:
        _add(inner, fields[1:], only_presence)


class Converter:
    """Converts the inputs of one evaluation. Raises InputTooLarge, or ValueError for a value that CEL would misread."""

    def __init__(self) -> None:
        self._values_left, self._characters_left = MOST_VALUES, MOST_CHARACTERS

    @property
    def values(self) -> int:
        """How many values have been converted."""
        return MOST_VALUES - self._values_left

    def convert(self, value: Json, used: UsedFields | None) -> Json:
        if used == {}:
            return True
        if used is None or not isinstance(value, dict):
            # A value that is no object has no fields, and CEL fails in the same way on any other.
            return self._convert_all(value) if used is None else None
        if value is TOO_LARGE:
            raise InputTooLarge
        # A server that cuts strings at NUL would take such a key for the field.
        if any(starting_with(value, f"{name}\0") for name in used):
            raise ValueError
        return {
            name: True if inner == {} else self.convert(self._member(value, name), inner)
            for name, inner in used.items()
            if name in value
        }

    def _member(self, value: dict[str, Json], name: str) -> Json:
        if isinstance(value, LargeObject) and isinstance(text := value.undecoded(name), LargeScalar):
            _check_size(text)
        return value[name]

    def _spend(self, values: int, characters: int) -> None:
        self._values_left -= values
        self._characters_left -= characters
        if self._values_left < 0 or self._characters_left < 0:
            raise InputTooLarge

    def _convert_all(self, value: Json) -> Json:
        if not isinstance(value, Large):
            return self._to_cel(value)
        # A call meets several conditions, which often read the same list.
        if value.for_conditions is None:
            _check_size(value)
            own = Converter()
            value.for_conditions = own._to_cel(value), own.values, MOST_CHARACTERS - own._characters_left
        converted, values, characters = value.for_conditions
        self._spend(values, characters)
        return converted

    def _to_cel(self, value: Json) -> Json:
        kind = type(value)
        if kind is int:
            return value if -(2**63) <= value < 2**63 else float(value)
        if kind is Number:
            return _number(value)
        if isinstance(value, str):
            self._spend(0, len(value))
            if kind is CutText:
                raise InputTooLarge
            # CEL cuts a string at NUL, and cannot take a lone surrogate, on which `encode` raises.
            if "\0" in value or not (value.isascii() or value.encode()):
                raise ValueError
        elif isinstance(value, list):
            self._spend(len(value), 0)
            return [self._to_cel(item) for item in value]
        elif isinstance(value, dict):
            if value is TOO_LARGE:
                raise InputTooLarge
            self._spend(len(value), 0)
            return {self._to_cel(key): self._to_cel(item) for key, item in value.items()}
        return value


def _check_size(value: Large) -> None:
    """Refuses a value that is far past the limits, without decoding it."""
    is_string = isinstance(value, LargeScalar) and value.is_string
    if value.size > MOST_CHARACTERS * (3 if is_string else 2):
        raise InputTooLarge


def _number(number: Number) -> int | float:
    text = number.canonical()
    value = int(text) if text.lstrip("-").isdigit() else float(text)
    if not math.isfinite(value):
        raise ValueError
    return value if -(2**63) <= value < 2**63 else float(value)
