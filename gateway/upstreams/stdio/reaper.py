"""A program that outlives the gateway just long enough to end the process groups that it left.

It reads `+GROUP` and `-GROUP` lines. The kernel closes that pipe however the gateway dies, SIGKILL included.
It runs without site-packages, and so imports only the standard library.
"""

import os
import signal
import sys
import time

_GRACE_SECONDS = 2


def signal_group(group: int, number: int) -> bool:
    """Returns whether the group had any process to get the signal."""
    try:
        os.killpg(group, number)
    except OSError:
        return False
    return True


def main() -> None:
    groups: set[int] = set()
    for line in sys.stdin.buffer:
        (groups.add if line.startswith(b"+") else groups.discard)(int(line[1:]))
    deadline, number = time.monotonic() + _GRACE_SECONDS, int(signal.SIGTERM)
    while (groups := {group for group in groups if signal_group(group, number)}) and time.monotonic() < deadline:
        number = 0
        time.sleep(0.02)
    for group in groups:
        signal_group(group, signal.SIGKILL)


if __name__ == "__main__":
    # A service manager sends this to every process at once, and the reaper has to be the last to go.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    main()
