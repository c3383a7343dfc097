"""The commands under `onceward runs` that plan, settle, compensate and certify a run, and give its record."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from gateway.cli import sheets
from gateway.cli.operating import NoteOption, connected, given, print_page
from gateway.cli.runs import GroupOption, OptionalRun, PrincipalOption, RunArgument, path_of, path_of_either
from gateway.cli.terminal import (
    FAILED,
    ConfigOption,
    JsonOption,
    confirmed,
    fail,
    json_text,
    print_items,
    print_table,
    save,
    visible,
)

app = typer.Typer()

_Output = Annotated[
    Path | None, typer.Option("--output", "-o", metavar="FILE", help="A new file, in place of printing.")
]


@app.command()
def plan(
    run: RunArgument,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The plan, in YAML or JSON.")],
    principal: PrincipalOption = None,
    config: ConfigOption = None,
    json: JsonOption = False,
) -> None:
    """Declare a run's plan, or change it."""
    from gateway.config.document import BadConfig
    from gateway.tools.authoring.plan_files import read_plan

    try:
        body = read_plan(file)
    except BadConfig as error:
        fail(error)
    with connected(config) as gateway:
        found = gateway.call("PUT", path_of(run), given(principal=principal), body)
    print(json_text(found) if json else visible(f"{run} has its plan, with {len(body.get('steps', ()))} steps."))


@app.command()
def settle(
    run: OptionalRun = None,
    group: GroupOption = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown.")] = False,
    on_record: Annotated[bool, typer.Option("--on-record", help="Ask no probe, and show what is on record.")] = False,
    principal: PrincipalOption = None,
    config: ConfigOption = None,
    json: JsonOption = False,
) -> None:
    """Check a run or a group against the real state, and print its sheet. Exits with 1 unless it is settled."""
    if json and markdown:
        fail("choose --json or --markdown")
    with connected(config) as gateway:
        sheet = gateway.call(
            "GET" if on_record else "POST", path_of_either(run, group, "/settlement"), given(principal=principal)
        )
    if json:
        print(json_text(sheet))
    else:
        (sheets.print_markdown if markdown else sheets.print_text)(
            *(sheets.of_group if group else sheets.of_run)(sheet)
        )
    raise typer.Exit(0 if sheet["settled"] else FAILED)


def _print_listed(page: dict[str, Any], names: str, if_empty: str, *, json: bool) -> None:
    print_page(page, lambda items: print_items(items, names.split()), if_empty, json=json)


@app.command()
def checkpoints(
    run: RunArgument, principal: PrincipalOption = None, config: ConfigOption = None, json: JsonOption = False
) -> None:
    """Show for each step where a retry may start, what is fixed, and how to go back."""
    with connected(config) as gateway:
        page = gateway.call("GET", path_of(run, "/checkpoints"), given(principal=principal))
    _print_listed(
        page, "step status retry_from fixed may_resend duplicate_key undo must_check", "It has no steps.", json=json
    )


@app.command()
def compensate(
    run: RunArgument,
    note: NoteOption = None,
    back_to: Annotated[str | None, typer.Option(metavar="STEP", help="Keep this step, and all before it.")] = None,
    include_shared: Annotated[
        bool, typer.Option("--include-shared", help="Also undo what other runs rely on.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Do it without being asked.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would be done.")] = False,
    principal: PrincipalOption = None,
    config: ConfigOption = None,
    json: JsonOption = False,
) -> None:
    """Undo a run's writes, latest first. It shows the dry run and asks. Exits with 1 if something is left to do."""
    path, query = path_of(run, "/compensate"), given(principal=principal)
    body: dict[str, Any] = {"note": note, "include_shared": include_shared, **given(back_to=back_to)}
    with connected(config) as gateway:
        if dry_run or not (yes and json):
            _print_report(shown := gateway.call("POST", path, query, body | {"dry_run": True}), json=json)
            # What a person agrees to is what they saw.
            body |= {} if yes else {"only": [it["operation"] for it in shown["items"] if it["undo"]]}
        if dry_run:
            return
        if not (yes or confirmed("Compensate this run?")):
            fail("Nothing was changed. To do it, run this again with --yes.")
        report = gateway.call("POST", path, query, body)
    _print_report(report, json=json)
    raise typer.Exit(0 if report["done"] else FAILED)


def _print_report(report: dict[str, Any], *, json: bool) -> None:
    def act(it: dict[str, Any]) -> str:
        undo = it["undo"]
        return (
            f"left: {it['skipped']}"
            if undo is None
            else undo["task"] or f"{undo['tool']} {json_text(undo['arguments'])}"
        )

    if json:
        print(json_text(report))
        return
    ending = "is compensated." if report["done"] else "is not wholly compensated yet."
    print(
        visible(f"Dry run: {len(report['items'])} to compensate." if report["dry_run"] else f"{report['run']} {ending}")
    )
    rows = (
        [it["operation"], it["step"], it["tool"], it["status"], act(it), (it["compensation"] or {}).get("detail") or ""]
        for it in report["items"]
    )
    print_table(rows, "  ")


@app.command()
def certify(
    run: RunArgument,
    output: _Output = None,
    principal: PrincipalOption = None,
    config: ConfigOption = None,
    json: JsonOption = False,
) -> None:
    """Settle a run afresh, and print its signed certificate, which is JSON."""
    from gateway.runs import envelopes

    with connected(config) as gateway:
        envelope = gateway.fetch("POST", path_of(run, "/certificate"), given(principal=principal))
    if output:
        save(output, envelope, public=True)
    if json or not output:
        print(envelope.decode())
    else:
        said = envelopes.verify(envelope, ()).payload or {}
        print(visible(f"{run} is {said.get('outcome')}, with {len(said.get('outstanding', ()))} outstanding."))


@app.command()
def export(
    runs: Annotated[list[str] | None, typer.Argument(metavar="[RUN]...", help="The runs. Or use --group.")] = None,
    group: GroupOption = None,
    contents: Annotated[bool, typer.Option("--contents", help="Add the arguments and results of the writes.")] = False,
    output: _Output = None,
    principal: PrincipalOption = None,
    config: ConfigOption = None,
) -> None:
    """Print the record of runs, as JSON Lines."""
    from gateway.protocol import jsonvalue

    if bool(runs) == (group is not None):
        fail("name runs, or give --group, but not both")
    with connected(config) as gateway:
        wanted = [(run, principal) for run in runs or ()]
        if group is not None:
            wanted = [
                (it["run"], it["principal"])
                for it in gateway.every("/v1/runs", given(group=group, principal=principal))
            ][::-1]
        query = {"contents": "true"} if contents else {}
        data = b"".join(
            gateway.fetch("GET", path_of(run, "/record"), query | given(principal=whose)) for run, whose in wanted
        )
    if not data:
        fail(f"no run is in the group {group}", FAILED)
    if output:
        save(output, data)
    else:
        sys.stdout.writelines(f"{json_text(jsonvalue.decode(line, lenient=True))}\n" for line in data.split(b"\n")[:-1])


_FAILURE = "id step tool class corrected_by evidence"


@app.command()
def failures(
    run: RunArgument, principal: PrincipalOption = None, config: ConfigOption = None, json: JsonOption = False
) -> None:
    """List what went wrong in a run, each with its class."""
    with connected(config) as gateway:
        page = gateway.call("GET", path_of(run, "/failures"), given(principal=principal))
    _print_listed(page, _FAILURE, "Nothing went wrong.", json=json)


@app.command()
def classify(
    run: RunArgument,
    failure: Annotated[str, typer.Argument(metavar="FAILURE", help="Its id, from `runs failures`.")],
    name: Annotated[
        str,
        typer.Argument(
            metavar="CLASS", help="observation, planning, rule_lookup, argument_generation, tool or verification."
        ),
    ],
    note: NoteOption = None,
    principal: PrincipalOption = None,
    config: ConfigOption = None,
    json: JsonOption = False,
) -> None:
    """Correct the class of a failure."""
    body = {"failure": failure, "class": name, "note": note}
    with connected(config) as gateway:
        page = gateway.call("POST", path_of(run, "/failures"), given(principal=principal), body)
    _print_listed(page, _FAILURE, "Nothing went wrong.", json=json)
