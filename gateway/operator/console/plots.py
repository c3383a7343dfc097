"""Turns totals into bars. Places are percentages, so a plot fits any width and its text keeps its size."""

from collections.abc import Sequence
from dataclasses import dataclass

_GAP = 0.24
# A bar for one among a million must still be seen.
_LEAST_HEIGHT = 2


@dataclass(frozen=True, slots=True)
class Bar:
    start: int
    value: int
    x: float
    width: float
    height: float


@dataclass(frozen=True, slots=True)
class Plot:
    total: int
    top: int
    """A round figure that no bar passes."""
    bars: list[Bar]


def plot(starts: Sequence[int], values: Sequence[int]) -> Plot:
    top, slot = _round_above(max(values)), 100 / len(values)
    bars = [
        Bar(
            start,
            value,
            round((number + _GAP / 2) * slot, 2),
            round((1 - _GAP) * slot, 2),
            round(max(100 * value / top, _LEAST_HEIGHT), 1) if value > 0 else 0,
        )
        for number, (start, value) in enumerate(zip(starts, values, strict=True))
    ]
    return Plot(sum(values), top, bars)


def _round_above(value: int) -> int:
    """Even, so that its half is whole too."""
    scale: int = 10 ** (len(str(max(value, 1))) - 1)
    return next(step * scale for step in (1, 2, 4, 6, 8, 10) if step * scale >= max(value, 2))
