"""The `onceward` command, which is also `python -m gateway`."""

import atexit
import gc
import sys


def main() -> None:
    # Imports make many objects and next to no garbage. At the usual pace, the collector takes a sixth of a start.
    gc.set_threshold(100_000)
    # On its way out, Python would search all of them for garbage several times more.
    atexit.register(gc.freeze)
    # A client runs `connect` once for each server, and waits for it. So it does without what other commands import.
    if sys.argv[1:2] == ["connect"]:
        from gateway.connect import command

        if (status := command.run_quickly(sys.argv[2:])) is not None:
            sys.exit(status)

    from gateway.cli import main as commands

    commands.main()


if __name__ == "__main__":
    main()
