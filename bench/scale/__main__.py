"""Compares what requests cost on a small ledger and a large one. Exits with 1 if a check or the target fails."""

import argparse
import os
import sys
from pathlib import Path

from bench import command
from bench.figures import machine
from bench.scale import report, seed
from bench.scale.measure import DATABASES, Measured, measure


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.scale", description=__doc__)
    parser.add_argument("--ledger", action="append", choices=DATABASES, help="repeat it for more (default: both)")
    # Search reads the newest 20,000 operations, so a smaller ledger would give it less to do.
    parser.add_argument("--small", type=int, default=20_000, help="operations (default: %(default)s)")
    parser.add_argument("--large", type=int, default=1_000_000, help="operations (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=5, help="samples of each row (default: %(default)s)")
    parser.add_argument("--calls", type=int, default=100, help="most requests in a sample (default: %(default)s)")
    options = parser.parse_args()
    if not (options.rounds > 0 and options.calls > 0):
        parser.error("--rounds and --calls must be more than 0")
    # With fewer, a filtered list would not fill its page.
    least = 2 * seed.OPERATIONS
    if not least <= options.small < options.large or options.small % seed.OPERATIONS or options.large % seed.OPERATIONS:
        parser.error(f"--small and --large must be rising multiples of {seed.OPERATIONS}, from {least} up")
    return options


async def _collect(options: argparse.Namespace, folder: Path) -> dict[str, list[Measured]]:
    sizes = (options.small, options.large)
    return {
        database: await measure(database, sizes, options.rounds, options.calls, folder)
        for database in dict.fromkeys(options.ledger or DATABASES)
    }


def main() -> int:
    options, load = _options(), os.getloadavg()[0]
    results = command.run(lambda folder: _collect(options, folder))
    for database, (small, large) in results.items():
        print(f"Ledger: {database}\n\n{report.markdown(small, large)}\n")
    print(f"Median (least to most) of {options.rounds} rounds. {machine()}. Load average at the start: {load:.1f}.")
    return 1 if any(report.missed(small, large) for small, large in results.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
