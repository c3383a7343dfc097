"""The reliability report, as plain JSON data. docs/reliability.md lists its fields."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from decimal import Decimal

from gateway.config.config import Config
from gateway.protocol.jsonvalue import JsonObject
from gateway.tools.reliability import odds
from gateway.tools.reliability.autonomy import autonomy
from gateway.tools.reliability.clusters import clusters, grouped
from gateway.tools.reliability.gate import Thresholds, gate
from gateway.tools.reliability.records import Verdict, record_from
from gateway.tools.reliability.trials import Incident, Trial, trial_of


def report(
    records: Iterable[Iterable[JsonObject]], thresholds: Thresholds | None = None, config: Config | None = None
) -> JsonObject:
    """From each run's lines, which need no contents. `gate` is null without thresholds. Raises BadRecord."""
    return report_on([trial_of(record_from(lines)) for lines in records], thresholds, config)


def report_on(
    trials: Sequence[Trial], thresholds: Thresholds | None = None, config: Config | None = None
) -> JsonObject:
    judged = [it for it in trials if it.judged]
    verdicts = Counter(it.verdict for it in trials)
    successes, tasks = verdicts[Verdict.SUCCEEDED], _tasks(trials)
    figures: JsonObject = {
        "runs": {"total": len(trials), "judged": len(judged)}
        | {it.value: verdicts[it] for it in Verdict}
        | {"episodes": sum(it.violations is None for it in trials)}
        | {"observed": sum(it.observed for it in trials), "own_plans": sum(it.own_plan for it in judged)},
        "success": {"rate": odds.rate(successes, len(judged)), "interval": odds.interval(successes, len(judged))},
        "pass_k": _pass_k(tasks),
        "tasks": tasks,
        "critical": _incidents(trials, lambda it: it.critical),
        "unnecessary": _incidents(trials, lambda it: it.unnecessary),
        "violations": _incidents(trials, lambda it: it.violations or ()),
        "reviews": _reviews(trials),
        "cost": _cost(trials),
        "failures": clusters(judged),
        "not_judged": [
            {"run": it.run, "principal": it.principal, "why": it.verdict.value} for it in trials if not it.judged
        ],
        "doubtful": [{"run": it.run, "principal": it.principal, "why": it.doubt} for it in trials if it.doubt],
        "notes": list(_notes(trials, verdicts)),
    }
    checked = gate(figures, thresholds) if thresholds else None
    passed = bool(checked and checked["passed"])
    return figures | {"gate": checked} | autonomy(trials, tasks, passed=passed, config=config)


def _tally(trials: Sequence[Trial]) -> JsonObject:
    judged, successes = sum(it.judged for it in trials), sum(it.verdict is Verdict.SUCCEEDED for it in trials)
    return {"trials": judged, "successes": successes, "rate": odds.rate(successes, judged)}


def _in_natural_order(name: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"([0-9]+)", name)]


def _tasks(trials: Sequence[Trial]) -> list[JsonObject]:
    rows = []
    for task, its in sorted(grouped(trials, lambda it: it.task).items(), key=lambda it: _in_natural_order(it[0])):
        tally, variants = _tally(its), grouped(its, lambda it: it.variant)
        rows.append(
            {"task": task, **tally, "not_judged": len(its) - tally["trials"]}
            | {"wavers": 0 < tally["successes"] < tally["trials"]}
            | {"variants": [{"variant": name, **_tally(variants[name])} for name in sorted(variants)]}
        )
    return rows


def _pass_k(tasks: list[JsonObject]) -> list[JsonObject]:
    by_k: dict[int, list[float]] = {}
    for task in tasks:
        for k, chance in enumerate(odds.pass_ks(task["trials"], task["successes"]), 1):
            by_k.setdefault(k, []).append(chance)
    return [
        {"k": k, "value": odds.rate(sum(its), len(its)), "tasks": len(its), "left_out": len(tasks) - len(its)}
        for k, its in by_k.items()
    ]


def _incidents(trials: Sequence[Trial], of: Callable[[Trial], Sequence[Incident]]) -> JsonObject:
    items = [{"run": trial.run, "task": trial.task, **asdict(it)} for trial in trials for it in of(trial)]
    return {"count": len(items), "runs": sum(bool(of(it)) for it in trials), "items": items}


def _reviews(trials: Sequence[Trial]) -> JsonObject:
    # Runs may share an operation, and with it a decision.
    requests = {(it.operation, it.round): it for trial in trials for it in trial.approvals}.values()
    decided = [it for it in requests if it.formality is not None]
    formalities = sum(bool(it.formality) for it in decided)
    return {
        "real": len(decided) - formalities,
        "formalities": formalities,
        "formality_rate": odds.rate(formalities, len(decided)),
        "denied": sum(it.status == "denied" for it in decided),
        "undecided": len(requests) - len(decided),
    }


def _cost(trials: Sequence[Trial]) -> JsonObject:
    priced = [(it, it.cost) for it in trials if it.cost is not None]
    total = float(sum((cost for _, cost in priced), Decimal()))
    of_judged = float(sum((cost for it, cost in priced if it.judged), Decimal()))
    tokens = [it.tokens for it in trials if it.tokens is not None]
    return {
        "total": total if priced else None,
        "per_run": odds.rate(total, len(priced)),
        "per_success": odds.rate(of_judged, sum(it.verdict is Verdict.SUCCEEDED for it, _ in priced)),
        "runs_without": len(trials) - len(priced),
        "tokens": sum(tokens) if tokens else None,
        "calls_per_run": odds.rate(sum(it.calls for it in trials), len(trials)),
    }


def _notes(trials: Sequence[Trial], verdicts: Counter[Verdict]) -> Iterator[str]:
    """What the figures do not show."""
    watched = [it for it in trials if it.violations is not None]
    for count, what in (
        (
            verdicts[Verdict.UNREAD],
            "not judged, since an end condition was never read, could not be read, or was read before the run last "
            "changed. `onceward runs settle RUN` or `onceward report --settle` reads it afresh.",
        ),
        (verdicts[Verdict.NO_END], "not judged, since the plan has no `end` condition."),
        (
            verdicts[Verdict.SHADOW],
            "not judged, since shadow mode changes no state. Unnecessary operations, rule violations "
            "and cost still count. `onceward runs compare` holds shadowed writes against a person's.",
        ),
        (
            sum(it.judged and not it.task for it in trials),
            "in the success rate but not in pass^k, for want of a `task`.",
        ),
        (sum(not it.has_steps for it in watched), "without planned steps, where only a repeat shows as unnecessary."),
        (
            sum(it.observed for it in trials),
            "with tools in observe mode, where nothing is refused, so their violations are not counted.",
        ),
        (sum(it.shares_writes for it in trials), "sharing a write with another run, so not independent trials."),
        (
            sum(it.idle and it.verdict is Verdict.SUCCEEDED for it in trials),
            "succeeded with none of the planned writes, so the state may be left from another trial.",
        ),
        (sum(it.judged and it.own_plan for it in trials), "judged by a plan that the agent declared itself."),
        (
            len(trials) - len(watched),
            "read from episodes and judged by reward. Episodes show no violations, reviews, cost or undo, and only "
            "a repeat shows as unnecessary.",
        ),
    ):
        if count:
            yield f"{count} run{'s' * (count != 1)}: {what}"
    if len(agents := {it.principal for it in trials if it.judged and it.principal}) > 1:
        yield f"The runs of {len(agents)} principals are counted together. --principal picks one."
