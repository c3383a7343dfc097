"""Writes the condition under which an unchanged read proves that a write had no effect.

A few successes can show that a read changes. They cannot show that it always will: a full page hides a new record, and
a second refund leaves a status of `refunded` as it was.
"""

import re
from collections.abc import Iterator, Sequence

from gateway.config.fields import ArgumentPath
from gateway.features.probes.hiding_rules import HAS_MORE, lists_in
from gateway.features.probes.observation_store import Sample
from gateway.features.probes.state_rules import STATUS_FIELD, Change, changes_between, is_ignored
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import Json, JsonObject, as_object

_SMALLEST_USUAL_PAGE = 10
_PAGE_SIZE = re.compile(r"limit|(per_?page|page_?size|max_?(results|items|count))|first|top|count", re.IGNORECASE)
_PAGING = re.compile(r"page(_?(number|token))?|offset|skip|cursor|starting_?after|next_?\w*", re.IGNORECASE)
_STATED_LIMIT = re.compile(r"\b(?:up to|at most|first|oldest|top|max(?:imum)?(?: of)?) (\d{1,6})\b", re.IGNORECASE)
_NEWEST_FIRST = re.compile(r"\b(newest|latest|most recent)\b[^.]{0,30}\bfirst\b|\bmost recent\b", re.IGNORECASE)
_STATUS = re.compile(r"[A-Za-z_() -]{1,40}")
PLAIN_FIELD = re.compile(r"(?!(in|true|false|null)\Z)[A-Za-z_]+[0-9]?")
_MOST_TESTS = 12


def absence_condition(
    samples: Sequence[Sample], read: JsonObject, ignore: Sequence[ArgumentPath], sensitive: Sequence[ArgumentPath]
) -> str | None:
    """CEL for `verify.absent`, or None if no condition is needed. `read` is the probe's tool as its server lists it."""
    conditions = [*_page_has_room(samples, read), *_not_yet_as_asked(samples, ignore, sensitive)]
    return " && ".join(f"({text})" if len(conditions) > 1 else text for text in conditions) or None


def _page_has_room(samples: Sequence[Sample], read: JsonObject) -> Iterator[str]:
    state, description = samples[0].after, str(read.get("description"))
    arguments = as_object(as_object(read.get("inputSchema")).get("properties"))
    lists = dict(_lists(state))
    if not lists:
        return
    path = max(lists, key=lambda path: (_grew(samples[0], path), len(lists[path])))
    shows_newest = _NEWEST_FIRST.search(description) or any(_grew_at_the_front(sample, path) for sample in samples)
    if shows_newest and all(_grew(sample, path) for sample in samples):
        # With no condition, the probe would distrust a page that looks full.
        yield "true"
        return
    if flag := next((name for name in as_object(state) if HAS_MORE.fullmatch(name)), None):
        yield f"!has(state.{flag}) || state.{flag} in [false, null, '']"
        return
    sizes = [as_object(schema).get("default") for name, schema in arguments.items() if _PAGE_SIZE.fullmatch(name)]
    known = [size for size in sizes if type(size) is int and size > 0] + [*map(int, _STATED_LIMIT.findall(description))]
    if known or sizes or any(map(_PAGING.fullmatch, arguments)):
        longest = max(len(dict(_lists(sample.after)).get(path, ())) for sample in samples)
        yield f"size({_spelled('state', path)}) < {min(known, default=max(longest, _SMALLEST_USUAL_PAGE))}"


def _lists(value: Json) -> Iterator[tuple[ArgumentPath, list[Json]]]:
    return ((path, rows) for path, rows in lists_in(value) if all(map(PLAIN_FIELD.fullmatch, path)))


def _both(sample: Sample, path: ArgumentPath) -> tuple[list[Json], list[Json]]:
    return dict(_lists(sample.before)).get(path, []), dict(_lists(sample.after)).get(path, [])


def _grew(sample: Sample, path: ArgumentPath) -> bool:
    """Whether the list gained a record. On a full page that pushes another out."""
    before, after = _both(sample, path)
    return len(after) > len(before) or _grew_at_the_front(sample, path)


def _grew_at_the_front(sample: Sample, path: ArgumentPath) -> bool:
    """One such success may be chance, in a list that is sorted by name, unless the list is longer than a few."""
    before, after = _both(sample, path)
    return (
        len(before) >= _SMALLEST_USUAL_PAGE and len(after) > 1 and jsonvalue.same(after[1:], before[: len(after) - 1])
    )


def _not_yet_as_asked(
    samples: Sequence[Sample], ignore: Sequence[ArgumentPath], sensitive: Sequence[ArgumentPath]
) -> Iterator[str]:
    """For a write that only sets fields: one of them does not hold the value that the write gives it."""
    targets: list[dict[ArgumentPath, str]] = []
    for sample in samples:
        changes = changes_between(sample.before, sample.after, ignore)
        given = dict(_scalars(sample.arguments))
        if any(_adds_up(change, given) for change in changes):
            return
        named = ((change.path, _target(change, given)) for change in changes if _is_field_of(sample.after, change.path))
        found = {path: value for path, value in named if value}
        found |= _other_fields_set(sample, found)
        targets.append({path: value for path, value in found.items() if not is_ignored(path, sensitive)})
    always = [(path, value) for path, value in targets[0].items() if all(it.get(path) == value for it in targets)]
    if always:
        yield " || ".join(_differs(path, value, samples) for path, value in always[:_MOST_TESTS])


def _other_fields_set(sample: Sample, changed: dict[ArgumentPath, str]) -> dict[ArgumentPath, str]:
    """A new address may keep its city. The next one may change nothing else."""
    records = {path[:-1] for path, value in changed.items() if value.endswith(f".{path[-1]}")}
    state = dict(_scalars(as_object(sample.after)))
    return {
        field: _spelled("args", path)
        for path, value in _scalars(sample.arguments)
        for field in ((*record, path[-1]) for record in records)
        if not path[-1].lower().endswith("id") and jsonvalue.same(state.get(field), value)
    }


def _adds_up(change: Change, given: dict[ArgumentPath, Json]) -> bool:
    """Whether the change is of a kind that another such write would make again, as a total or a longer list is."""
    if change.growth is None:
        return change.before is None and isinstance(change.after, dict) and not PLAIN_FIELD.fullmatch(change.path[-1])
    if isinstance(change.after, list):
        return not change.before
    return jsonvalue.same(change.before, 0) or not any(jsonvalue.same(change.after, value) for value in given.values())


def _target(change: Change, given: dict[ArgumentPath, Json]) -> str | None:
    """CEL for the value that the write gave the field. Only a flag or a status is copied from the server's data."""
    sources = [path for path, value in given.items() if jsonvalue.same(value, change.after)]
    if sources:
        return _spelled("args", min(sources, key=lambda path: path[-1] != change.path[-1]))
    if isinstance(change.after, bool):
        return str(change.after).lower()
    is_status = STATUS_FIELD.fullmatch(change.path[-1]) and isinstance(change.after, str)
    return f"'{change.after}'" if is_status and _STATUS.fullmatch(change.after) else None


def _differs(path: ArgumentPath, value: str, samples: Sequence[Sample]) -> str:
    missing = (path[:depth] for depth in range(1, len(path) + 1))
    tests = [f"!has({_spelled('state', it)})" for it in missing if not all(_is_field_of(s.before, it) for s in samples)]
    return " || ".join([*tests, f"{_spelled('state', path)} != {value}"])


def _scalars(value: JsonObject, path: ArgumentPath = ()) -> Iterator[tuple[ArgumentPath, Json]]:
    for name, item in value.items():
        if PLAIN_FIELD.fullmatch(name) and isinstance(item, dict):
            yield from _scalars(item, (*path, name))
        elif PLAIN_FIELD.fullmatch(name) and item is not None and not isinstance(item, list):
            yield (*path, name), item


def _is_field_of(state: Json, path: ArgumentPath) -> bool:
    """False for a field inside a list, and for one whose name is not a plain word."""
    for name in path:
        if not (PLAIN_FIELD.fullmatch(name) and name in as_object(state)):
            return False
        state = state[name]
    return True


def _spelled(root: str, path: ArgumentPath) -> str:
    return ".".join((root, *path))
