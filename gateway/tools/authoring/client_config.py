"""Reads the servers out of an MCP client's config, and writes the entries that point it at the gateway."""

import base64
import itertools
import json
import os
import re
import unicodedata
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

import tomlkit

from gateway.config.credentials import is_secret_alone, looks_random, names_a_secret
from gateway.protocol.jsonvalue import Json, JsonObject, as_object
from gateway.text import escaped
from gateway.tools.authoring.variables import Variables, literal
from gateway.tools.clients import known, wrapping
from gateway.tools.clients.entries import (
    BEARER_FIELD,
    CONNECTION_FIELDS,
    HEADER_VARIABLES_FIELD,
    TYPE_FIELDS,
    Entry,
    as_text,
)
from gateway.tools.clients.files import read_client_file
from gateway.tools.clients.launching import env_file_values

_UNSUPPORTED_FIELDS = {
    "envFile": "its envFile could not be read (list those variables under env)",
    **dict.fromkeys(
        ("oauth", "auth", "authProviderType"),
        "its sign-in was not carried over (run `onceward login`, or give it headers or oauth)",
    ),
    "headersHelper": "its headersHelper was not carried over (give it headers)",
    "http_headers_helper": "its http_headers_helper was not carried over (give it headers)",
}
_WITH_USER = re.compile(r"(https?://)([^/?#\s]*)@(.*)", re.IGNORECASE)
_LAUNCHERS = {"npx", "uvx", "bunx", "pipx", "uv", "run", "node", "python", "python3", "docker", "-y", "-m"}


@dataclass(frozen=True)
class ClientConfig:
    entries: JsonObject = field(repr=False)
    """In the spelling that most clients share: command, args, env, cwd, url and headers, with `${NAME}`."""
    workspace: Path
    """Where the client starts its servers."""
    as_written: Mapping[str, Entry] = field(default_factory=dict)

    @property
    def takes_urls(self) -> bool:
        return all(entry.client is not known.CLAUDE_DESKTOP for entry in self.as_written.values())


@dataclass(frozen=True)
class ServerEntry:
    name: str
    settings: JsonObject
    """An upstream's fields as they are to be written, with no secret among them."""
    notes: tuple[str, ...] = ()


def read_client_config(path: Path) -> ClientConfig:
    """Raises BadInput."""
    file = read_client_file(path)
    file.require_entries()
    written: dict[str, Entry] = {}
    for entry in map(wrapping.direct, file.entries()):
        # Two of Claude Code's projects may each have a server of this name.
        written[_first_free(entry.name, written)] = entry
    return ClientConfig(
        {name: _in_common_form(it) for name, it in written.items()}, file.project or Path.cwd(), written
    )


def _in_common_form(entry: Entry) -> JsonObject:
    """Leaves a malformed field as it is, for `server_from` to report."""

    def respelled(value: Json) -> Json:
        if isinstance(value, dict):
            return {name: respelled(inner) for name, inner in value.items()}
        if isinstance(value, list):
            return list(map(respelled, value))
        return entry.filled_in(value, "${{{}}}".format) if isinstance(value, str) else value

    fields: JsonObject = respelled(entry.fields)
    env, headers = fields.get(entry.client.env_field) or {}, fields.get(entry.client.headers_field) or {}
    if isinstance(env, dict):
        from_file = env_file_values(entry)
        if from_file is not None:
            fields.pop("envFile", None)
        env = {name: f"${{{name}:-}}" for name in entry.passed_variables} | (from_file or {}) | env
    if isinstance(headers, dict):
        named = as_object(fields.get(HEADER_VARIABLES_FIELD))
        headers |= {header: f"${{{variable}}}" for header, variable in named.items()}
        headers |= {"Authorization": f"Bearer ${{{fields[BEARER_FIELD]}}}"} if fields.get(BEARER_FIELD) else {}
    if entry.project and not (cwd := as_text(fields.get("cwd") or "")).startswith(("${", "~")):
        fields["cwd"] = str(entry.project / cwd)
    return fields | {"env": env, "headers": headers} | ({"disabled": True} if entry.switched_off else {})


def gateway_entries(config: ClientConfig, urls: Mapping[str, str]) -> JsonObject:
    """The entries that point the client at the gateway, in the shape and under the names of the client's own file."""
    whole: JsonObject = {}
    for label, url in urls.items():
        entry = config.as_written.get(label) or Entry(Path(), known.OTHER, ("mcpServers", label), {})
        section = whole
        for key in entry.keys[:-1]:
            section = section.setdefault(key, {})
        kind = {known.CODEX: {}, known.OPENCODE: {"type": "remote"}}.get(entry.client, {"type": "http"})
        kept = {
            name: value
            for name, value in entry.fields.items()
            if name not in (*CONNECTION_FIELDS, *TYPE_FIELDS) and not (names_a_secret(name) and isinstance(value, str))
        }
        section[entry.name] = kind | {entry.url_field or "url": url} | kept
    return whole


def entries_text(entries: JsonObject) -> str:
    """What `gateway_entries` gives, as the client's file would have it."""
    text = tomlkit.dumps(entries) if "mcp_servers" in entries else json.dumps(entries, indent=2, default=str)
    return "\n".join(map(escaped, text.rstrip().split("\n")))


def name_for(words: list[str]) -> str:
    """A name for a server that is given as a command, taken from its program or package."""
    program = next((word for word in words if Path(word).name not in _LAUNCHERS), "-")
    if program.startswith("-") or is_secret_alone(program):
        return "server"
    name = re.sub(r"(@.*|==.*|\.\w+)$", "", program.rpartition("/")[2])
    name = "-".join(part for part in re.split(r"[-_]", name) if part not in ("mcp", "server"))
    return name if name and not looks_random(name) else "server"


def upstream_name(wanted: str, taken: Collection[str]) -> str:
    unaccented = "".join(char for char in unicodedata.normalize("NFKD", wanted) if not unicodedata.combining(char))
    return _first_free(re.sub(r"[^A-Za-z0-9_.-]+", "-", unaccented).strip("_.-")[:90] or "server", taken)


def _first_free(name: str, taken: Collection[str]) -> str:
    candidates = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(candidate for candidate in candidates if candidate not in taken)


def server_from(name: str, fields: Json, workspace: Path, variables: Variables) -> ServerEntry:
    """Converts one of a ClientConfig's entries. Raises ValueError, with why the gateway cannot serve it."""
    entry = Entry(Path(), known.OTHER, (name,), as_object(fields), workspace)
    entry.require_a_server()
    if entry.command:
        settings = _stdio(name, entry, variables)
    else:
        settings = _http(name, entry.url or "", _texts(entry.headers), variables)
    notes = dict.fromkeys(note for key, note in _UNSUPPORTED_FIELDS.items() if entry.fields.get(key))
    return ServerEntry(name, settings, tuple(notes))


def _stdio(name: str, entry: Entry, variables: Variables) -> JsonObject:
    (program, *words), workspace = map(as_text, entry.command), entry.workspace
    if re.match(r"\w+=", program):
        raise ValueError('no shell runs its command (move the variables in front of it to "env")')
    env = {key: variables.environment_value(key, value, name) for key, value in _texts(entry.env).items()}
    cwd = variables.plain(as_text(entry.fields.get("cwd") or ""))
    return {
        "command": [variables.program(program.strip(), name), *variables.arguments(words, name, program)],
        "env": env,
        "cwd": cwd if cwd.startswith(("${", "~")) else os.path.normpath(os.path.join(literal(str(workspace)), cwd)),
    }


def _http(name: str, url: str, given: dict[str, str], variables: Variables) -> JsonObject:
    headers = {}
    for header, value in filter(lambda pair: pair[1].strip(), given.items()):
        label = "token" if header.lower() == "authorization" else header
        headers[header] = variables.setting(header, value, [f"{name}_{label}"], f"the {header} header of {name}")
    if found := _WITH_USER.fullmatch(url):
        url = found[1] + found[3]
        login = unquote(found[2] if ":" in found[2] else f"{found[2]}:")
        encoded = None if "${" in login else base64.b64encode(login.encode(errors="replace")).decode()
        if "authorization" not in map(str.lower, headers):
            meaning = f"USER:PASSWORD from the URL of {name}, in base64"
            headers["Authorization"] = "Basic " + variables.add([f"{name}_LOGIN"], meaning, encoded)
    return {"url": variables.url(url, name, f"the URL of {name}"), "headers": headers}


def _texts(values: JsonObject) -> dict[str, str]:
    return {name: as_text(value) for name, value in values.items() if value is not None}
