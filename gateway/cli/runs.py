"""`onceward runs`: see runs and what they spent, and stop or resume them."""

from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import quote

import typer

from gateway.cli.operating import CursorOption, LimitOption, NoteOption, connected, given, print_page
from gateway.cli.terminal import ConfigOption, JsonOption, fail, json_text, print_items, print_table, visible

if TYPE_CHECKING:
    from gateway.cli.remote import Remote
    from gateway.tools.reliability.records import Record

app = typer.Typer(help="See, stop and resume runs, and settle, compensate and certify them.", no_args_is_help=True)

RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="The run's name.")]
OptionalRun = Annotated[str | None, typer.Argument(metavar="[RUN]", help="The run's name. Or use --group.")]
GroupOption = Annotated[str | None, typer.Option(metavar="NAME", help="The runs of this group.")]
PrincipalOption = Annotated[str | None, typer.Option(metavar="NAME", help="Only this principal's runs.")]
SettleOption = Annotated[
    bool, typer.Option("--settle", help="First read the end conditions that are unread or stale, as the state is now.")
]
_COUNTS = ("turns", "calls", "writes", "tokens", "cost")


def path_of_either(run: str | None, group: str | None, action: str) -> str:
    if (run is None) == (group is None):
        fail("name one run, or give --group, but not both")
    return path_of(run, action) if run is not None else path_of(group or "", action, "group")


def path_of(name: str, action: str = "", kind: str = "run") -> str:
    if not name:
        fail(f"the {kind}'s name is empty")
    # A client would resolve a name of dots as it does a folder's.
    return f"/v1/{kind}s/{quote(name, safe='').replace('.', '%2E')}{action}"


def fetch_record(gateway: "Remote", run: str, principal: str | None, *, contents: bool, settle: bool) -> "Record":
    """A reading that stands is kept: later runs may have changed the state since. Raises Declined and BadRecord."""
    from gateway.protocol import jsonvalue
    from gateway.tools.reliability.records import Verdict, record_from

    whose = given(principal=principal)
    data = gateway.fetch("GET", path_of(run, "/record"), whose | ({"contents": "true"} if contents else {}))
    record = record_from(jsonvalue.decode(line, lenient=True) for line in data.split(b"\n") if line)
    if not (settle and record.verdict is Verdict.UNREAD):
        return record
    gateway.fetch("POST", path_of(run, "/settlement"), whose)
    return fetch_record(gateway, run, principal, contents=contents, settle=False)


def _used(usage: dict[str, Any], name: str) -> str:
    if name == "cost":
        known = [] if usage["cost"] is None else [f"${usage['cost']}"]
        return " + ".join(known + ["unpriced"] * bool(usage["unpriced"])) or "-"
    return f"~{usage[name]}" if name == "tokens" and usage["estimated"] else str(usage[name])


def _print_runs(items: list[dict[str, Any]]) -> None:
    rows = (
        [it["run"], it["principal"], it["status"], *(_used(it["usage"], name) for name in _COUNTS), it["seen_at"]]
        for it in items
    )
    print_table([[name.upper() for name in ("run", "principal", "status", *_COUNTS, "seen_at")], *rows])


@app.command("list")
def list_runs(
    group: GroupOption = None,
    principal: PrincipalOption = None,
    limit: LimitOption = 50,
    cursor: CursorOption = None,
    config: ConfigOption = None,
    json: JsonOption = False,
) -> None:
    """List runs, newest first. A ~ marks an estimate."""
    query = given(group=group, principal=principal, cursor=cursor)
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
        (f"principal's {name}", it["used"], f"of {it['limit']} per {it['per']}")
        for name, it in found["principal_budgets"].items()
    ]
    print("usage")
    print_table(rows, "  ")
    if usage["unpriced"]:
        print(visible(f"No price is known for {', '.join(usage['unpriced'])}. Add one under `prices`."))
    if found["events"]:
        print("events")
        print_table(([it[name] for name in ("at", "kind", "actor", "subject", "note")] for it in found["events"]), "  ")


@app.command()
def calls(
    run: RunArgument,
    principal: PrincipalOption = None,
    limit: LimitOption = 200,
    cursor: CursorOption = None,
    config: ConfigOption = None,
    json: JsonOption = False,
) -> None:
    """List a run's tool calls, oldest first. --json adds what the policy captures."""
    with connected(config) as gateway:
        page = gateway.call("GET", path_of(run, "/calls"), given(principal=principal, cursor=cursor, limit=str(limit)))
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
    with connected(config) as gateway:
        _print_status(
            gateway.call("POST", path_of_either(run, group, "/stop"), given(principal=principal), {"note": note}),
            json=json,
        )


@app.command()
def resume(
    run: OptionalRun = None,
    group: GroupOption = None,
    budget: Annotated[
        list[str] | None,
        typer.Option(metavar="LIMIT=VALUE", help="A new limit for this run, as in calls=500. Repeatable."),
    ] = None,
    note: NoteOption = None,
    principal: PrincipalOption = None,
    config: ConfigOption = None,
    json: JsonOption = False,
) -> None:
    """Let a stopped run go on, or give an exhausted one higher limits."""
    if any("=" not in limit for limit in budget or ()):
        fail("--budget takes LIMIT=VALUE, as in --budget calls=500 --budget cost=5")
    body = {"note": note} | ({"budget": dict(limit.split("=", 1) for limit in budget)} if budget else {})
    with connected(config) as gateway:
        _print_status(
            gateway.call("POST", path_of_either(run, group, "/resume"), given(principal=principal), body), json=json
        )


def _print_status(it: dict[str, Any], *, json: bool) -> None:
    if json:
        print(json_text(it))
    elif "run" in it:
        print(visible(f"{it['run']} is {it['status']}. {it['detail'] or ''}".strip()))
    else:
        print(visible(f"The group {it['group']} is {'stopped' if it['stopped'] else 'not stopped'}."))
