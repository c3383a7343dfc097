"""Holds one call's arguments against another's, value by value."""

import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import Json, JsonObject, Number
from gateway.telemetry.masking import MASK
from gateway.tools.reliability.cells import Cell, folded

ABSENT = object()
MASKED = "it is masked"
_DEEPEST = 64


class Match(Enum):
    EQUAL = auto()
    DIFFERENT = auto()
    UNKNOWN = auto()


@dataclass(frozen=True, slots=True)
class Held:
    """The comparison of one value of the reference with the run's value at the same path."""

    path: tuple[str, ...]
    match: Match
    expected: Json = ABSENT
    got: Json = ABSENT
    why: str | None = None


def hold(expected: JsonObject, got: JsonObject) -> list[Held]:
    """Compares two calls' arguments, value by value. Raises BadInput for a cell with an ambiguous number."""
    return list(_held(expected, got, ()))


def _held(expected: Json, got: Json, path: tuple[str, ...]) -> Iterator[Held]:
    if expected is ABSENT or got is ABSENT:
        yield Held(path, Match.DIFFERENT, expected, got)
    elif _is_masked(expected) or _is_masked(got):
        yield Held(path, Match.UNKNOWN, why=MASKED)
    elif len(path) > _DEEPEST:
        yield Held(path, Match.UNKNOWN, why="it is nested too deeply")
    elif isinstance(expected, Cell):
        yield from _of_cell(expected, got, path)
    elif isinstance(expected, dict) and isinstance(got, dict) and (expected or got):
        yield from _of_objects(expected, got, path)
    elif isinstance(expected, dict) and isinstance(got, list) and any(isinstance(value, Cell) for value in expected.values()):
        yield from _of_objects(expected, {str(index): item for index, item in enumerate(got)}, path)
    elif isinstance(expected, list) and isinstance(got, list) and len(expected) == len(got) > 0:
        for index, pair in enumerate(zip(expected, got, strict=True)):
            yield from _held(*pair, (*path, str(index)))
    elif _spelled(expected) == _spelled(got):
        yield Held(path, Match.EQUAL)
    else:
        yield Held(path, Match.DIFFERENT, expected, got, _hint(expected, got))


def _is_masked(value: Json) -> bool:
    if isinstance(value, dict):
        return any(MASK in name for name in value)
    return MASK in value.text if isinstance(value, Cell) else isinstance(value, str) and MASK in value


def _spelled(value: Json) -> object:
    if isinstance(value, int | Number) and not isinstance(value, bool):
        return jsonvalue.canonical(value)
    # Containers that come this far are empty, or differ in length or type.
    return type(value), len(value) if isinstance(value, dict | list) else value


def _of_cell(cell: Cell, got: Json, path: tuple[str, ...]) -> Iterator[Held]:
    for compared in _held(cell.value_like(got), got, path):
        why = compared.match is Match.DIFFERENT and cell.rewrite_hint(got)
        yield Held(path, Match.UNKNOWN, cell, got, why) if why else compared


def _of_objects(expected: JsonObject, got: JsonObject, path: tuple[str, ...]) -> Iterator[Held]:
    from_cells = any(isinstance(value, Cell) for value in expected.values())
    if from_cells:
        expected = _named_like(expected, got)
    for name in {**expected, **got}:
        # An empty cell cannot tell an argument that was left out from one that was empty.
        if not (from_cells and name not in expected and got[name] in ("", None)):
            yield from _held(expected.get(name, ABSENT), got.get(name, ABSENT), (*path, name))


def _named_like(cells: JsonObject, got: JsonObject) -> JsonObject:
    """Spells each heading as the run does, and nests those with dots."""
    names, found = {folded(name): name for name in got}, dict[str, Json]()
    for heading, value in cells.items():
        outer, dot, inner = heading.partition(".")
        if heading in got or not isinstance(value, Cell):
            found[heading] = value
        elif folded(heading) in names or not dot:
            found[names.get(folded(heading), heading)] = value
        elif isinstance(nest := found.get(name := names.get(folded(outer), outer), {}), dict):
            found[name] = nest | {inner: value}
        else:
            found[heading] = value
    return found


def _hint(expected: Json, got: Json) -> str | None:
    if isinstance(expected, str) and isinstance(got, str):
        if expected.casefold() == got.casefold():
            return "only the letter case differs"
        if unicodedata.normalize("NFC", expected) == unicodedata.normalize("NFC", got):
            return "they look alike, but an accent is encoded in another way"
        return "only the white space differs" if expected.split() == got.split() else None
    scalars = all(isinstance(value, str | int | Number) for value in (expected, got))
    return "only one of them is text" if scalars and str(expected).lower() == str(got).lower() else None


def plain(value: Json) -> Json:
    """The value with each cell replaced by its text."""
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    return value.bare if isinstance(value, Cell) else value
