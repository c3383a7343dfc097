"""Decodes a large export of spans in a child process, because the decoders hold the GIL until they finish."""

import os
import pickle
import subprocess
import sys
from collections.abc import Container

from gateway.features.costs import otlp

_LARGEST_IN_PROCESS = 1024 * 1024


def decode(body: bytes, media_type: str, wanted: Container[str]) -> list[otlp.ExportedSpan]:
    """Like `otlp.decode`. It blocks, so call it in a thread."""
    if len(body) <= _LARGEST_IN_PROCESS:
        return otlp.decode(body, media_type, wanted)
    # The process pools of anyio and multiprocessing start Python without -P, so their workers would run any file in
    # the working folder that is named like a standard module.
    output = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=pickle.dumps((body, media_type, wanted)),
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        check=True,
    ).stdout
    decoded: list[otlp.ExportedSpan] | tuple[int, str] = pickle.loads(output)
    if isinstance(decoded, tuple):
        raise otlp.BadExport(*decoded)
    return decoded


if __name__ == "__main__":
    try:
        pickle.dump(otlp.decode(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
    except otlp.BadExport as error:
        pickle.dump((error.status, str(error)), sys.stdout.buffer)
