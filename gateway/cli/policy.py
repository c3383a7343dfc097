"""`onceward policy`: check a policy, ask it about a call, try it on calls that were made, and add to it."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gateway.cli.bad_input import exit_on_bad_input
from gateway.cli.operating import connected, given
from gateway.cli.policy_diff import diff
from gateway.cli.terminal import (
    FAILED,
    WRONG_CALL,
    ConfigOption,
    JsonOption,
    config_path,
    fail,
    json_text,
    print_items,
    print_table,
    visible,
)
from gateway.cli.time_ranges import SinceOption, UntilOption
from gateway.text import counted

if TYPE_CHECKING:
    from gateway.config.build import Overrides
    from gateway.config.config import Config

app = typer.Typer(help="Check, explain, compare, replay, pin and draft a policy.", no_args_is_help=True)

_FILE_HELP = "A gateway's configuration, a policy file, or preset:NAME."
_Upstream = Annotated[str | None, typer.Option(metavar="NAME", help="Which upstream, if there are several.")]


class FileKind(StrEnum):
    CONFIG = "config"
    POLICY = "policy"


def _call_option(what: str) -> Any:
    return typer.Option(f"--{what}", metavar=what.upper(), help=f"The call's {what}.")


def _file(given: Path | None) -> Path:
    return config_path(given) or fail("there is no onceward.yaml here: name the file")


def _with_servers(path: Path, overrides: "Overrides | None" = None) -> "Config":
    """Raises BadConfig."""
    from gateway.config.document import BadConfig
    from gateway.config.load import is_policy_file, load_file
    from gateway.tools.install.client_servers import with_client_servers

    try:
        return with_client_servers(load_file(path, overrides), path)
    except BadConfig:
        if is_policy_file(path):
            fail(f"{path} names no server (give the gateway's configuration that uses it)")
        raise


def _chosen_upstream(config: "Config", upstream: str | None) -> str | None:
    """None if there are several and none was named."""
    if upstream is not None and upstream not in config.upstreams:
        fail(f'there is no upstream "{upstream}" (the upstreams are {", ".join(config.upstreams)})')
    return upstream or (next(iter(config.upstreams)) if len(config.upstreams) == 1 else None)


@app.command()
def check(
    file: Annotated[Path | None, typer.Argument(metavar="FILE", help=f"{_FILE_HELP} Default: onceward.yaml.")] = None,
    live: Annotated[bool, typer.Option("--live", help="Also hold the rules against the servers' tools.")] = False,
    json: JsonOption = False,
) -> None:
    """Find errors, and rules that can never apply. Only --live needs the secrets."""
    from dataclasses import asdict

    from gateway.config.document import BadConfig
    from gateway.config.without_secrets import ReviewedConfig, load_without_secrets
    from gateway.tools.authoring.policy_check import check_files

    path = _file(file)
    try:
        config, unset, _ = ReviewedConfig(_with_servers(path), []) if live else load_without_secrets(path)
    except BadConfig as error:
        if not json:
            fail(error)
        print(json_text({"errors": [str(problem) for problem in error.problems], "findings": []}))
        raise typer.Exit(WRONG_CALL) from None
    findings = check_files(config)
    if live:
        from gateway.tools.authoring.live_check import check_live

        findings += check_live(config)
    if unset:
        typer.echo(f"Not set here, so the values that use them were not checked: {', '.join(unset)}.", err=True)
    if json:
        print(json_text({"errors": [], "findings": [asdict(finding) for finding in findings]}))
    else:
        for finding in findings:
            print(visible(": ".join(filter(None, (finding.place or str(path), finding.tool, finding.text)))))
        print(counted(len(findings), "finding") + "." if findings else visible(f"{path} is in order."))
    raise typer.Exit(FAILED if findings else 0)


@app.command()
def explain(
    tool: Annotated[str, typer.Argument(metavar="TOOL")],
    arguments: Annotated[str, typer.Argument(metavar="ARGUMENTS", help="A JSON object.")] = "{}",
    upstream: _Upstream = None,
    run: Annotated[str | None, _call_option("run")] = None,
    key: Annotated[str | None, _call_option("key")] = None,
    step: Annotated[str | None, _call_option("step")] = None,
    principal: Annotated[str, _call_option("principal")] = "anonymous",
    config: Annotated[Path | None, typer.Option("--config", "-c", metavar="FILE", help=_FILE_HELP)] = None,
    json: JsonOption = False,
) -> None:
    """Show the rule that a call falls under, and what makes another call the same operation."""
    from gateway.config.load import load_rules
    from gateway.core.identity import Intent
    from gateway.protocol import jsonvalue
    from gateway.protocol.messages import checked_name
    from gateway.tools.authoring import explain as authoring_explain

    try:
        for what, value in {"TOOL": tool, "--run": run, "--key": key, "--step": step, "--principal": principal}.items():
            if value is not None:
                checked_name(value, what)
        parsed = jsonvalue.decode(arguments.encode(errors="surrogateescape"))
    except jsonvalue.BadJson as error:
        fail(f"ARGUMENTS is not valid JSON: {error}")
    except ValueError as error:
        fail(error)
    if not isinstance(parsed, dict) or jsonvalue.has_lone_surrogate(parsed):
        fail("""ARGUMENTS must be a JSON object, as in '{"order_id": 7}'""")
    with exit_on_bad_input():
        settings = load_rules(_file(config))
    name = _chosen_upstream(settings, upstream) or fail(f"choose with --upstream: {', '.join(settings.upstreams)}")
    found = authoring_explain.explain(settings.upstreams[name], Intent(principal, name, tool, parsed, run, key, step))
    if json:
        print(json_text(found))
    else:
        _print_explanation(found)


@app.command()
def replay(
    policy: Annotated[Path, typer.Argument(metavar="POLICY", help=_FILE_HELP)],
    calls: Annotated[Path, typer.Argument(metavar="CALLS", help="JSON Lines: a call, or an episode, on each line.")],
    expect: Annotated[Path | None, typer.Option(metavar="FILE", help="Expected decisions, as JSON Lines.")] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Also fail if a call that had succeeded is stopped unexpectedly.")
    ] = False,
    upstream: _Upstream = None,
    json: JsonOption = False,
) -> None:
    """Report what a policy would have stopped among recorded calls. Nothing is sent."""
    from gateway.config.load import load_rules
    from gateway.tools.authoring import recordings
    from gateway.tools.authoring import replay as authoring_replay

    with exit_on_bad_input():
        config = load_rules(policy)
        recorded = recordings.read_calls(calls, config.upstreams, _chosen_upstream(config, upstream))
        recorded = recordings.with_expectations(recorded, expect) if expect else recorded
    report = authoring_replay.report(authoring_replay.replay(config, recorded), strict=strict)
    if json:
        print(json_text(report))
    else:
        _print_replay(report)
    raise typer.Exit(FAILED if report["mismatches"] else 0)


app.command()(diff)


@app.command()
def pin(
    upstream: Annotated[str | None, typer.Option(metavar="NAME", help="Only this upstream.")] = None,
    tool: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only this tool. Repeat it for more.")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Write nothing, and fail if a tool is new or has changed.")
    ] = False,
    config: ConfigOption = None,
    json: JsonOption = False,
) -> None:
    """Record each tool's definition. A pinned tool that changes is hidden and refused until it is pinned again."""
    from gateway.tools.authoring import pinning, tool_listing

    with exit_on_bad_input():
        settings = _with_servers(_file(config))
        _chosen_upstream(settings, upstream)
        answers = tool_listing.list_tools_of(
            (server for name, server in settings.upstreams.items() if upstream in (None, name)), _file(config)
        )
        listed = {name: tools for name, tools in answers.items() if isinstance(tools, dict)}
        unreachable = {name: str(error) for name, error in answers.items() if name not in listed}
        missing = [name for name in tool or () if not any(name in tools for tools in listed.values())]
        if missing and not unreachable:
            fail(f'no server lists a tool named "{missing[0]}", so nothing was pinned')
        written = bool(listed) and not dry_run
        changes = pinning.pin(settings.pins_file, listed, tool or (), write=written)
    if json:
        file = str(settings.pins_file)
        print(json_text({"file": file, "written": written, "changes": changes, "unreachable": unreachable}))
    else:
        _print_pins(changes, unreachable)
        done = f"Wrote {settings.pins_file}." if written else "Nothing was written."
        print(visible(f"{counted(len(changes), 'change')} since the last pin. {done}"))
    drifted = dry_run and any(change["change"] != "gone" for change in changes)
    raise typer.Exit(FAILED if unreachable or drifted else 0)


@app.command()
def suggest(
    write: Annotated[bool, typer.Option("--write", help="Add the rules to the file.")] = False,
    upstream: Annotated[str | None, typer.Option(metavar="NAME", help="Only this upstream.")] = None,
    ledger: Annotated[str | None, typer.Option(metavar="URL", help="The ledger, if `serve` was given one.")] = None,
    config: ConfigOption = None,
    json: JsonOption = False,
) -> None:
    """Draft rules for the tools that have none, and turn what probes have learned into rules."""
    from dataclasses import asdict

    from gateway.cli.suggestion_text import print_suggestions
    from gateway.config.build import Overrides
    from gateway.config.fields import parse_ledger
    from gateway.tools.authoring.suggest import Suggester

    path = _file(config)
    try:
        overrides = Overrides(ledger=None if ledger is None else parse_ledger(ledger))
    except ValueError as error:
        fail(f"--ledger: {error}")
    with exit_on_bad_input():
        settings = _with_servers(path, overrides)
        _chosen_upstream(settings, upstream)
        suggester = Suggester(path, settings)
        suggester.suggest(upstream)
        if write:
            suggester.save()
    report = asdict(suggester.report)
    if json:
        print(json_text(report))
    else:
        print_suggestions(report)
    raise typer.Exit(FAILED if report["problems"] else 0)


@app.command()
def schema(
    kind: Annotated[FileKind, typer.Argument(help="For onceward.yaml, or for a policy file.")] = FileKind.CONFIG,
    as_json: Annotated[bool, typer.Option("--json", help="It prints JSON with or without this.")] = False,
) -> None:
    """Print JSON Schema, for an editor to check and complete the file."""
    import json

    from gateway.config.sections import ConfigFile, PolicyFile
    from gateway.tools.authoring.editors import json_schema

    model = ConfigFile if kind is FileKind.CONFIG else PolicyFile
    print(json.dumps(json_schema(model, f"Onceward {kind} file"), indent=2))


@app.command()
def observed(
    since: SinceOption = None, until: UntilOption = None, config: ConfigOption = None, json: JsonOption = False
) -> None:
    """Show what a running gateway in observe mode would have stopped."""
    with connected(config) as gateway:
        items = sorted(
            gateway.call("GET", "/v1/observations", given(since=since, until=until))["items"],
            key=lambda item: -item["count"],
        )
    if json:
        print(json_text({"items": items, "next": None}))
    else:
        _print_observed(items)


def _print_explanation(found: dict[str, Any]) -> None:
    unnamed = (
        "none, so the server's annotations or the default" if found["left_to_annotations"] else "none: the default"
    )
    rows = [
        *((name, found[name]) for name in ("upstream", "tool", "effect", "mode")),
        ("rule", found["rule"] or unnamed),
        ("case", found["case"]),
        ("overrides", ", ".join(found["overrides"])),
        *((name, value if isinstance(value, str) else json_text(value)) for name, value in found["settings"].items()),
        ("refused", found["refused"] and ": ".join(filter(None, found["refused"].values()))),
        ("content", None if found["content"] is None else json_text(found["content"])),
    ]
    print_table(row for row in rows if row[1])
    if found["identities"]:
        print()
        lines = (
            (row["kind"], ", ".join(row["made_of"]), row["lasts"], row["digest"][:16]) for row in found["identities"]
        )
        print_table([("IDENTITY", "MADE OF", "LASTS", "DIGEST"), *lines])


def _print_replay(report: dict[str, Any]) -> None:
    from gateway.core.operation import State

    def because_of(row: dict[str, Any]) -> str | None:
        if (earlier := row["earlier"]) is None:
            return None
        return f"call {earlier['call']}" + ("" if earlier["run"] == row["run"] else f" of {earlier['run'] or '-'}")

    columns, stopped = ("run", "call", "tool", "decision", "recorded"), report["stopped"]
    if stopped:
        rows = ([*(row[name] for name in columns), because_of(row)] for row in stopped)
        print_table([[*map(str.upper, columns), "BECAUSE OF"], *rows])
        print()
    for warning in report["warnings"]:
        print(visible(warning))
    succeeded = sum(row["recorded"] == State.SUCCEEDED for row in stopped)
    print(
        f"{counted(report['calls'], 'call')} in {counted(report['runs'], 'run')}: "
        f"{len(stopped):,} stopped, of which {succeeded:,} had succeeded."
    )
    for row in report["mismatches"]:
        print(visible(f"{row['place']}: {row['tool']}: expected {row['expect']}, and got {row['decision']}"))
    if expected := report["expectations"]:
        print(f"{expected - len(report['mismatches']):,} of {counted(expected, 'expectation')} met.")


def _print_pins(changes: list[dict[str, Any]], unreachable: dict[str, str]) -> None:
    for change in changes:
        print(visible(f"{change['change']:7}  {change['upstream']}/{change['tool']}"))
        sides = ((name, *side) for name, both in change["fields"].items() for side in both.items())
        print_table(((name, when, json_text(value)) for name, when, value in sides), indent="    ")
    for name, cause in unreachable.items():
        print(visible(f"cannot list the tools of {name}, so its pins stay as they were: {cause}"))


def _print_observed(items: list[dict[str, Any]]) -> None:
    if not items:
        print("Enforcing would have stopped nothing so far. Only calls under `mode: observe` are counted.")
        return
    print_items(items, ("upstream", "tool", "would", "count", "last_at", "last_run"))
    total = sum(item["count"] for item in items)
    replayed = sum(item["count"] for item in items if item["would"] == "replayed")
    print(
        f"\nEnforcing would have stopped {counted(total, 'call')}: {replayed:,} replayed, "
        f"{total - replayed:,} refused. Where a repeat was wanted, give that tool another effect."
    )
