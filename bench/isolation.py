"""Runs a command in a network namespace that has only loopback, for programs that listen everywhere or call home."""

import os
import socket
from collections.abc import Sequence
from typing import NoReturn

_WITH_LOOPBACK = ("sh", "-c", 'ip link set lo up && exec "$@"', "sh")


def is_isolated() -> bool:
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def become(command: Sequence[str], unshare_options: Sequence[str]) -> NoReturn:
    """Replaces this process with the isolated command. It needs Linux, `unshare` and `ip`."""
    os.execvp("unshare", ["unshare", "--net", *unshare_options, *_WITH_LOOPBACK, *command])


def as_same_user() -> tuple[str, ...]:
    """Options with which PostgreSQL can start: root can still become `postgres`, and no other user seems to be root."""
    return () if os.geteuid() == 0 else ("--map-current-user", "--keep-caps")
