"""Decodes a large export of spans in a process of its own, since a decoder holds the interpreter's lock to its end."""

import os
import pickle
import subprocess
import sys
from collections.abc import Container

from gateway.features.costs import otlp

_LARGEST_IN_PROCESS = 1024 * 1024


def decode(body: bytes, media_type: str, wanted: Container[str]) -> list[otlp.Exported]:
    """`otlp.decode`, for a thread."""
    if len(body) <= _LARGEST_IN_PROCESS:
        return otlp.decode(body, media_type, wanted)
    # It imports from where this process does, and not from the working folder.
    output = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=pickle.dumps((body, media_type, wanted)),
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        check=True,
    ).stdout
    decoded: list[otlp.Exported] | tuple[int, str] = pickle.loads(output)
    if isinstance(decoded, tuple):
        raise otlp.BadExport(*decoded)
    return decoded


if __name__ == "__main__":
    try:
        pickle.dump(otlp.decode(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
    except otlp.BadExport as error:
        pickle.dump((error.status, str(error)), sys.stdout.buffer)
