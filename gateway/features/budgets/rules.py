"""A run's spending against its limits, and what a write adds to each total that its rule caps."""

import re
from dataclasses import dataclass, replace
from decimal import Decimal

from msgspec import Struct

from gateway import amounts
from gateway.config.conditions import Expression
from gateway.config.fields import ArgumentPath
from gateway.config.rules import Rule, key_part_text
from gateway.core import identity
from gateway.core.identity import Intent, MissingKeyPart
from gateway.core.refusals import Cause, Refusal
from gateway.features.budgets.settings import Budget, Sum
from gateway.protocol.jsonvalue import JsonObject, as_object
from gateway.protocol.messages import lookalike
from gateway.times import format_duration

_PATH_IN_CEL = re.compile(r"\bargs\.(\w+(?:\.\w+)*)")


@dataclass(frozen=True, slots=True)
class Addend:
    cap: Sum
    scope: bytes
    """Names the total. For a cap on each run, `scope_in` adds the run."""
    amount: Decimal

    def scope_in(self, run: str) -> bytes:
        return self.scope if self.cap.per else identity.digest(self.scope.hex(), run)

    def refusal(self, used: Decimal) -> Refusal | None:
        cap = self.cap
        if amounts.EXACT.add(used, self.amount) <= cap.max:
            return None
        whose = "in this run" if cap.per is None else f"per {format_duration(cap.per)}"
        each = f" for each `{key_part_text(cap.by)}`" if cap.by else ""
        left = amounts.as_text(max(amounts.EXACT.subtract(cap.max, used), amounts.ZERO))
        limit = f"{amounts.as_text(cap.max)} {whose}{each}, and {left} is left"
        detail = f"The total of `{key_part_text(cap.of)}` is limited to {limit}"
        return Refusal(Cause.BUDGET, detail=detail, limit=f"sums.{cap.name}={cap.max}")


def addends(intent: Intent, rule: Rule) -> tuple[Addend, ...] | Refusal:
    if not rule.sums:
        return ()
    found = []
    for cap in rule.sums:
        if problem := _misspelt(cap.of, intent.arguments) or (cap.by and _misspelt(cap.by, intent.arguments)):
            return Refusal(Cause.NO_AMOUNT, detail=problem)
        amount = amounts.parse_amount(identity.value_of(cap.of, intent))
        if amount is None:
            return Refusal(Cause.NO_AMOUNT, detail=f"`{key_part_text(cap.of)}` must be a number of 0 or more")
        try:
            by = identity.key_value(cap.by, intent) if cap.by else None
        except MissingKeyPart as part:
            return Refusal(Cause.NO_AMOUNT, detail=f"`{part}` is missing")
        scope = identity.digest(intent.digest_prefix("sum"), intent.principal, intent.server_id, cap.name, cap.per, by)
        found.append(Addend(cap, scope, amount))
    return tuple(replace(addend, amount=_added_to(addend.scope, found)) for addend in found)


def shared_totals(intent: Intent, rule: Rule) -> list[bytes]:
    """The scopes of the totals that other runs add to as well, each of which is the name of a lock."""
    found = addends(intent, rule)
    return [] if isinstance(found, Refusal) else [addend.scope for addend in found if addend.cap.per]


def _added_to(scope: bytes, found: list[Addend]) -> Decimal:
    """Entries that share a total add up, but for those that only cap the same value again."""
    return amounts.total({key_part_text(it.cap.of): it.amount for it in found if it.scope == scope}.values())


def _misspelt(part: ArgumentPath | Expression, arguments: JsonObject) -> str | None:
    """A server that matches keys loosely would act on `Amount`, while `amount` is counted."""
    paths = [part] if isinstance(part, tuple) else [path.split(".") for path in _PATH_IN_CEL.findall(part.source)]
    for path in paths:
        inner = arguments
        for name in path:
            if problem := lookalike(inner, (name,)):
                return problem
            inner = as_object(inner.get(name))
    return None


BYTES_PER_TOKEN = 4
_NEAR_PERCENT = 80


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
        amount = amounts.as_text(self.limit)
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
