"""Checks a report's figures against thresholds. What was not measured does not pass."""

import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from gateway.protocol.jsonvalue import JsonObject
from gateway.text import first_few

FEWEST_TRIALS = 3


@dataclass(frozen=True, slots=True, kw_only=True)
class Thresholds:
    min_success: float | None = None
    min_pass: Mapping[int, float] = field(default_factory=dict)
    min_trials: int | None = None
    max_critical: int = 0
    max_unread: int = 0
    max_doubtful: int = 0
    max_own_plans: int = 0
    max_wavering: int | None = None
    max_unnecessary: int | None = None
    max_violations: int | None = None
    max_formalities: float | None = None
    max_cost: float | None = None

    @property
    def trials(self) -> int:
        """The fewest trials that each task needs. It is at least k, since pass^k skips a task with fewer."""
        return max([self.min_trials or FEWEST_TRIALS, *self.min_pass])


def check_thresholds(figures: JsonObject, limits: Thresholds) -> JsonObject:
    checks = list(_checks(figures, limits))
    return {"passed": all(check["passed"] for check in checks), "checks": checks}


def _checks(figures: JsonObject, limits: Thresholds) -> Iterator[JsonObject]:
    tasks, cost, reviews = figures["tasks"], figures["cost"], figures["reviews"]
    short = [task["task"] for task in tasks if task["trials"] < limits.trials]
    why = f"too few trials of {first_few(short, 5)}" if tasks else "too few trials: no run names a task"
    yield _check("trials of each task", min((task["trials"] for task in tasks), default=0), ">=", limits.trials, why)
    advice = "end conditions were not read: settle these runs"
    yield _check("unread runs", figures["runs"]["unread"], "<=", limits.max_unread, advice)
    doubts = [f"{row['run']}: {row['why']}" for row in figures["doubtful"]]
    first = doubts[0] + f" (and {len(doubts) - 1} more)" * (len(doubts) > 1) if doubts else None
    yield _check("doubtful runs", len(doubts), "<=", limits.max_doubtful, first)
    advice = "the agent chose its own end conditions: declare plans as an operator"
    yield _check("runs with their own plan", figures["runs"]["own_plans"], "<=", limits.max_own_plans, advice)
    yield _check("critical failures", figures["critical"]["count"], "<=", limits.max_critical)
    yield _check("successful runs", figures["runs"]["succeeded"], ">=", 1, "no run succeeded")
    if limits.min_success is not None:
        yield _check("success rate", figures["success"]["rate"], ">=", limits.min_success)
    by_k = {row["k"]: row["value"] for row in figures["pass_k"]}
    for k, least in sorted(limits.min_pass.items()):
        yield _check(f"pass^{k}", by_k.get(k), ">=", least, None if k in by_k else f"no task has {k} trials")
    unpriced = f"the cost of {cost['runs_without']} runs is not known" if cost["runs_without"] else None
    observed = "observe mode counts none" if figures["runs"]["observed"] else None
    # A record with no approvals has no formalities. For an episode they are not known.
    formalities = None if figures["runs"]["episodes"] else reviews["formality_rate"] or 0
    for name, value, most, why_not in (
        ("wavering tasks", sum(task["wavers"] for task in tasks), limits.max_wavering, None),
        ("unnecessary operations", figures["unnecessary"]["count"], limits.max_unnecessary, None),
        (
            "rule violations",
            None if figures["runs"]["episodes"] or observed else figures["violations"]["count"],
            limits.max_violations,
            observed,
        ),
        ("share of formalities", formalities, limits.max_formalities, None),
        ("cost of a run", None if unpriced else cost["per_run"], limits.max_cost, unpriced),
    ):
        if most is not None:
            yield _check(name, value, "<=", most, why_not)


def _check(name: str, value: float | None, must_be: str, limit: float, why: str | None = None) -> JsonObject:
    passed = value is not None and (operator.ge if must_be == ">=" else operator.le)(value, limit)
    detail = None if passed else why or ("it was not measured" if value is None else None)
    return {"name": name, "value": value, "must_be": must_be, "limit": limit, "passed": passed, "detail": detail}
