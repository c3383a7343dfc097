"""The two sides of a comparison, and which write of the run stands for each write of the reference."""

import fnmatch
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import msgspec

from gateway.core.operation import State
from gateway.protocol.jsonvalue import Json, JsonObject, Number
from gateway.tools.reliability.arguments import ComparedValue, Equality, SpreadsheetCell, compare_arguments, loose_name
from gateway.tools.reliability.records import BadRecord, ParsedRecord

_DONE = (State.SUCCEEDED, State.SHADOWED, State.RELEASED)
_IN_DOUBT = (State.UNKNOWN, State.SENT, State.AWAITING_INPUT)
_OPEN = (State.HELD, State.ERRORED)
_MOST_CANDIDATES = 20
"""About how many of the run's writes are tried, in one round, for a write that has no equal."""


@dataclass(frozen=True, slots=True, eq=False)
class ComparedWrite:
    place: str
    """An operation's id, or a file and line."""
    tool: str
    arguments: JsonObject | None
    """None if the ledger no longer has the arguments."""
    upstream: str | None = None
    step: str | None = None
    content: str | None = None
    in_doubt: bool = False
    typed: bool = False
    """A person typed the write into a spreadsheet, so names are compared loosely."""


@dataclass(frozen=True, slots=True)
class Side:
    name: str
    writes: list[ComparedWrite]
    after: dict[str, list[str]] = field(default_factory=dict)
    """For a step, the steps that must come before it."""
    record: ParsedRecord | None = None
    open: list[ComparedWrite] = field(default_factory=list)
    """Writes that count as not made, though an approval may yet send them, or an error may hide their effect."""


def side_of(record: ParsedRecord) -> Side:
    """The writes of a run, for comparison. Raises BadRecord if the record was exported without contents."""
    steps = {operation: step.id for step in record.steps if step.planned for operation in step.operations}
    done, still_open = [], []
    for write in record.writes:
        if write.arguments is msgspec.UNSET:
            raise BadRecord(f"the record of {record.head.run} has no arguments (export it with --contents)")
        if write.state in (*_DONE, *_IN_DOUBT) and write.id not in record.undone:
            step = steps.get(write.id, write.step)
            doubt = write.state in _IN_DOUBT
            done.append(
                ComparedWrite(write.id, write.tool, write.arguments, write.upstream, step, write.content, doubt)
            )
        elif write.state in _OPEN:
            still_open.append(
                ComparedWrite(
                    write.id,
                    write.tool,
                    write.arguments,
                    write.upstream,
                    steps.get(write.id, write.step),
                    in_doubt=True,
                )
            )
    return Side(record.head.run, done, {step.id: step.after for step in record.steps if step.after}, record, still_open)


Ignored = Callable[[ComparedWrite], Sequence[str]]
"""The patterns of the arguments that do not count, for one of the run's writes."""


@dataclass(frozen=True, slots=True)
class Pair:
    expected: ComparedWrite
    got: ComparedWrite
    values: list[ComparedValue]

    def count(self, match: Equality) -> int:
        return sum(value.match is match for value in self.values)

    @property
    def same_step(self) -> bool:
        return self.expected.step is not None and self.expected.step == self.got.step


def pair_writes(expected: Sequence[ComparedWrite], got: Sequence[ComparedWrite], ignored: Ignored) -> list[Pair]:
    """Pairs equal writes first, then the closest. Writes with nothing in common stay unpaired. Raises BadInput."""
    tools: dict[str, tuple[list[ComparedWrite], list[ComparedWrite]]] = {}
    for side, writes in enumerate((expected, got)):
        for write in writes:
            tools.setdefault(loose_name(write.tool), ([], []))[side].append(write)
    found = {pair.expected: pair for sides in tools.values() for pair in _pair_within_tool(*sides, ignored)}
    return [found[write] for write in expected if write in found]


def _pair_within_tool(expected: list[ComparedWrite], got: list[ComparedWrite], ignored: Ignored) -> Iterator[Pair]:
    taken: set[ComparedWrite] = set()
    by_values: dict[frozenset[str], list[ComparedWrite]] = {}
    for write in got:
        by_values.setdefault(frozenset(_rough_values(write.arguments)), []).append(write)
    for write in expected:
        same = by_values.get(frozenset(_rough_values(write.arguments)), [])
        likeliest_first = sorted(same, key=lambda other: (other.in_doubt, other.step != write.step))
        tried = (_pair(write, other, ignored) for other in likeliest_first)
        if pair := next(
            (
                candidate
                for candidate in tried
                if candidate and candidate.count(Equality.EQUAL) == len(candidate.values)
            ),
            None,
        ):
            same.remove(pair.got)
            taken |= {write, pair.got}
            yield pair
    alone = len(expected) == len(got) == 1

    def left(writes: list[ComparedWrite]) -> list[ComparedWrite]:
        return [write for write in writes if write not in taken]

    # Each round tries only some pairs, so writes that are much alike may take several.
    while closest := list(_closest(left(expected), left(got), ignored, alone=alone)):
        taken |= {write for pair in closest for write in (pair.expected, pair.got)}
        yield from closest


def _candidates(
    expected: list[ComparedWrite], got: list[ComparedWrite]
) -> Iterator[tuple[ComparedWrite, ComparedWrite]]:
    """Pairs each write with those that share its rarest values. Trying every pair is too slow for a long run."""

    def index_keys(write: ComparedWrite) -> set[str]:
        return {"", f"step {write.step}", *(f"value {word}" for word in _rough_values(write.arguments))}

    by_key: dict[str, list[ComparedWrite]] = {}
    for write in got:
        for key in index_keys(write):
            by_key.setdefault(key, []).append(write)
    for index, write in enumerate(expected):
        others: dict[ComparedWrite, None] = {}
        for key in sorted(index_keys(write) & by_key.keys(), key=lambda key: (len(by_key[key]), key)):
            sharing = by_key[key]
            same_position = index * len(sharing) // len(expected)
            start = max(0, min(same_position - _MOST_CANDIDATES // 2, len(sharing) - _MOST_CANDIDATES))
            others |= dict.fromkeys(sharing[start : start + _MOST_CANDIDATES] if len(others) < _MOST_CANDIDATES else ())
        yield from ((write, other) for other in others)


def _closest(
    expected: list[ComparedWrite], got: list[ComparedWrite], ignored: Ignored, *, alone: bool
) -> Iterator[Pair]:
    near = (_pair(*candidate, ignored) for candidate in _candidates(expected, got))
    close = [
        pair for pair in near if pair and (alone or pair.same_step or pair.count(Equality.EQUAL) or _may_be_equal(pair))
    ]
    # A value that few writes have, such as a path, says more about which is which than one that all have.
    shared = Counter(value.path for pair in close for value in pair.values if value.match is Equality.EQUAL)

    def distance(pair: Pair) -> tuple[bool, int, float]:
        rarity = sum(1 / shared[value.path] for value in pair.values if value.match is Equality.EQUAL)
        return not pair.same_step, pair.count(Equality.DIFFERENT), -rarity

    taken: set[ComparedWrite] = set()
    # While some may be equal, the rest wait a round: their own equals may not have been tried yet.
    for pair in sorted([pair for pair in close if _may_be_equal(pair)] or close, key=distance):
        if taken.isdisjoint((pair.expected, pair.got)):
            taken |= {pair.expected, pair.got}
            yield pair


def _may_be_equal(pair: Pair) -> bool:
    return not pair.count(Equality.DIFFERENT)


def _pair(expected: ComparedWrite, got: ComparedWrite, ignored: Ignored) -> Pair | None:
    spell = loose_name if expected.typed else str
    if spell(expected.tool) != spell(got.tool) or (
        expected.upstream and got.upstream and spell(expected.upstream) != spell(got.upstream)
    ):
        return None
    if expected.content and expected.content == got.content:
        # The digest was made before anything was masked.
        return Pair(expected, got, [])
    if expected.arguments is None or got.arguments is None:
        why = "the arguments were pruned, or are too large"
        return Pair(expected, got, [ComparedValue((), Equality.UNKNOWN, why=why)])
    patterns = ignored(got)
    return Pair(
        expected,
        got,
        [value for value in compare_arguments(expected.arguments, got.arguments) if _is_compared(value.path, patterns)],
    )


def _is_compared(path: tuple[str, ...], patterns: Sequence[str]) -> bool:
    places = (loose_name(".".join(path[: depth + 1])) for depth in range(len(path)))
    return not (patterns and any(fnmatch.fnmatchcase(place, loose_name(name)) for place in places for name in patterns))


def _rough_values(arguments: Json) -> Iterator[str]:
    """The arguments' values, roughly normalised.

    Equal writes nearly always have the same, so they serve as an index.
    """
    pending = [arguments]
    while pending:
        value = pending.pop()
        if isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value
        elif value not in ("", None):
            text = value.bare if isinstance(value, SpreadsheetCell) else str(value)
            yield Number(text.replace(",", ".")).canonical().casefold()
