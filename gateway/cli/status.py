"""`onceward status` and `onceward console`."""

import os
import webbrowser
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gateway.cli.bad_input import exit_on_bad_input
from gateway.cli.install import label_of
from gateway.cli.operating import connected
from gateway.cli.terminal import ConfigOption, JsonOption, json_text, print_table, project_config, short_path, visible

if TYPE_CHECKING:
    from gateway.tools.clients.entries import Entry
    from gateway.tools.install.finding import Found

_WAITING = {
    "approval": ("calls held for approval", "approvals list, then onceward approvals approve ID"),
    "unknown": (
        "writes that may or may not have happened",
        "ops list --state unknown, then onceward ops resolve ID --outcome applied (or not_applied)",
    ),
    "contradicted": ("writes that the server's state contradicts", "console, or onceward ops accept ID"),
    "duplicated": ("writes that happened twice", "console"),
    "stopped": ("stops", "console"),
    "exhausted": ("runs at a limit", "console"),
    "stuck": ("undos that need a person", "console"),
    "overdue": ("overdue undos", "console"),
}


def status(config: ConfigOption = None, json: JsonOption = False) -> None:
    """Show which of your clients' servers are protected, and what is waiting for you."""
    from gateway.tools.install import finding
    from gateway.tools.install.record import read_record

    found = finding.find_files([], read_record())
    servers = [_server(entry, found) for entry in found.entries()]
    unreadable = list(found.unreadable.values())
    if not json:
        _print_servers(servers, unreadable)
    gateway = _gateway(config, in_use=any(server["protected"] for server in servers))
    if json:
        print(json_text({"servers": servers, "unreadable": unreadable, "gateway": gateway}))
    elif gateway:
        _print_gateway(gateway)


def _server(entry: "Entry", found: "Found") -> dict[str, Any]:
    from gateway.tools.clients import wrapping
    from gateway.tools.install import installing

    connection = wrapping.connect_command_of(entry)
    problem = installing.fault_of(connection) if connection else installing.obstacle(entry, found)
    return {
        "name": label_of(entry),
        "client": entry.client.name,
        "file": str(entry.file),
        "protected": connection is not None and problem is None,
        "upstream": connection and connection.upstream,
        "problem": problem,
    }


def _gateway(given: Path | None, *, in_use: bool) -> dict[str, Any] | None:
    """None if there is no gateway to ask. The personal one is started only while a client leads to it."""
    from gateway.cli.remote import URL_VARIABLE, is_personal
    from gateway.connect import gateways

    with exit_on_bad_input():
        running = gateways.find(gateways.personal_file()) if is_personal(given) else None
    if not (running or in_use or project_config(given) or os.environ.get(URL_VARIABLE)):
        return None
    with connected(given) as gateway:
        return {"connections": running.windows if running else [], "waiting": gateway.call("GET", "/v1/inbox")}


def _print_servers(servers: list[dict[str, Any]], unreadable: list[str]) -> None:
    def state(server: dict[str, Any]) -> str:
        if server["protected"]:
            return f"protected, as {server['upstream']}"
        if server["upstream"]:
            return f"BROKEN: {server['problem']} (`onceward install` mends it)"
        return f"not protected: {server['problem']}" if server["problem"] else "not protected"

    rows = [(it["name"], it["client"], short_path(Path(it["file"])), state(it)) for it in servers]
    if rows:
        print_table([("SERVER", "CLIENT", "FILE", "STATE"), *rows])
    else:
        print("No client with an MCP server was found.")
    for problem in unreadable:
        print(visible(problem))
    if any(not (server["protected"] or server["problem"]) for server in servers):
        print("\n`onceward install` protects a server, or says why it cannot.")


def _print_gateway(gateway: dict[str, Any]) -> None:
    if gateway["connections"]:
        print("\nConnected now:")
        print_table(((it["upstream"], short_path(Path(it["folder"]))) for it in gateway["connections"]), "  ")
    waiting = [(count, *_WAITING[kind]) for kind, count in gateway["waiting"].items() if count]
    print("\nWaiting for you:" if waiting else "\nNothing is waiting for you.")
    print_table(((count, what, f"onceward {command}") for count, what, command in waiting), "  ")


def console(
    config: ConfigOption = None,
    link: Annotated[bool, typer.Option("--link", help="Only print the link, and open no browser.")] = False,
) -> None:
    """Open the console in your browser, signed in."""
    with connected(config) as gateway:
        url = gateway.url + gateway.call("POST", "/v1/console/link")["path"]
        # A gateway that `connect` started stays up for a visitor to its console.
        gateway.fetch("GET", "/console/sign-in")
    if link:
        print(visible(url))
        return
    print(
        f"Opening the console. If no browser opens, use this link within two minutes:\n\n  {visible(url)}", flush=True
    )
    webbrowser.open(url)
