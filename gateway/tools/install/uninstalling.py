"""Gives clients their direct entries back."""

import contextlib
from dataclasses import replace
from pathlib import Path

from gateway.connect import gateways
from gateway.tools.clients import wrapping
from gateway.tools.clients.entries import Entry
from gateway.tools.clients.files import ClientFile, read_client_file
from gateway.tools.input_files import BadInput
from gateway.tools.install import finding
from gateway.tools.install.record import Record
from gateway.tools.install.undoing import undone


def installed(entries: list[Entry]) -> list[Entry]:
    """Those that `install` has rewritten. A `connect` entry that a person wrote has no direct form."""
    return [entry for entry in entries if wrapping.direct(entry) != entry]


def restored(file: ClientFile, keys: tuple[str, ...], record: Record) -> ClientFile:
    """The file with one entry direct again: as it was written, unless it has been edited since. Raises ValueError."""
    for entry in (entry for entry in installed(file.entries()) if entry.keys == keys):
        edit, direct = record.edit_of(entry), record.direct(entry)
        for text in undone(file.text, edit.undo) if edit else ():
            with contextlib.suppress(ValueError):
                exact = file.with_text(text)
                if file.differs_only_at(keys, exact) and _same_server(replace(entry, fields=exact.at(keys)), direct):
                    return exact
        return file.with_entry(keys, direct.fields)
    return file


def _same_server(one: Entry, other: Entry) -> bool:
    return (one.command, one.url, one.env) == (other.command, other.url, other.env)


def restore_file(path: Path, record: Record) -> list[str]:
    """Gives a message for each entry that could not be restored."""
    problems = []
    try:
        before = file = read_client_file(path)
        # The latest edit is undone first, since two may share a line.
        order = {edit.keys: position for position, edit in enumerate(record.edits) if edit.file == str(path)}
        for entry in sorted(installed(file.entries()), key=lambda entry: -order.get(entry.keys, 0)):
            try:
                file = restored(file, entry.keys, record)
            except ValueError as error:
                problems.append(f"{path}: {entry.name} was left as it is, because {error}")
        file.save_over(before)
    except BadInput as error:
        problems.append(str(error))
    return problems


def stop_if_unused(record: Record) -> bool:
    """Stops the personal gateway and its servers, unless another client's file still leads to it."""
    personal = gateways.personal_file()
    connections = map(wrapping.connect_command_of, finding.find_files([], record).entries())
    in_use = any(connection and connection.config in (None, personal) for connection in connections)
    return not in_use and gateways.stop(personal)
