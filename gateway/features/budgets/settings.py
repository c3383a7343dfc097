"""The limits of a run or a principal, and whether one more call fits in them."""

from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cached_property

from msgspec import Struct

from gateway import amounts
from gateway.features.costs.settings import Prices
from gateway.times import DAY, format_duration

BYTES_PER_TOKEN = 4
METERED = ("turns", "calls", "writes", "tokens", "cost")
"""The limits that a principal can have. A run has `duration` too."""
_NEAR_PERCENT = 80


@dataclass(frozen=True, slots=True)
class Budget:
    turns: int | None = None
    calls: int | None = None
    writes: int | None = None
    tokens: int | None = None
    cost: Decimal | None = None
    duration: int | None = None

    @property
    def limits_reads(self) -> bool:
        return (self.turns, self.calls, self.tokens, self.cost, self.duration).count(None) < 5

    @property
    def given(self) -> dict[str, int | Decimal]:
        return {name: limit for name in (*METERED, "duration") if (limit := getattr(self, name)) is not None}

    def overlaid(self, other: "Budget") -> "Budget":
        return replace(self, **other.given)  # type: ignore[arg-type]


UNLIMITED = Budget()


@dataclass(frozen=True)
class Allowance:
    """All that binds one principal's spending."""

    run: Budget = UNLIMITED
    principal: Budget = UNLIMITED
    per: int = DAY
    prices: Prices = field(default_factory=Prices)

    @cached_property
    def limits_reads(self) -> bool:
        return self.run.limits_reads or self.principal.limits_reads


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
    """Set for a principal's limit."""
    estimated: bool = False

    def stops(self, cost: Spent) -> bool:
        """A limit of 10 lets 10 through. What a call cannot know ahead stops the first call after it is reached."""
        if self.name in ("turns", "calls"):
            return bool(self.used + getattr(cost, self.name) > self.limit)
        return self.used >= self.limit and (self.name != "writes" or cost.writes > 0)

    @property
    def near(self) -> bool:
        return self.limit > 0 and self.used * 100 >= self.limit * _NEAR_PERCENT

    @property
    def reached(self) -> str:
        return f"{self._whose} has reached its limit of {self._limit}"

    @property
    def share(self) -> str:
        return f"{self._whose} has used {self.used * 100 // self.limit}% of its limit of {self._limit}"

    @property
    def _whose(self) -> str:
        return "This run" if self.per is None else "This caller"

    @property
    def _limit(self) -> str:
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
    """A run's. `age` is None for an unnamed run, which has no duration."""
    return [
        Gauge(name, limit, used, estimated=name == "tokens" and spent.estimated)
        for name, limit in budget.given.items()
        if (used := age if name == "duration" else getattr(spent, name)) is not None
    ]
