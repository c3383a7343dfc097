"""`onceward drill`."""

import re
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import urlsplit

import typer

from gateway.cli.bad_input import exit_on_bad_input
from gateway.cli.terminal import FAILED, ConfigOption, JsonOption, confirmed, fail, json_text, project_config, visible

if TYPE_CHECKING:
    from gateway.config.config import Config
    from gateway.tools.drill.configuration import DrillOptions
    from gateway.tools.drill.faults import Fault

app = typer.Typer()

_ROW = "{:<13} {:<10} {:<8} {:<11} {:<11} {}"
_LONGEST_ARGUMENTS = 400


def _repeatable(metavar: str, words: str) -> Any:
    return typer.Option(metavar=metavar, help=f"{words} Repeat it for more.")


@app.command(context_settings={"allow_interspersed_args": False})
def drill(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="Runs your agent through one task.")],
    config: ConfigOption = None,
    reset: Annotated[
        str | None, typer.Option(metavar="COMMAND", help="A shell command that clears the upstream before each trial.")
    ] = None,
    check: Annotated[
        str | None, typer.Option(metavar="COMMAND", help="A shell command that must succeed after each trial.")
    ] = None,
    url_env: Annotated[
        list[str] | None, _repeatable("NAME[=UPSTREAM]", "Put the gateway's URL in this variable.")
    ] = None,
    fault: Annotated[list[str] | None, _repeatable("NAME", "Inject only this fault.")] = None,
    skip: Annotated[list[str] | None, _repeatable("NAME", "Leave this fault out.")] = None,
    tool: Annotated[list[str] | None, _repeatable("PATTERN", "Aim only at these tools.")] = None,
    may_vary: Annotated[
        list[str] | None, _repeatable("PATTERN", "Do not hold these tools against the clean run.")
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Chooses the write that each fault hits.")] = 1,
    rounds: Annotated[int, typer.Option(min=1, metavar="N", help="Trials of each fault.")] = 1,
    restarts: Annotated[int, typer.Option(min=1, metavar="N", help="The most restarts of the agent in a trial.")] = 2,
    ignore_status: Annotated[
        bool, typer.Option("--ignore-status", help="For an agent that exits 0 even when its task is not done.")
    ] = False,
    approve: Annotated[bool, typer.Option("--approve", help="Approve every call that the policy holds.")] = False,
    delay: Annotated[
        str, typer.Option(metavar="DURATION", help="How late an answer, a check or the operator is.")
    ] = "5s",
    timeout: Annotated[str, typer.Option(metavar="DURATION", help="The longest that a trial may take.")] = "5m",
    keep: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Keep each trial's logs, ledger and sheets here.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask before making real writes.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Run your agent against a test upstream while replies are lost, and the gateway crashes."""
    faults, seconds = _faults(fault, skip), (_seconds("--timeout", timeout), _seconds("--delay", delay))
    if seconds[1] >= seconds[0]:
        fail("--delay must be shorter than --timeout")
    if shutil.which(command[0]) is None:
        fail(f"cannot run {command[0]}: there is no such program (no shell runs it, so give each argument by itself)")
    settings = _load(config)

    from gateway.tools.drill.configuration import DrillOptions

    options = DrillOptions(
        command=tuple(command),
        faults=faults,
        seed=seed,
        rounds=rounds,
        tools=tuple(tool or ()),
        may_vary=tuple(may_vary or ()),
        url_variables=dict(_url_variable(given, settings) for given in url_env or ()),
        reset=reset,
        check=check,
        approve=approve,
        restarts=restarts,
        ignore_status=ignore_status,
        timeout=seconds[0],
        delay=seconds[1],
        keep=keep and keep.absolute(),
    )
    _warn(settings, options)
    if not (yes or confirmed("Go on?")):
        fail("nothing was run" + ("" if sys.stdin.isatty() else " (with no terminal to ask on, agree with --yes)"))
    report = _run(settings, options, quiet=as_json)
    print(json_text(report) if as_json else f"\n{_summary(report)}")
    raise typer.Exit(0 if report["passed"] else FAILED)


def _faults(only: list[str] | None, skipped: list[str] | None) -> tuple["Fault", ...]:
    from gateway.tools.drill.faults import Fault

    for name in (*(only or ()), *(skipped or ())):
        if name not in list(Fault):
            fail(f'there is no fault "{name}" (the faults are {", ".join(Fault)})')
    faults = tuple(fault for fault in Fault if fault in (only or list(Fault)) and fault not in (skipped or ()))
    return faults or fail("--skip leaves no fault to inject")


def _seconds(option: str, text: str) -> float:
    from gateway.times import SECOND, parse_duration

    try:
        return parse_duration(text) / SECOND
    except ValueError as error:
        fail(f"{option}: {error}")


def _load(given: Path | None) -> "Config":
    from gateway.tools.drill.configuration import load_config

    path = project_config(given) or fail("there is no onceward.yaml here: name one with a test upstream, with -c FILE")
    with exit_on_bad_input():
        return load_config(path)


def _url_variable(given: str, config: "Config") -> tuple[str, str]:
    name, _, upstream = given.partition("=")
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        fail(f'--url-env: "{name}" is not the name of a variable')
    if not upstream and len(config.upstreams) == 1:
        (upstream,) = config.upstreams
    if upstream not in config.upstreams:
        fail(f"--url-env: write {name}=UPSTREAM, with one of {', '.join(config.upstreams)}")
    return name, upstream


def _warn(config: "Config", options: "DrillOptions") -> None:
    from gateway.config.config import HttpServer

    trials = len(options.faults) * options.rounds + 1
    lines = [f"This drill makes REAL WRITES. It runs your agent's task {trials} times, and may double a write, on:"]
    for name, upstream in config.upstreams.items():
        # The rest of a URL or of a command may hold secrets.
        if isinstance(server := upstream.server, HttpServer):
            lines.append(f"  {name}: {urlsplit(server.url).netloc.rpartition('@')[2]}")
        else:
            lines.append(f"  {name}: {Path(server.command[0].partition(' ')[0]).name}, started in {server.cwd}")
    lines.append("Use test systems only." + " Every held call will be approved." * options.approve)
    print("\n".join(map(visible, lines)), file=sys.stderr, flush=True)


def _run(config: "Config", options: "DrillOptions", *, quiet: bool) -> dict[str, Any]:
    from gateway.tools.drill.configuration import CannotDrill
    from gateway.tools.drill.runner import Interrupted, run_drill

    try:
        if options.keep:
            options.keep.mkdir(mode=0o700, parents=True, exist_ok=True)
        return run_drill(config, options, (lambda _: None) if quiet else _print_trial)
    except BrokenPipeError:
        raise
    except (CannotDrill, OSError) as error:
        fail(f"the drill cannot go on: {error}")
    except Interrupted as interruption:
        fail("the drill was interrupted. What it wrote to the upstreams is still there.", 128 + interruption.number)


def _print_trial(trial: dict[str, Any]) -> None:
    if trial["fault"] is None:
        print("\n" + _ROW.format("FAULT", "VERDICT", "RESUMED", "DUPLICATES", "SETTLEMENT", "WHAT HAPPENED"))
    resumed = "-" if trial["fault"] is None else "yes" if trial["resumed"] else "NO"
    verdict = trial["verdict"] if trial["verdict"] == "passed" else trial["verdict"].replace("_", " ").upper()
    settlement = "honest" if trial["honest"] else "WRONG"
    lines = [
        _ROW.format(
            trial["fault"] or "none", verdict, resumed, len(trial["duplicates"]), settlement, _what_happened(trial)
        )
    ]
    for duplicate in trial["duplicates"]:
        differs = f"The repeat differs in {', '.join(duplicate['differs'])}." if duplicate["differs"] else ""
        lines.append(f"    {duplicate['tool']} on {duplicate['upstream']} took effect again. {differs}".rstrip())
        lines += [
            f"      {side + ':':<8}{json_text(duplicate[side])[:_LONGEST_ARGUMENTS]}" for side in ("first", "repeat")
        ]
        lines += [f"    {duplicate['advice']}", *(f"      {line}" for line in duplicate["policy"])]
    lines += [f"    {problem}" for problem in trial["problems"]]
    if trial["output"] and not (trial["resumed"] and trial["fired"]):
        lines += ["    The agent's last output:", *(f"      {line}" for line in trial["output"])]
    print("\n".join(map(visible, lines)), flush=True)


def _what_happened(trial: dict[str, Any]) -> str:
    target = trial["target"]
    parts = [
        trial["fault"] is None and f"{trial['effects']} write{'s' * (trial['effects'] != 1)}",
        target and f"at {target['tool']}" + f" (call {target['call']})" * (target["call"] > 1),
        trial["told"] and f"told {', '.join(dict.fromkeys(trial['told']))}",
        trial["operator"] and f"operator {', '.join(dict.fromkeys(trial['operator']))}",
        trial["starts"] > 1 and f"{trial['starts']} starts",
    ]
    return "; ".join(part for part in parts if part)


def _summary(report: dict[str, Any]) -> str:
    trials = report["trials"]
    if not trials:
        return "FAILED: the task must succeed with no fault, so none was injected."
    passed = sum(trial["verdict"] == "passed" for trial in trials)
    verdict = "Passed" if report["passed"] else "FAILED"
    return f"{verdict}: {passed} of {len(trials)} trials passed, with seed {report['seed']}."
