"""Measures the gateway beside other proxies. Exits with 1 if a check fails or a target is missed."""

import argparse
import contextlib
import math
import os
import re
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from bench import command, isolation, upstream
from bench.checks import Invalid
from bench.cpu import lineup, report
from bench.cpu.chart import chart
from bench.cpu.measure import Cell, Sample, measure
from bench.cpu.rows import FEW, ONE, Row, Setup, pick
from bench.figures import in_turn, machine

# Node compiles the code that runs most while it runs, and supergateway gets cheaper for about this many calls.
_WARMING_CALLS = {Setup.SUPERGATEWAY: {FEW: 8000, ONE: 1500}}
_USUAL_WARMING_CALLS = {FEW: 100}
_BASELINE_SHARE = 0.2


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text, re.IGNORECASE)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"not a regular expression: {error}") from None


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.cpu", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="samples of each row (default: %(default)s)")
    parser.add_argument("--calls", type=int, default=5000, help="most calls in a sample (default: %(default)s)")
    parser.add_argument("--seconds", type=float, default=1, help="most seconds in a sample (default: %(default)s)")
    parser.add_argument("--brief", action="store_true", help="only the rows that have targets, and their peers")
    parser.add_argument("--only", type=_pattern, metavar="REGEX", help="only the rows that match, and their peers")
    parser.add_argument("--alone", action="store_true", help="leave out the other proxies and PostgreSQL")
    parser.add_argument("--list", action="store_true", help="name the rows, and measure nothing")
    parser.add_argument("--chart", type=Path, metavar="FILE", help=f"draw the rows at {FEW} connections, as SVG")
    options = parser.parse_args()
    if not (options.rounds > 0 and options.calls > 0 and options.seconds > 0):
        parser.error("--rounds, --calls and --seconds must be more than 0")
    options.rows = pick(options.only, brief=options.brief, alone=options.alone)
    if not options.rows:
        parser.error("--only matches no row (--list names them)")
    if options.chart and not any(row.connections == FEW for row in options.rows):
        parser.error(f"--chart needs a row at {FEW} connections")
    return options


def _prepare(setups: set[Setup]) -> None:
    """Installs the peers. With supergateway, the whole benchmark starts again where there is only loopback."""
    try:
        lineup.install(setups)
        if Setup.SUPERGATEWAY in setups and not isolation.is_isolated():
            isolation.become([sys.executable, *sys.orig_argv[1:]], isolation.as_same_user())
    except Invalid as error:
        sys.exit(f"the benchmark failed: {error}")
    except FileNotFoundError:
        sys.exit("supergateway listens on every interface, so it needs Linux's `unshare` (or run with --alone)")


async def _warm(cells: Iterable[Cell], most_calls: int) -> None:
    for cell in dict.fromkeys(replace(cell, connections=FEW) for cell in cells):
        for connections, calls in _WARMING_CALLS.get(Setup(cell.proxy.name), _USUAL_WARMING_CALLS).items():
            await measure(replace(cell, connections=connections), min(calls, most_calls), math.inf)


async def _collect(options: argparse.Namespace, folder: Path) -> report.Samples:
    """Raises Invalid."""
    rows: list[Row] = options.rows
    samples: dict[Row, list[Sample]] = {row: [] for row in rows}
    async with upstream.serving() as server, contextlib.AsyncExitStack() as stack:
        proxies = await lineup.start(stack, (row.setup for row in rows), server, folder)
        cells = {row: Cell(proxies[row.setup], row.scenario, row.connections) for row in rows}
        await _warm(cells.values(), 2 * options.calls)
        for number in range(options.rounds):
            print(f"round {number + 1} of {options.rounds}", file=sys.stderr)
            for row in in_turn(rows, number):
                seconds = options.seconds * (_BASELINE_SHARE if row.setup is Setup.DIRECT else 1)
                samples[row].append(await measure(cells[row], options.calls, seconds))
    return samples


def main() -> int:
    options, load = _options(), os.getloadavg()[0]
    if options.list:
        print(*(row for row in options.rows if row.setup is not Setup.DIRECT), sep="\n")
        return 0
    _prepare({row.setup for row in options.rows})
    samples = command.run(lambda folder: _collect(options, folder))
    targets = list(report.targets(samples))
    print(*filter(None, [report.table(samples), report.traffic(samples), report.verdicts(targets)]), sep="\n\n")
    print(f"\nMedian (least to most) of {options.rounds} rounds. {machine()}. Load average at the start: {load:.1f}.")
    if options.chart:
        options.chart.write_text(chart(samples))
    return 1 if any(target.missed for target in targets) else 0


if __name__ == "__main__":
    sys.exit(main())
