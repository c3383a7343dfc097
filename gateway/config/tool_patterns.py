"""Reasons about the tool names that a policy's patterns match."""

import fnmatch
import functools
import itertools
import re
import string
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping

_TOKEN = re.compile(r"\[!?+\]?+[^\]]*\]|.", re.DOTALL)
_WILDCARD = re.compile(r"\[!?+\]?+[^\]]*\]|[*?]")


def is_pattern(name: str) -> bool:
    return any(mark in name for mark in "*?[")


def literal(tool: str) -> str:
    """The key of a rule for this tool and no other."""
    return re.sub(r"[*?[]", r"[\g<0>]", tool)


def matches(name: str, tool: str) -> bool:
    return name == tool or fnmatch.fnmatchcase(tool, name)


def covers(wide: str, narrow: str) -> bool:
    """True only if `wide` is sure to match all that `narrow` does."""
    if wide == narrow or not is_pattern(narrow):
        return matches(wide, narrow)
    if "?" in wide or "[" in wide:
        return False
    # Only a star of `wide` can match the marks that are left, and it would match whatever they stand for.
    return fnmatch.fnmatchcase(_with_one_mark_each(narrow), wide)


def _with_one_mark_each(pattern: str) -> str:
    return "".join(token[0] for token in _TOKEN.findall(pattern))


def common_name(first: str, second: str) -> str | None:
    """A name that both match, if there is one."""
    left, right = _TOKEN.findall(first), _TOKEN.findall(second)
    letters = string.ascii_letters + string.digits + "_" + first + second

    @functools.cache
    def rest(i: int, j: int) -> str | None:
        if i == len(left) and j == len(right):
            return ""
        open_left, open_right = left[i : i + 1] == ["*"], right[j : j + 1] == ["*"]
        moves = [("", i + 1, j)] * open_left + [("", i, j + 1)] * open_right
        takes_a_letter = i < len(left) and j < len(right) and not (open_left and open_right)
        if takes_a_letter and (letter := _shared_letter(left[i], right[j], letters)):
            moves.append((letter, i + (not open_left), j + (not open_right)))
        return next((head + tail for head, *to in moves if (tail := rest(*to)) is not None), None)

    return rest(0, 0)


def _is_letter(token: str) -> bool:
    return len(token) == 1 and token not in "*?"


def _shared_letter(left: str, right: str, letters: str) -> str | None:
    if _is_letter(left) and _is_letter(right):
        return left if left == right else None
    tried = left if _is_letter(left) else right if _is_letter(right) else letters
    return next((c for c in tried if fnmatch.fnmatchcase(c, left) and fnmatch.fnmatchcase(c, right)), None)


class PatternIndex:
    """Finds the patterns that fit a name without trying them all. Each is filed under its rarest piece of text."""

    def __init__(self, names: Iterable[str]) -> None:
        pieces = {name: _WILDCARD.split(name) for name in names if is_pattern(name)}
        uses = Counter(piece for own in pieces.values() for piece in own)
        self._by_piece: dict[str, list[tuple[int, str]]] = {}
        for position, (pattern, own) in enumerate(pieces.items()):
            rarest = min(filter(None, own), key=lambda piece: (uses[piece], -len(piece)), default="")
            self._by_piece.setdefault(rarest, []).append((position, pattern))
        self._lengths = set(map(len, self._by_piece))

    def matching(self, tool: str) -> list[str]:
        """In the order in which they were given."""
        return [pattern for pattern in self._with_a_piece_in(tool) if fnmatch.fnmatchcase(tool, pattern)]

    def covering(self, name: str) -> list[str]:
        """Those that are sure to match all that this name or pattern does, in the order in which they were given."""
        found = self._with_a_piece_in(name, _with_one_mark_each(name))
        return [pattern for pattern in found if covers(pattern, name)]

    def _with_a_piece_in(self, *texts: str) -> list[str]:
        pieces = {text[at : at + n] for text in texts for n in self._lengths for at in range(len(text) - n + 1)}
        return [pattern for _, pattern in sorted(it for piece in pieces for it in self._by_piece.get(piece, ()))]


def possible_overlaps(kinds: Mapping[str, Hashable]) -> Iterator[tuple[str, Iterator[str]]]:
    """Gives each pattern with the earlier ones that are of another kind, and may match one of its names.

    Two patterns share no name if they fix different letters at the same place. Sets of patterns are the bits of an int.
    """
    patterns = list(kinds)
    of_kind, with_place, with_letter = (defaultdict[Hashable, int](int) for _ in range(3))
    for position, (pattern, kind) in enumerate(kinds.items()):
        own = 1 << position
        rivals = (own - 1) & ~of_kind[kind]
        of_kind[kind] |= own
        for place, letter in _fixed_letters(pattern):
            rivals &= ~with_place[place] | with_letter[place, letter]
            with_place[place] |= own
            with_letter[place, letter] |= own
        yield pattern, (patterns[bit] for bit in _bits(rivals))


def _fixed_letters(pattern: str) -> Iterator[tuple[int, str]]:
    """The letters before the first star and after the last, each with its index in any name that matches."""
    tokens = _TOKEN.findall(pattern)
    for places in (range(len(tokens)), range(-1, -len(tokens) - 1, -1)):
        fixed = itertools.takewhile(lambda place: tokens[place] != "*", places)
        yield from ((place, tokens[place]) for place in fixed if _is_letter(tokens[place]))


def _bits(number: int) -> Iterator[int]:
    while number:
        yield (number & -number).bit_length() - 1
        number &= number - 1
