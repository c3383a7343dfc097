"""Whether a run can go on, and what stands in its way."""

from dataclasses import dataclass
from typing import Literal

from sqlalchemy import bindparam, select

from gateway import amounts
from gateway.config.config import Config
from gateway.core.operation import Operation
from gateway.db.sql import Statement, Transaction
from gateway.db.tables.runs import run_events
from gateway.features.budgets import store as budget_store
from gateway.ledger import runs, stops
from gateway.ledger.runs import Run, Spent, Stop
from gateway.times import format_duration

_LIMITS_REACHED = Statement(
    select(run_events.c.subject, run_events.c.at).where(
        run_events.c.run == bindparam("run"), run_events.c.kind + "" == "exhausted"
    )
)


@dataclass(frozen=True, slots=True)
class Obstacle:
    status: Literal["stopped", "exhausted", "active"]
    """What it makes of the run. A run is still active while only some of the upstreams are stopped."""
    text: str
    stop: Stop | None = None


def obstacles(tx: Transaction, run: Run, config: Config) -> list[Obstacle]:
    """All that refuses the run's calls now. The first gives the run its status."""
    switches = [stop for stop in stops.switches(tx) if stop.upstream in (None, *config.upstreams)]
    stopped = {stop.upstream for stop in switches}
    everywhere = None in stopped or stopped >= config.upstreams.keys()
    return [
        *(_of_stop(stop, "stopped") for stop in runs.stops_of(tx, run)),
        *(_of_stop(stop, "stopped") for stop in switches if everywhere),
        *(Obstacle("exhausted", f"{text}.") for text in limits_in_the_way(tx, run, config)),
        *(_of_stop(stop, "active") for stop in switches if not everywhere),
    ]


def obstacles_to(tx: Transaction, operation: Operation, config: Config) -> list[Obstacle]:
    """Those that bear on sending this operation. Only a stop of writes holds an undo."""
    run = runs.get(tx, operation.run)
    # A cap that has refused one amount may well let another through.
    caps = {f"{text}." for text in _caps_reached(tx, run, config)}
    found = [it for it in obstacles(tx, run, config) if it.text not in caps]
    found = [it for it in found if it.stop is None or it.stop.upstream in (None, operation.upstream)]
    return [it for it in found if not operation.undoes or (it.stop and it.stop.scope.startswith(runs.ALL_WRITES))]


def status_of(tx: Transaction, run: Run, config: Config) -> tuple[str, str | None]:
    """The run's status, and the reason for it."""
    first = next(iter(obstacles(tx, run, config)), None)
    return "ended" if run.has_ended(tx.now) else first.status if first else "active", first.text if first else None


def _of_stop(stop: Stop, status: Literal["stopped", "active"]) -> Obstacle:
    return Obstacle(status, stop.in_words or stop.note or "", stop)


def limits_in_the_way(tx: Transaction, run: Run, config: Config) -> list[str]:
    short = budget_store.shortfall(tx, run, config.allowance_of(run.principal), Spent(turns=1, calls=1, writes=1))
    return ([short[1]] if short else []) + _caps_reached(tx, run, config)


def _caps_reached(tx: Transaction, run: Run, config: Config) -> list[str]:
    """The `sums` caps that have refused the run, while the policy still has them and their period lasts."""
    rules = (rule for upstream in config.upstreams.values() for rule in upstream.policy.all_variants)
    caps = {f"sums.{cap.name}={cap.max}": cap for rule in rules for cap in rule.sums}
    reached = [(caps[name], at) for name, at in (tx.rows(_LIMITS_REACHED, run=run.id) if caps else ()) if name in caps]
    return [
        f"The policy's cap on the total {cap.name}, of {amounts.as_text(cap.max)} "
        f"{f'per {format_duration(cap.per)}' if cap.per else 'in a run'}, has refused one of its writes"
        for cap, at in reached
        if cap.per is None or tx.now < at + cap.per
    ]
