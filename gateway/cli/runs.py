"""`onceward runs`: see, stop and resume runs, and plan, settle, compensate, certify and export them."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gateway.cli import settlement_text
from gateway.cli.operating import CursorOption, LimitOption, NoteOption, connected, given, path_to, print_page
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
from gateway.cli.time_ranges import SinceOption, UntilOption
from gateway.operator import actions

if TYPE_CHECKING:
    from gateway.cli.remote import Remote
    from gateway.tools.reliability.records import ParsedRecord

app = typer.Typer(help="See, stop and resume runs, and settle, compensate and certify them.", no_args_is_help=True)

RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="The run's name.")]
OptionalRun = Annotated[str | None, typer.Argument(metavar="[RUN]", help="The run's name. Or use --group.")]
GroupOption = Annotated[str | None, typer.Option(metavar="NAME", help="The runs of this group.")]
PrincipalOption = Annotated[str | None, typer.Option(metavar="NAME", help="Only this principal's runs.")]
SettleOption = Annotated[
    bool, typer.Option("--settle", help="First read the end conditions that are unread or stale, as the state is now.")
]
_COUNTS = ("turns", "calls", "writes", "tokens", "cost")


def run_or_group(run: str | None, group: str | None) -> str:
    if (run is None) == (group is None):
        fail("name one run, or give --group, but not both")
    return run or group or ""


def path_of(run: str, part: str = "") -> str:
    return path_to(actions.RUN + part, run)


def fetch_record(gateway: "Remote", run: str, principal: str | None, *, contents: bool, settle: bool) -> "ParsedRecord":
    """Fetches a run's record. `settle` reads end conditions that are unread or stale. Raises Declined, BadRecord."""
    from gateway.protocol import jsonvalue
    from gateway.tools.reliability.records import EndState, record_from

    whose = given(principal=principal)
    data = gateway.fetch("GET", path_of(run, "/record"), whose | ({"contents": "true"} if contents else {}))
    record = record_from(jsonvalue.decode(line, lenient=True) for line in data.split(b"\n") if line)
    if not (settle and record.verdict is EndState.UNREAD):
        return record
    gateway.take(actions.SETTLE_RUN, run, whose)
    return fetch_record(gateway, run, principal, contents=contents, settle=False)


def _used(usage: dict[str, Any], name: str) -> str:
    if name == "cost":
        known = [] if usage["cost"] is None else [f"${usage['cost']}"]
        return " + ".join(known + ["unpriced"] * bool(usage["unpriced"])) or "-"
    return f"~{usage[name]}" if name == "tokens" and usage["estimated"] else str(usage[name])


def _print_runs(items: list[dict[str, Any]]) -> None:
    rows = (
        [run["run"], run["principal"], run["status"], *(_used(run["usage"], name) for name in _COUNTS), run["seen_at"]]
        for run in items
    )
    print_table([[name.upper() for name in ("run", "principal", "status", *_COUNTS, "seen_at")], *rows])


@app.command("list")
def list_runs(
    group: GroupOption = None,
    principal: PrincipalOption = None,
    limit: LimitOption = 50,
    cursor: CursorOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
    config: ConfigOption = None,
    json: JsonOption = False,
) -> None:
    """List runs, newest first. A ~ marks an estimate."""
    query = given(group=group, principal=principal, since=since, until=until, cursor=cursor)
    with connected(config) as gateway:
        page = gateway.call("GET", "/v1/runs", query | {"limit": str(limit)})
    print_page(page, _print_runs, "No runs match." if query else "No runs yet.", json=json)


@app.command()
def show(
    run: RunArgument, principal: PrincipalOption = None, config: ConfigOption = None, json: JsonOption = False
) -> None:
    """Show a run's status, its usage against its budgets, and its events."""
    with connected(config) as gateway:
        found = gateway.call("GET", path_of(run), given(principal=principal))
    if json:
        print(json_text(found))
        return
    facts = ("run", "principal", "group", "status", "detail", "started_at", "seen_at")
    print_table((name, found[name]) for name in facts if found[name] is not None)
    usage, limits = found["usage"], found["budgets"]
    rows = [(name, _used(usage, name), f"of {limits[name]}" if name in limits else "") for name in _COUNTS]
    rows += [("duration", "", f"of {limits['duration']}")] if "duration" in limits else []
    rows += [
        (f"principal's {name}", budget["used"], f"of {budget['limit']} per {budget['per']}")
        for name, budget in found["principal_budgets"].items()
    ]
    print("usage")
    print_table(rows, "  ")
    if usage["unpriced"]:
        print(visible(f"No price is known for {', '.join(usage['unpriced'])}. Add one under `prices`."))
    if found["events"]:
        print("events")
        print_table(
            ([event[name] for name in ("at", "kind", "actor", "subject", "note")] for event in found["events"]), "  "
        )


@app.command()
def calls(
    run: RunArgument,
    principal: PrincipalOption = None,
    limit: LimitOption = 200,
    cursor: CursorOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
    config: ConfigOption = None,
    json: JsonOption = False,
) -> None:
    """List a run's tool calls, oldest first. --json adds what the policy captures."""
    with connected(config) as gateway:
        page = gateway.call(
            "GET",
            path_of(run, "/calls"),
            given(principal=principal, since=since, until=until, cursor=cursor, limit=str(limit)),
        )
    columns = ("at", "upstream", "tool", "decision", "reason", "loop", "operation")
    print_page(page, lambda items: print_items(items, columns), "No calls are on record.", json=json)


@app.command()
def stop(
    run: OptionalRun = None,
    group: GroupOption = None,
    note: NoteOption = None,
    principal: PrincipalOption = None,
    config: ConfigOption = None,
    json: JsonOption = False,
) -> None:
    """Refuse a run's calls from now on. The model is shown the note."""
    action = actions.STOP_RUN if group is None else actions.STOP_GROUP
    with connected(config) as gateway:
        found = gateway.take(action, run_or_group(run, group), given(principal=principal), {"note": note})
    _print_status(found, json=json)


@app.command()
def resume(
    run: OptionalRun = None,
    group: GroupOption = None,
    budget: Annotated[
        list[str] | None,
        typer.Option(metavar="LIMIT=VALUE", help="A limit for this run, as in calls=500. calls=none removes it."),
    ] = None,
    note: NoteOption = None,
    principal: PrincipalOption = None,
    config: ConfigOption = None,
    json: JsonOption = False,
) -> None:
    """Let a stopped run go on, or give an exhausted one higher limits."""
    if any("=" not in limit for limit in budget or ()):
        fail("--budget takes LIMIT=VALUE, as in --budget calls=500 --budget cost=5")
    limits = dict(limit.split("=", 1) for limit in budget or ())
    removed = [name for name, value in limits.items() if value == "none"]
    kept = {name: value for name, value in limits.items() if name not in removed}
    body = {"note": note} | ({"budget": kept or None, "remove_limits": removed} if budget else {})
    action = actions.RESUME_RUN if group is None else actions.RESUME_GROUP
    with connected(config) as gateway:
        _print_status(gateway.take(action, run_or_group(run, group), given(principal=principal), body), json=json)


def _print_status(found: dict[str, Any], *, json: bool) -> None:
    if json:
        print(json_text(found))
    elif "run" in found:
        print(visible(f"{found['run']} is {found['status']}. {found['detail'] or ''}".strip()))
    else:
        print(visible(f"The group {found['group']} is {'stopped' if found['stopped'] else 'not stopped'}."))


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
        found = gateway.take(actions.DECLARE_PLAN, run, given(principal=principal), body)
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
    action = actions.SETTLE_RUN if group is None else actions.SETTLE_GROUP
    with connected(config) as gateway:
        path = path_to(action.path, run_or_group(run, group))
        sheet = gateway.call("GET" if on_record else action.method, path, given(principal=principal))
    if json:
        print(json_text(sheet))
    else:
        (settlement_text.print_markdown if markdown else settlement_text.print_text)(
            *(settlement_text.of_group if group else settlement_text.of_run)(sheet)
        )
    raise typer.Exit(0 if sheet["settled"] else FAILED)


def _print_listed(page: dict[str, Any], names: str, if_empty: str, *, json: bool) -> None:
    print_page(page, lambda items: print_items(items, names.split()), if_empty, json=json)


@app.command()
def checkpoints(
    run: RunArgument,
    principal: PrincipalOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
    config: ConfigOption = None,
    json: JsonOption = False,
) -> None:
    """Show for each step where a retry may start, what is fixed, and how to go back."""
    with connected(config) as gateway:
        page = gateway.call("GET", path_of(run, "/checkpoints"), given(principal=principal, since=since, until=until))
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
    query = given(principal=principal)
    body: dict[str, Any] = {"note": note, "include_shared": include_shared, **given(back_to=back_to)}
    with connected(config) as gateway:
        if dry_run or not (yes and json):
            _print_report(shown := gateway.take(actions.COMPENSATE, run, query, body | {"dry_run": True}), json=json)
            # Only the undos that the person was shown are ordered.
            body |= {} if yes else {"only": [item["operation"] for item in shown["items"] if item["undo"]]}
        if dry_run:
            return
        if not (yes or confirmed("Compensate this run?")):
            fail("Nothing was changed. To do it, run this again with --yes.")
        report = gateway.take(actions.COMPENSATE, run, query, body)
    _print_report(report, json=json)
    raise typer.Exit(0 if report["done"] else FAILED)


def _print_report(report: dict[str, Any], *, json: bool) -> None:
    def act(item: dict[str, Any]) -> str:
        undo = item["undo"]
        return (
            f"left: {item['skipped']}"
            if undo is None
            else undo["task"] or f"{undo['tool']} {json_text(undo['arguments'])}"
        )

    if json:
        print(json_text(report))
        return
    done = "is compensated as far as was asked." if report["items"] else "had nothing to undo."
    ending = done if report["done"] else "is not wholly compensated yet."
    print(
        visible(f"Dry run: {len(report['items'])} to compensate." if report["dry_run"] else f"{report['run']} {ending}")
    )
    rows = (
        [
            item["operation"],
            item["step"],
            item["tool"],
            item["status"],
            act(item),
            (item["compensation"] or {}).get("detail") or "",
        ]
        for item in report["items"]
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
        envelope = gateway.fetch(actions.CERTIFY.method, path_to(actions.CERTIFY.path, run), given(principal=principal))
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
    since: SinceOption = None,
    until: UntilOption = None,
    config: ConfigOption = None,
) -> None:
    """Print the record of runs, as JSON Lines.

    Of runs that are named, --since and --until keep the lines of that time. Else they choose runs by their start.
    """
    from gateway.protocol import jsonvalue

    times = given(since=since, until=until)
    if runs and group is not None:
        fail("name runs, or give --group, but not both")
    if not (runs or times or group is not None):
        fail("name runs, or give --group, --since or --until")
    with connected(config) as gateway:
        wanted = [(run, principal) for run in runs or ()]
        if not runs:
            wanted = [
                (run["run"], run["principal"])
                for run in gateway.every("/v1/runs", given(group=group, principal=principal) | times)
            ][::-1]
        query = ({"contents": "true"} if contents else {}) | (times if runs else {})
        data = b"".join(
            gateway.fetch("GET", path_of(run, "/record"), query | given(principal=whose)) for run, whose in wanted
        )
    if not data:
        fail("no run matches" if times else f"no run is in the group {group}", FAILED)
    if output:
        save(output, data)
    else:
        sys.stdout.writelines(f"{json_text(jsonvalue.decode(line, lenient=True))}\n" for line in data.split(b"\n")[:-1])


_FAILURE = "id step tool class corrected_by evidence"


@app.command()
def failures(
    run: RunArgument,
    principal: PrincipalOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
    config: ConfigOption = None,
    json: JsonOption = False,
) -> None:
    """List what went wrong in a run, each with its class."""
    with connected(config) as gateway:
        page = gateway.call("GET", path_of(run, "/failures"), given(principal=principal, since=since, until=until))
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
        page = gateway.take(actions.CLASSIFY_FAILURE, run, given(principal=principal), body)
    _print_listed(page, _FAILURE, "Nothing went wrong.", json=json)
