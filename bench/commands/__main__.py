"""Times a gateway's start and the commands, and weighs a gateway at rest. Exits with 1 if a target is missed.

`python -m bench.connect` times `connect`.
"""

import argparse
import asyncio
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median

import aiohttp

from bench import command, gateways, intents, processes, upstream
from bench.commands import timing
from bench.figures import machine, spread

_READY_SECONDS = 1.5
_RESIDENT_MEGABYTES = 100
_TARGET_SECONDS = {"ops list": 0.4, "policy check": 2}
_FIRST_WRITES = 20


def _row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|")


async def _start(settings: Mapping[str, object], folder: Path) -> tuple[float, float, float, float]:
    """The seconds until it is ready, their CPU, the seconds until its first write is done, and its megabytes."""
    async with gateways.serving(settings, folder, "start", gateways.keeping_bytecode(folder)) as gateway:
        ready, cpu = time.monotonic(), processes.cpu_seconds(gateway.process.pid)
        await timing.write_run(gateway, 1, f"first-{gateway.token}")
        first_write = gateway.start_seconds + time.monotonic() - ready
        await timing.write_run(gateway, _FIRST_WRITES, f"next-{gateway.token}")
        async with aiohttp.ClientSession(gateway.origin, headers=gateway.operator) as http:
            for path in ("/readyz", "/metrics", "/v1/operations"):
                async with http.get(path, raise_for_status=True) as response:
                    await response.read()
        await asyncio.sleep(1)
        return gateway.start_seconds, cpu, first_write, processes.resident_bytes([gateway.process.pid]) / 2**20


async def _print_starts(folder: Path, operations: int, rounds: int) -> bool:
    """Whether the targets hold."""
    met = True
    async with upstream.serving() as server:
        upstreams = {"shop": {"url": server.url, "tools": intents.POLICY}}
        new = [{"ledger": f"sqlite:///{folder}/new-{n}.db", "upstreams": upstreams} for n in range(rounds)]
        large = await timing.filled_ledger(folder, server.url, operations)
        # It may compile the source.
        await _start(large, folder)
        ready, resident = f"Ready, s (target {_READY_SECONDS})", f"At rest, MiB (target {_RESIDENT_MEGABYTES})"
        _row("Ledger", ready, "Its CPU, s", "First write done, s", resident)
        print("|---|--:|--:|--:|--:|")
        ledgers: dict[str, Sequence[Mapping[str, object]]] = {
            "New": new,
            f"{operations:,} operations": [large] * rounds,
        }
        for name, starts in ledgers.items():
            samples = [await _start(settings, folder) for settings in starts]
            *times, megabytes = ([sample[place] for sample in samples] for place in range(4))
            _row(name, *(spread(seconds, ".2f") for seconds in times), spread(megabytes, ".0f"))
            met &= median(times[0]) <= _READY_SECONDS and median(megabytes) <= _RESIDENT_MEGABYTES
    return met


async def _print_commands(folder: Path) -> bool:
    """Whether the targets hold."""
    variables, met = gateways.keeping_bytecode(folder), True
    usual, tenfold = [await timing.time_commands(folder / f"size-{size}", size, variables) for size in (1, 10)]
    _row("Command", "Usual size, s", "CPU, s", "Ten times that, s", "CPU, s", "Target, s")
    print("|---|--:|--:|--:|--:|--:|")
    for name, costs in usual.items():
        target = _TARGET_SECONDS.get(name.partition(",")[0])
        _row(f"`{name}`", *(f"{seconds:.2f}" for seconds in (*costs, *tenfold[name])), target or "")
        met &= target is None or tenfold[name].seconds <= target
    return met


async def _measure(folder: Path, options: argparse.Namespace) -> bool:
    met = options.only == "commands" or await _print_starts(folder, options.operations, options.rounds)
    print()
    met &= options.only == "start" or await _print_commands(folder)
    print(f"\nStarts: median (least to most) of {options.rounds}. Commands: one run each. {machine()}.")
    return met


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.commands", description=__doc__)
    parser.add_argument("--only", choices=("start", "commands"))
    parser.add_argument("--operations", type=int, default=1_000_000, help="in the large ledger (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=5, help="starts on each ledger (default: %(default)s)")
    options = parser.parse_args()
    return 0 if command.run(lambda folder: _measure(folder, options)) else 1


if __name__ == "__main__":
    sys.exit(main())
