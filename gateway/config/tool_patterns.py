"""Reasons about the tool names that a policy's patterns match."""

import fnmatch
import functools
import re
import string

_TOKEN = re.compile(r"\[!?+\]?+[^\]]*\]|.", re.DOTALL)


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
    return fnmatch.fnmatchcase("".join(token[0] for token in _TOKEN.findall(narrow)), wide)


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
        if i < len(left) and j < len(right) and not (open_left and open_right):
            shared = (c for c in letters if fnmatch.fnmatchcase(c, left[i]) and fnmatch.fnmatchcase(c, right[j]))
            if letter := next(shared, None):
                moves.append((letter, i + (not open_left), j + (not open_right)))
        return next((head + tail for head, *to in moves if (tail := rest(*to)) is not None), None)

    return rest(0, 0)
