"""Finds, for each write of the reference, the run's write that stands for it."""

import fnmatch
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from gateway.protocol.jsonvalue import Json, Number
from gateway.tools.reliability.writes import Act
from gateway.tools.reliability.cells import Cell, folded
from gateway.tools.reliability.differences import Held, Match, hold

_TRIED = 20
"""About how many of the run's writes are tried, in one round, for a write that has no equal."""

Ignored = Callable[[Act], Sequence[str]]
"""The patterns of the arguments that do not count, for one of the run's writes."""


@dataclass(frozen=True, slots=True)
class Pair:
    expected: Act
    got: Act
    values: list[Held]

    def count(self, match: Match) -> int:
        return sum(value.match is match for value in self.values)

    @property
    def same_step(self) -> bool:
        return self.expected.step is not None and self.expected.step == self.got.step


def pairs(expected: Sequence[Act], got: Sequence[Act], ignored: Ignored) -> list[Pair]:
    """Pairs equal writes first, then the closest. Writes with nothing in common stay unpaired. Raises BadInput."""
    tools: dict[str, tuple[list[Act], list[Act]]] = {}
    for side, writes in enumerate((expected, got)):
        for write in writes:
            tools.setdefault(folded(write.tool), ([], []))[side].append(write)
    found = {pair.expected: pair for sides in tools.values() for pair in _of_tool(*sides, ignored)}
    return [found[write] for write in expected if write in found]


def _of_tool(expected: list[Act], got: list[Act], ignored: Ignored) -> Iterator[Pair]:
    taken: set[Act] = set()
    by_values: dict[frozenset[str], list[Act]] = {}
    for write in got:
        by_values.setdefault(frozenset(_words(write.arguments)), []).append(write)
    for write in expected:
        same = by_values.get(frozenset(_words(write.arguments)), [])
        tried = (_pair(write, other, ignored) for other in sorted(same, key=lambda other: (other.in_doubt, other.step != write.step)))
        if pair := next((candidate for candidate in tried if candidate and candidate.count(Match.EQUAL) == len(candidate.values)), None):
            same.remove(pair.got)
            taken |= {write, pair.got}
            yield pair
    alone = len(expected) == len(got) == 1

    def left(writes: list[Act]) -> list[Act]:
        return [write for write in writes if write not in taken]

    # Each round tries only some pairs, so writes that are much alike may take several.
    while closest := list(_closest(left(expected), left(got), ignored, alone=alone)):
        taken |= {write for pair in closest for write in (pair.expected, pair.got)}
        yield from closest


def _candidates(expected: list[Act], got: list[Act]) -> Iterator[tuple[Act, Act]]:
    """Pairs each write with those that share its rarest values. Trying every pair is too slow for a long run."""

    def index_keys(write: Act) -> set[str]:
        return {"", f"step {write.step}", *(f"value {word}" for word in _words(write.arguments))}

    by_key: dict[str, list[Act]] = {}
    for write in got:
        for key in index_keys(write):
            by_key.setdefault(key, []).append(write)
    for index, write in enumerate(expected):
        others: dict[Act, None] = {}
        for key in sorted(index_keys(write) & by_key.keys(), key=lambda key: (len(by_key[key]), key)):
            start = max(0, min(index * len(by_key[key]) // len(expected) - _TRIED // 2, len(by_key[key]) - _TRIED))
            others |= dict.fromkeys(by_key[key][start : start + _TRIED] if len(others) < _TRIED else ())
        yield from ((write, other) for other in others)


def _closest(expected: list[Act], got: list[Act], ignored: Ignored, *, alone: bool) -> Iterator[Pair]:
    near = (_pair(*candidate, ignored) for candidate in _candidates(expected, got))
    close = [pair for pair in near if pair and (alone or pair.same_step or pair.count(Match.EQUAL) or _may_be_equal(pair))]
    # A value that few writes have, such as a path, says more about which is which than one that all have.
    shared = Counter(value.path for pair in close for value in pair.values if value.match is Match.EQUAL)

    def distance(pair: Pair) -> tuple[bool, int, float]:
        rarity = sum(1 / shared[value.path] for value in pair.values if value.match is Match.EQUAL)
        return not pair.same_step, pair.count(Match.DIFFERENT), -rarity

    taken: set[Act] = set()
    # While some may be equal, the rest wait a round: their own equals may not have been tried yet.
    for pair in sorted([pair for pair in close if _may_be_equal(pair)] or close, key=distance):
        if taken.isdisjoint((pair.expected, pair.got)):
            taken |= {pair.expected, pair.got}
            yield pair


def _may_be_equal(pair: Pair) -> bool:
    return not pair.count(Match.DIFFERENT)


def _pair(expected: Act, got: Act, ignored: Ignored) -> Pair | None:
    spell = folded if expected.typed else str
    if spell(expected.tool) != spell(got.tool) or (
        expected.upstream and got.upstream and spell(expected.upstream) != spell(got.upstream)
    ):
        return None
    if expected.content and expected.content == got.content:
        # The digest was made before anything was masked.
        return Pair(expected, got, [])
    if expected.arguments is None or got.arguments is None:
        return Pair(expected, got, [Held((), Match.UNKNOWN, why="the arguments were pruned, or are too large")])
    patterns = ignored(got)
    return Pair(expected, got, [value for value in hold(expected.arguments, got.arguments) if _counts(value.path, patterns)])


def _counts(path: tuple[str, ...], patterns: Sequence[str]) -> bool:
    places = (folded(".".join(path[: depth + 1])) for depth in range(len(path)))
    return not (patterns and any(fnmatch.fnmatchcase(place, folded(pattern)) for place in places for pattern in patterns))


def _words(arguments: Json) -> Iterator[str]:
    """The arguments' values, roughly normalised.

    Equal writes nearly always have the same, so they serve as an index.
    """
    pending = [arguments]
    while pending:
        value = pending.pop()
        if isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value
        elif value not in ("", None):
            text = value.bare if isinstance(value, Cell) else str(value)
            yield Number(text.replace(",", ".")).canonical().casefold()
