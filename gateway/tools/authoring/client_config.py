"""Reads the servers out of an MCP client's config, and writes the entries that point it at the gateway."""

import base64
import itertools
import os
import re
import shlex
import unicodedata
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from gateway.config.credentials import is_secret_alone, looks_random
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import Json, JsonObject, as_object
from gateway.tools.authoring.variables import Variables, literal
from gateway.tools.input_files import BadInput, read_json

_SHAPES = (("mcpServers",), ("servers",), ("mcp", "servers"), ("mcp.servers",))
_URL_FIELDS = ("url", "serverUrl", "httpUrl")
_UNSUPPORTED_FIELDS = {
    "envFile": "its envFile was not read (list those variables under env)",
    "oauth": "its sign-in was not carried over (give it headers, or oauth with client credentials)",
    "headersHelper": "its headersHelper was not carried over (give it headers)",
}
_WITH_USER = re.compile(r"(https?://)([^/?#\s]*)@(.*)", re.IGNORECASE)
_LAUNCHERS = {"npx", "uvx", "bunx", "pipx", "uv", "run", "node", "python", "python3", "docker", "-y", "-m"}


@dataclass(frozen=True)
class ClientConfig:
    entries: JsonObject = field(repr=False)
    workspace: Path
    """Where the client starts its servers."""
    shape: tuple[str, ...] = _SHAPES[0]
    """The keys that lead to the entries."""


@dataclass(frozen=True)
class ServerEntry:
    name: str
    settings: JsonObject
    """An upstream's fields as they are to be written, with no secret among them."""
    notes: tuple[str, ...] = ()


def read_client_config(path: Path) -> ClientConfig:
    """Raises BadInput."""
    whole, folder = read_json(path), path.absolute().parent
    in_project = folder if path.name == ".mcp.json" else Path.cwd()
    for shape in _SHAPES:
        entries = whole
        for key in shape:
            entries = as_object(entries).get(key)
        if as_object(entries):
            return ClientConfig(entries, folder.parent if folder.name in (".vscode", ".cursor") else in_project, shape)
    raise BadInput(f'{path}: it names no servers (expected them under "mcpServers", or under "servers" for VS Code)')


def gateway_entries(config: ClientConfig, urls: Mapping[str, str]) -> JsonObject:
    """The entries that point the client at the gateway, in the shape and under the names of the client's own file."""

    def entry(name: str, url: str) -> JsonObject:
        key = next((key for key in _URL_FIELDS if key in config.entries[name]), "url")
        return {"type": "http", key: url}

    nested = {name: entry(name, url) for name, url in urls.items()}
    for key in reversed(config.shape):
        nested = {key: nested}
    return nested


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
    name = re.sub(r"[^A-Za-z0-9_.-]+", "-", unaccented).strip("_.-")[:90] or "server"
    candidates = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(candidate for candidate in candidates if candidate not in taken)


def server_from(name: str, entry: Json, workspace: Path, variables: Variables) -> ServerEntry:
    """Converts one entry of the client's file. Raises ValueError, with why the gateway cannot serve it."""
    entry = as_object(entry)
    url = next((entry[key] for key in _URL_FIELDS if entry.get(key)), None)
    if entry.get("disabled") is True or entry.get("enabled") is False:
        raise ValueError("it is disabled")
    if str(entry.get("type", entry.get("transport"))).lower() in ("sse", "ws"):
        raise ValueError("the gateway speaks stdio and Streamable HTTP (use the server's Streamable HTTP URL)")
    if entry.get("command"):
        settings = _stdio(name, entry, workspace, variables)
    elif isinstance(url, str):
        settings = _http(name, url.strip(), _texts(entry, "headers"), variables)
    else:
        raise ValueError('it has neither "command" nor "url"')
    return ServerEntry(name, settings, tuple(note for key, note in _UNSUPPORTED_FIELDS.items() if entry.get(key)))


def _stdio(name: str, entry: JsonObject, workspace: Path, variables: Variables) -> JsonObject:
    command, arguments = entry["command"], entry.get("args") or []
    if not isinstance(command, str) or not isinstance(arguments, list):
        raise ValueError('"command" must be text, and "args" a list')
    # Some clients take a whole command line here.
    whole_line = not arguments and " " in command.strip() and not os.path.exists(workspace / command)
    program, *words = shlex.split(command) if whole_line else [command.strip(), *map(_text, arguments)]
    if re.match(r"\w+=", program):
        raise ValueError('no shell runs its command (move the variables in front of it to "env")')
    env = {key: variables.environment_value(key, value, name) for key, value in _texts(entry, "env").items()}
    cwd = variables.plain(_text(entry.get("cwd") or ""))
    return {
        "command": [variables.program(program, name), *variables.arguments(words, name, program)],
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


def _texts(entry: JsonObject, key: str) -> dict[str, str]:
    if not isinstance(entry.get(key) or {}, dict):
        raise ValueError(f'"{key}" must be an object of names and values')
    return {name: _text(value) for name, value in as_object(entry.get(key)).items() if value is not None}


def _text(value: Json) -> str:
    return value if isinstance(value, str) else jsonvalue.encode(value).decode()
