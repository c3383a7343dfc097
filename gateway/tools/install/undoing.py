"""Gives back the exact text of an edit, without a copy of the secrets in it.

An undo says how to make the old lines out of pieces of the new ones. Since every secret is still in the new lines, all
that it spells out is punctuation and the names of fields.
"""

import bisect
import hashlib
import itertools
from collections.abc import Iterator

import msgspec

_SHORTEST_PIECE = 4


class ReversePatch(msgspec.Struct, frozen=True):
    lines: int
    digest: str
    """Of the new lines, by which they are found again when other lines have come or gone."""
    pieces: list[str | tuple[int, int]]
    """Text, or the start and the length of a piece of the new lines."""


def reverse_patch(old: str, new: str) -> ReversePatch:
    old_lines, new_lines = old.splitlines(keepends=True), new.splitlines(keepends=True)
    start = _shared(old_lines, new_lines)
    end = _shared(old_lines[start:][::-1], new_lines[start:][::-1])
    before, after = old_lines[start : len(old_lines) - end], new_lines[start : len(new_lines) - end]
    return ReversePatch(len(after), _digest(after), list(_pieces("".join(before), "".join(after))))


def undone(text: str, undo: ReversePatch) -> Iterator[str]:
    """The text with the edit undone, for each place that has its lines. Two entries may have been edited alike."""
    lines = text.splitlines(keepends=True)
    for start in range(len(lines) - undo.lines + 1):
        if _digest(found := lines[start : start + undo.lines]) == undo.digest:
            new = "".join(found)
            old = (piece if isinstance(piece, str) else new[piece[0] : sum(piece)] for piece in undo.pieces)
            yield "".join([*lines[:start], *old, *lines[start + undo.lines :]])


def _shared(one: list[str], other: list[str]) -> int:
    return len(list(itertools.takewhile(bool, map(str.__eq__, one, other))))


def _digest(lines: list[str]) -> str:
    return hashlib.sha256("".join(lines).encode()).hexdigest()


def _pieces(old: str, new: str) -> Iterator[str | tuple[int, int]]:
    spelled = ""
    while old:
        length = _longest_start(old, new)
        if length < _SHORTEST_PIECE:
            spelled, old = spelled + old[0], old[1:]
            continue
        yield from (spelled, (new.index(old[:length]), length))
        spelled, old = "", old[length:]
    yield spelled


def _longest_start(old: str, new: str) -> int:
    """How much of the start of `old` is found somewhere in `new`."""
    return bisect.bisect_left(range(1, len(old) + 1), True, key=lambda length: old[:length] not in new)
