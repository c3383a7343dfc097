"""The arithmetic of a report: pass^k, a rate's interval, and how likely a cluster is by chance."""

import math
from collections.abc import Iterable, Iterator

_Z = 1.959964
_NEGLIGIBLE = 1e-15


def rate(part: float, whole: int) -> float | None:
    """The share, rounded so that a mean which is exactly at a threshold does not fall just below it."""
    return round(part / whole, 10) if whole else None


def pass_ks(trials: int, successes: int) -> Iterator[float]:
    """C(c,k)/C(n,k) for k from 1 to n: the chance that k trials, drawn from these, all succeeded."""
    chance = 1.0
    for drawn in range(trials):
        chance *= max(successes - drawn, 0) / (trials - drawn)
        yield chance


def interval(successes: int, trials: int) -> list[float] | None:
    """The 95% Wilson score interval of a success rate."""
    if not trials:
        return None
    middle = successes + _Z**2 / 2
    reach = _Z * math.sqrt(successes * (trials - successes) / trials + _Z**2 / 4)
    return [round(min(1.0, max(0.0, bound / (trials + _Z**2))), 4) for bound in (middle - reach, middle + reach)]


def chance_of(hits: int, strata: Iterable[tuple[int, int, int]]) -> float:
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
