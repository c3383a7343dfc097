"""The reliability report, as plain JSON data. docs/reliability.md lists its fields."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from decimal import Decimal

from gateway.config.config import Config
from gateway.protocol.jsonvalue import JsonObject
from gateway.text import counted
from gateway.tools.reliability import stats
from gateway.tools.reliability.autonomy import recommend_autonomy
from gateway.tools.reliability.gate import Thresholds, check_thresholds
from gateway.tools.reliability.records import EndState, record_from
from gateway.tools.reliability.stats import failure_clusters, grouped
from gateway.tools.reliability.trials import Incident, Trial, trial_of


def report(
    records: Iterable[Iterable[JsonObject]], thresholds: Thresholds | None = None, config: Config | None = None
) -> JsonObject:
    """Reports on each run's lines, which need no contents. `gate` is null without thresholds. Raises BadRecord."""
    return report_on([trial_of(record_from(lines)) for lines in records], thresholds, config)


def report_on(
    trials: Sequence[Trial], thresholds: Thresholds | None = None, config: Config | None = None
) -> JsonObject:
    judged = [trial for trial in trials if trial.judged]
    verdicts = Counter(trial.verdict for trial in trials)
    successes, tasks = verdicts[EndState.SUCCEEDED], _tasks(trials)
    figures: JsonObject = {
        "runs": {"total": len(trials), "judged": len(judged)}
        | {verdict.value: verdicts[verdict] for verdict in EndState}
        | {"episodes": sum(trial.violations is None for trial in trials)}
        | {"observed": sum(trial.observed for trial in trials), "own_plans": sum(trial.own_plan for trial in judged)},
        "success": {
            "rate": stats.rate(successes, len(judged)),
            "interval": stats.wilson_interval(successes, len(judged)),
        },
        "pass_k": _pass_k(tasks),
        "tasks": tasks,
        "critical": _incidents(trials, lambda trial: trial.critical),
        "unnecessary": _incidents(trials, lambda trial: trial.unnecessary),
        "violations": _incidents(trials, lambda trial: trial.violations or ()),
        "reviews": _reviews(trials),
        "cost": _cost(trials),
        "failures": failure_clusters(judged),
        "not_judged": [
            {"run": trial.run, "principal": trial.principal, "why": trial.verdict.value}
            for trial in trials
            if not trial.judged
        ],
        "doubtful": [
            {"run": trial.run, "principal": trial.principal, "why": trial.doubt} for trial in trials if trial.doubt
        ],
        "notes": list(_notes(trials, verdicts)),
    }
    checked = check_thresholds(figures, thresholds) if thresholds else None
    passed = bool(checked and checked["passed"])
    return figures | {"gate": checked} | recommend_autonomy(trials, tasks, passed=passed, config=config)


def _success_counts(trials: Sequence[Trial]) -> JsonObject:
    judged = sum(trial.judged for trial in trials)
    successes = sum(trial.verdict is EndState.SUCCEEDED for trial in trials)
    return {"trials": judged, "successes": successes, "rate": stats.rate(successes, judged)}


def _in_natural_order(name: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"([0-9]+)", name)]


def _tasks(trials: Sequence[Trial]) -> list[JsonObject]:
    rows = []
    for task, task_trials in sorted(
        grouped(trials, lambda trial: trial.task).items(), key=lambda entry: _in_natural_order(entry[0])
    ):
        tally, variants = _success_counts(task_trials), grouped(task_trials, lambda trial: trial.variant)
        rows.append(
            {"task": task, **tally, "not_judged": len(task_trials) - tally["trials"]}
            | {"wavers": 0 < tally["successes"] < tally["trials"]}
            | {"variants": [{"variant": name, **_success_counts(variants[name])} for name in sorted(variants)]}
        )
    return rows


def _pass_k(tasks: list[JsonObject]) -> list[JsonObject]:
    by_k: dict[int, list[float]] = {}
    for task in tasks:
        for k, chance in enumerate(stats.pass_ks(task["trials"], task["successes"]), 1):
            by_k.setdefault(k, []).append(chance)
    return [
        {
            "k": k,
            "value": stats.rate(sum(chances), len(chances)),
            "tasks": len(chances),
            "left_out": len(tasks) - len(chances),
        }
        for k, chances in by_k.items()
    ]


def _incidents(trials: Sequence[Trial], of: Callable[[Trial], Sequence[Incident]]) -> JsonObject:
    items = [{"run": trial.run, "task": trial.task, **asdict(incident)} for trial in trials for incident in of(trial)]
    return {"count": len(items), "runs": sum(bool(of(trial)) for trial in trials), "items": items}


def _reviews(trials: Sequence[Trial]) -> JsonObject:
    # Runs may share an operation, and with it a decision.
    requests = {
        (approval.operation, approval.round): approval for trial in trials for approval in trial.approvals
    }.values()
    decided = [approval for approval in requests if approval.formality is not None]
    formalities = sum(bool(approval.formality) for approval in decided)
    return {
        "real": len(decided) - formalities,
        "formalities": formalities,
        "formality_rate": stats.rate(formalities, len(decided)),
        "denied": sum(approval.status == "denied" for approval in decided),
        "undecided": len(requests) - len(decided),
    }


def _cost(trials: Sequence[Trial]) -> JsonObject:
    priced = [(trial, trial.cost) for trial in trials if trial.cost is not None]
    total = float(sum((cost for _, cost in priced), Decimal()))
    of_judged = float(sum((cost for trial, cost in priced if trial.judged), Decimal()))
    tokens = [trial.tokens for trial in trials if trial.tokens is not None]
    return {
        "total": total if priced else None,
        "per_run": stats.rate(total, len(priced)),
        "per_success": stats.rate(of_judged, sum(trial.verdict is EndState.SUCCEEDED for trial, _ in priced)),
        "runs_without": len(trials) - len(priced),
        "tokens": sum(tokens) if tokens else None,
        "calls_per_run": stats.rate(sum(trial.calls for trial in trials), len(trials)),
    }


def _notes(trials: Sequence[Trial], verdicts: Counter[EndState]) -> Iterator[str]:
    """What the figures do not show."""
    watched = [trial for trial in trials if trial.violations is not None]
    for count, what in (
        (
            verdicts[EndState.UNREAD],
            "not judged, since an end condition was never read, could not be read, or was read before the run last "
            "changed. `onceward runs settle RUN` or `onceward report --settle` reads it afresh.",
        ),
        (verdicts[EndState.NO_END], "not judged, since the plan has no `end` condition."),
        (
            verdicts[EndState.SHADOW],
            "not judged, since shadow mode changes no state. Unnecessary operations, rule violations "
            "and cost still count. `onceward runs compare` holds shadowed writes against a person's.",
        ),
        (
            sum(trial.judged and not trial.task for trial in trials),
            "in the success rate but not in pass^k, for want of a `task`.",
        ),
        (
            sum(not trial.has_steps for trial in watched),
            "without planned steps, where only a repeat shows as unnecessary.",
        ),
        (
            sum(trial.observed for trial in trials),
            "with tools in observe mode, where nothing is refused, so their violations are not counted.",
        ),
        (sum(trial.shares_writes for trial in trials), "sharing a write with another run, so not independent trials."),
        (
            sum(trial.idle and trial.verdict is EndState.SUCCEEDED for trial in trials),
            "succeeded with none of the planned writes, so the state may be left from another trial.",
        ),
        (sum(trial.judged and trial.own_plan for trial in trials), "judged by a plan that the agent declared itself."),
        (
            len(trials) - len(watched),
            "read from episodes and judged by reward. Episodes show no violations, reviews, cost or undo, and only "
            "a repeat shows as unnecessary.",
        ),
    ):
        if count:
            yield f"{counted(count, 'run')}: {what}"
    if len(agents := {trial.principal for trial in trials if trial.judged and trial.principal}) > 1:
        yield f"The runs of {len(agents)} principals are counted together. --principal picks one."
