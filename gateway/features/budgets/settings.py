"""The `budgets` of a run and of a principal, and a rule's `sums`."""

from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cached_property
from typing import Annotated

from gateway.config import fields
from gateway.config.fields import Count, Duration, MayBeEmpty, Section
from gateway.features.costs.settings import Prices
from gateway.times import DAY


class Sum(Section):
    """A cap on the total of an argument over many writes."""

    name: Annotated[fields.Name, MayBeEmpty] = ""
    """An upstream's sums with the same name, period and `by` value share one total. The loader names unnamed ones."""
    of: fields.KeyPart
    max: fields.Amount
    per: fields.Period = None
    """None for a run."""
    by: fields.KeyPart | None = None


class _SharedLimits(Section):
    """The limits that both a run and a principal can have."""

    turns: Count | None = None
    calls: Count | None = None
    writes: Count | None = None
    tokens: Count | None = None
    cost: fields.Amount | None = None

    @cached_property
    def given(self) -> dict[str, int | Decimal]:
        return {name: limit for name in _LIMIT_NAMES if (limit := getattr(self, name, None)) is not None}


class Budget(_SharedLimits):
    duration: Duration | None = None

    @property
    def limits_reads(self) -> bool:
        return bool(self.given.keys() - {"writes"})

    def overlaid(self, other: _SharedLimits) -> "Budget":
        return replace(self, **other.given)  # type: ignore[arg-type]


_LIMIT_NAMES = Budget.field_names()
UNLIMITED = Budget()


# The API's description of a budget has this name, and would show a docstring.
class RunBudgetSection(Budget):
    pass


class PrincipalBudgetSection(_SharedLimits):
    per: Duration | None = None


class BudgetsSection(Section):
    run: Annotated[Budget, MayBeEmpty] = UNLIMITED
    principal: Annotated[PrincipalBudgetSection, MayBeEmpty] = PrincipalBudgetSection()


@dataclass(frozen=True)
class Allowance:
    """The budgets and prices that apply to one principal."""

    run: Budget = UNLIMITED
    principal: Budget = UNLIMITED
    per: int = DAY
    """The period of the principal's budget."""
    prices: Prices = field(default_factory=Prices)

    @cached_property
    def limits_reads(self) -> bool:
        return self.run.limits_reads or self.principal.limits_reads

    def overlaid(self, budgets: BudgetsSection) -> "Allowance":
        run, principal = self.run.overlaid(budgets.run), self.principal.overlaid(budgets.principal)
        return Allowance(run, principal, budgets.principal.per or self.per, self.prices)
