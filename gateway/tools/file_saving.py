"""Saves an edit to a person's file, which a running program may read at any moment."""

import contextlib
import json
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from gateway.tools.input_files import BadInput


@dataclass(frozen=True)
class Encoding:
    """How a file's text was stored, so that an edit of it is stored the same way."""

    codec: str
    byte_order_mark: str

    def encode(self, text: str) -> bytes:
        return (self.byte_order_mark + text).encode(self.codec)


def decode_exactly(raw: bytes) -> tuple[str, Encoding]:
    """The text with no byte order mark, and the encoding that gives the same bytes back. Raises UnicodeDecodeError."""
    codec = json.detect_encoding(raw).removesuffix("-sig")
    if codec in ("utf-16", "utf-32"):
        codec += "-le" if raw.startswith(b"\xff\xfe") else "-be"
    whole = raw.decode(codec)
    text = whole.lstrip("\ufeff")
    return text, Encoding(codec, whole.removesuffix(text))


def save_edit(path: Path, contents: bytes) -> None:
    """Like `replace_file`, but raises BadInput."""
    try:
        replace_file(path, contents)
    except OSError as error:
        raise BadInput(f"{path}: cannot write the file: {error.strerror}") from None


def replace_file(path: Path, contents: bytes) -> None:
    """Writes atomically, through any symbolic link, and keeps the file's mode and owner. Raises OSError."""
    target = path.resolve()
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".onceward-") as folder:
        draft = Path(folder) / target.name
        with draft.open("wb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            old = target.stat()
            # Only root can give a file away.
            with contextlib.suppress(PermissionError):
                os.chown(draft, old.st_uid, old.st_gid)
            draft.chmod(old.st_mode)
        draft.replace(target)
