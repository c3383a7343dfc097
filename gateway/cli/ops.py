"""`onceward ops`: see operations, and decide those that the gateway cannot."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gateway.cli.operating import CursorOption, LimitOption, NoteOption, connected, given, path_to, print_page
from gateway.cli.terminal import (
    FAILED,
    ConfigOption,
    JsonOption,
    fail,
    json_text,
    print_facts,
    print_items,
    print_table,
    visible,
)
from gateway.cli.time_ranges import SinceOption, UntilOption
from gateway.operator import actions

if TYPE_CHECKING:
    from gateway.cli.remote import Remote

app = typer.Typer(help="See operations, and check, resolve, accept or release them.", no_args_is_help=True)

_PATH = "/v1/operations"
_COLUMNS = ("id", "state", "check", "upstream", "tool", "run", "sent_at", "detail")
_LISTS = {
    "looks": ("last_at", "probe", "answer", "times", "rule", "detail"),
    "approvals": ("asked_at", "status", "decided_by", "decided_at", "note"),
    "events": ("at", "kind", "state", "actor", "run", "note"),
}


class ResolvedAs(StrEnum):
    APPLIED = "applied"
    NOT_APPLIED = "not_applied"


def _filter(name: str) -> Any:
    return typer.Option(f"--{name}", metavar=name.upper(), help=f"Only operations with this {name}.")


_State = Annotated[str | None, _filter("state")]
_Run = Annotated[str | None, _filter("run")]
_Upstream = Annotated[str | None, _filter("upstream")]
_Tool = Annotated[str | None, _filter("tool")]
_Key = Annotated[str | None, _filter("key")]
_Step = Annotated[str | None, _filter("step")]
_Principal = Annotated[str | None, _filter("principal")]
_Id = Annotated[str, typer.Argument(metavar="ID", help="The operation, as in op_01J...")]
_Revision = Annotated[
    str | None, typer.Option(metavar="HEX", help="From `ops show`. Nothing is done if the operation has changed since.")
]


@app.command("list")
def list_operations(
    state: _State = None,
    run: _Run = None,
    upstream: _Upstream = None,
    tool: _Tool = None,
    key: _Key = None,
    step: _Step = None,
    principal: _Principal = None,
    search: Annotated[
        str | None, typer.Option(metavar="TEXT", help="A business key, key, step, tool or principal, in any case.")
    ] = None,
    limit: LimitOption = 50,
    cursor: CursorOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
    config: ConfigOption = None,
    json: JsonOption = False,
) -> None:
    """List operations, newest first."""
    query = given(
        state=state,
        run=run,
        upstream=upstream,
        tool=tool,
        key=key,
        step=step,
        principal=principal,
        q=search,
        since=since,
        until=until,
        cursor=cursor,
    )
    with connected(config) as gateway:
        page = gateway.call("GET", _PATH, query | {"limit": str(limit)})
    print_page(
        page,
        lambda items: print_items(items, _COLUMNS),
        "No operations match." if query else "No operations yet.",
        json=json,
    )


@app.command()
def show(operation: _Id, config: ConfigOption = None, json: JsonOption = False) -> None:
    """Show an operation's arguments, result and events."""
    with connected(config) as gateway:
        _print_in_full(gateway.call("GET", path_to(actions.OPERATION, operation)), json=json)


def _print_in_full(found: dict[str, Any], *, json: bool) -> None:
    if json:
        print(json_text(found))
        return
    print_facts({name: value for name, value in found.items() if name not in _LISTS})
    for name, columns in _LISTS.items():
        if found[name]:
            print(name)
            print_table(([item[column] for column in columns] for item in found[name]), "  ")


@app.command()
def check(operation: _Id, config: ConfigOption = None, json: JsonOption = False) -> None:
    """Ask an operation's probes now, and show it."""
    with connected(config) as gateway:
        _print_in_full(gateway.take(actions.CHECK, operation), json=json)


@app.command()
def accept(
    operation: _Id,
    note: NoteOption = None,
    by_hand: Annotated[bool, typer.Option("--by-hand", help="You have done its compensating act yourself.")] = False,
    revision: _Revision = None,
    config: ConfigOption = None,
    json: JsonOption = False,
) -> None:
    """Accept an unconfirmed or contradicted write, or the harm that its compensation leaves."""
    body = {"note": note, **given(revision=revision)}
    with connected(config) as gateway:
        found = gateway.take(actions.ACCEPT_BY_HAND if by_hand else actions.ACCEPT, operation, body=body)
    print(json_text(found) if json else visible(f"{found['id']} is accepted by {found['accepted_by']}."))


@app.command()
def resolve(
    outcome: Annotated[ResolvedAs, typer.Option(help="What you found at the upstream.")],
    operation: Annotated[str | None, typer.Argument(metavar="[ID]", help="One operation. Or use the filters.")] = None,
    note: NoteOption = None,
    revision: _Revision = None,
    state: _State = None,
    run: _Run = None,
    upstream: _Upstream = None,
    tool: _Tool = None,
    key: _Key = None,
    step: _Step = None,
    principal: _Principal = None,
    yes: Annotated[
        bool, typer.Option("--yes", help="Resolve all that the filters match. Without it, only list them.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what would be resolved.")] = False,
    config: ConfigOption = None,
    json: JsonOption = False,
) -> None:
    """Say whether an unknown or errored operation took effect.

    Filters pick many at once: unknown ones, unless --state says otherwise.
    """
    query = given(state=state, run=run, upstream=upstream, tool=tool, key=key, step=step, principal=principal)
    if (operation is None) == (not query):
        fail("name one operation, or give filters such as --state unknown --tool charge, but not both")
    if query and revision is not None:
        fail("--revision belongs to one operation: name it, and give no filters")
    action = actions.RESOLVE_APPLIED if outcome is ResolvedAs.APPLIED else actions.RESOLVE_NOT_APPLIED
    body = {"note": note, **given(revision=revision)}
    with connected(config) as gateway:
        if operation is not None and not dry_run:
            _print_change(gateway.take(action, operation, body=body), json=json)
            return
        items = (
            [gateway.call("GET", path_to(actions.OPERATION, operation))]
            if operation
            else list(gateway.every(_PATH, {"state": "unknown"} | query))
        )
        if yes and not dry_run:
            _resolve_all(gateway, action, items, body, json=json)
        elif json:
            print(json_text({"dry_run": True, "items": items}))
        else:
            if items:
                print_items(items, _COLUMNS)
            next_step = " To do it, run this again with --yes and without --dry-run." if items else ""
            print(f"Dry run: {len(items)} would be resolved as {outcome}, and nothing was changed.{next_step}")


def _resolve_all(
    gateway: "Remote",
    action: actions.OperatorAction[Any],
    items: list[dict[str, Any]],
    body: dict[str, Any],
    *,
    json: bool,
) -> None:
    from gateway.cli.remote import Declined

    resolved, failed = [], []
    for item in items:
        try:
            resolved.append(gateway.take(action, item["id"], body=body | {"revision": item["revision"]}))
        except Declined as error:
            failed.append({"id": item["id"], "detail": str(error)})
    print(
        json_text({"dry_run": False, "items": resolved, "failed": failed})
        if json
        else f"Resolved {len(resolved)} as {action.body['outcome']}."
    )
    if failed:
        fail("\n".join(f"{item['id']} was not resolved: {item['detail']}" for item in failed), FAILED)


@app.command()
def release(
    operation: _Id,
    note: NoteOption = None,
    revision: _Revision = None,
    config: ConfigOption = None,
    json: JsonOption = False,
) -> None:
    """Let a call that succeeded or errored be sent again."""
    body = {"note": note, **given(revision=revision)}
    with connected(config) as gateway:
        _print_change(gateway.take(actions.RELEASE, operation, body=body), json=json)


_WHAT_FOLLOWS = {
    "succeeded": "A retry is told that it was done.",
    "not_applied": "A retry will be sent.",
    "released": "The same content can be sent again, but not under the same key or step.",
}


def _print_change(operation: dict[str, Any], *, json: bool) -> None:
    state = operation["state"]
    print(
        json_text(operation) if json else visible(f"{operation['id']} is now {state}. {_WHAT_FOLLOWS.get(state, '')}")
    )
