"""How samples are ordered and shown."""

import os
import platform
import re
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import TypeVar

_T = TypeVar("_T")


def in_turn(cells: Sequence[_T], round_number: int) -> list[_T]:
    """Every other round goes backwards, so that a growing ledger or a drifting machine favours no cell."""
    return list(reversed(cells) if round_number % 2 else cells)


def spread(values: Sequence[float], style: str) -> str:
    if len(values) == 1:
        return f"{values[0]:{style}}"
    return f"{median(values):{style}} ({min(values):{style}} to {max(values):{style}})"


def machine() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    processor = model[1] if model else platform.machine()
    return f"{processor}, {os.cpu_count()} cores, {platform.system()}, Python {platform.python_version()}"
