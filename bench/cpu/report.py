"""Samples in, Markdown tables and verdicts out."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from bench.cpu import delay
from bench.cpu.measure import Sample
from bench.cpu.rows import GOALS, Row, Setup
from bench.cpu.scenarios import READ
from bench.figures import spread

Samples = Mapping[Row, Sequence[Sample]]


@dataclass(frozen=True)
class Target:
    name: str
    values: list[float]
    """One for each round."""
    bound: float
    at_least: bool = False

    @property
    def missed(self) -> bool:
        return median(self.values) < self.bound if self.at_least else median(self.values) > self.bound


def targets(samples: Samples) -> Iterator[Target]:
    for goal in GOALS:
        if pairs := list(zip(samples.get(goal.row, ()), samples.get(goal.peer, ()), strict=False)):
            name = f"{goal.row}, against {goal.peer_setup}"
            cpu = [ours.microseconds_per_call / theirs.microseconds_per_call for ours, theirs in pairs]
            yield Target(f"{name}: CPU", cpu, goal.most_cpu)
            if goal.least_rate:
                rates = [ours.calls_per_second / theirs.calls_per_second for ours, theirs in pairs]
                yield Target(f"{name}: calls per second", rates, goal.least_rate, at_least=True)


def verdicts(found: Sequence[Target]) -> str:
    lines = [
        f"| {it.name} | {spread(it.values, '.3g')} | at {'least' if it.at_least else 'most'} {it.bound:.3g} "
        f"| {'missed' if it.missed else 'met'} |"
        for it in found
    ]
    return _markdown("| What | Measured | Target | |", "|---|--:|--:|---|", lines)


def table(samples: Samples) -> str:
    lines = []
    for row in _in_reading_order(samples):
        taken = samples[row]
        rate = spread([it.calls_per_second for it in taken], ",.0f")
        if row.setup is not Setup.DIRECT:
            bare = list(zip(taken, samples[row.baseline], strict=True))
            added = [
                spread([(getattr(it, share) - getattr(other, share)) * 1000 for it, other in bare], ",.1f")
                for share in ("p50", "p99")
            ]
            cpu = spread([it.microseconds_per_call for it in taken], ",.0f")
            lines.append(_line(row, [cpu, rate, *added, f"{median(it.resident for it in taken) / 1e6:.0f}"]))
        elif row.scenario == READ:
            lines.append(_line(row, ["", rate, "", "", ""]))
    head = "| Proxy | Call | Connections | CPU µs per call | Calls per second | Added ms, p50 | Added ms, p99 | MB |"
    return _markdown(head, "|---|---|--:|--:|--:|--:|--:|--:|", lines)


def traffic(samples: Samples) -> str:
    """What went to the database for each call, in the rows where a relay counts it."""
    lines = [
        _line(row, [spread([it.ledger_counts[name] / it.calls for it in taken], ".2f") for name in delay.COUNTED])
        for row, taken in samples.items()
        if taken[0].ledger_counts
    ]
    head = f"| Proxy | Call | Connections | {' | '.join(f'{name} per call' for name in delay.COUNTED)} |"
    return _markdown(head, "|---|---|--:|--:|--:|--:|", lines)


def _in_reading_order(samples: Samples) -> list[Row]:
    return sorted(samples, key=lambda row: (list(Setup).index(row.setup), row.scenario.name, row.connections))


def _line(row: Row, figures: Sequence[str]) -> str:
    return f"| {' | '.join([row.setup, row.scenario.name, str(row.connections), *figures])} |"


def _markdown(head: str, alignment: str, lines: Sequence[str]) -> str:
    return "\n".join([head, alignment, *lines]) if lines else ""
