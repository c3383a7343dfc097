"""Prints the report of `onceward policy suggest`."""

import itertools
import sys
from typing import Any

from gateway.cli.terminal import visible
from gateway.text import counted


def print_suggestions(report: dict[str, Any], *, write: bool) -> None:
    for upstream, drafts in itertools.groupby(report["drafts"], lambda draft: draft["upstream"]):
        print(visible(f"Tools of {upstream} that had no rule, the risky ones first:"), end="\n\n")
        print(*(visible(f"  {draft['line']}") for draft in drafts), sep="\n", end="\n\n")
    for problem in report["problems"]:
        print(visible(problem), file=sys.stderr)
    drafted = sum(draft["rule"] is not None for draft in report["drafts"])
    if unsure := len(report["drafts"]) - drafted:
        print(f"{counted(unsure, 'tool')} got no draft. Check what each does, and write its rule yourself.")
    if report["written"]:
        print(visible(f"Wrote {counted(drafted, 'rule')} to {' and '.join(report['written'])}."))
    elif drafted and not write:
        print(f"Nothing was written. Run this with --write to add {counted(drafted, 'rule')}.")
    else:
        print("There is nothing to add.")
