"""Writes a first onceward.yaml for a client's servers."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from gateway.config.config import UpstreamConfig
from gateway.config.document import BadConfig, read_document
from gateway.config.load import load_file
from gateway.config.yaml_text import scalar
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import JsonObject
from gateway.text import escaped
from gateway.tools.authoring import tool_listing
from gateway.tools.authoring.client_config import ClientConfig, ServerEntry, gateway_entries, server_from, upstream_name
from gateway.tools.authoring.drafting.draft import review_order, rule_line
from gateway.tools.authoring.surveying import SurveyedServer, load_presets, survey
from gateway.tools.authoring.variables import Variable, Variables, literal
from gateway.tools.input_files import BadInput

LISTEN = "127.0.0.1:8484"

_HEAD = f"""\
# Onceward's configuration. After an edit, run `onceward policy check --live`.
#
# The rules below were drafted from each tool's name, description and arguments. Read them, since a name can mislead.
#   read        changes nothing, and is always forwarded
#   idempotent  sets a state, so sending it again is harmless
#   repeatable  each call adds an effect, and identical calls are normal
#   once        each call adds an effect, and an identical call is a mistake
#   deny        refused, and left out of the list of tools
# With `on_repeat: confirm`, and for a tool with no rule, an identical call is sent only if the model confirms it.

listen: {LISTEN}
# To stop nothing at first, write `observe`, and see what would be stopped with `onceward policy observed`.
# To send no write at all, and only record them, write `shadow`.
mode: enforce

# Room for a long day's work, and an end to a runaway. A run that no caller names ends after 30 idle minutes.
budgets:
  run: {{calls: 5000, writes: 1000}}

# The third identical call with the same result gets a warning, and the sixth is refused. Give a tool that is meant to
# be polled `poll: true`. Where several agents share this gateway and name no runs, set `unnamed_runs: false`.
loops: {{warn: 3, block: 5, unnamed_runs: true}}
"""
_SHORTEST_SECRET = 4
GATEWAY_URLS = tuple(f"http://{host}:{LISTEN.partition(':')[2]}/" for host in ("127.0.0.1", "localhost"))


def config_text(surveyed: Iterable[SurveyedServer], variables: Mapping[str, Variable], place: str = "") -> str:
    """`place` stands in for the `listen` line, in the file of a gateway that `connect` starts."""
    lines = [_HEAD.replace(f"listen: {LISTEN}", place) if place else _HEAD]
    if variables:
        lines += ["# Set these in the gateway's environment:"]
        lines += [*(_comment(f"  {name}: {variable.meaning}") for name, variable in variables.items()), ""]
    lines.append("upstreams:")
    for item in surveyed:
        lines += [*upstream_lines(item), ""]
    return "\n".join(lines)


def upstream_lines(item: SurveyedServer) -> list[str]:
    """One server's entry, indented to stand under `upstreams`."""
    return [*_server_lines(item.server), *(f"    {line}" for line in _policy_lines(item))]


def _server_lines(server: ServerEntry) -> Iterator[str]:
    yield f"  {scalar(server.name)}:"
    yield from (f"    {_comment(f'Note: {note}.')}" for note in server.notes)
    for name, value in server.settings.items():
        if isinstance(value, list):
            yield f"    {name}: [{', '.join(map(scalar, value))}]"
        elif isinstance(value, str):
            yield f"    {name}: {scalar(value)}"
        elif value is True:
            yield f"    {name}: true"
        elif value:
            yield f"    {name}:"
            yield from (f"      {scalar(key)}: {scalar(item)}" for key, item in value.items())


def _policy_lines(item: SurveyedServer) -> Iterator[str]:
    if item.problem:
        yield _comment(f"Its tools could not be listed, so none has a rule: {item.problem}")
    if item.preset:
        covered = item.tools - len(item.drafts)
        yield f"policy: [{scalar(item.preset)}]  # has rules for {covered} of {item.tools} tools"
    yield "tools:"
    if not item.drafts:
        yield '  # Your own rules go here, as in "get_*": read'
    for tool, draft in sorted(item.drafts.items(), key=lambda entry: review_order(entry[1])):
        yield f"  {rule_line(tool, draft)}"


def _comment(text: str) -> str:
    return f"# {escaped(text)}"


@dataclass(frozen=True)
class ConfigDraft:
    surveyed: list[SurveyedServer]
    left_out: dict[str, str]
    """Why each server was left out, by the client's name for it."""
    variables: dict[str, Variable]
    client_config: JsonObject


def draft_config(
    client: ClientConfig, folder: Path, environment: Mapping[str, str] = os.environ, *, accept_annotations: bool = False
) -> ConfigDraft:
    """Starts each server to list its tools.

    `folder` is where the file will be. Raises BadInput if no server is usable.
    """
    variables = Variables(client.workspace, environment, jsonvalue.encode(client.entries).decode())
    servers: dict[str, ServerEntry] = {}
    loaded: dict[str, UpstreamConfig | str] = {}
    left_out = {}
    for label, entry in client.entries.items():
        name, before = upstream_name(label, loaded), dict(variables.found)
        try:
            server = server_from(name, entry, client.workspace, variables)
            loaded[name] = _load_server(server, variables.found, environment)
            servers[label] = server
        except ValueError as error:
            left_out[label], variables.found = str(error), before
    if not servers:
        raise BadInput("\n".join(f"{label} cannot be served: {why}" for label, why in left_out.items()))

    listed = tool_listing.list_tools_of(upstream for upstream in loaded.values() if not isinstance(upstream, str))
    presets = load_presets()
    secrets = [it.value for it in variables.found.values() if it.value and len(it.value) >= _SHORTEST_SECRET]
    surveyed = []
    for server in (_without_default_cwd(folder, server) for server in servers.values()):
        match listed.get(server.name, loaded[server.name]):
            case dict(tools):
                surveyed.append(survey(server, tools, presets, accept_annotations=accept_annotations))
            case tool_listing.ListingFailure() as failure:
                surveyed.append(SurveyedServer(server, failure.cause, stderr=failure.stderr_without(secrets)))
            case why:
                surveyed.append(SurveyedServer(server, str(why)))
    urls = {label: f"http://{LISTEN}/mcp/{server.name}" for label, server in servers.items()}
    return ConfigDraft(surveyed, left_out, variables.found, gateway_entries(client, urls))


def _load_server(
    server: ServerEntry, variables: Mapping[str, Variable], outer: Mapping[str, str]
) -> UpstreamConfig | str:
    """The server as the gateway would load it, or which variable is still unset. Raises ValueError if it is invalid."""
    if server.settings.get("url", "").startswith(GATEWAY_URLS):
        raise ValueError("its URL is the gateway's own")
    known = {name: variable.value for name, variable in variables.items() if variable.value is not None}
    environment = {**outer, **known}
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "onceward.yaml"
        path.write_text("\n".join(["upstreams:", *_server_lines(server)]), encoding="utf-8")
        try:
            return load_file(path, environment=environment).upstreams[server.name]
        except BadConfig as error:
            unset = read_document(path, "", environment).unset
            if wrong := [problem for problem in error.problems if problem.location not in unset]:
                raise ValueError(str(replace(wrong[0], file="", line=None, location=wrong[0].location[2:]))) from None
            return error.problems[0].text.partition(" (")[0]


def _without_default_cwd(folder: Path, server: ServerEntry) -> ServerEntry:
    """Drops a `cwd` that is the file's folder: that is the default, and the file can then move with its project."""
    if server.settings.get("cwd") != literal(str(folder)):
        return server
    return replace(server, settings={name: value for name, value in server.settings.items() if name != "cwd"})
