"""The `budgets` of a run and of a principal, and a rule's `sums`."""

from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cached_property
from typing import Annotated

from msgspec import Struct

from gateway import amounts
from gateway.config import fields
from gateway.config.fields import Count, Duration, MayBeEmpty, Section
from gateway.features.costs.settings import Prices
from gateway.times import DAY, format_duration

BYTES_PER_TOKEN = 4
_NEAR_PERCENT = 80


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


class Spent(Struct, frozen=True, gc=False):
    """What a run has used, or what one call adds to that."""

    turns: int = 0
    calls: int = 0
    writes: int = 0
    traffic: int = 0
    """Bytes of tool calls and answers."""
    reports: int = 0
    reported_tokens: int = 0
    unpriced: int = 0
    """Reports whose model has no price, and which `cost` therefore leaves out."""
    cost: Decimal = amounts.ZERO

    @property
    def estimated(self) -> bool:
        return self.reports == 0

    @property
    def tokens(self) -> int:
        return -(-self.traffic // BYTES_PER_TOKEN) if self.estimated else self.reported_tokens

    def plus(self, more: "Spent") -> "Spent":
        return Spent(
            self.turns + more.turns,
            self.calls + more.calls,
            self.writes + more.writes,
            self.traffic + more.traffic,
            self.reports + more.reports,
            min(self.reported_tokens + more.reported_tokens, 2**62),
            self.unpriced + more.unpriced,
            amounts.EXACT.add(self.cost, more.cost) if more.cost else self.cost,
        )


class Gauge(Struct, frozen=True, gc=False):
    """One limit, and how much of it is used."""

    name: str
    limit: int | Decimal
    used: int | Decimal
    per: int | None = None
    """The period of a principal's limit. None for a run's."""
    estimated: bool = False

    def stops(self, cost: Spent) -> bool:
        """A limit of 10 calls lets 10 through. A limit that is known only afterwards, such as cost, stops the next."""
        if self.name in ("turns", "calls"):
            return bool(self.used + getattr(cost, self.name) > self.limit)
        return self.used >= self.limit and (self.name != "writes" or cost.writes > 0)

    @property
    def near(self) -> bool:
        return self.limit > 0 and self.used * 100 >= self.limit * _NEAR_PERCENT

    @property
    def reached(self) -> str:
        """The message for a call that this limit refuses."""
        return f"{self._subject} has reached its limit of {self._limit_text}"

    @property
    def share(self) -> str:
        """The warning for a limit that is nearly used up."""
        return f"{self._subject} has used {self.used * 100 // self.limit}% of its limit of {self._limit_text}"

    @property
    def _subject(self) -> str:
        return "This run" if self.per is None else "This caller"

    @property
    def _limit_text(self) -> str:
        if self.name == "duration":
            return f"{format_duration(int(self.limit))} in duration"
        amount = amounts.spelled(self.limit)
        text = f"${amount} in cost" if self.name == "cost" else f"{amount} {self.name}"
        return (
            text
            + (" (estimated)" if self.estimated else "")
            + (f" per {format_duration(self.per)}" if self.per else "")
        )


def gauges(budget: Budget, spent: Spent, age: int | None) -> list[Gauge]:
    """One gauge for each of a run's limits. `age` is None for an unnamed run, which has no duration."""
    return [
        Gauge(name, limit, used, estimated=name == "tokens" and spent.estimated)
        for name, limit in budget.given.items()
        if (used := age if name == "duration" else getattr(spent, name)) is not None
    ]
