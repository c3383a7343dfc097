"""Finds the config files of the user's clients, and says which of their entries are not to be touched."""

import os
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from gateway.protocol.jsonvalue import as_object
from gateway.tools.clients import known, wrapping
from gateway.tools.clients.entries import CONNECTION_FIELDS, Entry
from gateway.tools.clients.files import ClientFile, read_client_file
from gateway.tools.input_files import BadInput
from gateway.tools.install.record import Record


@dataclass(frozen=True)
class Found:
    files: list[ClientFile]
    unreadable: dict[Path, str]
    """A message for each file that is there and cannot be read."""
    named: bool
    """The user has named the files."""

    def entries(self) -> list[Entry]:
        return [entry for file in self.files for entry in file.entries()]


def find_files(given: Sequence[Path], record: Record) -> Found:
    """The files given, or else all that the clients have and that `install` has edited. Raises BadInput."""
    if given:
        files = [read_client_file(path) for path in _distinct(given)]
        for file in files:
            file.require_entries()
        return Found(files, {}, named=True)
    found = Found([], {}, named=False)
    for path in _distinct(filter(os.path.isfile, _usual_paths(record))):
        try:
            found.files.append(read_client_file(path))
        except BadInput as error:
            found.unreadable[path] = str(error)
    return found


def _distinct(paths: Iterable[Path]) -> Iterable[Path]:
    """A file that has several names counts under its first."""
    by_target: dict[str, Path] = {}
    for path in paths:
        by_target.setdefault(os.path.realpath(path), path)
    return by_target.values()


def _usual_paths(record: Record) -> Iterator[Path]:
    yield from (path for _, path in known.user_files())
    folders = [Path.cwd(), *Path.cwd().parents]
    root = next((depth for depth, folder in enumerate(folders) if os.path.exists(folder / ".git")), 0)
    for folder in folders[: root + 1]:
        yield from (path for _, path in known.project_files(folder))
    for project, noted in known.claude_code_projects().items():
        # Trying a server runs its command, which a folder that the user has not trusted must not bring about.
        if as_object(noted).get("hasTrustDialogAccepted") is not False:
            yield Path(project, ".mcp.json")
    yield from (Path(edit.file) for edit in record.edits)


def why_not_editable(entry: Entry, found: Found) -> str | None:
    """Why an entry is to stay as it is, where that is known without starting its server."""
    try:
        wrapping.require_wrappable(entry)
    except ValueError as error:
        return str(error)
    if entry.file.name == ".mcp.json" and entry.name in _refused_in_claude_code(entry.workspace):
        return "it is disabled"
    if other := next((other for other in found.entries() if _is_merged(entry, other)), None):
        return f"{entry.client.name} merges it with the entry of that name in {other.file}"
    if not all(os.access(path, os.W_OK) for path in (entry.file, entry.file.resolve().parent)):
        return "the file is read-only"
    if not found.named and entry.project and entry.keys[0] != "projects" and _is_in_git(entry.file):
        return "the file is in git, where others need it as it is (to rewrite it all the same, name it)"
    return None


def _refused_in_claude_code(project: Path) -> list[object]:
    noted = as_object(known.claude_code_projects().get(str(project)))
    lists = [it.get("disabledMcpjsonServers") for it in (noted, *known.claude_code_settings(project))]
    lists.append(noted.get("disabledMcpServers"))
    return [name for names in lists if isinstance(names, list) for name in names]


def _is_merged(entry: Entry, other: Entry) -> bool:
    """Whether the client would mix the fields of the two, so that one's command might get the other's URL."""
    if not (entry.client.merges and (entry.client, entry.name) == (other.client, other.name)):
        return False
    if entry.file == other.file or (entry.project and other.project and entry.project != other.project):
        return False
    whole = {"command", "args"} if entry.client is known.CODEX else {"command"}
    each_is_whole = all(whole <= it.fields.keys() and not it.url for it in (entry, other))
    mixed = other.fields.keys() & CONNECTION_FIELDS
    # A server behind `connect` still gets the variables and the folder that the other entry adds.
    return bool(mixed - (set() if entry.url else {entry.client.env_field, "cwd"})) and not each_is_whole


def _is_in_git(path: Path) -> bool:
    # A repository's own config could name a program as its monitor.
    command = ["git", "-c", "core.fsmonitor=false", "ls-files", "--error-unmatch", "--", path.name]
    try:
        return subprocess.run(command, cwd=path.parent, capture_output=True, check=False).returncode == 0
    except OSError:
        return False
