"""What the user has asked of a drill."""

import fnmatch
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from gateway.tools.drill.faults import Fault


class CannotDrill(Exception):
    """The drill cannot go on. The message names the cause and the next step."""


@dataclass(frozen=True)
class Options:
    """The drill's command-line options. Durations are in seconds."""

    command: tuple[str, ...]
    faults: tuple[Fault, ...]
    seed: int
    rounds: int
    tools: tuple[str, ...]
    may_vary: tuple[str, ...]
    url_variables: dict[str, str]
    """For each environment variable, the upstream whose gateway URL it gets."""
    reset: str | None
    check: str | None
    approve: bool
    restarts: int
    ignore_status: bool
    timeout: float
    delay: float
    keep: Path | None


def matches(tool: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(tool, pattern) for pattern in patterns)
