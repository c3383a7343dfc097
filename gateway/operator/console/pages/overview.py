"""The plots, from the hourly counters, and the reliability report on the latest runs."""

import asyncio

from gateway.background import hourly_stats
from gateway.db.sql import Transaction
from gateway.db.tables.hourly_stats import FIGURES
from gateway.ledger import queries
from gateway.ledger.runs import Run
from gateway.operator import search
from gateway.operator.console import plots
from gateway.operator.console.viewers import Page, Shown, Viewer
from gateway.protocol.jsonvalue import JsonObject
from gateway.runs import record
from gateway.times import DAY, HOUR
from gateway.tools.reliability.report import report

# The length of a bar, and how many there are.
_PERIODS = {"24h": (HOUR, 24), "7d": (6 * HOUR, 28), "30d": (DAY, 30)}
_RUNS = ("25", "100", "250")


async def show(viewer: Viewer) -> Shown:
    period, most = viewer.choice("period", list(_PERIODS)) or "24h", int(viewer.choice("runs", _RUNS) or _RUNS[0])
    step, bars = _PERIODS[period]

    def ask(tx: Transaction) -> dict[str, object]:
        first = tx.now - tx.now % step - (bars - 1) * step
        totals = {name: [0] * bars for name in FIGURES}
        by_hour, behind = hourly_stats.since(tx, first)
        for hour, counts in by_hour.items():
            for name, count in counts.items():
                totals[name][min((hour - first) // step, bars - 1)] += count
        starts = range(first, first + bars * step, step)
        return {"plots": {name: plots.plot(starts, totals[name]) for name in FIGURES}, "behind": behind}

    await viewer.gateway.call_recorder.flush()
    facts = {"period": period, "periods": list(_PERIODS), "sizes": _RUNS, "millionths": hourly_stats.MILLIONTHS}
    return Shown("overview", facts | await viewer.gateway.ledger.read(ask) | await _report(viewer, most))


async def _report(viewer: Viewer, most: int) -> JsonObject:
    gateway, config = viewer.gateway, viewer.gateway.config
    equal = {"group_name" if name == "group" else name: it for name, it in viewer.given("group", "principal").items()}

    def choose(tx: Transaction) -> tuple[int, list[Run]]:
        latest = search.runs_where(tx, equal, queries.Page(most)).items
        return len(latest), [run for run in reversed(latest) if not search.has_long_record(tx, run)]

    found, runs = await gateway.ledger.read(choose)
    records = [await record.record_of(gateway, run) for run in runs]
    lines = (record.lines_of(it, config, contents=False) for it in records)
    return {"report": await asyncio.to_thread(report, lines, None, config), "too_long": found - len(runs)}


PAGES = [Page("/overview", show)]
