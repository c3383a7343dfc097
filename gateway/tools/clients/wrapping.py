"""Turns a client's entry into one that runs `onceward connect`, and back.

The server's command, URL, variables and headers stay in the entry, as written. So the client still fills in its own
variables, no secret is copied anywhere, and the entry alone says what it was before.
"""

import contextlib
import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from gateway.config import network
from gateway.protocol.jsonvalue import Json, JsonObject
from gateway.tools.clients import known
from gateway.tools.clients.entries import (
    BEARER_FIELD,
    HEADER_VARIABLES_FIELD,
    PASSED_FIELD,
    SIGN_IN_FIELDS,
    TYPE_FIELDS,
    URL_FIELDS,
    Entry,
    as_text,
)

_URL_VARIABLE = "ONCEWARD_SERVER_URL"
_HEADER_VARIABLE = "ONCEWARD_HEADER_{}"
_EMPTY_SIGN_INS: tuple[Json, ...] = (None, False, {}, [], {"enabled": True}, {"enabled": False}, "oauth")


def require_wrappable(entry: Entry) -> None:
    """Raises ValueError, with what would stop working behind `connect` although its tools could still be listed."""
    entry.require_a_server()
    fields = entry.fields
    if entry.url and (entry.command or fields.get("args")):
        raise ValueError("it has both a command and a URL")
    if entry.url and (own := [name for name in SIGN_IN_FIELDS if fields.get(name) not in _EMPTY_SIGN_INS]):
        raise ValueError(f'the client signs in to it by its "{own[0]}" setting, which the gateway cannot take over')
    if fields.get("sandboxEnabled"):
        raise ValueError("the client runs it in a sandbox, and the gateway would run it outside")
    if isinstance(fields.get("dev"), dict) and fields["dev"].get("debug"):
        raise ValueError("the client attaches a debugger to its process")
    if (fields.get("environment_id") or fields.get("experimental_environment") or "local") != "local":
        raise ValueError("the client runs it on another machine")


def wrapped(entry: Entry, connect: list[str]) -> JsonObject:
    """`connect` is the command up to its options. Raises ValueError."""
    if entry.command:
        names = dict.fromkeys([*entry.env, *entry.passed_variables])
        options = [word for name in names for word in ("--env", name)]
        return _replacing(entry.fields, "command", _command_fields(entry, [*connect, *options, "--", *entry.command]))

    # Anyone can read a process's arguments, so the URL and the headers go in its environment.
    headers = {header: value for header, value in entry.headers.items() if value is not None}
    variables = {header: _HEADER_VARIABLE.format(number) for number, header in enumerate(headers, 1)}
    env = entry.env | {variables[header]: value for header, value in headers.items()} | {_URL_VARIABLE: entry.url}
    passed, bearer = entry.mapping(HEADER_VARIABLES_FIELD), entry.fields.get(BEARER_FIELD)
    options = ["--url-from", _URL_VARIABLE, *(["--bearer-from", bearer] if bearer else [])]
    for header, variable in (*variables.items(), *passed.items()):
        options += ["--header-from", f"{header}={variable}"]

    added = _command_fields(entry, [*connect, *options])
    if entry.client is known.CODEX:
        # Codex would have used the proxy and the CA itself, and passes on only the variables that are listed.
        added[PASSED_FIELD] = [*([bearer] if bearer else []), *passed.values(), *network.VARIABLES]
    fields = _replacing(entry.fields, entry.url_field, added)
    env_field, headers_field = entry.client.env_field, entry.client.headers_field
    place = next((name for name in (env_field, headers_field) if name in fields), None)
    fields = _replacing(fields, place, {env_field: env}) if place else fields | {env_field: env}
    moved = (*URL_FIELDS, headers_field, BEARER_FIELD, HEADER_VARIABLES_FIELD, *SIGN_IN_FIELDS)
    kind = "local" if entry.client is known.OPENCODE else "stdio"
    return {name: kind if name in TYPE_FIELDS else value for name, value in fields.items() if name not in moved}


def _command_fields(entry: Entry, command: list[Json]) -> JsonObject:
    in_one_list = entry.client is known.OPENCODE or isinstance(entry.fields.get("command"), list)
    if in_one_list and "args" not in entry.fields:
        return {"command": command}
    return {"command": command[:1] if in_one_list else command[0], "args": command[1:]}


def _replacing(fields: JsonObject, name: str | None, added: JsonObject) -> JsonObject:
    """Puts `added` where `name` is. A field that is there already keeps its own place."""
    replaced: JsonObject = {}
    for key, value in fields.items():
        if key == name:
            replaced |= {new: item for new, item in added.items() if new == name or new not in fields}
        else:
            replaced[key] = added.get(key, value)
    return replaced


@dataclass(frozen=True)
class ConnectCommand:
    """What an entry that runs `onceward connect` says."""

    program: str
    upstream: str
    options: list[tuple[str, str]]
    command: list[Json] = field(repr=False)

    def option(self, *names: str) -> str | None:
        return next((value for name, value in self.options if name in names), None)

    @property
    def config(self) -> Path | None:
        return Path(path) if (path := self.option("-c", "--config")) else None


def connect_command_of(entry: Entry) -> ConnectCommand | None:
    try:
        command = entry.command
    except ValueError:
        return None
    words = list(map(as_text, command))
    end = words.index("--") if "--" in words else len(words)
    start = words.index("connect") if "connect" in words[: end - 1] else 0
    if not (start and (os.path.basename(words[start - 1]) == "onceward" or words[:start][-2:] == ["-m", "gateway"])):
        return None
    options = words[start + 2 : end]
    pairs = list(zip(options[::2], options[1::2], strict=False))
    return ConnectCommand(words[0], words[start + 1], pairs, command[end + 1 :])


def outline(entry: Entry) -> JsonObject:
    """What `wrapped` loses of an entry: which fields it had, and the values of a few, none of them a secret."""
    kept = (*TYPE_FIELDS, *SIGN_IN_FIELDS) if entry.url else ()
    return {name: value if name in kept else None for name, value in entry.fields.items()}


def unwrapped(entry: Entry, connection: ConnectCommand, before: JsonObject | None) -> JsonObject:
    """The direct entry, with any edits made since. `before` is its outline, if that is known. Raises ValueError."""
    if connection.command:
        fields = entry.fields | _command_fields(entry, connection.command)
        return {name: value for name, value in fields.items() if name != "args" or value or name in (before or {})}

    env, env_field = dict(entry.env), entry.client.env_field
    if (url := env.pop(connection.option("--url-from") or "", None)) is None:
        raise ValueError("it was not written by install, and does not name its server")
    before = before or _usual_outline(entry)
    pairs = [value.partition("=")[::2] for name, value in connection.options if name == "--header-from"]
    passed = {header: variable for header, variable in pairs if variable not in env}
    headers = {header: env.pop(variable) for header, variable in pairs if variable in env}
    url_field = next((name for name in URL_FIELDS if name in before), "url")

    fields = _replacing(entry.fields, "command", {url_field: url})
    fields = _replacing(fields, env_field, {entry.client.headers_field: headers, env_field: env})
    fields |= {BEARER_FIELD: connection.option("--bearer-from"), HEADER_VARIABLES_FIELD: passed, "args": []}
    fields = {name: value for name, value in fields.items() if name not in (*TYPE_FIELDS, PASSED_FIELD)}
    fields |= {name: value for name, value in before.items() if value is not None}
    optional = (env_field, entry.client.headers_field, BEARER_FIELD, HEADER_VARIABLES_FIELD, "args")
    names = [name for name in dict.fromkeys([*before, *fields]) if name in fields]
    return {name: fields[name] for name in names if fields[name] or name not in optional or name in before}


def direct(entry: Entry, before: JsonObject | None = None) -> Entry:
    """The entry without `connect`, if it has it and names its server."""
    with contextlib.suppress(ValueError):
        if connection := connect_command_of(entry):
            return replace(entry, fields=unwrapped(entry, connection, before))
    return entry


def _usual_outline(entry: Entry) -> JsonObject:
    kind = "remote" if entry.client is known.OPENCODE else "http"
    return {name: kind for name in TYPE_FIELDS if name in entry.fields}
