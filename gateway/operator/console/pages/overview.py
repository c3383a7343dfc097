"""The overview: plots of the hourly counters, and the reliability report on the latest runs."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from gateway.background import hourly_stats
from gateway.db.sql import Transaction
from gateway.db.tables.hourly_stats import FIGURES
from gateway.features.costs import span_store
from gateway.ledger import queries
from gateway.ledger.runs import Run
from gateway.operator.console.page import ConsolePage, PageRequest, Render
from gateway.protocol.jsonvalue import JsonObject
from gateway.runs import record
from gateway.times import DAY, HOUR
from gateway.tools.reliability.report import report

_GAP = 0.24
# A bar for one among a million must still be seen.
_LEAST_HEIGHT = 2


@dataclass(frozen=True, slots=True)
class Bar:
    start: int
    value: int
    x: float
    width: float
    height: float


@dataclass(frozen=True, slots=True)
class Plot:
    total: int
    top: int
    """The top of the axis: a round figure that no bar passes."""
    bars: list[Bar]


def plot(starts: Sequence[int], values: Sequence[int]) -> Plot:
    top, slot = _round_above(max(values)), 100 / len(values)
    bars = [
        Bar(
            start,
            value,
            round((number + _GAP / 2) * slot, 2),
            round((1 - _GAP) * slot, 2),
            round(max(100 * value / top, _LEAST_HEIGHT), 1) if value > 0 else 0,
        )
        for number, (start, value) in enumerate(zip(starts, values, strict=True))
    ]
    return Plot(sum(values), top, bars)


def _round_above(value: int) -> int:
    """The next round number. It is even, so that the middle of the axis is a whole number too."""
    scale: int = 10 ** (len(str(max(value, 1))) - 1)
    return next(step * scale for step in (1, 2, 4, 6, 8, 10) if step * scale >= max(value, 2))


# The length of a bar, and how many there are.
_PERIODS = {"24h": (HOUR, 24), "7d": (6 * HOUR, 28), "30d": (DAY, 30)}
_RUNS = ("25", "100", "250")


async def show(request: PageRequest) -> Render:
    period, most = request.choice("period", list(_PERIODS)) or "24h", int(request.choice("runs", _RUNS) or _RUNS[0])
    step, bars = _PERIODS[period]

    def query(tx: Transaction) -> dict[str, object]:
        first = tx.now - tx.now % step - (bars - 1) * step
        totals = {name: [0] * bars for name in FIGURES}
        by_hour, behind = hourly_stats.since(tx, first)
        for hour, counts in by_hour.items():
            for name, count in counts.items():
                totals[name][min((hour - first) // step, bars - 1)] += count
        starts = range(first, first + bars * step, step)
        unpriced = [total.model or span_store.NOT_NAMED for total in span_store.totals_by_model(tx) if total.unpriced]
        return {"plots": {name: plot(starts, totals[name]) for name in FIGURES}, "behind": behind, "unpriced": unpriced}

    await request.gateway.call_recorder.flush()
    facts = {"period": period, "periods": list(_PERIODS), "sizes": _RUNS, "millionths": hourly_stats.MILLIONTHS}
    return Render("overview", facts | await request.gateway.ledger.read(query) | await _report(request, most))


async def _report(request: PageRequest, most: int) -> JsonObject:
    gateway, config = request.gateway, request.gateway.config
    equal = {
        "group_name" if name == "group" else name: value for name, value in request.given("group", "principal").items()
    }

    def choose(tx: Transaction) -> tuple[int, list[Run]]:
        latest = queries.search_runs(tx, equal, queries.Page(most)).items
        return len(latest), [run for run in reversed(latest) if not queries.has_long_record(tx, run)]

    found, runs = await gateway.ledger.read(choose)
    records = [await record.record_of(gateway, run) for run in runs]
    lines = (record.lines_of(run_record, config, contents=False) for run_record in records)
    return {"report": await asyncio.to_thread(report, lines, None, config), "too_long": found - len(runs)}


PAGES = [ConsolePage("/overview", show)]
