"""`onceward approvals`: see the calls that wait for a person, and approve or deny them."""

from typing import Annotated, Any

import typer

from gateway.cli.operating import CursorOption, LimitOption, NoteOption, connected, given, path_to, print_page
from gateway.cli.terminal import (
    ConfigOption,
    JsonOption,
    confirmed,
    fail,
    json_text,
    print_facts,
    print_items,
    visible,
)
from gateway.cli.time_ranges import SinceOption, UntilOption
from gateway.operator import actions

app = typer.Typer(help="See the calls that wait for approval, and decide them.", no_args_is_help=True)

_PATH = "/v1/approvals"
_COLUMNS = ("operation", "upstream", "tool", "principal", "run", "expires_at")
_EVIDENCE = {
    **{name: name for name in ("operation", "status", "principal", "run", "upstream", "tool", "arguments")},
    "state": "current state",
    "planned_change": "planned change",
    "goal": "run's goal",
    "reason": "agent's own words",
    **{name: name for name in ("rule", "undo", "owners", "approvers", "expires_at", "decided_by", "note", "digest")},
}

_Id = Annotated[str, typer.Argument(metavar="ID", help="The held operation, as in op_01J...")]


def _print_evidence(found: dict[str, Any]) -> None:
    print_facts({label: found.get(name) for name, label in _EVIDENCE.items()})


@app.command("list")
def list_approvals(
    limit: LimitOption = 50,
    cursor: CursorOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
    config: ConfigOption = None,
    json: JsonOption = False,
) -> None:
    """List the calls that are waiting, oldest first."""
    with connected(config) as gateway:
        page = gateway.call(
            "GET",
            _PATH,
            given(since=since, until=until, cursor=cursor, limit=str(limit), brief=None if json else "true"),
        )
    print_page(page, lambda items: print_items(items, _COLUMNS), "Nothing is waiting for approval.", json=json)


@app.command()
def show(operation: _Id, config: ConfigOption = None, json: JsonOption = False) -> None:
    """Show the evidence for a held call, and its digest."""
    with connected(config) as gateway:
        found = gateway.call("GET", path_to(actions.APPROVAL, operation))
    if json:
        print(json_text(found))
    else:
        _print_evidence(found)


@app.command()
def approve(
    operation: _Id,
    digest: Annotated[
        str | None,
        typer.Option(metavar="HEX", help="From `approvals show`. Without it, you are shown the evidence and asked."),
    ] = None,
    note: NoteOption = None,
    config: ConfigOption = None,
    json: JsonOption = False,
) -> None:
    """Approve a held call, as the evidence showed it."""
    with connected(config) as gateway:
        if digest is None:
            found = gateway.call("GET", path_to(actions.APPROVAL, operation))
            _print_evidence(found)
            if not confirmed("Approve this call?"):
                fail(f"Nothing was approved. To approve what is shown, add --digest {found['digest']}")
            digest = found["digest"]
        _print_decision(gateway.take(actions.APPROVE, operation, body={"digest": digest, "note": note}), json=json)


@app.command()
def deny(operation: _Id, note: NoteOption = None, config: ConfigOption = None, json: JsonOption = False) -> None:
    """Deny a held call, for good. The model is shown the note."""
    with connected(config) as gateway:
        _print_decision(gateway.take(actions.DENY, operation, body={"note": note}), json=json)


def _print_decision(found: dict[str, Any], *, json: bool) -> None:
    sending = "The gateway sends it." if found["then"] == "send" else "It goes through when the agent calls again."
    said = "is denied." if found["status"] == "denied" else f"is approved. {sending}"
    formality = (
        " It had no note or no time for a review, so it is on record as a formality." if found["formality"] else ""
    )
    print(json_text(found) if json else visible(f"{found['operation']} {said}{formality}"))
