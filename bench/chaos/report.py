"""Trials in, figures and a verdict out."""

import json
from collections.abc import Mapping, Sequence

from bench.chaos.clients import Told
from bench.chaos.policies import ONCE
from bench.chaos.schedule import Fault
from bench.chaos.trial import NO_GATEWAY, POSTGRES, SQLITE, Trial

_TITLES = {POSTGRES: "Three replicas on PostgreSQL", SQLITE: "One gateway on SQLite", NO_GATEWAY: "No gateway"}
_SHOWN = 5


def figures(trial: Trial) -> dict[str, float | None]:
    """None for what a set-up does not have."""
    found, at_kills = trial.findings, trial.in_flight_at_kills
    return {
        "Operations": trial.operations,
        "Calls, retries included": trial.calls,
        "Effects at the upstream": trial.effects,
        "Tool errors, about half of them after the effect": trial.errors,
        "Duplicate effects": trial.duplicates,
        "Acknowledged outcomes lost": len(found.lost) if found else None,
        "Effects missing from the ledger": len(found.missing) if found else None,
        "Operations left in `sent`": len(found.left_sent) if found else None,
        "Operations left `unknown`": len(found.unknown) if found else None,
        "Share left `unknown`, %": round(100 * len(found.unknown) / trial.operations, 2) if found else None,
        "Left `unknown`, and had an effect": len(found.unknown_with_effect) if found else None,
        "Left for an operator": len(found.for_an_operator) if found else None,
        "Left with no effect": len(found.without_effect) if found else None,
        **{f"Callers that ended with {told}": trial.told[told] for told in Told},
        **{str(fault): trial.faults[fault] or None for fault in Fault},
        "SIGKILLs with a write at the upstream": sum(map(bool, at_kills)) if found else None,
        "Writes at the upstream when their gateway was killed": sum(at_kills) if found else None,
        "Seconds": round(trial.seconds),
    }


def failures(trial: Trial) -> list[str]:
    """Broken promises, and whatever would make their absence mean little."""
    broken = trial.findings.broken if trial.findings else {}
    if trial.findings and trial.policy != ONCE:
        left = {"left for an operator": trial.findings.for_an_operator, "no effect": trial.findings.without_effect}
        broken |= {name: items for name, items in left.items() if items}
    found = [f"{name}: {len(items)}, such as {', '.join(items[:_SHOWN])}" for name, items in broken.items()]
    if trial.oddities:
        found.append(f"errors and wrong answers: {len(trial.oddities)}, such as {'; '.join(trial.oddities[:_SHOWN])}")
    if 2 * trial.told[Told.RESULT] < trial.operations:
        found.append("fewer than half of the callers got a result")
    if 2 * sum(map(bool, trial.in_flight_at_kills)) < len(trial.in_flight_at_kills):
        found.append("fewer than half of the kills met a write in flight (give the run more operations)")
    return found


def _title(trial: Trial) -> str:
    return _TITLES[trial.setup] + ("" if trial.policy == ONCE else f", with `{trial.policy}`")


def table(trials: Sequence[Trial]) -> str:
    columns = [figures(trial) for trial in trials]
    lines = [f"| | {' | '.join(map(_title, trials))} |", "|---|" + "--:|" * len(trials)]
    for name in columns[0]:
        cells = ["" if column[name] is None else f"{column[name]:,}" for column in columns]
        if any(cells):
            lines.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join(lines)


def as_json(trials: Sequence[Trial], about: Mapping[str, object]) -> str:
    setups = {it.name: {"figures": figures(it), "retries": it.retries, "failures": failures(it)} for it in trials}
    return json.dumps({**about, "setups": setups}, indent=2)
