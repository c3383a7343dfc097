"""What `install` remembers of its edits. It holds no secret, and `uninstall` needs it only to be exact."""

import contextlib
import fcntl
import os
from collections.abc import Generator
from pathlib import Path

import msgspec

from gateway import state
from gateway.protocol.jsonvalue import JsonObject
from gateway.tools.clients import wrapping
from gateway.tools.clients.entries import Entry
from gateway.tools.file_saving import replace_file
from gateway.tools.input_files import BadInput
from gateway.tools.install.undoing import ReversePatch


class Edit(msgspec.Struct, frozen=True):
    file: str
    keys: tuple[str, ...]
    upstream: str
    outline: JsonObject
    undo: ReversePatch

    def is_of(self, entry: Entry) -> bool:
        return self.keys == entry.keys and os.path.realpath(self.file) == os.path.realpath(entry.file)


class Record(msgspec.Struct):
    edits: list[Edit] = []
    """The latest for each entry, oldest first. One outlasts `uninstall`, so that the entry gets its policy back."""
    tools: dict[str, str] = {}
    """By upstream, a digest of the tools that its rules were drafted for."""

    def edit_of(self, entry: Entry) -> Edit | None:
        return next((edit for edit in self.edits if edit.is_of(entry)), None)

    def direct(self, entry: Entry) -> Entry:
        """The entry without `connect`, with the fields that it had before `install` edited it."""
        edit = self.edit_of(entry)
        return wrapping.direct(entry, edit.outline if edit else None)

    def add(self, entry: Entry, edit: Edit) -> None:
        self.edits = [*(earlier for earlier in self.edits if not earlier.is_of(entry)), edit]

    def save(self) -> None:
        """Raises OSError."""
        replace_file(_path(), msgspec.json.encode(self))


def _path() -> Path:
    return state.folder() / "installed.json"


def read_record() -> Record:
    try:
        return msgspec.json.decode(_path().read_bytes(), type=Record)
    except (OSError, msgspec.DecodeError):
        return Record()


@contextlib.contextmanager
def locked_record() -> Generator[Record]:
    """The record, while no other `install` or `uninstall` runs. Raises BadInput."""
    with contextlib.ExitStack() as stack:
        try:
            state.folder().mkdir(0o700, parents=True, exist_ok=True)
            lock = stack.enter_context(_path().with_suffix(".lock").open("w"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BadInput("another install or uninstall is running (finish that one first)") from None
        except OSError as error:
            raise BadInput(f"cannot write in {state.folder()}: {error.strerror}") from None
        yield read_record()
