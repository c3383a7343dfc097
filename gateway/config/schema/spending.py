"""The fields of budgets, loops and prices."""

from typing import Annotated, Self

from pydantic import (
    AfterValidator,
    model_validator,
)

from gateway.config import fields
from gateway.config.fields import Count, Duration
from gateway.config.schema.sections import MayBeEmpty, Section
from gateway.features.budgets.settings import UNLIMITED, Budget
from gateway.features.loops.settings import WINDOW, LoopRule


class _Limits(Section):
    turns: Count | None = None
    calls: Count | None = None
    writes: Count | None = None
    tokens: Count | None = None
    cost: fields.Amount | None = None

    def over(self, beneath: Budget = UNLIMITED) -> Budget:
        given = {name: limit for name, limit in self if limit is not None and name != "per"}
        return beneath.overlaid(Budget(**given)) if given else beneath


class RunBudgetSection(_Limits):
    duration: Duration | None = None


class PrincipalBudgetSection(_Limits):
    per: Duration | None = None


class BudgetsSection(Section):
    run: Annotated[RunBudgetSection, MayBeEmpty] = RunBudgetSection()
    principal: Annotated[PrincipalBudgetSection, MayBeEmpty] = PrincipalBudgetSection()


def _within_the_window(count: int) -> int:
    if not 2 <= count <= WINDOW:
        raise ValueError(f"must be from 2 to {WINDOW}, since a run's last {WINDOW} calls are looked at")
    return count


_Repeats = Annotated[Count, AfterValidator(_within_the_window)]


class LoopsSection(Section):
    warn: _Repeats | None = None
    block: _Repeats | None = None
    unnamed_runs: bool = False

    @model_validator(mode="after")
    def _warns_first(self) -> Self:
        if self.warn and self.block and self.warn > self.block:
            raise ValueError("warn must not be more than block")
        return self

    @property
    def rule(self) -> LoopRule:
        usual = LoopRule()
        block = self.block or max(usual.block, self.warn or 0)
        return LoopRule(self.warn or min(usual.warn, block), block, self.unnamed_runs)


class PriceSection(Section):
    input: fields.Amount
    output: fields.Amount
    cache_read: fields.Amount | None = None
    cache_creation: fields.Amount | None = None
