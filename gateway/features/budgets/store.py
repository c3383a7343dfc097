"""Reads a run's and a principal's budgets, and counts calls against them."""

from decimal import Decimal

from msgspec.structs import replace

from gateway.config.config import Topic
from gateway.config.rules import Rule
from gateway.core.call import RunContext
from gateway.core.identity import Intent, digest
from gateway.core.refusals import Refusal
from gateway.db.sql import Transaction
from gateway.features.budgets import rules as budget_rules
from gateway.features.budgets.rules import Gauge, Spent, addends
from gateway.features.budgets.settings import UNLIMITED, Allowance
from gateway.features.costs import span_store
from gateway.ledger import outbox, runs
from gateway.ledger.runs import Run


def has_limits(run: Run, allowance: Allowance) -> bool:
    return not (allowance.run is allowance.principal is run.raised is UNLIMITED)


def gauges(tx: Transaction, run: Run, allowance: Allowance) -> list[Gauge]:
    if not has_limits(run, allowance):
        return []
    own = budget_rules.gauges(run.budget(allowance), run.spent, tx.now - run.started_at if run.named else None)
    return own + [
        Gauge(name, getattr(allowance.principal, name), runs.meter_total(tx, scope), allowance.per)
        for name, scope in runs.principal_meters(run.principal, allowance).items()
    ]


def cost_of(tx: Transaction, run: Run, run_context: RunContext, *, free: bool = False, writes: int = 0) -> Spent:
    if run_context.counted:
        return Spent(writes=writes)
    if free:
        return Spent(writes=writes, traffic=run_context.traffic)
    new_turn = run_context.turn is None or not runs.has_mark(tx, run, f"turn/{run_context.turn}")
    return Spent(turns=int(new_turn), calls=1, writes=writes, traffic=run_context.traffic)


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


def spend(tx: Transaction, run: Run, run_context: RunContext, cost: Spent) -> Run:
    if cost.turns and run_context.turn is not None:
        runs.mark(tx, run, f"turn/{run_context.turn}")
    return runs.add(tx, run, cost, run_context.allowance)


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
        runs.charge_meter(tx, operation, scope, per, amount)


def _shadow_scope(run: Run) -> bytes:
    return digest("shadow writes", run.id)


def as_if_sent(tx: Transaction, run: Run) -> Run:
    """The run with its shadowed writes counted, which is how the next shadowed write is judged."""
    return replace(run, spent=run.spent.plus(Spent(writes=int(runs.meter_total(tx, _shadow_scope(run))))))


def warning(tx: Transaction, run: Run, allowance: Allowance) -> str | None:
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
