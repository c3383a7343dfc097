"""The figures of a small ledger and a large one in, Markdown and a verdict out."""

from statistics import median

from bench.cpu.rows import FEW
from bench.figures import spread
from bench.scale import replicas
from bench.scale.measure import Measured

MOST_GROWTH = 1.5
MOST_GROWTH_OF_A_PAGE = 2

_FIGURES = ("latency", "cpu")


def growth(small: Measured, large: Measured, name: str, figure: str) -> list[float]:
    """The large ledger's figure over the small one's, within each round."""
    pairs = zip((small.samples | small.pages)[name], (large.samples | large.pages)[name], strict=True)
    return [getattr(late, figure) / getattr(early, figure) for early, late in pairs]


def missed(small: Measured, large: Measured) -> list[str]:
    targets = dict.fromkeys(small.samples, MOST_GROWTH) | dict.fromkeys(small.pages, MOST_GROWTH_OF_A_PAGE)
    return [
        name
        for name, most in targets.items()
        if any(median(growth(small, large, name, figure)) > most for figure in _FIGURES)
    ]


def markdown(small: Measured, large: Measured) -> str:
    few, many = f"{small.operations:,}", f"{large.operations:,}"
    lines = [
        f"| Request | ms at {few} | ms at {many} | Ratio | CPU ms at {few} | CPU ms at {many} | Ratio | Target |",
        "|---|--:|--:|--:|--:|--:|--:|---|",
    ]
    over = missed(small, large)
    for name in small.samples:
        cells = []
        for figure in _FIGURES:
            cells += [f"{median(getattr(one, figure) for one in it.samples[name]):.2f}" for it in (small, large)]
            cells.append(spread(growth(small, large, name, figure), ".2f"))
        lines.append(f"| {name} | {' | '.join(cells)} | {'over' if name in over else 'within'} {MOST_GROWTH} |")
    lines += ["", "| Operations | Bytes stored for each | Seconds to start |", "|--:|--:|--:|"]
    for it in (small, large):
        lines.append(
            f"| {it.operations:,} | {it.stored_bytes // it.operations:,} | {spread(it.start_seconds, '.1f')} |"
        )
    if small.pages:
        lines += ["", f"| Page | CPU ms at {few} | CPU ms at {many} | Ratio | Target |", "|---|--:|--:|--:|---|"]
    for name in small.pages:
        cells = [f"{median(one.cpu for one in it.pages[name]):.1f}" for it in (small, large)]
        cells.append(spread(growth(small, large, name, "cpu"), ".2f"))
        lines.append(
            f"| {name} | {' | '.join(cells)} | {'over' if name in over else 'within'} {MOST_GROWTH_OF_A_PAGE} |"
        )
    if large.by_replicas:
        lines += ["", f"Writes from {FEW} connections at {many}:", "", *_replicas(large.by_replicas)]
    for name in over:
        if name in large.plans:
            lines += ["", f'The plan of "{name}" at {many}:', "", "```", *large.plans[name], "```"]
    return "\n".join(lines)


def _replicas(samples: replicas.Samples) -> list[str]:
    lines = [
        "| Replicas | Runs | Writes per second | CPU µs per write, gateways | The same, database | p50 ms | p99 ms |",
        "|--:|---|--:|--:|--:|--:|--:|",
    ]
    for (count, runs), taken in samples.items():
        figures = [
            (
                it.calls_per_second,
                it.microseconds_per_call,
                it.ledger_counts.total() / it.calls,
                it.p50 * 1e3,
                it.p99 * 1e3,
            )
            for it in taken
        ]
        cells = [spread(column, ",.0f") for column in zip(*figures, strict=True)]
        lines.append(f"| {count} | {runs} | {' | '.join(cells)} |")
    return lines
