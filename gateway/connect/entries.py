"""Works out the server that a client's entry means, from the configuration file and that client's own environment."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from gateway.config.build import Overrides
from gateway.config.config import LEDGER_KEY_VARIABLE, Config, HttpServer, StdioServer
from gateway.config.document import Document, read_document
from gateway.config.fields import OPERATOR_TOKEN_VARIABLE, Address
from gateway.config.load import load_document
from gateway.config.sections import SERVER_FIELDS
from gateway.protocol.jsonvalue import JsonObject, as_object

TOKEN_VARIABLE = "ONCEWARD_TOKEN"
"""Where an entry gives its agent's token, if the configuration has agents."""

_GATEWAYS_SECRETS = (TOKEN_VARIABLE, OPERATOR_TOKEN_VARIABLE, LEDGER_KEY_VARIABLE)
_ANY_FREE_PORT = Overrides(Address("127.0.0.1", 0))


@dataclass(frozen=True)
class RunningEntry:
    """How a client started `connect`."""

    upstream: str
    folder: str
    umask: int
    environment: Mapping[str, str] = field(repr=False)
    own_variables: list[str]
    """Those that the entry itself sets, where it says so."""
    command: list[str] = field(repr=False)
    url: str | None = field(repr=False)
    headers: Mapping[str, str] = field(repr=False)


class ConfigurationFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._document = Document(str(path))
        self._upstreams: JsonObject = {}
        """As they are written, with their variables."""

    def load(self) -> Config:
        """For the gateway, which has no client's variables. Raises BadConfig."""
        document = read_document(self.path, str(self.path), None)
        written = as_object(as_object(document.data).get("upstreams"))
        if written:
            for_all = {name: _for_all_clients(section) for name, section in written.items()}
            document.data = document.data | {"upstreams": for_all}
        if isinstance(document.data, dict):
            # These say where `onceward serve` is reached.
            document.data = {name: value for name, value in document.data.items() if name not in ("tls", "public_url")}
        document.data = document.with_variables(document.data, (), os.environ)
        config = load_document(document, self.path.parent, _ANY_FREE_PORT, os.environ)
        self._document, self._upstreams = document, written
        return config

    def is_the_same_for_all(self, entry: RunningEntry) -> bool:
        """Whether the file alone says how the entry's server is reached."""
        return not (entry.command or entry.url or entry.headers or _has_variables(self._section(entry)))

    def server_for(self, entry: RunningEntry) -> HttpServer | StdioServer:
        """Raises BadConfig."""
        document = Document(self._document.name, lines=self._document.lines)
        location, written = ("upstreams", entry.upstream), self._section(entry)
        kept = {name: written[name] for name in (*SERVER_FIELDS, "max_children", "idle_timeout") if name in written}
        if entry.command:
            # The entry's own words need no checking, and have had their variables filled in by the client.
            kept["command"] = ["-"]
        section = document.with_variables(kept, location, entry.environment)
        if entry.url:
            section["url"] = entry.url
        if entry.headers:
            section["headers"] = as_object(section.get("headers")) | dict(entry.headers)
        if not (section.get("url") or section.get("command")):
            document.complain(location, "it is from_client, so the entry must give -- COMMAND or --url-from")
            section = {"command": ["-"]}
        document.data = {"ledger": "sqlite:///-", "upstreams": {entry.upstream: section}}
        environment = {name: value for name, value in entry.environment.items() if name not in _GATEWAYS_SECRETS}
        server = load_document(document, self.path.parent, None, environment).upstreams[entry.upstream].server
        if isinstance(server, HttpServer):
            return server
        return replace(
            server,
            command=tuple(entry.command) or server.command,
            env={**environment, **server.env},
            cwd=server.cwd if section.get("cwd") else Path(entry.folder),
        )

    def variables_set_for(self, entry: RunningEntry) -> list[str]:
        return list(as_object(self._section(entry).get("env")))

    def _section(self, entry: RunningEntry) -> JsonObject:
        return as_object(self._upstreams.get(entry.upstream))


def _has_variables(section: JsonObject) -> bool:
    """The variables in the server's fields are each client's own."""
    return any("${" in repr(section.get(name)) for name in SERVER_FIELDS)


def _for_all_clients(section: object) -> object:
    if not (isinstance(section, dict) and _has_variables(section)):
        return section
    return {name: value for name, value in section.items() if name not in SERVER_FIELDS} | {"from_client": True}
