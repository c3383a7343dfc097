"""The `onceward` command, which is also `python -m gateway`."""

import sys


def main() -> None:
    # A client runs `connect` once for each server, and waits for it. So it does without what other commands import.
    if sys.argv[1:2] == ["connect"]:
        from gateway.connect import command

        if (status := command.run_quickly(sys.argv[2:])) is not None:
            sys.exit(status)

    from gateway.cli import main as commands

    commands.main()


if __name__ == "__main__":
    main()
