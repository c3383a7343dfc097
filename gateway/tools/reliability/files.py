"""Tells what a file holds, and reads it as trials or as one side of a comparison."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from gateway.protocol.jsonvalue import JsonObject
from gateway.tools.authoring.files import BadInput, read_records, read_text
from gateway.tools.reliability import lists, spreadsheets
from gateway.tools.reliability.writes import Side, side_of
from gateway.tools.reliability.episodes import trial_in
from gateway.tools.reliability.records import BadRecord, Record, record_from
from gateway.tools.reliability.trials import Trial, trial_of

_Placed = tuple[str, JsonObject]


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
                trial = trial_in(line)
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
        return spreadsheets.side_in(text, str(path), decimal)
    lines = _objects(path)
    if not any(line.get("type") == "run" for _, line in lines):
        return lists.side_in(str(path), lines)
    if len(records := list(_records(lines))) > 1:
        raise BadInput(f"{path}: it holds {len(records)} runs (export each side of a comparison to its own file)")
    try:
        return side_of(records[0])
    except BadRecord as error:
        raise BadInput(f"{path}: {error}") from None


def _objects(path: Path) -> list[_Placed]:
    lines = list(read_records(path))
    for place in (place for place, line in lines if not isinstance(line, dict)):
        raise BadInput(f"{place}: expected a JSON object")
    return lines


def _records(lines: Iterable[_Placed]) -> Iterator[Record]:
    runs: list[list[_Placed]] = []
    for line in lines:
        if line[1].get("type") == "run" or not runs:
            runs.append([])
        runs[-1].append(line)
    for run in runs:
        try:
            yield record_from(line for _, line in run)
        except BadRecord as error:
            raise BadInput(f"{run[error.line][0]}: {error}") from None
