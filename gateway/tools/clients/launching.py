"""Works out the process or the request that a client would make of an entry, with the client's variables filled in."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from dotenv import dotenv_values

from gateway.protocol.jsonvalue import as_object
from gateway.tools.clients import known
from gateway.tools.clients.entries import BEARER_FIELD, HEADER_VARIABLES_FIELD, Entry, as_text, editor_variables

Unknown = Callable[[str], str]
"""Gives a value for a reference that only the client can fill in, such as `input:key` or an unset variable."""


@dataclass(frozen=True)
class Launch:
    command: tuple[str, ...] = field(repr=False)
    env: dict[str, str] = field(repr=False)
    """What the client adds to the environment that it was started in."""
    cwd: Path


def launch_of(entry: Entry, unknown: Unknown) -> Launch:
    """Raises ValueError."""
    loaded, filled = _loaded_variables(entry), _filler(entry, unknown)
    env = {name: filled(value) for name, value in entry.env.items() if value is not None}
    command = map(filled, entry.command)
    return Launch(
        tuple(map(os.path.expanduser, command) if entry.client is known.VS_CODE else command),
        loaded | (env_file_values(entry) or {}) | env,
        entry.workspace / os.path.expanduser(filled(entry.fields.get("cwd") or "")),
    )


def request_of(entry: Entry, unknown: Unknown) -> tuple[str, dict[str, str]]:
    """The URL and the headers of a server that speaks HTTP. Raises ValueError."""
    filled = _filler(entry, unknown)
    headers = {name.lower(): filled(value) for name, value in entry.headers.items() if value}
    for name, variable in entry.mapping(HEADER_VARIABLES_FIELD).items():
        headers |= {name.lower(): os.environ[variable]} if os.environ.get(variable) else {}
    if variable := entry.fields.get(BEARER_FIELD):
        headers["authorization"] = f"Bearer {os.environ.get(variable) or unknown(variable)}"
    return filled(entry.url), headers


def _filler(entry: Entry, unknown: Unknown) -> Callable[[object], str]:
    loaded = _loaded_variables(entry)
    return lambda value: entry.filled_in(value, lambda inner: _value_of(inner, entry, loaded, unknown))


def _value_of(reference: str, entry: Entry, loaded: dict[str, str], unknown: Unknown) -> str:
    if (value := editor_variables(entry.workspace).get(reference)) is not None:
        return value
    if reference.startswith("file:"):
        with contextlib.suppress(OSError, UnicodeError):
            return (entry.file.parent / os.path.expanduser(reference.removeprefix("file:"))).read_text().strip()
    name, has_default, default = reference.removeprefix("env:").partition(":-")
    value = os.environ.get(name, loaded.get(name, entry.defaults.get(name)))
    if has_default:
        return value or default
    return unknown(name) if value is None else value


def env_file_values(entry: Entry) -> dict[str, str] | None:
    """None if the entry has no `envFile` that can be read."""
    named = entry.filled_in(entry.fields.get("envFile") or "", lambda inner: _value_of(inner, entry, {}, str))
    return _read_env_file(entry.workspace / os.path.expanduser(named))


def _loaded_variables(entry: Entry) -> dict[str, str]:
    """What a client adds to its own environment: Claude Code from its settings, and Gemini CLI from an env file."""
    if entry.client is known.CLAUDE_CODE:
        settings = known.claude_code_settings(entry.workspace)
        added = {name: as_text(value) for it in settings for name, value in as_object(it.get("env")).items()}
        return added | {"CLAUDE_PROJECT_DIR": str(entry.workspace)}
    if entry.client is not known.GEMINI:
        return {}
    workspace = entry.workspace
    paths = (
        folder / name for folder in (workspace, *workspace.parents, Path.home()) for name in (".gemini/.env", ".env")
    )
    nearest = next((values for values in map(_read_env_file, paths) if values is not None), {})
    return {name: value for name, value in nearest.items() if name not in os.environ}


def _read_env_file(path: Path) -> dict[str, str] | None:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return {name: value or "" for name, value in dotenv_values(stream=file, interpolate=False).items()}
    except (OSError, UnicodeError):
        return None
