"""Keeps, outside the ledger, how many commits each gateway process has made in it."""

import contextlib
import fcntl
import hashlib
import os
import zlib
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

from gateway.telemetry import logs

_SIZE = 512


class Testimony(Struct, frozen=True, array_like=True):
    replica: str
    commits: int = 0
    at: int = 0
    """The ledger's time at the last of them."""
    seen: str | None = None
    """What happened to the ledger, where the process could no longer record it there."""


def folder_under(root: Path, ledger: str) -> Path:
    return root / "witnesses" / hashlib.sha256(os.fsencode(ledger)).hexdigest()[:32]


class WitnessFiles:
    """One file in each folder, locked for as long as this process lives.

    A file is written after the commit that it counts, and is not synced each time. A crash or a power cut can leave it
    behind the ledger or unreadable, but never ahead, so neither raises a false alarm.
    """

    def __init__(self, replica: str, folders: list[Path]) -> None:
        self._paths = [folder / replica for folder in folders]
        self._open: list[int] = []

    def create(self, testimony: Testimony) -> None:
        """Makes them anew, since their folders may have been deleted."""
        for path in self._paths:
            try:
                for folder in reversed([path.parent, *path.parents[1:3]]):
                    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                draft = path.with_suffix(".new")
                self._open.append(file := os.open(draft, os.O_CREAT | os.O_WRONLY, 0o600))
                fcntl.flock(file, fcntl.LOCK_EX)
                os.pwrite(file, _encode(testimony), 0)
                os.fsync(file)
                draft.replace(path)
            except OSError as error:
                advice = "A ledger that is lost while no gateway runs may go unnoticed. Make this folder writable."
                logs.warning("no_witness", folder=path.parent, cause=error.strerror, advice=advice)

    def write(self, testimony: Testimony) -> None:
        data = _encode(testimony)
        for file in self._open:
            with contextlib.suppress(OSError):
                os.pwrite(file, data, 0)

    def others(self) -> Iterator[tuple[Testimony, Path | None]]:
        """What other processes have written, each with its file if that process has ended."""
        for own in self._paths:
            for path in own.parent.glob("replica_*"):
                with contextlib.suppress(OSError), path.open("rb") as file:
                    ended = _is_unlocked(file.fileno())
                    if path != own and (testimony := _decode(file.read(_SIZE))):
                        yield testimony, path if ended else None

    def close(self) -> None:
        while self._open:
            os.close(self._open.pop())


def _is_unlocked(file: int) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _encode(testimony: Testimony) -> bytes:
    text = msgspec.json.encode(testimony)
    return (b"%08x%s" % (zlib.crc32(text), text)).ljust(_SIZE)


def _decode(data: bytes) -> Testimony | None:
    text = data[8:].rstrip()
    return msgspec.json.decode(text, type=Testimony) if text and data[:8] == b"%08x" % zlib.crc32(text) else None
