"""Measures each thing that can grow at its usual size and at ten times that, and soaks the gateway with calls.

Exits with 1 if a check fails or a target is missed.
"""

import argparse
import asyncio
import contextlib
import os
import sys
from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median

import aiohttp

from bench import calls, command, proxies, upstream
from bench.checks import expect
from bench.cpu.measure import Cell, Sample, measure
from bench.cpu.report import Target, verdicts
from bench.cpu.rows import FEW
from bench.cpu.scenarios import READ, WRITE, Scenario
from bench.figures import in_turn, machine, spread
from bench.processes import resident_bytes
from bench.proxies import Proxy
from bench.upstream import Upstream

_CALLS, _SECONDS = 5000, 1
_SOAK_PARTS = 20
_MOST_AT_REST = 200e6


@dataclass(frozen=True)
class Load:
    what: str
    size: str
    scenario: Scenario = WRITE
    rules: Mapping[str, object] = field(default_factory=dict, compare=False)
    streams: int = 0
    earlier_calls: int = 0


def _rules(count: int) -> dict[str, object]:
    return {f"tool_{n}{'_*' if n % 2 else ''}": {"key": "id", "allow": f"args.amount < {n}"} for n in range(count)}


_PAIRS = [
    [
        Load("Request and result", f"{it} kB each", replace(WRITE, request_size=it * 1000, result_size=it * 1000))
        for it in (10, 100)
    ],
    [Load("Rules in the policy", f"{it:,}", rules=_rules(it)) for it in (100, 1000)],
    [Load("Live runs", f"{it:,}", replace(WRITE, runs=it), earlier_calls=it) for it in (500, 5000)],
    [Load("Calls in one run", f"{it:,}", earlier_calls=it) for it in (1000, 10_000)],
    [Load("Idle streams", f"{it:,}", READ, streams=it) for it in (0, 200, 2000)],
]


@contextlib.asynccontextmanager
async def _idle(proxy: Proxy, server: Upstream, count: int) -> AsyncGenerator[None]:
    headers, before = calls.headers("", legacy=True), server.streams
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout()) as http:
        streams = [await http.get(proxy.url, headers=headers) for _ in range(count)]
        yield
        expect("streams that stayed open", server.streams - before, count)
        for stream in streams:
            stream.close()


async def _grow(loads: list[Load], rounds: int, server: Upstream, folder: Path) -> dict[Load, list[Sample]]:
    """Each load has a gateway of its own, so that its memory is its own."""
    samples: dict[Load, list[Sample]] = {load: [] for load in loads}
    async with contextlib.AsyncExitStack() as stack:
        cells = {}
        for load in loads:
            proxy = await stack.enter_async_context(
                proxies.onceward(server, folder, f"g{abs(hash(load))}", rules=load.rules)
            )
            await stack.enter_async_context(_idle(proxy, server, load.streams))
            cells[load] = Cell(proxy, load.scenario, FEW)
            await measure(cells[load], 300, _SECONDS)
        for number in range(rounds):
            for load in in_turn(loads, number):
                samples[load].append(await measure(cells[load], _CALLS, _SECONDS, earlier_calls=load.earlier_calls))
    while server.streams:
        await asyncio.sleep(0.05)
    return samples


async def _growth(rounds: int, folder: Path) -> list[Target]:
    print("| What grows | Size | Call | CPU µs per call | p50 ms | MB |\n|---|--:|---|--:|--:|--:|")
    targets = []
    async with upstream.serving() as server:
        for loads in _PAIRS:
            samples = await _grow(loads, rounds, server, folder)
            for load, taken in samples.items():
                cpu, wait = (
                    spread([it.microseconds_per_call for it in taken], ",.0f"),
                    spread([it.p50 * 1000 for it in taken], ".1f"),
                )
                figures = f"{cpu} | {wait} | {taken[-1].resident / 1e6:.0f}"
                print(f"| {load.what} | {load.size} | {load.scenario.name} | {figures} |", flush=True)
            first, last = loads[0], loads[-1]
            pairs = list(zip(samples[last], samples[first], strict=True))
            # Only a larger body makes each call a larger job.
            most = 1.2 if last.streams else 10 if last.scenario.request_size else 1.5
            name = f"{last.what}: {last.size} against {first.size}"
            targets.append(
                Target(
                    f"{name}, CPU",
                    [one.microseconds_per_call / other.microseconds_per_call for one, other in pairs],
                    most,
                )
            )
            if last.streams:
                targets.append(Target(f"{name}, p50", [one.p50 / other.p50 for one, other in pairs], most))
    return targets


async def _soak(total: int, folder: Path) -> list[Target]:
    """Reads and writes in turn, in runs of about a hundred calls."""
    each, samples = max(total // _SOAK_PARTS, 1), []
    async with upstream.serving() as server, proxies.onceward(server, folder, export_spans=True) as proxy:
        at_rest = resident_bytes(proxy.pids)
        for part in range(_SOAK_PARTS):
            scenario = replace(WRITE if part % 2 else READ, runs=max(each // 100, 1))
            samples.append(await measure(Cell(proxy, scenario, FEW), each, float("inf")))
            print(f"{(part + 1) * each:,} calls: {samples[-1].resident / 1e6:.0f} MB", file=sys.stderr)
        stored = sum(path.stat().st_size for path in folder.glob("onceward.db*"))
    early, late = samples[_SOAK_PARTS // 4 : _SOAK_PARTS // 2], samples[-_SOAK_PARTS // 4 :]
    memory = [median(it.resident for it in part) for part in (early, late)]
    print(f"{at_rest / 1e6:.0f} MB at rest, {memory[0] / 1e6:.0f} MB in the second quarter of the calls,")
    print(f"and {memory[1] / 1e6:.0f} MB in the last. The ledger holds {stored / 1e6:,.0f} MB.")
    return [
        Target("Memory at rest, MB", [at_rest / 1e6], _MOST_AT_REST / 1e6),
        Target("Memory, the last quarter against the second", [memory[1] / memory[0]], 1.1),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.growth", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="samples of each row (default: %(default)s)")
    parser.add_argument("--soak", type=int, metavar="CALLS", help="soak with this many calls instead")
    options, load = parser.parse_args(), os.getloadavg()[0]
    if options.rounds < 1 or (options.soak is not None and options.soak < 1):
        parser.error("--rounds and --soak must be more than 0")
    targets = command.run(
        lambda folder: _soak(options.soak, folder) if options.soak else _growth(options.rounds, folder)
    )
    print(f"\n{verdicts(targets)}\n\n{machine()}. Load average at the start: {load:.1f}.")
    return 1 if any(target.missed for target in targets) else 0


if __name__ == "__main__":
    sys.exit(main())
