"""Starts a real `onceward serve` process on loopback, and reads its log."""

import asyncio
import contextlib
import json
import os
import secrets
import sys
import time
from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench import processes
from bench.checks import Invalid

_START_SECONDS = 180
_LOOK_SECONDS = 0.02
IMPORTED = ("gateway.cli.main", "gateway.process", "gateway.config.load", "gateway.db.postgres", __name__)


@dataclass(frozen=True)
class Gateway:
    process: processes.Process
    url: str
    operator: Mapping[str, str]
    """The headers of an operator's request."""
    log: Path
    start_seconds: float

    @property
    def origin(self) -> str:
        return self.url.partition("/mcp")[0]


@contextlib.asynccontextmanager
async def serving(
    settings: Mapping[str, object],
    folder: Path,
    name: str,
    variables: Mapping[str, str] | None = None,
    *,
    forked: bool = False,
) -> AsyncGenerator[Gateway]:
    """Its configuration and its log are files in `folder`. Raises Invalid if it does not start.

    Imports are most of a start, and a `forked` gateway finds them done.
    """
    token, config, log = secrets.token_hex(16), folder / f"{name}.yaml", folder / f"{name}.log"
    config.write_text(json.dumps({"listen": "127.0.0.1:0", **settings}))
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("OTEL_", "ONCEWARD_"))}
    environment["XDG_STATE_HOME"] = str(config.parent / "state")
    environment |= {"ONCEWARD_OPERATOR_TOKEN": token, "no_proxy": "127.0.0.1", **(variables or {})}
    preload = IMPORTED if forked else ()
    began = time.monotonic()
    async with processes.started("gateway", ["serve", "-c", str(config)], environment, log, preload) as process:
        url = await _announced_url(process, log)
        yield Gateway(process, url, {"authorization": f"Bearer {token}"}, log, time.monotonic() - began)


def keeping_bytecode(folder: Path) -> dict[str, str]:
    """Variables with which only the first start compiles the source, as in an installed package."""
    if not sys.dont_write_bytecode:
        return {}
    return {"PYTHONPYCACHEPREFIX": str(folder / "bytecode"), "PYTHONDONTWRITEBYTECODE": ""}


async def _announced_url(process: processes.Process, log: Path) -> str:
    for _ in range(int(_START_SECONDS / _LOOK_SECONDS)):
        if lines := logged(log, event="serving"):
            return str(lines[0]["url"])
        if process.returncode is not None:
            break
        await asyncio.sleep(_LOOK_SECONDS)
    raise Invalid(f"the gateway did not start: {log.read_text().strip()}")


def logged(log: Path, **fields: str) -> list[dict[str, Any]]:
    entries = (json.loads(line) for line in log.read_text().split("\n")[:-1] if line.startswith("{"))
    return [entry for entry in entries if fields.items() <= entry.items()]
