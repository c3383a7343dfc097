"""From a client's servers to a gateway's configuration: read each, ask it for its tools, and find its preset."""

import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from gateway.config.config import UpstreamConfig
from gateway.config.document import BadConfig, read_document
from gateway.config.load import load_file
from gateway.config.rules import Effect, Policy
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import JsonObject, as_object
from gateway.tools.authoring import clients, draft, live
from gateway.tools.authoring.clients import ClientConfig, Server
from gateway.tools.authoring.draft import Surveyed
from gateway.tools.authoring.files import BadInput
from gateway.tools.authoring.presets import load_presets, matching_preset
from gateway.tools.authoring.variables import Variable, Variables, escaped

_SHORTEST_SECRET = 4
_ITSELF = tuple(f"http://{host}:{draft.LISTEN.partition(':')[2]}/" for host in ("127.0.0.1", "localhost"))


@dataclass(frozen=True)
class Adoption:
    surveyed: list[Surveyed]
    left_out: dict[str, str]
    """Why each server was left out, by the client's name for it."""
    variables: dict[str, Variable]
    client_config: JsonObject


def adopt(client: ClientConfig, folder: Path, environment: Mapping[str, str] = os.environ) -> Adoption:
    """Starts each server to list its tools.

    `folder` is where the file will be. Raises BadInput if no server is usable.
    """
    variables = Variables(client.workspace, environment, jsonvalue.encode(client.entries).decode())
    servers: dict[str, Server] = {}
    loaded: dict[str, UpstreamConfig | str] = {}
    left_out = {}
    for label, entry in client.entries.items():
        name, before = clients.upstream_name(label, loaded), dict(variables.found)
        try:
            server = clients.server_from(name, entry, client.workspace, variables)
            loaded[name] = _loaded(server, variables.found, environment)
            servers[label] = server
        except ValueError as error:
            left_out[label], variables.found = str(error), before
    if not servers:
        raise BadInput("\n".join(f"{label} cannot be served: {why}" for label, why in left_out.items()))

    listed = live.list_all(upstream for upstream in loaded.values() if not isinstance(upstream, str))
    presets = load_presets()
    surveyed = []
    for server in (_as_seen_from(folder, server) for server in servers.values()):
        match listed.get(server.name, loaded[server.name]):
            case dict(tools):
                surveyed.append(_classified(server, tools, presets))
            case live.Unlisted(cause, stderr):
                surveyed.append(Surveyed(server, cause, stderr=tuple(_masked(line, variables.found) for line in stderr)))
            case why:
                surveyed.append(Surveyed(server, str(why)))
    urls = {label: f"http://{draft.LISTEN}/mcp/{server.name}" for label, server in servers.items()}
    return Adoption(surveyed, left_out, variables.found, clients.pointing_at(client, urls))


def _loaded(server: Server, variables: Mapping[str, Variable], outer: Mapping[str, str]) -> UpstreamConfig | str:
    """The server as the gateway would load it, or which variable is still unset. Raises ValueError if it is invalid."""
    if server.settings.get("url", "").startswith(_ITSELF):
        raise ValueError("its URL is the gateway's own")
    environment = {**outer, **{name: variable.value for name, variable in variables.items() if variable.value is not None}}
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "onceward.yaml"
        path.write_text("\n".join(["upstreams:", *draft.server_lines(server)]), encoding="utf-8")
        try:
            return load_file(path, environment=environment).upstreams[server.name]
        except BadConfig as error:
            unset = read_document(path, "", environment).unset
            if wrong := [problem for problem in error.problems if problem.location not in unset]:
                raise ValueError(str(replace(wrong[0], file="", line=None, location=wrong[0].location[2:]))) from None
            return error.problems[0].text.partition(" (")[0]


def _masked(line: str, variables: Mapping[str, Variable]) -> str:
    """The transport masks a server's `env`, but a server that fails often quotes its arguments too."""
    for value in sorted((variable.value or "" for variable in variables.values()), key=len, reverse=True):
        line = line.replace(value, "***") if len(value) >= _SHORTEST_SECRET else line
    return line


def _as_seen_from(folder: Path, server: Server) -> Server:
    """Drops a `cwd` that is the file's folder: that is the default, and the file can then move with its project."""
    if server.settings.get("cwd") != escaped(str(folder)):
        return server
    return replace(server, settings={name: value for name, value in server.settings.items() if name != "cwd"})


def _classified(server: Server, tools: live.Tools, presets: dict[str, Policy]) -> Surveyed:
    preset = matching_preset(presets, tools)
    policy = presets[preset] if preset else Policy()
    suggested = {name: _claim(eras) for name, eras in tools.items() if policy.rule_for(name).origin is None}
    return Surveyed(server, None, len(tools), preset, suggested)


def _claim(eras: list[JsonObject]) -> Effect | None:
    """The effect that a tool's annotations suggest: the most cautious, if protocol versions disagree."""
    hints = [as_object(tool.get("annotations")) for tool in eras]
    if not any(isinstance(annotations.get(hint), bool) for annotations in hints for hint in ("readOnlyHint", "idempotentHint")):
        return None
    return max((Policy().trusting(annotations).effect for annotations in hints), key=list(Effect).index)
