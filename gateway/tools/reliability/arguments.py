"""Compares two calls' arguments value by value, where one side may be the untyped cells of a spreadsheet."""

import contextlib
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from enum import Enum, auto

from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import BadJson, Json, JsonObject, Number
from gateway.telemetry.masking import MASK
from gateway.tools.input_files import BadInput

_FORCED_TEXT = re.compile(r"""'(.*?)|="(.*)\"""", re.DOTALL)
_DIGIT_SEPARATORS = re.compile(r"(?<=[0-9])[ \u00a0\u202f'\u2019](?=[0-9]{3}(?![0-9]))")
_EXPONENT = r"(?:[eE][-+]?[0-9]{1,4})?"
_NUMBER_FORMATS = {
    ".": re.compile(rf"[-+]?(?:[1-9][0-9]{{0,2}}(?:,[0-9]{{3}})+|[0-9]*)(?:\.[0-9]+)?{_EXPONENT}"),
    ",": re.compile(rf"[-+]?(?:[1-9][0-9]{{0,2}}(?:\.[0-9]{{3}})+|[0-9]*)(?:,[0-9]+)?{_EXPONENT}"),
}
_ISO_DATE = re.compile(r"([0-9]{4})-([0-9]{2})-([0-9]{2})(?![0-9])")
_FULL_WIDTH_TO_ASCII = {ord(mark) + 0xFEE0: mark for mark in "0123456789.,+-"}
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
ABSENT = object()
MASKED = "it is masked"
_DEEPEST = 64


@dataclass(frozen=True, slots=True)
class SpreadsheetCell:
    text: str
    place: str
    marks: str
    """The decimal marks that its file may be using."""

    @property
    def bare(self) -> str:
        """The text without padding, and without the quoting that keeps a spreadsheet from reading it as a number."""
        text = self.text.replace("\r\n", "\n").strip()
        return (found[1] or found[2] or "") if (found := _FORCED_TEXT.fullmatch(text)) else text

    def numbers(self) -> set[Decimal]:
        """Each number that the cell can be read as."""
        text, found = _DIGIT_SEPARATORS.sub("", self.bare.translate(_FULL_WIDTH_TO_ASCII)).replace("\u2212", "-"), {}
        for mark in (mark for mark, spelling in _NUMBER_FORMATS.items() if spelling.fullmatch(text)):
            with contextlib.suppress(InvalidOperation):
                found[mark] = Decimal(text.replace("," if mark == "." else ".", "").replace(",", "."))
        # In a file of decimal points, 1,234 still does not say whether someone typed a decimal comma.
        likely = {number for mark, number in found.items() if mark in self.marks or ("," in text and "?" in self.marks)}
        return likely or set(found.values())

    def value_like(self, other: Json) -> Json:
        """A cell has no type: read it as `other`'s, or else as text. Raises BadInput for an ambiguous number."""
        bare = self.bare
        if isinstance(other, str):
            spellings = (self.text, self.text.replace("\r\n", "\n"), self.text.strip(), bare)
            return other if _composed(other) in map(_composed, spellings) else bare
        if isinstance(other, bool):
            return _BOOLEANS.get(bare.lower(), bare)
        if isinstance(other, int | Number):
            if len(numbers := self.numbers()) > 1:
                choices = " or ".join(f"{number:f}" for number in sorted(numbers))
                raise BadInput(f'{self.place}: "{bare}" may be {choices} (add --decimal point or --decimal comma)')
            return Number(f"{numbers.pop():f}") if numbers else bare
        with contextlib.suppress(BadJson):
            return jsonvalue.decode((bare.lower() if other is None else bare).encode())
        return bare

    def rewrite_hint(self, other: Json) -> str | None:
        """How a spreadsheet may have turned `other` into this cell, or None."""
        bare, numbers = self.bare, self.numbers()
        if isinstance(other, str) and (date := _ISO_DATE.match(other)) and not _ISO_DATE.match(bare):
            parts = {int(digits) for digits in re.findall(r"[0-9]{1,4}", bare)}
            if (int(date[3]) in parts and int(date[1]) % 100 in {part % 100 for part in parts}) or re.fullmatch(
                r"[3-6][0-9]{4}([.,][0-9]+)?", bare
            ):
                return "the spreadsheet seems to have rewritten a date (format the column as text)"
        if isinstance(other, bool) or not isinstance(other, str | int | Number):
            return None
        theirs = SpreadsheetCell(str(other), "", ".").numbers()
        if numbers & theirs:
            return "the spreadsheet seems to have rewritten a number (format the column as text)"
        if "e+" in bare.lower() and any(abs(a - b) <= abs(b) / 100 for a in numbers for b in theirs):
            return "the spreadsheet seems to have rounded a long number (format the column as text)"
        if not numbers and not isinstance(other, str) and re.search("[0-9]", bare):
            return "the cell is not a plain number (remove its unit or sign)"
        return None


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def loose_name(name: str) -> str:
    """Normalises a heading or a tool's name, so that `Order ID`, `order_id` and `orderId` are equal."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name)).casefold()


class Equality(Enum):
    EQUAL = auto()
    DIFFERENT = auto()
    UNKNOWN = auto()


@dataclass(frozen=True, slots=True)
class ComparedValue:
    """The comparison of one value of the reference with the run's value at the same path."""

    path: tuple[str, ...]
    match: Equality
    expected: Json = ABSENT
    got: Json = ABSENT
    why: str | None = None


def compare_arguments(expected: JsonObject, got: JsonObject) -> list[ComparedValue]:
    """Compares two calls' arguments, value by value. Raises BadInput for a cell with an ambiguous number."""
    return list(_compare(expected, got, ()))


def _compare(expected: Json, got: Json, path: tuple[str, ...]) -> Iterator[ComparedValue]:
    if expected is ABSENT or got is ABSENT:
        yield ComparedValue(path, Equality.DIFFERENT, expected, got)
    elif _is_masked(expected) or _is_masked(got):
        yield ComparedValue(path, Equality.UNKNOWN, why=MASKED)
    elif len(path) > _DEEPEST:
        yield ComparedValue(path, Equality.UNKNOWN, why="it is nested too deeply")
    elif isinstance(expected, SpreadsheetCell):
        yield from _compare_cell(expected, got, path)
    elif isinstance(expected, dict) and isinstance(got, dict) and (expected or got):
        yield from _compare_objects(expected, got, path)
    elif (
        isinstance(expected, dict)
        and isinstance(got, list)
        and any(isinstance(value, SpreadsheetCell) for value in expected.values())
    ):
        yield from _compare_objects(expected, {str(index): item for index, item in enumerate(got)}, path)
    elif isinstance(expected, list) and isinstance(got, list) and len(expected) == len(got) > 0:
        for index, pair in enumerate(zip(expected, got, strict=True)):
            yield from _compare(*pair, (*path, str(index)))
    elif _comparable(expected) == _comparable(got):
        yield ComparedValue(path, Equality.EQUAL)
    else:
        yield ComparedValue(path, Equality.DIFFERENT, expected, got, _hint(expected, got))


def _is_masked(value: Json) -> bool:
    if isinstance(value, dict):
        return any(MASK in name for name in value)
    return MASK in value.text if isinstance(value, SpreadsheetCell) else isinstance(value, str) and MASK in value


def _comparable(value: Json) -> object:
    if isinstance(value, int | Number) and not isinstance(value, bool):
        return jsonvalue.canonical(value)
    # Containers that come this far are empty, or differ in length or type.
    return type(value), len(value) if isinstance(value, dict | list) else value


def _compare_cell(cell: SpreadsheetCell, got: Json, path: tuple[str, ...]) -> Iterator[ComparedValue]:
    for compared in _compare(cell.value_like(got), got, path):
        why = compared.match is Equality.DIFFERENT and cell.rewrite_hint(got)
        yield ComparedValue(path, Equality.UNKNOWN, cell, got, why) if why else compared


def _compare_objects(expected: JsonObject, got: JsonObject, path: tuple[str, ...]) -> Iterator[ComparedValue]:
    from_cells = any(isinstance(value, SpreadsheetCell) for value in expected.values())
    if from_cells:
        expected = _with_names_of(expected, got)
    for name in {**expected, **got}:
        # An empty cell cannot tell an argument that was left out from one that was empty.
        if not (from_cells and name not in expected and got[name] in ("", None)):
            yield from _compare(expected.get(name, ABSENT), got.get(name, ABSENT), (*path, name))


def _with_names_of(cells: JsonObject, got: JsonObject) -> JsonObject:
    """Spells each heading as the run does, and nests those with dots."""
    names, found = {loose_name(name): name for name in got}, dict[str, Json]()
    for heading, value in cells.items():
        outer, dot, inner = heading.partition(".")
        if heading in got or not isinstance(value, SpreadsheetCell):
            found[heading] = value
        elif loose_name(heading) in names or not dot:
            found[names.get(loose_name(heading), heading)] = value
        elif isinstance(nest := found.get(name := names.get(loose_name(outer), outer), {}), dict):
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


def without_cells(value: Json) -> Json:
    """The value with each cell replaced by its text."""
    if isinstance(value, dict):
        return {name: without_cells(item) for name, item in value.items()}
    return value.bare if isinstance(value, SpreadsheetCell) else value
