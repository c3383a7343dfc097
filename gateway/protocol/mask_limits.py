"""Leaves out of what is to be masked the parts that are too large to go through while other callers wait."""

import re
from collections.abc import Iterable

from gateway.protocol import jsonvalue, large
from gateway.protocol.jsonvalue import Json
from gateway.protocol.large import LargeObject

LEFT_OUT = "[too large to mask, and so not shown]"

_MOST_MEMBERS = 50
_MOST_LEVELS = 3
_ESCAPED_LETTER = re.compile(rb"\\u00[2-7]")


def within_limits(value: Json, left_out: list[Json], levels: int = _MOST_LEVELS) -> Json:
    """The value with LEFT_OUT in place of its large parts, which are appended to `left_out`."""
    if not jsonvalue.is_heavy(value):
        return value.decoded() if isinstance(value, large.LargeScalar) else value
    if levels and isinstance(value, dict) and len(value) <= _MOST_MEMBERS:
        member = value.undecoded if isinstance(value, LargeObject) else value.get
        lighter = {name: within_limits(member(name), left_out, levels - 1) for name in value}
        if not jsonvalue.is_heavy(lighter):
            return lighter
    left_out.append(value)
    return LEFT_OUT


def may_hold(values: list[Json], names: Iterable[str]) -> bool:
    """Whether a field of one of these casefolded names could be anywhere in the values."""
    wanted = [name.encode() for name in names if name != "*"]
    if values and not all(re.fullmatch(rb"[\w -]+", name) for name in wanted):
        return True
    seam = b""
    for text in large.pieces(values):
        lower = seam + text.lower()
        if any(name in lower for name in wanted) or (b"\\" in lower and _ESCAPED_LETTER.search(lower)):
            return True
        seam = lower[-256:]
    return False
