"""Reads operations from a CSV file, as spreadsheets save one."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator

from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import BadJson, JsonObject
from gateway.tools.authoring.files import BadInput
from gateway.tools.reliability.writes import Act, Side
from gateway.tools.reliability.cells import Cell, folded

_DELIMITERS = ",;\t|"
_FENCES = ("```", "~~~")
_OWN = {name: name for name in ("tool", "upstream", "step", "after", "args")} | {
    "arguments": "args",
    "toolname": "tool",
}
_PREFIX = re.compile(r"^(args|arguments)\.", re.IGNORECASE)
_Row = tuple[int, list[str]]


def side_in(text: str, name: str, decimal: str | None) -> Side:
    """Reads operations from CSV. `decimal` is the file's decimal mark, if the user gave it. Raises BadInput."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    headed = {separator: found for separator in _DELIMITERS if (found := _header(text, separator))}
    if not headed:
        raise BadInput(f'{name}: no row has the heading "tool" (write tool, and then a heading for each argument)')
    delimiter = max(headed, key=lambda separator: len(headed[separator][1]))
    start, header = headed[delimiter]
    columns = _columns(header, f"{name}:{start}")
    marks = decimal or (".?" if delimiter == "," else ".,")
    writes, after = [], {}
    for line, row in _rows(text, delimiter, name):
        if line > start and any(map(str.strip, row)) and row != header:
            place = f"{name}:{line}"
            if row[0].lstrip().startswith(_FENCES):
                raise BadInput(f"{place}: this line is a Markdown fence (delete it, and any text below it)")
            own, arguments = _split(row, columns, place, marks)
            writes.append(Act(place, own["tool"], arguments, own.get("upstream"), own.get("step"), typed=True))
            if "after" in own:
                if "step" not in own:
                    raise BadInput(f'{place}: a row with "after" needs a "step" of its own')
                after[own["step"]] = [step.strip() for step in re.split("[,;]", own["after"]) if step.strip()]
    return Side(name, writes, after)


def _header(text: str, delimiter: str) -> _Row | None:
    """The row of headings, with its line number. Rows above it are titles."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    return next(((reader.line_num, row) for row in reader if any(_OWN.get(folded(heading)) == "tool" for heading in row)), None)


def _rows(text: str, delimiter: str, name: str) -> Iterator[_Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for row in reader:
            yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise BadInput(f"{name}:{line}: not valid CSV: {error} (look for a stray quotation mark)") from None


def _columns(header: list[str], place: str) -> list[str]:
    """Each column's meaning: a field of the operation, `.` and an argument's path, or empty for no heading."""
    columns = [_OWN.get(folded(heading)) or (heading and f".{_PREFIX.sub('', heading)}") for heading in map(str.strip, header)]
    for name, count in Counter(map(folded, filter(None, columns))).items():
        if count > 1:
            raise BadInput(f'{place}: two columns have the heading "{name.removeprefix(".")}" (keep one)')
    return columns


def _split(row: list[str], columns: list[str], place: str, marks: str) -> tuple[dict[str, str], JsonObject]:
    # One stray separator shifts every later value into the wrong column, even where the last cell is empty.
    if len(row) > len(columns):
        advice = "put quotation marks around a value that holds the separator"
        raise BadInput(f"{place}: this row has {len(row)} cells, and the headings are {len(columns)} ({advice})")
    own, cells = {}, {}
    for index, text in ((index, text) for index, text in enumerate(row) if text.strip()):
        if columns[index].startswith("."):
            cells[columns[index][1:]] = Cell(text, f"{place}: {columns[index][1:]}", marks)
        elif columns[index]:
            own[columns[index]] = text.strip()
        elif index or not text.strip().isdigit():  # A data frame is saved with its row numbers in front.
            raise BadInput(f"{place}: cell {index + 1} has no heading (give it one, or empty the column)")
    if "tool" not in own:
        raise BadInput(f"{place}: this row names no tool (fill it in, or remove the row)")
    return own, _given(own.get("args", "{}"), place) | cells


def _given(text: str, place: str) -> JsonObject:
    try:
        arguments = jsonvalue.decode(text.encode())
    except BadJson as error:
        curly = " (it has curly quotation marks)" if re.search("[\u201c\u201d]", text) else ""
        raise BadInput(f'{place}: the "args" cell is not valid JSON: {error}{curly}') from None
    if not isinstance(arguments, dict):
        raise BadInput(f'{place}: the "args" cell must hold an object, as in {{"id": 7}}')
    return arguments
