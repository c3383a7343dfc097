"""`onceward install` and `onceward uninstall`."""

import shlex
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gateway.cli import login
from gateway.cli.bad_input import exit_on_bad_input
from gateway.cli.init import print_drafts
from gateway.cli.terminal import FAILED, confirmed, fail, short_path, visible
from gateway.text import counted

if TYPE_CHECKING:
    from gateway.tools.clients.entries import Entry
    from gateway.tools.install.finding import Found
    from gateway.tools.install.installing import Installation
    from gateway.tools.install.record import Record

_Files = Annotated[
    list[Path] | None,
    typer.Argument(metavar="[FILE...]", help="Clients' config files. Default: all that are found.", show_default=False),
]
_Yes = Annotated[bool, typer.Option("--yes", "-y", help="Ask nothing.")]


def install(files: _Files = None, yes: _Yes = False) -> None:
    """Put the gateway in front of the servers in your clients' config files. It starts each one, to try it."""
    from gateway.tools.install import finding, installing
    from gateway.tools.install.record import locked_record

    with exit_on_bad_input(), locked_record() as record:
        found = finding.find_files(files or [], record)
        _say(*found.unreadable.values())
        if not (entries := found.entries()):
            fail("no client with an MCP server was found (name its config file: onceward install FILE)", FAILED)
        unprotected = [entry for entry in entries if not installing.is_up_to_date(entry, record)]
        if already := len(entries) - len(unprotected):
            _say(f"Protected already: {counted(already, 'server')}.")
        plan = _planned(unprotected, found, record, may_ask=not yes and sys.stdin.isatty())
        if not (plan.changes or plan.policy.drafted or plan.sign_ins):
            _say("Nothing was changed.")
            return
        if plan.changes or plan.policy.drafted:
            _require_consent(yes)
        problems = _carried_out(plan, record)
        upstreams = [name for name in dict.fromkeys(name for _, name in plan.sign_ins) if _signs_in(name, plan, yes)]
        if signed_in := [entry for entry, upstream in plan.sign_ins if upstream in upstreams]:
            problems += _carried_out(_planned(signed_in, found, record, may_ask=False), record)
    if problems:
        fail("\n".join(problems), FAILED)


def _planned(entries: list["Entry"], found: "Found", record: "Record", *, may_ask: bool) -> "Installation":
    from gateway.tools.install import installing

    def ask(reference: str) -> str | None:
        question = f"Value of {visible(reference)}, to try its server with (it is not saved; Enter skips)"
        return typer.prompt(question, "", hide_input=True, show_default=False, err=True) if may_ask else None

    if entries:
        _say(f"Trying {counted(len(entries), 'server')} through the gateway...")
    plan = installing.make_plan(
        entries, found, record, ask, lambda it: not login.is_signed_in(it) and login.offers_sign_in(it)
    )
    _print_plan(plan)
    return plan


def _print_plan(plan: "Installation") -> None:
    rows = [
        (change.entry, _before_and_after(change.entry, replace(change.entry, fields=change.fields)))
        for change in plan.changes
    ]
    rows += [(entry, [f"stays as it is until you sign in to {upstream}"]) for entry, upstream in plan.sign_ins]
    rows += [
        (entry, [f"stays as it is: {failure.cause}", *(f"  {line}" for line in failure.stderr)])
        for entry, failure in plan.kept
    ]
    _print_by_file(rows)
    if drafted := plan.policy.drafted:
        _say("", f"{short_path(plan.policy.path)} gets {', '.join(drafted)}. Each rule has its reason there.")
        _say(*(f"  {name} has the rules of {item.preset}." for name, item in drafted.items() if item.preset))
        print_drafts({name: item.drafts for name, item in drafted.items()})
    print()


def _before_and_after(old: "Entry", new: "Entry") -> list[str]:
    return [f"- {_outline(old)}", f"+ {_outline(new)}"]


def _outline(entry: "Entry") -> str:
    """What an entry runs, short of anything that may be a secret."""
    from gateway.config.credentials import URL
    from gateway.tools.clients import wrapping
    from gateway.tools.clients.entries import as_text

    if not entry.command:
        found = URL.match(entry.url or "")
        return f"{found[1]}{found[3]}/..." if found and (entry.url or "").count("@") == bool(found[2]) else "(its URL)"
    words = list(map(as_text, entry.command))
    server = connection.command if (connection := wrapping.connect_command_of(entry)) else words
    own = shlex.join(words[: len(words) - len(server)])
    program, *rest = " ".join(map(as_text, server)).split() or [""]
    return " ".join(filter(None, [own, "" if "=" in program else program, "..." if rest else ""]))


def _print_by_file(rows: Iterable[tuple["Entry", list[str]]]) -> None:
    by_file: dict[str, list[str]] = {}
    for entry, lines in rows:
        section = by_file.setdefault(f"{short_path(entry.file)} ({entry.client.name})", [])
        section += [f"  {label_of(entry)}", *(f"    {line}" for line in lines)]
    for title, lines in by_file.items():
        _say("", title, *lines)


def label_of(entry: "Entry") -> str:
    return f"{entry.name} (in {short_path(entry.workspace)})" if entry.keys[:-1][:1] == ("projects",) else entry.name


def _require_consent(yes: bool) -> None:
    if yes or confirmed("Make these changes?"):
        return
    if sys.stdin.isatty():
        fail("Nothing was changed.", FAILED)
    fail("Nothing was changed: there is no terminal to ask on (add --yes).")


def _carried_out(plan: "Installation", record: "Record") -> list[str]:
    from gateway.tools.install import installing

    try:
        problems = installing.carry_out(plan, record)
    except OSError as error:
        fail(f"cannot write {error.filename}: {error.strerror}", FAILED)
    if plan.changes and not problems:
        clients = ", ".join(dict.fromkeys(change.entry.client.name for change in plan.changes))
        _say(f"Protected {counted(len(plan.changes), 'server')}. Restart {clients} to take up the change.")
        _say("`onceward status` shows what is protected, and `onceward uninstall` undoes this.")
    return problems


def _signs_in(upstream: str, plan: "Installation", yes: bool) -> bool:
    from gateway.config.load import load_file

    if not yes and confirmed(f"Sign in to {upstream} now, in your browser?"):
        if (problem := login.sign_in(load_file(plan.policy.path).upstreams[upstream])) is None:
            return True
        _say(f"Signing in failed: {problem}")
    _say(f"To protect {upstream}, run `onceward login {upstream}`, and then `onceward install` again.")
    return False


def uninstall(files: _Files = None, yes: _Yes = False) -> None:
    """Give your clients their own entries back, and stop the gateway. The policy and the ledger are kept."""
    from gateway.tools.clients import wrapping
    from gateway.tools.install import finding, uninstalling
    from gateway.tools.install.record import locked_record

    with exit_on_bad_input(), locked_record() as record:
        found = finding.find_files(files or [], record)
        edited = {Path(edit.file) for edit in record.edits}
        problems = [problem for path, problem in found.unreadable.items() if path in edited]
        if entries := uninstalling.installed(found.entries()):
            _print_by_file((entry, _before_and_after(entry, wrapping.direct(entry))) for entry in entries)
            print()
            _require_consent(yes)
        for path in dict.fromkeys(entry.file for entry in entries):
            problems += uninstalling.restore_file(path, record)
        stopped = uninstalling.stop_if_unused(record)
    if not entries:
        _say("No entry that install wrote was found.")
    elif not problems:
        _say(f"Restored {counted(len(entries), 'server')}. Restart your clients to take up the change.")
    if stopped:
        _say("The gateway and its servers have stopped.")
    if problems:
        fail("\n".join(problems), FAILED)


def _say(*lines: str) -> None:
    for line in lines:
        print(visible(line), flush=True)
