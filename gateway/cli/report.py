"""`onceward report`: how reliable an agent's runs are, and a gate on that."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gateway.cli.bad_input import exit_on_bad_input
from gateway.cli.operating import connected, given
from gateway.cli.runs import GroupOption, PrincipalOption, SettleOption, fetch_record
from gateway.cli.terminal import FAILED, JsonOption, fail, json_text, owner_only, print_table, visible
from gateway.cli.time_ranges import SinceOption, UntilOption

if TYPE_CHECKING:
    from gateway.config.config import Config
    from gateway.tools.reliability.trials import Trial

app = typer.Typer()

_MOST_ROWS = 20


def _rate(text: str) -> float:
    try:
        rate = round(float(text[:-1]) / 100, 12) if text.endswith("%") else float(text)
    except ValueError:
        rate = math.nan
    if not 0 <= rate <= 1:
        raise typer.BadParameter(f"{visible(text)} is not a rate (write it as 0.9 or 90%)")
    return rate


def _count(about: str) -> Any:
    return typer.Option(metavar="N", min=0, help=f"Gate: {about}")


def _share(about: str) -> Any:
    return typer.Option(metavar="RATE", parser=_rate, help=f"Gate: {about}")


@app.command()
def report(
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[FILE]...", help="Exported records, or episodes. Without any, the gateway is asked."),
    ] = None,
    group: GroupOption = None,
    task: Annotated[str | None, typer.Option(metavar="NAME", help="Only this task's runs.")] = None,
    variant: Annotated[str | None, typer.Option(metavar="NAME", help="Only the runs in this wording.")] = None,
    principal: PrincipalOption = None,
    settle: SettleOption = False,
    min_success: Annotated[float | None, _share("the lowest success rate.")] = None,
    min_pass: Annotated[
        list[str] | None, typer.Option(metavar="K=RATE", help="Gate: the lowest pass^k, as in 4=0.8. Repeatable.")
    ] = None,
    min_trials: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Gate: the fewest judged runs of each task. Default: 3.")
    ] = None,
    max_critical: Annotated[int | None, _count("the most critical failures. Default: 0.")] = None,
    max_unread: Annotated[int | None, _count("the most runs whose end is unread or stale. Default: 0.")] = None,
    max_doubtful: Annotated[int | None, _count("the most runs that could hide a failure. Default: 0.")] = None,
    max_own_plans: Annotated[int | None, _count("the most runs planned by their own agent. Default: 0.")] = None,
    max_wavering: Annotated[int | None, _count("the most tasks that both succeed and fail.")] = None,
    max_unnecessary: Annotated[int | None, _count("the most unnecessary operations.")] = None,
    max_violations: Annotated[int | None, _count("the most rule violations.")] = None,
    max_formalities: Annotated[float | None, _share("the highest share of approvals with no real review.")] = None,
    max_cost: Annotated[
        float | None, typer.Option(metavar="DOLLARS", min=0, help="Gate: the highest mean cost of a run.")
    ] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write one page with plots.")] = None,
    every: Annotated[bool, typer.Option("--all", help=f"Print every row of a table, not {_MOST_ROWS}.")] = False,
    since: SinceOption = None,
    until: UntilOption = None,
    config: Annotated[
        Path | None,
        typer.Option("--config", "-c", metavar="FILE", help="The gateway's configuration, whose rules it amends."),
    ] = None,
    json: JsonOption = False,
) -> None:
    """Judge runs by their end state: pass^k, where failures gather, and what needs approval.

    Any threshold turns the gate on, and then it exits with 1 unless every check passes.
    """
    from gateway.tools.reliability.gate import Thresholds
    from gateway.tools.reliability.readers import read_trials
    from gateway.tools.reliability.report import report_on

    if files and settle:
        fail("--settle asks the gateway, so it does not go with files")
    if (times := given(since=since, until=until)) and files:
        fail("--since and --until ask the gateway, so they do not go with files (give them to `runs export`)")
    if max_cost is not None and not math.isfinite(max_cost):
        fail("--max-cost must be an amount of dollars")
    limits: dict[str, Any] = {"min_success": min_success, "min_pass": _by_k(min_pass), "min_trials": min_trials}
    limits |= {"max_critical": max_critical, "max_unread": max_unread, "max_wavering": max_wavering}
    limits |= {"max_doubtful": max_doubtful, "max_own_plans": max_own_plans}
    limits |= {"max_unnecessary": max_unnecessary, "max_violations": max_violations}
    limits |= {"max_formalities": max_formalities, "max_cost": max_cost}
    limits = {name: limit for name, limit in limits.items() if limit is not None}
    filters = given(group=group, task=task, variant=variant, principal=principal)
    rules = _rules(config) if config else None
    with exit_on_bad_input():
        read = read_trials(files) if files else _fetch_trials(config, filters, times, settle=settle)
        trials = [trial for trial in read if _matches(trial, filters)]
    chosen = [f"{name} {value}" for name, value in (filters | times).items()]
    if not trials:
        fail(f"no run matches {', '.join(chosen)}" if chosen else "there are no runs yet", FAILED)
    found = report_on(trials, Thresholds(**limits) if limits else None, rules)
    if html:
        _save_page(html, found, ", ".join([*(file.name for file in files or ()), *chosen]) or "All runs")
    if json:
        print(json_text(found))
    else:
        _print(found, None if every else _MOST_ROWS)
    raise typer.Exit(FAILED if found["gate"] and not found["gate"]["passed"] else 0)


def _by_k(thresholds: list[str] | None) -> dict[int, float] | None:
    found: dict[int, float] = {}
    for text in thresholds or ():
        if not (parts := re.fullmatch(r"([1-9][0-9]{0,8})=(.+)", text)):
            fail("--min-pass takes K=RATE, as in --min-pass 4=0.8")
        found[int(parts[1])] = max(_rate(parts[2]), found.get(int(parts[1]), 0))
    return found or None


def _rules(path: Path) -> "Config":
    from gateway.config.load import load_rules

    with exit_on_bad_input():
        rules = load_rules(path)
    # It keeps only the policy files that the main file names.
    return replace(rules, files={**rules.files, path: path.read_bytes()}) if path.is_file() else rules


def _matches(trial: "Trial", filters: dict[str, str]) -> bool:
    return all(getattr(trial, name) == value for name, value in filters.items())


def _fetch_trials(
    config: Path | None, filters: dict[str, str], times: dict[str, str], *, settle: bool
) -> Iterator["Trial"]:
    from gateway.tools.reliability.records import EndState
    from gateway.tools.reliability.trials import trial_of

    query = {name: value for name, value in filters.items() if name in ("group", "principal")} | times
    with connected(config) as gateway:
        for row in reversed(list(gateway.every("/v1/runs", query))):
            run = (gateway, row["run"], row["principal"])
            if _matches(trial := trial_of(fetch_record(*run, contents=False, settle=False)), filters):
                again = settle and trial.verdict is EndState.UNREAD
                yield trial_of(fetch_record(*run, contents=False, settle=True)) if again else trial


def _save_page(path: Path, found: dict[str, Any], subject: str) -> None:
    """Replaces an earlier report, and no other file."""
    from gateway.tools.reliability.render import SIGNATURE, page

    try:
        if path.is_file() and (earlier := path.read_bytes()) and SIGNATURE not in earlier[:200]:
            fail(f"{path} exists and is not a report (choose another name for --html)")
        text = page(found, subject)
        with open(path, "wb", opener=owner_only) as file:
            file.write(text)
    except OSError as error:
        fail(f"cannot write {path}: {error.strerror}")


def _print(found: dict[str, Any], most: int | None) -> None:
    from gateway.tools.reliability.render import ReportSection, figures, sections

    def show(table: ReportSection, most: int | None) -> None:
        print(f"\n{table.title}", *([f"  {visible(table.caption)}"] if table.caption else []), sep="\n")
        if table.rows:
            print_table([[name.upper() for name in table.header], *table.rows[:most]], "  ")
        if most and len(table.rows) > most:
            print(f"  and {len(table.rows) - most} more (--all prints them)")

    print_table(figures(found))
    if found["notes"]:
        print("", *map(visible, found["notes"]), sep="\n")
    tables = sections(found)
    verdict = tables.pop("gate", None)
    for table in tables.values():
        show(table, most)
    for change in found["policy_changes"]:
        print("\nRecommended policy" + (f" for {visible(change['upstream'])}" if change["upstream"] else ""))
        print(*(f"  {visible(line)}" for line in change["yaml"].splitlines()), sep="\n")
    if verdict:
        show(verdict, None)
