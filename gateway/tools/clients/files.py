"""A client's config file: the servers in it, and its bytes with one of them changed."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gateway.protocol.jsonvalue import JsonObject, as_object
from gateway.tools.clients import jsonc, known, toml
from gateway.tools.clients.entries import Entry, as_text, describes_a_server
from gateway.tools.clients.known import ClientProgram
from gateway.tools.file_saving import Encoding, decode_exactly, save_edit
from gateway.tools.input_files import BadInput, read_bytes

_SECTIONS = (("mcpServers",), ("servers",), ("mcp_servers",), ("mcp", "servers"), ("mcp.servers",))


@dataclass(frozen=True)
class ClientFile:
    path: Path
    client: ClientProgram
    project: Path | None
    text: str = field(repr=False)
    """With no byte order mark, and with LF if every line ends alike."""
    values: JsonObject = field(repr=False)
    is_toml: bool
    encoding: Encoding
    newline: str

    @property
    def contents(self) -> bytes:
        return self.encoding.encode(self.text.replace("\n", self.newline))

    def entries(self) -> list[Entry]:
        inputs = self.at(("inputs",)) or self.at(("mcp", "inputs"))
        inputs = map(as_object, inputs if isinstance(inputs, list) else ())
        defaults = {f"input:{it.get('id')}": as_text(it["default"]) for it in inputs if it.get("default")}
        return [
            Entry(self.path, self.client, (*section, name), fields, project, _is_switched_off(name, around), defaults)
            for section, project, around in self._sections()
            for name, fields in as_object(self.at(section)).items()
            if describes_a_server(fields) or (isinstance(fields, dict) and section not in ((), ("mcp",)))
        ]

    def require_entries(self) -> None:
        """Raises BadInput."""
        if not self.text.strip():
            raise BadInput(f"{self.path}: the file is empty")
        if not self.entries():
            places = '"mcpServers", "servers", "mcp_servers" or "mcp"'
            raise BadInput(f"{self.path}: it names no servers (expected them under {places}, or a map of only servers)")

    def _sections(self) -> Iterator[tuple[tuple[str, ...], Path | None, JsonObject]]:
        """The keys that lead to each map of servers, the project that it is for, and the settings around it."""
        sections: list[tuple[str, ...]] = [
            keys for keys in _SECTIONS if as_object(self.at(keys)) and not describes_a_server(self.at(keys))
        ]
        if self.client is known.OPENCODE:
            sections.append(("mcp",))
        projects = {
            folder: settings
            for folder, settings in as_object(self.values.get("projects")).items()
            if as_object(settings).get("mcpServers")
        }
        # Some files are nothing but a map of servers. A file of general settings is never read as one.
        if not (sections or projects) and (self.client is known.OTHER or self.path.name.endswith("mcp.json")):
            sections = [()]
        yield from ((keys, self.project, self.values) for keys in sections)
        yield from ((("projects", folder, "mcpServers"), Path(folder), around) for folder, around in projects.items())

    def at(self, keys: tuple[str, ...]) -> Any:
        value: Any = self.values
        for key in keys:
            value = as_object(value).get(key)
        return value

    def with_text(self, text: str) -> "ClientFile":
        """Raises ValueError."""
        return replace(self, text=text, values=as_object((toml if self.is_toml else jsonc).load(text)))

    def with_entry(self, keys: tuple[str, ...], fields: JsonObject) -> "ClientFile":
        """Raises ValueError if the edit would give any other values than those asked for."""
        changed = self.with_text((toml if self.is_toml else jsonc).edited(self.text, keys, self.at(keys), fields))
        if changed.at(keys) != fields or not self.differs_only_at(keys, changed):
            raise ValueError("it cannot be edited without changing something else")
        return changed

    def save_over(self, before: "ClientFile") -> None:
        """Raises BadInput."""
        if self.text == before.text:
            return
        if read_bytes(self.path) != before.contents:
            raise BadInput(f"{self.path}: the file has just been changed, so it was not written (run this again)")
        save_edit(self.path, self.contents)

    def differs_only_at(self, keys: tuple[str, ...], other: "ClientFile") -> bool:
        return _without(self.values, keys) == _without(other.values, keys)


def _without(values: JsonObject, keys: tuple[str, ...]) -> JsonObject:
    return values | {keys[0]: _without(as_object(values.get(keys[0])), keys[1:]) if keys[1:] else None}


def _is_switched_off(name: str, around: JsonObject) -> bool:
    """Claude Code and Gemini CLI keep lists of names apart from the entries."""
    gemini = as_object(around.get("mcp"))
    off, allowed = around.get("disabledMcpServers") or gemini.get("excluded"), gemini.get("allowed")
    return (isinstance(off, list) and name in off) or (isinstance(allowed, list) and name not in (allowed or [name]))


def read_client_file(given: Path) -> ClientFile:
    """Raises BadInput."""
    path = Path(os.path.abspath(given))
    text, encoding = decode_exactly(read_bytes(given))
    endings = set(re.findall(r"\r\n?|\n", text))
    newline = endings.pop() if len(endings) == 1 else "\n"
    text = text.replace(newline, "\n")
    is_toml = path.suffix == ".toml" or bool(re.search(r"^\s*\[\s*mcp_servers\b", text, re.MULTILINE))
    try:
        values = as_object((toml if is_toml else jsonc).load(text))
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{given}: not valid {'TOML' if is_toml else 'JSON'}: {error}") from None
    client, project = known.by_place(path)
    client = client or known.by_contents(values)
    return ClientFile(path, client, project, text, values, is_toml, encoding, newline)
