"""A spreadsheet's cell. It has no type, so it is read as the type of the value that it is held against."""

import contextlib
import re
import unicodedata
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation

from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import BadJson, Json, Number
from gateway.tools.authoring.files import BadInput

_GUARDED = re.compile(r"""'(.*?)|="(.*)\"""", re.DOTALL)
_SPACERS = re.compile(r"(?<=[0-9])[ \u00a0\u202f'\u2019](?=[0-9]{3}(?![0-9]))")
_EXPONENT = r"(?:[eE][-+]?[0-9]{1,4})?"
_SPELLINGS = {
    ".": re.compile(rf"[-+]?(?:[1-9][0-9]{{0,2}}(?:,[0-9]{{3}})+|[0-9]*)(?:\.[0-9]+)?{_EXPONENT}"),
    ",": re.compile(rf"[-+]?(?:[1-9][0-9]{{0,2}}(?:\.[0-9]{{3}})+|[0-9]*)(?:,[0-9]+)?{_EXPONENT}"),
}
_ISO_DATE = re.compile(r"([0-9]{4})-([0-9]{2})-([0-9]{2})(?![0-9])")
_NARROW = {ord(mark) + 0xFEE0: mark for mark in "0123456789.,+-"}
_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


@dataclass(frozen=True, slots=True)
class Cell:
    text: str
    place: str
    marks: str
    """The decimal marks that its file may be using."""

    @property
    def bare(self) -> str:
        """The text without padding, and without the quoting that keeps a spreadsheet from reading it as a number."""
        text = self.text.replace("\r\n", "\n").strip()
        return (found[1] or found[2] or "") if (found := _GUARDED.fullmatch(text)) else text

    def numbers(self) -> set[Decimal]:
        """Each number that the cell can be read as."""
        text, found = _SPACERS.sub("", self.bare.translate(_NARROW)).replace("\u2212", "-"), {}
        for mark in (mark for mark, spelling in _SPELLINGS.items() if spelling.fullmatch(text)):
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
            return _TRUTHS.get(bare.lower(), bare)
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
        theirs = Cell(str(other), "", ".").numbers()
        if numbers & theirs:
            return "the spreadsheet seems to have rewritten a number (format the column as text)"
        if "e+" in bare.lower() and any(abs(a - b) <= abs(b) / 100 for a in numbers for b in theirs):
            return "the spreadsheet seems to have rounded a long number (format the column as text)"
        if not numbers and not isinstance(other, str) and re.search("[0-9]", bare):
            return "the cell is not a plain number (remove its unit or sign)"
        return None


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def folded(name: str) -> str:
    """Normalises a heading or a tool's name, so that `Order ID`, `order_id` and `orderId` are equal."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name)).casefold()
