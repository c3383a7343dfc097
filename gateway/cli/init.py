"""`onceward init`."""

import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gateway.cli.terminal import USUAL_FILE, JsonOption, fail, json_text, owner_only, print_table, visible
from gateway.text import first_few

if TYPE_CHECKING:
    from gateway.tools.authoring.client_config import ClientConfig
    from gateway.tools.authoring.drafting.draft import Draft
    from gateway.tools.authoring.initial_config import ConfigDraft

    DraftsByUpstream = Mapping[str, Mapping[str, Draft | None]]

_NO_OVERWRITING = "{} exists, and init overwrites nothing (name another file with -o FILE)"
_SHOWN, _LONGEST_SHOWN = 4, 40


def init(
    server: Annotated[
        list[str] | None, typer.Argument(metavar="[URL | -- COMMAND...]", help="One MCP server.", show_default=False)
    ] = None,
    source: Annotated[
        Path | None, typer.Option("--from", metavar="FILE", help="A client's config: take all of its servers.")
    ] = None,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The file to write.")] = USUAL_FILE,
    name: Annotated[str | None, typer.Option("--name", metavar="NAME", help="What to call the one server.")] = None,
    header: Annotated[
        list[str] | None, typer.Option(metavar="'NAME: VALUE'", help="With a URL: a header. Repeat it for more.")
    ] = None,
    env: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="With a command: a variable to pass on. Repeat it for more."),
    ] = None,
    accept_annotations: Annotated[
        bool, typer.Option("--accept-annotations", help="Believe a server's hints where no rule can be drafted.")
    ] = False,
    json: JsonOption = False,
) -> None:
    """Write a configuration for the MCP servers that you have. It starts each one, to list its tools."""
    if bool(server) == (source is not None):
        fail("give one of these: a URL, -- and a command, or --from and a client's config file")
    if source and (name or header or env):
        fail("--name, --header and --env go with a URL or a command, not with --from")
    if os.path.lexists(output):
        fail(_NO_OVERWRITING.format(output))

    from gateway.tools.authoring import client_config, initial_config
    from gateway.tools.input_files import BadInput

    try:
        if source:
            client = client_config.read_client_config(source)
        else:
            client = _single_server(server or [], name, header or [], env or [])
        draft = initial_config.draft_config(client, output.absolute().parent, accept_annotations=accept_annotations)
        with open(output, "x", encoding="utf-8", opener=owner_only) as file:
            file.write(initial_config.config_text(draft.surveyed, draft.variables))
    except BadInput as error:
        fail(error)
    except FileExistsError:
        fail(_NO_OVERWRITING.format(output))
    except OSError as error:
        fail(f"cannot write {output}: {error.strerror}")
    summary = _summary(draft, output)
    if json:
        print(json_text(summary))
    else:
        _print_summary(summary, {item.server.name: item.drafts for item in draft.surveyed}, client.takes_urls)


def _single_server(words: list[str], name: str | None, headers: list[str], variables: list[str]) -> "ClientConfig":
    from gateway.tools.authoring.client_config import ClientConfig, name_for

    if "://" in words[0]:
        if len(words) > 1 or variables or not all(":" in header for header in headers):
            fail("a URL goes alone, or with --header 'NAME: VALUE'")
        pairs = (header.partition(":") for header in headers)
        entry: dict[str, Any] = {"url": words[0], "headers": {key.strip(): value.strip() for key, _, value in pairs}}
        return ClientConfig({name or "server": entry}, Path.cwd())
    if re.fullmatch(r"[\w.-]+:[0-9]+(/.*)?", words[0]):
        fail("a URL starts with http:// or https://")
    if len(words) == 1 and words[0].endswith((".json", ".jsonc", ".toml")):
        fail(f"to read a client's config, write --from {words[0]}")
    if headers:
        fail("--header goes with a URL (for a command, use --env)")
    pairs = (variable.partition("=") for variable in variables)
    env = {key: value if equals else f"${{{key}}}" for key, equals, value in pairs}
    label = name or name_for(words if len(words) > 1 else words[0].split())
    return ClientConfig({label: {"command": words[0], "args": words[1:], "env": env}}, Path.cwd())


def _summary(draft: "ConfigDraft", output: Path) -> dict[str, Any]:
    return {
        "file": str(output),
        "upstreams": [
            {
                "name": item.server.name,
                "tools": None if item.problem else item.tools,
                "preset": item.preset,
                "unclassified": [tool for tool, rule in item.drafts.items() if not rule],
                "drafted": [
                    {"tool": tool, "rule": rule.fields, "reason": rule.reason}
                    for tool, rule in item.drafts.items()
                    if rule
                ],
                "problem": item.problem,
                "stderr": list(item.stderr),
                "notes": list(item.server.notes),
            }
            for item in draft.surveyed
        ],
        "left_out": draft.left_out,
        "variables": [
            {"name": name, "meaning": variable.meaning, "set": name in os.environ}
            for name, variable in draft.variables.items()
        ],
        "client_config": draft.client_config,
    }


def _problem_lines(upstream: dict[str, Any]) -> list[str]:
    said, stderr = f"The tools of {upstream['name']} could not be listed: {upstream['problem']}.", upstream["stderr"]
    return [f"{said} Its stderr ends:", *(f"  {line}" for line in stderr)] if stderr else [said]


def print_drafts(drafts: "DraftsByUpstream") -> None:
    """Prints one row for each kind of rule of each upstream, the risky ones first. It prints nothing for no drafts."""
    from gateway.tools.authoring.drafting.draft import OUTCOMES, label_of

    groups: dict[tuple[str, str], list[str]] = {}
    for upstream, rules in drafts.items():
        for tool, draft in rules.items():
            groups.setdefault((label_of(draft), upstream), []).append(tool)
    ordered = sorted(groups.items(), key=lambda group: list(OUTCOMES).index(group[0][0]))
    rows = [(label, OUTCOMES[label], upstream, _first_few(tools)) for (label, upstream), tools in ordered]
    if rows:
        print_table([("RULE", "AN IDENTICAL CALL", "UPSTREAM", "TOOLS"), *rows], indent="  ")


def _first_few(tools: list[str]) -> str:
    return first_few([name if len(name) <= _LONGEST_SHOWN else f"{name[:_LONGEST_SHOWN]}..." for name in tools], _SHOWN)


def _print_summary(summary: dict[str, Any], drafts: "DraftsByUpstream", takes_urls: bool) -> None:
    from gateway.tools.authoring.client_config import entries_text

    file, upstreams = summary["file"], summary["upstreams"]
    print(visible(f"Wrote {file}."), end="\n\n")
    rows = (
        (
            upstream["name"],
            upstream["tools"],
            upstream["preset"],
            len(upstream["drafted"]),
            "all" if upstream["problem"] else len(upstream["unclassified"]),
        )
        for upstream in upstreams
    )
    print_table([("UPSTREAM", "TOOLS", "PRESET", "DRAFTED", "NO RULE"), *rows], indent="  ")
    notes = [
        *(line for upstream in upstreams if upstream["problem"] for line in _problem_lines(upstream)),
        *(f"{upstream['name']}: {note}." for upstream in upstreams for note in upstream["notes"]),
        *(f"{name} was left out: {why}." for name, why in summary["left_out"].items()),
    ]
    if any(upstream["problem"] for upstream in upstreams):
        notes.append("Once a server starts, `onceward policy suggest --write` drafts its rules.")
    if notes:
        print("", *map(visible, notes), sep="\n")
    if summary["variables"]:
        print("\nSet these variables. Their values were not written anywhere:\n")
        print_table(
            (
                (variable["name"], "set" if variable["set"] else "not set", variable["meaning"])
                for variable in summary["variables"]
            ),
            "  ",
        )
    option = "" if file == str(USUAL_FILE) else f" -c {shlex.quote(file)}"
    print(f"\nStart the gateway:\n\n  onceward serve{visible(option)}")
    if takes_urls:
        print("\nThen put these entries in your client's config, in place of the old ones:\n")
        print(entries_text(summary["client_config"]))
    else:
        print("\nThis client's file takes no URL. To protect its servers, run `onceward install`.")
    if any(drafts.values()):
        print(f"\nCheck these drafts. Each has its reason in {visible(file)}:\n")
        print_drafts(drafts)
