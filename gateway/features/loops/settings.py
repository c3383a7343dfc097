"""The `loops` section: how often a run may repeat itself before it is warned, and then blocked."""

from collections.abc import Collection
from dataclasses import replace
from typing import Annotated, Self

from pydantic import AfterValidator

from gateway.config.fields import Count, MayBeEmpty, Section

WINDOW = 50
"""How many of a run's latest calls are looked at."""


def _within_the_window(count: int) -> int:
    if not 2 <= count <= WINDOW:
        raise ValueError(f"must be from 2 to {WINDOW}, since a run's last {WINDOW} calls are looked at")
    return count


_Repeats = Annotated[Count, AfterValidator(_within_the_window), MayBeEmpty]


class LoopRule(Section):
    warn: _Repeats = 3
    block: _Repeats = 5
    unnamed_runs: bool = False

    def finish(self, given: Collection[str]) -> Self:
        if "block" not in given:
            return replace(self, block=max(self.block, self.warn))
        if "warn" in given and self.warn > self.block:
            raise ValueError("warn must not be more than block")
        return replace(self, warn=min(self.warn, self.block))
