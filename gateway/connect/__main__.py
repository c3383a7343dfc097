"""The shared gateway's process, which gateways.py starts with a configuration file and a listening socket."""

import contextlib
import gc
import os
import socket
import sys
from pathlib import Path

from gateway import state
from gateway.connect.gateways import LOG_NAME

_LARGEST_LOG_BYTES = 8 << 20


def _log_to_file() -> None:
    state.folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    log = state.folder() / LOG_NAME
    if log.exists() and log.stat().st_size > _LARGEST_LOG_BYTES:
        log.replace(f"{log}.1")
    with log.open("ab") as file:
        os.dup2(file.fileno(), sys.stderr.fileno())


def main() -> None:
    # Some clients end a server by killing all of its descendants, and other clients still need this one.
    if os.fork():
        os._exit(0)
    with contextlib.suppress(OSError):
        _log_to_file()
    # Clients are waiting, and imports make next to no garbage.
    gc.disable()
    from gateway.connect import shared_gateway

    shared_gateway.serve(Path(sys.argv[1]), socket.socket(fileno=int(sys.argv[2])))


if __name__ == "__main__":
    main()
