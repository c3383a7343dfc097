"""Saves an edit to a person's file, which a running program may read at any moment."""

import contextlib
import json
import os
import tempfile
from pathlib import Path


def exact_encoding(raw: bytes) -> str:
    """The encoding that gives the same bytes back, with any byte order mark read as a character."""
    encoding = json.detect_encoding(raw).removesuffix("-sig")
    order = "-le" if raw.startswith(b"\xff\xfe") else "-be"
    return encoding + order if encoding in ("utf-16", "utf-32") else encoding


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
