"""The statistics of a report: rates, pass^k, and whether failures cluster by wording, length, step or class."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from gateway.protocol.jsonvalue import JsonObject
from gateway.tools.reliability.trials import CANNOT_TELL, Trial

_Z = 1.959964
_NEGLIGIBLE = 1e-15
_Key = TypeVar("_Key")
_SIGNIFICANCE = 0.05
_SMALLEST_CLUSTER = 3
_NOTHING_FAILED = "No judged run failed."


def rate(part: float, whole: int) -> float | None:
    """The share, rounded so that a mean which is exactly at a threshold does not fall just below it."""
    return round(part / whole, 10) if whole else None


def pass_ks(trials: int, successes: int) -> Iterator[float]:
    """C(c,k)/C(n,k) for k from 1 to n: the chance that k trials, drawn from these, all succeeded."""
    chance = 1.0
    for drawn in range(trials):
        chance *= max(successes - drawn, 0) / (trials - drawn)
        yield chance


def wilson_interval(successes: int, trials: int) -> list[float] | None:
    """The 95% Wilson score interval of a success rate."""
    if not trials:
        return None
    middle = successes + _Z**2 / 2
    reach = _Z * math.sqrt(successes * (trials - successes) / trials + _Z**2 / 4)
    return [round(min(1.0, max(0.0, bound / (trials + _Z**2))), 4) for bound in (middle - reach, middle + reach)]


def p_value(hits: int, strata: Iterable[tuple[int, int, int]]) -> float:
    """The chance that at least `hits` of the picked runs failed, if failures fell at random within each stratum.

    A stratum is (runs, failures, picked). With one stratum, this is Fisher's exact test, one-sided.
    """
    totals = {0: 1.0}
    for stratum in strata:
        spread, before, totals = dict(_hypergeometric(*stratum)), totals, {}
        for total, chance in before.items():
            for more, share in spread.items() if chance > _NEGLIGIBLE else ():
                totals[total + more] = totals.get(total + more, 0.0) + chance * share
    return min(1.0, sum(chance for total, chance in totals.items() if total >= hits))


def _hypergeometric(runs: int, failures: int, picked: int) -> Iterator[tuple[int, float]]:
    for hits in range(max(0, picked + failures - runs), min(picked, failures) + 1):
        ways = _log_comb(failures, hits) + _log_comb(runs - failures, picked - hits) - _log_comb(runs, picked)
        if (chance := math.exp(ways)) > _NEGLIGIBLE:
            yield hits, chance


def _log_comb(whole: int, part: int) -> float:
    return math.lgamma(whole + 1) - math.lgamma(part + 1) - math.lgamma(whole - part + 1)


def grouped(trials: Iterable[Trial], key: Callable[[Trial], _Key | None]) -> dict[_Key, list[Trial]]:
    """Groups trials by a key, and leaves out those whose key is None."""
    groups: dict[_Key, list[Trial]] = {}
    for trial in trials:
        if (name := key(trial)) is not None:
            groups.setdefault(name, []).append(trial)
    return groups


def failure_clusters(judged: Sequence[Trial]) -> JsonObject:
    """Failures by wording, length, step and class.

    Each has `rows`, a `finding`, and `gathers`: the cluster, or None.
    """
    failed = [trial for trial in judged if trial.failed]
    found = {
        "variant": _by_variant(judged),
        "length": _by_length(judged),
        "step": _by_share(
            failed, "at", lambda trial: [trial.went_wrong_at] if trial.went_wrong_at else [], "(none shows)"
        ),
        "class": _by_share(failed, "in the class", lambda trial: trial.classes, CANNOT_TELL),
    }
    return found if failed else {name: cluster | {"finding": _NOTHING_FAILED} for name, cluster in found.items()}


def _failures(trials: Iterable[Trial]) -> int:
    return sum(trial.failed for trial in trials)


def _row(name: str, trials: Sequence[Trial]) -> JsonObject:
    failed = _failures(trials)
    return {"name": name, "failed": failed, "runs": len(trials), "rate": rate(failed, len(trials))}


def _by_variant(judged: Sequence[Trial]) -> JsonObject:
    """Compares wordings only within a task, so that a hard task is not mistaken for a bad wording."""
    rows = [_row(name, group) for name, group in grouped(judged, lambda trial: trial.variant).items()]
    rows.sort(key=lambda row: (-row["rate"], row["name"]))
    strata: dict[str, dict[str, tuple[int, tuple[int, int, int]]]] = {}
    for task, trials in grouped(judged, lambda trial: trial.task).items():
        for name, group in grouped(trials, lambda trial: trial.variant).items():
            if len(group) < len(trials):
                strata.setdefault(name, {})[task] = _failures(group), (len(trials), _failures(trials), len(group))
    suspects = [(name, "", list(by_task.values())) for name, by_task in strata.items()]
    suspects += [
        (name, f" of {task}", [one])
        for name, by_task in strata.items()
        if len(by_task) > 1
        for task, one in by_task.items()
    ]
    if not suspects:
        return {"rows": rows, "gathers": None, "finding": "No task was tried in more than one wording."}
    chance, name, where, parts = min(
        (p_value(sum(hits for hits, _ in parts), (stratum for _, stratum in parts)), name, where, parts)
        for name, where, parts in suspects
    )
    # With many wordings, one will look bad by chance.
    if chance * len(suspects) > _SIGNIFICANCE:
        return {"rows": rows, "gathers": None, "finding": "No wording fails more often than chance would explain."}
    hits = sum(hits for hits, _ in parts)
    runs, failures, picked = map(sum, zip(*(stratum for _, stratum in parts), strict=True))
    counts = f"{hits} of {picked} failed, against {failures - hits} of {runs - picked} in other wordings"
    return {"rows": rows, "gathers": name, "finding": f"Failures gather in the wording {name}{where}: {counts}."}


def _by_length(judged: Sequence[Trial]) -> JsonObject:
    lengths = sorted(trial.calls for trial in judged)
    if len(set(lengths)) < 2:
        return {"rows": [], "gathers": None, "finding": "The runs do not differ in length."}
    quartiles = statistics.quantiles(lengths, n=4, method="inclusive")
    middle = min(int(quartiles[1]), max(length for length in lengths if length < lengths[-1]))
    bands = grouped(
        sorted(judged, key=lambda trial: trial.calls), lambda trial: sum(trial.calls > n for n in (*quartiles, middle))
    )
    rows = [_row(_span(group[0].calls, group[-1].calls), group) for group in bands.values()]
    long = [trial for trial in judged if trial.calls > middle]
    hits, failures = _failures(long), _failures(judged)
    gathers = p_value(hits, [(len(judged), failures, len(long))]) <= _SIGNIFICANCE
    said = "Failures gather in long runs" if gathers else "Long runs fail no more often than chance would explain"
    counts = f"{hits} of {len(long)} with over {middle} calls, against {failures - hits} of {len(judged) - len(long)}"
    return {"rows": rows, "gathers": f"over {middle} calls" if gathers else None, "finding": f"{said}: {counts}."}


def _span(least: int, most: int) -> str:
    return f"{least} to {most} calls" if least < most else f"{least} call{'s' * (least != 1)}"


def _by_share(failed: Sequence[Trial], word: str, places: Callable[[Trial], Iterable[str]], none: str) -> JsonObject:
    counts = Counter(place for trial in failed for place in sorted(places(trial)) or [none])
    rows: list[JsonObject] = [
        {"name": name, "failed": count, "runs": len(failed), "rate": rate(count, len(failed))}
        for name, count in counts.most_common()
    ]
    name, count = next(((name, count) for name, count in counts.most_common() if name != none), (None, 0))
    if count >= _SMALLEST_CLUSTER and count * 2 > len(failed):
        finding = f"Failures gather {word} {name}: {count} of {len(failed)} failed runs."
        return {"rows": rows, "gathers": name, "finding": finding}
    if name is None:
        finding = "The records of the failed runs do not say."
    else:
        too_few = len(failed) < _SMALLEST_CLUSTER
        finding = "Too few runs failed to tell." if too_few else "No single one accounts for most failed runs."
    return {"rows": rows, "gathers": None, "finding": finding}
