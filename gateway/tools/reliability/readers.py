"""Reads records, episodes, lists of operations and spreadsheets, as trials or as one side of a comparison."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import BadJson, Json, JsonObject
from gateway.tools.input_files import BadInput, read_records, read_text
from gateway.tools.reliability.arguments import SpreadsheetCell, loose_name
from gateway.tools.reliability.pairing import ComparedWrite, Side, side_of
from gateway.tools.reliability.records import BadRecord, ParsedRecord, record_from
from gateway.tools.reliability.trials import Trial, trial_of, trial_of_episode

_PlacedObject = tuple[str, JsonObject]
_DEEPEST = 200
_DELIMITERS = ",;\t|"
_FENCES = ("```", "~~~")
_FIELD_HEADINGS = {name: name for name in ("tool", "upstream", "step", "after", "args")}
_FIELD_HEADINGS |= {"arguments": "args", "toolname": "tool"}
_PREFIX = re.compile(r"^(args|arguments)\.", re.IGNORECASE)
_Row = tuple[int, list[str]]


def read_trials(paths: Iterable[Path]) -> list[Trial]:
    """Reads records and episodes. Of a run that was exported twice, the later record counts. Raises BadInput."""
    runs: dict[tuple[str, str, str], tuple[str, Trial]] = {}
    episodes: dict[str, tuple[str, Trial]] = {}
    for path in paths:
        if not (lines := _objects(path)):
            raise BadInput(f"{path}: there are no runs in it")
        for record in _records(placed for placed in lines if "type" in placed[1] and "reward" not in placed[1]):
            head = record.head
            if head.as_of >= runs.get(head.identity, ("",))[0]:
                runs[head.identity] = head.as_of, trial_of(record)
        for place, line in (placed for placed in lines if "type" not in placed[1] or "reward" in placed[1]):
            if "reward" not in line:
                raise BadInput(f'{place}: expected a line from `onceward runs export`, or an episode with a "reward"')
            try:
                trial = trial_of_episode(line)
            except BadRecord as error:
                raise BadInput(f"{place}: {error}") from None
            if (first := episodes.setdefault(trial.run, (place, trial)))[1] is not trial:
                raise BadInput(f"{place}: the episode at {first[0]} has the same id (give each trial its own)")
    return [trial for _, trial in (*runs.values(), *episodes.values())]


def read_side(path: Path, decimal: str | None = None) -> Side:
    """One run's record, or operations as JSON Lines or CSV. Raises BadInput."""
    if not (text := read_text(path, save_as="CSV UTF-8, or as JSON in UTF-8")).strip():
        raise BadInput(f"{path}: the file is empty")
    is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson") or text.lstrip().startswith(("{", "[{", "[\n"))
    if not is_json:
        return _side_from_csv(text, str(path), decimal)
    lines = _objects(path)
    if not any(line.get("type") == "run" for _, line in lines):
        return _side_from_json(str(path), lines)
    if len(records := list(_records(lines))) > 1:
        raise BadInput(f"{path}: it holds {len(records)} runs (export each side of a comparison to its own file)")
    try:
        return side_of(records[0])
    except BadRecord as error:
        raise BadInput(f"{path}: {error}") from None


def _objects(path: Path) -> list[_PlacedObject]:
    lines = list(read_records(path))
    for place in (place for place, line in lines if not isinstance(line, dict)):
        raise BadInput(f"{place}: expected a JSON object")
    return lines


def _records(lines: Iterable[_PlacedObject]) -> Iterator[ParsedRecord]:
    runs: list[list[_PlacedObject]] = []
    for line in lines:
        if line[1].get("type") == "run" or not runs:
            runs.append([])
        runs[-1].append(line)
    for run in runs:
        try:
            yield record_from(line for _, line in run)
        except BadRecord as error:
            raise BadInput(f"{run[error.line][0]}: {error}") from None


def _side_from_json(name: str, lines: list[tuple[str, JsonObject]]) -> Side:
    """Reads operations from JSON objects, each with its place in the file. Raises BadInput."""
    writes, after = [], {}
    for place, line in lines:
        fields = {key.strip().lower(): value for key, value in line.items()}
        if "type" in fields and "run" in fields:
            raise BadInput(f'{place}: this is part of a record that lacks its "run" line (export it again)')
        tool, arguments = _text_field(fields, "tool", place), fields.get("args", fields.get("arguments"))
        if tool is None:
            raise BadInput(f'{place}: expected an operation, as in {{"tool": "refund", "args": {{"id": 7}}}}')
        if arguments is None and (stray := fields.keys() - {"tool", "args", "arguments", "upstream", "step", "after"}):
            raise BadInput(f'{place}: there is "{min(stray)}" but no "args" (put the arguments under "args")')
        if not isinstance(arguments, dict | None):
            raise BadInput(f'{place}: "args" must be an object')
        if jsonvalue.depth(arguments) > _DEEPEST:
            raise BadInput(f'{place}: "args" is nested too deeply')
        step = _text_field(fields, "step", place)
        if earlier := fields.get("after"):
            if step is None:
                raise BadInput(f'{place}: an operation with "after" needs a "step" of its own')
            after[step] = [str(item) for item in (earlier if isinstance(earlier, list) else [earlier])]
        if fields.get("err") is not True and fields.get("kind") not in ("r", "n"):
            writes.append(ComparedWrite(place, tool, arguments or {}, _text_field(fields, "upstream", place), step))
    return Side(name, writes, after)


def _text_field(fields: JsonObject, name: str, place: str) -> str | None:
    value: Json = fields.get(name)
    if isinstance(value, bool) or not isinstance(value, str | int | None):
        raise BadInput(f'{place}: "{name}" must be text')
    return None if value is None else str(value).strip() or None


def _side_from_csv(text: str, name: str, decimal: str | None) -> Side:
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
            own, arguments = _parse_row(row, columns, place, marks)
            writes.append(
                ComparedWrite(place, own["tool"], arguments, own.get("upstream"), own.get("step"), typed=True)
            )
            if "after" in own:
                if "step" not in own:
                    raise BadInput(f'{place}: a row with "after" needs a "step" of its own')
                after[own["step"]] = [step.strip() for step in re.split("[,;]", own["after"]) if step.strip()]
    return Side(name, writes, after)


def _header(text: str, delimiter: str) -> _Row | None:
    """The row of headings, with its line number. Rows above it are titles."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    return next(
        (
            (reader.line_num, row)
            for row in reader
            if any(_FIELD_HEADINGS.get(loose_name(heading)) == "tool" for heading in row)
        ),
        None,
    )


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
    columns = [
        _FIELD_HEADINGS.get(loose_name(heading)) or (heading and f".{_PREFIX.sub('', heading)}")
        for heading in map(str.strip, header)
    ]
    for name, count in Counter(map(loose_name, filter(None, columns))).items():
        if count > 1:
            raise BadInput(f'{place}: two columns have the heading "{name.removeprefix(".")}" (keep one)')
    return columns


def _parse_row(row: list[str], columns: list[str], place: str, marks: str) -> tuple[dict[str, str], JsonObject]:
    # One stray separator shifts every later value into the wrong column, even where the last cell is empty.
    if len(row) > len(columns):
        advice = "put quotation marks around a value that holds the separator"
        raise BadInput(f"{place}: this row has {len(row)} cells, and the headings are {len(columns)} ({advice})")
    own, cells = {}, {}
    for index, text in ((index, text) for index, text in enumerate(row) if text.strip()):
        if columns[index].startswith("."):
            cells[columns[index][1:]] = SpreadsheetCell(text, f"{place}: {columns[index][1:]}", marks)
        elif columns[index]:
            own[columns[index]] = text.strip()
        elif index or not text.strip().isdigit():  # A data frame is saved with its row numbers in front.
            raise BadInput(f"{place}: cell {index + 1} has no heading (give it one, or empty the column)")
    if "tool" not in own:
        raise BadInput(f"{place}: this row names no tool (fill it in, or remove the row)")
    return own, _parse_args_cell(own.get("args", "{}"), place) | cells


def _parse_args_cell(text: str, place: str) -> JsonObject:
    try:
        arguments = jsonvalue.decode(text.encode())
    except BadJson as error:
        curly = " (it has curly quotation marks)" if re.search("[\u201c\u201d]", text) else ""
        raise BadInput(f'{place}: the "args" cell is not valid JSON: {error}{curly}') from None
    if not isinstance(arguments, dict):
        raise BadInput(f'{place}: the "args" cell must hold an object, as in {{"id": 7}}')
    return arguments
