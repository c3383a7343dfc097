"""Reads a run's and a principal's budgets, and counts calls against them."""

from decimal import Decimal

from msgspec import Struct
from msgspec.structs import replace

from gateway import amounts
from gateway.config.config import Topic
from gateway.config.rules import Rule
from gateway.core.identity import Intent, RunContext, digest
from gateway.core.refusals import Refusal
from gateway.db.sql import Transaction
from gateway.features.budgets.rules import addends
from gateway.features.budgets.settings import Allowance, Budget
from gateway.features.costs import span_store
from gateway.ledger import meters, outbox, runs
from gateway.ledger.runs import Run, Spent
from gateway.times import format_duration

_NEAR_PERCENT = 80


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


def _run_gauges(budget: Budget, spent: Spent, age: int | None) -> list[Gauge]:
    """One gauge for each of a run's limits. `age` is None for an unnamed run, which has no duration."""
    return [
        Gauge(name, limit, used, estimated=name == "tokens" and spent.estimated)
        for name, limit in budget.given.items()
        if (used := age if name == "duration" else getattr(spent, name)) is not None
    ]


def gauges(tx: Transaction, run: Run, allowance: Allowance) -> list[Gauge]:
    if not run.has_limits(allowance):
        return []
    own = _run_gauges(run.budget(allowance), run.spent, tx.now - run.started_at if run.named else None)
    return own + [
        Gauge(name, getattr(allowance.principal, name), meters.total(tx, scope), allowance.per)
        for name, scope in runs.principal_meters(run.principal, allowance).items()
    ]


def shortfall(tx: Transaction, run: Run, allowance: Allowance, cost: Spent) -> tuple[str, str] | None:
    """The name of the first limit that a call of this cost would pass, and what the model is told of it."""
    if not (found := gauges(tx, run, allowance)):
        return None
    if gauge := next((gauge for gauge in found if gauge.stops(cost)), None):
        return _name_of(gauge), gauge.reached
    if run.spent.unpriced and any(gauge.name == "cost" for gauge in found):
        models = ", ".join(span_store.unpriced_models(tx, run)[:5])
        return (
            "unpriced",
            f"This run has a cost limit, and the model {models} has no price under the gateway's `prices`",
        )
    return None


def _name_of(gauge: Gauge) -> str:
    return f"{'principal' if gauge.per else 'run'}.{gauge.name}={gauge.limit}"


def record_exhausted(tx: Transaction, run: Run, limit: str) -> None:
    """Tells operators that a run has reached a limit, once for each run and limit."""
    if runs.mark(tx, run, f"exhausted/{limit}"):
        runs.add_event(tx, run.id, "exhausted", subject=limit)
        outbox.about_run(tx, Topic.RUN_STOPPED, run, cause="budget", limit=limit)


def charge(tx: Transaction, run: Run, allowance: Allowance, operation: str, intent: Intent, rule: Rule) -> None:
    """Takes a write's share of each meter. All of it is given back if the write has no effect."""
    found = addends(intent, rule)
    due = {it.scope_in(run.id): (it.cap.per, it.amount) for it in (() if isinstance(found, Refusal) else found)}
    if intent.shadow:
        # What was never sent must not use up real writes.
        due[_shadow_scope(run)] = None, Decimal(1)
    elif scope := runs.principal_meters(run.principal, allowance).get("writes"):
        due[scope] = allowance.per, Decimal(1)
    for scope, (per, amount) in due.items():
        meters.charge(tx, operation, scope, per, amount)


def _shadow_scope(run: Run) -> bytes:
    return digest("shadow writes", run.id)


def as_if_sent(tx: Transaction, run: Run) -> Run:
    """The run with its shadowed writes counted, which is how the next shadowed write is judged."""
    return replace(run, spent=run.spent.plus(Spent(writes=int(meters.total(tx, _shadow_scope(run))))))


def take_warning(tx: Transaction, run: Run, allowance: Allowance) -> str | None:
    """The warning for each limit that the run has come near and has not been told of."""
    if not (found := gauges(tx, run, allowance)):
        return None
    shares = [gauge.share for gauge in found if gauge.near and runs.mark(tx, run, f"warned/{_name_of(gauge)}")]
    advice = "Finish what matters most, and be ready to report what is done and what is not."
    return f"[onceward:budget_warning] {'. '.join(shares)}. {advice}" if shares else None


def take_leg(tx: Transaction, run: Run, leg: bytes) -> bool:
    """Whether `expect_leg` announced this further leg of a read, which is then free."""
    return runs.take_mark(tx, run, f"leg/{leg.hex()}")


def expect_leg(tx: Transaction, run_context: RunContext, leg: bytes) -> None:
    """Notes that a read asked for input, so that the call which brings it is not counted again."""
    runs.mark(tx, runs.enter(tx, run_context), f"leg/{leg.hex()}")
