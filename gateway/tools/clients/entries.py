"""One server in a client's config, and what its fields mean in each client's spelling."""

import json
import os
import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from gateway.protocol.jsonvalue import Json, JsonObject, as_object
from gateway.tools.clients.known import ClientProgram

URL_FIELDS = ("httpUrl", "url", "serverUrl")
TYPE_FIELDS = ("type", "transport", "transportType")
BEARER_FIELD, HEADER_VARIABLES_FIELD, PASSED_FIELD = "bearer_token_env_var", "env_http_headers", "env_vars"
"""Codex replaces no variable in a value. These fields name variables instead."""
SIGN_IN_FIELDS = (
    *("oauth", "auth", "scopes", "oauth_resource", "bearer_token", "headersHelper", "http_headers_helper"),
    *("authProviderType", "targetAudience", "targetServiceAccount"),
)
CONNECTION_FIELDS = (
    *("command", "args", "env", "environment", "envFile", "cwd", "headers", "http_headers"),
    *(*URL_FIELDS, BEARER_FIELD, HEADER_VARIABLES_FIELD, PASSED_FIELD, *SIGN_IN_FIELDS),
)
"""The fields that say how a server is reached, but for its type. The others are about how the client uses it."""


def describes_a_server(value: Json) -> bool:
    return any(isinstance(as_object(value).get(name), str | list) for name in ("command", *URL_FIELDS))


@dataclass(frozen=True)
class Entry:
    """Values are as written, with the client's variables in them. A property raises ValueError for a malformed one."""

    file: Path
    client: ClientProgram
    keys: tuple[str, ...]
    fields: JsonObject = field(repr=False)
    project: Path | None = None
    switched_off: bool = False
    """A setting elsewhere in the file disables it."""
    defaults: Mapping[str, str] = field(default_factory=dict, repr=False)
    """What the file's `inputs` offer, by reference: `input:key`."""

    @property
    def name(self) -> str:
        return self.keys[-1]

    @property
    def workspace(self) -> Path:
        """Where the client starts its servers."""
        return self.project or Path.cwd()

    @property
    def url_field(self) -> str | None:
        return next((name for name in URL_FIELDS if isinstance(url := self.fields.get(name), str) and url), None)

    @property
    def url(self) -> str | None:
        return self.fields[self.url_field].strip() if self.url_field else None

    @property
    def command(self) -> list[Json]:
        """The program and its arguments, or nothing for a server that is reached by URL."""
        command, arguments = self.fields.get("command") or [], self.fields.get("args") or []
        if not isinstance(command, str | list) or not isinstance(arguments, list):
            raise ValueError('"command" must be text, and "args" a list')
        if isinstance(command, list):
            return command and [*command, *arguments]
        # Some clients take a whole command line here.
        is_line = not arguments and " " in command.strip() and not os.path.exists(self.workspace / command)
        # Whether a path exists cannot be seen here if it starts with a variable.
        is_path = re.fullmatch(r"(\$\{[^}]*\}|~)/.*/\S*", command) and not re.search(r" [-/.~$]", command)
        return list(shlex.split(command)) if is_line and not is_path else [command, *arguments]

    @property
    def env(self) -> JsonObject:
        return self.mapping(self.client.env_field)

    @property
    def headers(self) -> JsonObject:
        return self.mapping(self.client.headers_field)

    @property
    def passed_variables(self) -> list[str]:
        passed = self.fields.get(PASSED_FIELD)
        return [as_text(as_object(it).get("name", it)) for it in passed] if isinstance(passed, list) else []

    def mapping(self, name: str) -> JsonObject:
        if not isinstance(self.fields.get(name) or {}, dict):
            raise ValueError(f'"{name}" must be an object of names and values')
        return as_object(self.fields.get(name))

    def require_a_server(self) -> None:
        """Raises ValueError, with why the gateway has nothing to serve here."""
        if self.switched_off or self.fields.get("disabled") is True or self.fields.get("enabled") is False:
            raise ValueError("it is disabled")
        if not (self.command or self.url):
            raise ValueError('it has neither "command" nor "url"')
        if not self.command and (self.fields.get("type") == "ws" or re.match("wss?:|unix:|pipe:", self.url or "")):
            raise ValueError("the gateway speaks stdio and HTTP over TCP, and this server does not")

    def filled_in(self, value: Json, fill: Callable[[str], str]) -> str:
        """`fill` is given what is inside each reference, such as `NAME`, `NAME:-default` or `input:key`."""
        if self.client.references is None:
            return as_text(value)
        return re.sub(self.client.references, lambda found: fill(found[found.lastgroup or 0]), as_text(value))


def as_text(value: Json) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def editor_variables(workspace: Path) -> dict[str, str]:
    """What VS Code and Cursor put in place of `${workspaceFolder}` and the like."""
    return {
        "workspaceFolder": str(workspace),
        "workspaceRoot": str(workspace),
        "workspaceFolderBasename": workspace.name,
        "userHome": str(Path.home()),
        "pathSeparator": "/",
        "/": "/",
    }
