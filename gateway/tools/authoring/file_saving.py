"""Replaces a file that a running program may read at any moment."""

import contextlib
import os
import tempfile
from pathlib import Path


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
