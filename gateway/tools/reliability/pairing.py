"""Finds, for each write of the reference, the run's write that stands for it."""

import fnmatch
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from gateway.protocol.jsonvalue import Json, Number
from gateway.tools.reliability.acts import Act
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
        return sum(it.match is match for it in self.values)

    @property
    def same_step(self) -> bool:
        return self.expected.step is not None and self.expected.step == self.got.step


def pairs(expected: Sequence[Act], got: Sequence[Act], ignored: Ignored) -> list[Pair]:
    """Equal writes first, then the closest. Writes with nothing in common stay apart. Raises BadInput."""
    tools: dict[str, tuple[list[Act], list[Act]]] = {}
    for side, acts in enumerate((expected, got)):
        for act in acts:
            tools.setdefault(folded(act.tool), ([], []))[side].append(act)
    found = {it.expected: it for sides in tools.values() for it in _of_tool(*sides, ignored)}
    return [found[act] for act in expected if act in found]


def _of_tool(expected: list[Act], got: list[Act], ignored: Ignored) -> Iterator[Pair]:
    taken: set[Act] = set()
    alike: dict[frozenset[str], list[Act]] = {}
    for act in got:
        alike.setdefault(frozenset(_words(act.arguments)), []).append(act)
    for act in expected:
        same = alike.get(frozenset(_words(act.arguments)), [])
        tried = (_pair(act, it, ignored) for it in sorted(same, key=lambda it: (it.in_doubt, it.step != act.step)))
        if pair := next((it for it in tried if it and it.count(Match.EQUAL) == len(it.values)), None):
            same.remove(pair.got)
            taken |= {act, pair.got}
            yield pair
    alone = len(expected) == len(got) == 1

    def left(acts: list[Act]) -> list[Act]:
        return [it for it in acts if it not in taken]

    # Each round tries only some pairs, so writes that are much alike may take several.
    while closest := list(_closest(left(expected), left(got), ignored, alone=alone)):
        taken |= {act for it in closest for act in (it.expected, it.got)}
        yield from closest


def _candidates(expected: list[Act], got: list[Act]) -> Iterator[tuple[Act, Act]]:
    """For each write, those that share its rarest values, since trying every pair is too slow for a long run."""

    def marks(act: Act) -> set[str]:
        return {"", f"step {act.step}", *(f"value {it}" for it in _words(act.arguments))}

    having: dict[str, list[Act]] = {}
    for act in got:
        for mark in marks(act):
            having.setdefault(mark, []).append(act)
    for index, act in enumerate(expected):
        others: dict[Act, None] = {}
        for mark in sorted(marks(act) & having.keys(), key=lambda mark: (len(having[mark]), mark)):
            start = max(0, min(index * len(having[mark]) // len(expected) - _TRIED // 2, len(having[mark]) - _TRIED))
            others |= dict.fromkeys(having[mark][start : start + _TRIED] if len(others) < _TRIED else ())
        yield from ((act, other) for other in others)


def _closest(expected: list[Act], got: list[Act], ignored: Ignored, *, alone: bool) -> Iterator[Pair]:
    near = (_pair(*it, ignored) for it in _candidates(expected, got))
    close = [it for it in near if it and (alone or it.same_step or it.count(Match.EQUAL) or _may_be_equal(it))]
    # A value that few writes have, such as a path, says more about which is which than one that all have.
    shared = Counter(value.path for it in close for value in it.values if value.match is Match.EQUAL)

    def distance(pair: Pair) -> tuple[bool, int, float]:
        rarity = sum(1 / shared[it.path] for it in pair.values if it.match is Match.EQUAL)
        return not pair.same_step, pair.count(Match.DIFFERENT), -rarity

    taken: set[Act] = set()
    # While some may be equal, the rest wait a round: their own equals may not have been tried yet.
    for pair in sorted([it for it in close if _may_be_equal(it)] or close, key=distance):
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
    return Pair(expected, got, [it for it in hold(expected.arguments, got.arguments) if _counts(it.path, patterns)])


def _counts(path: tuple[str, ...], patterns: Sequence[str]) -> bool:
    places = (folded(".".join(path[: depth + 1])) for depth in range(len(path)))
    return not (patterns and any(fnmatch.fnmatchcase(place, folded(it)) for place in places for it in patterns))


def _words(arguments: Json) -> Iterator[str]:
    """The values alone, roughly. Equal writes nearly always have the same, which spares trying every pair."""
    pending = [arguments]
    while pending:
        value = pending.pop()
        if isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value
        elif value not in ("", None):
            text = value.bare if isinstance(value, Cell) else str(value)
            yield Number(text.replace(",", ".")).canonical().casefold()
