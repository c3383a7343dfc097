"""Counts a shop's effects while scripted agents meet faults. Exits with 1 if the gateway breaks a promise."""

import argparse
import asyncio
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from bench import command
from bench.faults import report, trial
from bench.faults.episodes import Episode, every_episode
from bench.faults.setups import Setup
from bench.figures import machine

# It shares no factor with the number of agents or of servers, so each fault meets several of both.
_BRIEF_STEP = 7


def _options() -> tuple[argparse.Namespace, list[Episode]]:
    parser = argparse.ArgumentParser(prog="python -m bench.faults", description=__doc__)
    parser.add_argument(
        "--setup", action="append", choices=list(map(str, Setup)), help="repeat it for more (default: all)"
    )
    parser.add_argument("--brief", action="store_true", help="play every seventh episode")
    parser.add_argument("--only", default="", metavar="REGEX", help="play the episodes whose names match")
    parser.add_argument("--show", action="store_true", help="print each episode's calls in place of the tables")
    parser.add_argument("--seed", type=int, default=1, help="of each episode's write and client (default: %(default)s)")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="a new folder, for the policies, logs and ledgers")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the tables")
    options = parser.parse_args()
    if options.keep and options.keep.exists():
        parser.error(f"--keep: {options.keep} exists already")
    episodes = every_episode(options.seed)
    try:
        chosen = [it for it in episodes[:: _BRIEF_STEP if options.brief else 1] if re.search(options.only, it.name)]
    except re.error as error:
        parser.error(f"--only: {error}")
    if not chosen:
        parser.error(f"--only: no episode matches (their names look like {episodes[-1].name})")
    return options, chosen


async def _trials(setups: Sequence[Setup], episodes: Sequence[Episode], folder: Path) -> report.Trials:
    print(f"playing {len(episodes)} episodes under each of: {', '.join(setups)}", file=sys.stderr)
    async with asyncio.TaskGroup() as tasks:
        trials = {setup: tasks.create_task(trial.run(setup, episodes, folder / setup)) for setup in setups}
    return {setup: task.result() for setup, task in trials.items()}


def main() -> int:
    options, episodes = _options()
    setups = [setup for setup in Setup if setup in (options.setup or list(Setup))]
    trials = command.run(lambda folder: _trials(setups, episodes, (options.keep or folder).absolute()))
    if options.json:
        print(report.as_json(trials, {"seed": options.seed, "machine": machine()}))
    elif options.show:
        print(*(report.transcript(it) for played in trials.values() for it in played), sep="\n\n")
    else:
        print(f"{report.tables(trials)}\n\nSeed {options.seed}. {machine()}.")
    failures = report.failures(trials)
    for failure in failures:
        print(failure, file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
