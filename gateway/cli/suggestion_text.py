"""Prints the report of `onceward policy suggest`."""

import itertools
import sys
from typing import Any

from gateway.cli.terminal import print_table, visible
from gateway.config import yaml_text
from gateway.text import counted


def print_suggestions(report: dict[str, Any]) -> None:
    for upstream, drafts in itertools.groupby(report["drafts"], lambda draft: draft["upstream"]):
        print(visible(f"Drafts for the tools of {upstream} that have no rule, the risky ones first:"), end="\n\n")
        print(*(visible(f"  {draft['line']}") for draft in drafts), sep="\n", end="\n\n")
    for upstream, probes in itertools.groupby(report["probes"], lambda probe: probe["upstream"]):
        print(visible(f"What reads have shown of the writes to {upstream}:"), end="\n\n")
        print(*(visible(line) for probe in probes for line in _probe_lines(probe)), sep="\n", end="\n\n")
    for upstream, pairs in itertools.groupby(report["pairs"], lambda pair: pair["upstream"]):
        print(visible(f"Your own rules are not changed. To learn probes for those of {upstream}, add:"), end="\n\n")
        print_table(((pair["tool"], f"learn: {yaml_text.flow(pair['learn'])}") for pair in pairs), indent="  ")
        print()
    for problem in report["problems"]:
        print(visible(problem), file=sys.stderr)
    drafted = sum(draft["rule"] is not None for draft in report["drafts"])
    if unsure := len(report["drafts"]) - drafted:
        print(f"{counted(unsure, 'tool')} got no draft. Check what each does, and write its rule yourself.")
    counts = {"rule": drafted, "probe": sum(probe["verify"] is not None for probe in report["probes"])}
    additions = " and ".join(counted(count, noun) for noun, count in counts.items() if count)
    if report["written"]:
        print(visible(f"Wrote {additions} to {' and '.join(report['written'])}."))
    elif additions:
        print(f"Nothing was written. Run this with --write to add {additions}.")
    else:
        print("There is nothing to write.")
    if counts["probe"]:
        print(
            "A probe lets a lost write be sent again after absent_after. Raise it for a server that can commit later."
        )


def _probe_lines(probe: dict[str, Any]) -> list[str]:
    lines = [f"  {probe['tool']}"]
    for read in probe["reads"]:
        objection = f". Not good enough: {read['objection']}" if read["objection"] else ""
        lines.append(f"    {read['tool']}: {read['seen']}{objection}.")
    if probe["verify"]:
        lines.append(f"    verify: {yaml_text.flow(probe['verify'])}")
    if probe["not_written"]:
        lines.append(f"    Write its verify yourself: {probe['not_written']}.")
    return lines
