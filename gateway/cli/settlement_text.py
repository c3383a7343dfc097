"""Prints a settlement sheet, as a table or as Markdown."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from gateway.cli.terminal import json_text, print_table, visible
from gateway.text import shortened

_Json = dict[str, Any]
_STEP = "step,tool,planned,status,answer,check,checked at,rule,handed on,duplicates,remains".split(",")
_WIDEST = 60
_MARKUP = re.compile(r"[\\`*_\[\]<>|&~#!$@:]|(?<=www)\.")


@dataclass(frozen=True)
class SheetSection:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]


def of_run(sheet: _Json) -> tuple[str, list[SheetSection]]:
    """The headline and the sections."""
    totals = ", ".join(f"{count} {status}" for status, count in sheet["totals"].items() if count) or "no writes"
    orders = [step["compensation"] for step in (*sheet["steps"], *sheet["unplanned"]) if step["compensation"]]
    return f"{sheet['run']} is {'' if sheet['settled'] else 'not '}settled, and {sheet['outcome']}: {totals}.", [
        SheetSection("Goal", (), [[sheet["goal"]]] if sheet["goal"] else []),
        SheetSection("Steps", _STEP, [_step(step) for step in sheet["steps"]]),
        SheetSection("Unplanned writes", _STEP, [_step(step) for step in sheet["unplanned"]]),
        _section_of("End state", sheet["end"], "tool holds checked_at detail"),
        _section_of("Compensations", orders, "operation kind tool task status deadline accepted_by detail"),
        _section_of("Choices", sheet["choices"], "choice by at reason"),
        _section_of("Outstanding", sheet["outstanding"], "kind step operation owners detail"),
    ]


def of_group(sheet: _Json) -> tuple[str, list[SheetSection]]:
    headline = (
        f"The group {sheet['group']} is {'' if sheet['settled'] else 'not '}settled: {sheet['effects']} done, "
        f"{sheet['confirmed']} confirmed, {sheet['repeated']} repeated, {len(sheet['unknown'])} unknown, "
        f"{sheet['duplicates']} duplicates stopped."
    )
    return headline, [
        _section_of("Runs", sheet["runs"], "run principal settled outcome duplicates outstanding"),
        SheetSection("Unknown", (), [[operation] for operation in sheet["unknown"]]),
    ]


def _section_of(title: str, items: Iterable[_Json], names: str) -> SheetSection:
    rows = [[_cell(item.get(name)) for name in names.split()] for item in items]
    return SheetSection(title, [name.replace("_", " ") for name in names.split()], rows)


def _cell(value: object) -> object:
    if isinstance(value, dict):
        return ", ".join(f"{name} ({role})" for role, name in value.items()) or None
    return ("yes" if value else "no") if isinstance(value, bool) else value


def _short(text: str | None) -> str | None:
    return text and shortened(text, _WIDEST)


def _step(step: _Json) -> list[object]:
    planned = json_text(step["planned"]["args"]) if step["planned"] and step["planned"]["args"] else None
    handed = ", ".join(f"{handoff['field']} to {handoff['to']}" for handoff in step["handed_on"]) or None
    check = f"{step['verified']}, since drifted" if step["drift"] else step["verified"]
    call = [step["id"], step["tool"], _short(planned), step["status"], _short(step["answer"])]
    return [*call, check, step["checked_at"], step["rule"], handed, step["duplicates"], step["remains"]]


def print_text(headline: str, sections: list[SheetSection]) -> None:
    print(visible(headline))
    for section in (section for section in sections if section.rows):
        print(f"\n{section.title}")
        print_table([*([[name.upper() for name in section.columns]] if section.columns else []), *section.rows], "  ")


def _escaped(value: object) -> str:
    return _MARKUP.sub(lambda found: f"\\{found[0]}", visible(value))


def print_markdown(headline: str, sections: list[SheetSection]) -> None:
    print(f"# Settlement\n\n{_escaped(headline)}")
    for section in (section for section in sections if section.rows):
        print(f"\n## {section.title}\n")
        if section.columns:
            print(f"| {' | '.join(section.columns)} |\n|{'---|' * len(section.columns)}")
        for row in section.rows:
            print(f"| {' | '.join(map(_escaped, row))} |" if section.columns else f"- {_escaped(row[0])}")
