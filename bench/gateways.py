"""Runs real `onceward` commands, with `serve` on loopback, and reads a gateway's log."""

import asyncio
import contextlib
import json
import os
import secrets
import sys
import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench import processes
from bench.checks import Invalid

_START_SECONDS = 180
_LOOK_SECONDS = 0.02
IMPORTED = (
    *("gateway.cli.main", "gateway.process", "gateway.config.load", __name__),
    # The gateway loads these only when it needs them.
    *("gateway.db.postgres", "gateway.upstreams.http.transport", "gateway.operator.api.app"),
)


@dataclass(frozen=True)
class Gateway:
    process: processes.Process
    url: str
    token: str
    """An operator's."""
    log: Path
    start_seconds: float

    @property
    def origin(self) -> str:
        return self.url.partition("/mcp")[0]

    @property
    def operator(self) -> dict[str, str]:
        """The headers of an operator's request."""
        return {"authorization": f"Bearer {self.token}"}


@contextlib.asynccontextmanager
async def serving(
    settings: Mapping[str, object],
    folder: Path,
    name: str,
    variables: Mapping[str, str] | None = None,
    *,
    forked: bool = False,
) -> AsyncGenerator[Gateway]:
    """Its configuration and its log are files in `folder`."""
    config = folder / f"{name}.yaml"
    config.write_text(json.dumps(settings))
    async with serving_file(config, folder / f"{name}.log", variables, forked=forked) as gateway:
        yield gateway


@contextlib.asynccontextmanager
async def serving_file(
    config: Path, log: Path, variables: Mapping[str, str] | None = None, *, forked: bool = False
) -> AsyncGenerator[Gateway]:
    """Raises Invalid if it does not start. Imports are most of a start, and a `forked` gateway finds them done."""
    token, arguments = secrets.token_hex(16), ["serve", "-c", str(config), "--listen", "127.0.0.1:0"]
    environment = plain_environment(config.parent) | {"ONCEWARD_OPERATOR_TOKEN": token, **(variables or {})}
    began = time.monotonic()
    async with processes.started("gateway", arguments, environment, log, IMPORTED if forked else ()) as process:
        url = await _announced_url(process, log)
        yield Gateway(process, url, token, log, time.monotonic() - began)


async def command(arguments: Sequence[str], log: Path, gateway: Gateway | None = None) -> None:
    """Runs `onceward`, with its state beside `log`, as the operator of `gateway`. Raises Invalid if it fails."""
    operator = {"ONCEWARD_URL": gateway.origin, "ONCEWARD_OPERATOR_TOKEN": gateway.token} if gateway else {}
    async with processes.started(
        "gateway", arguments, plain_environment(log.parent) | operator, log, IMPORTED
    ) as process:
        if await process.wait():
            raise Invalid(f"`onceward {' '.join(arguments)}` failed: {log.read_text().strip()}")


def plain_environment(folder: Path) -> dict[str, str]:
    """With no collector and none of the user's settings, and with its state in `folder`."""
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(("OTEL_", "ONCEWARD_"))}
    places = {"XDG_STATE_HOME": str(folder / "state"), "XDG_CACHE_HOME": str(folder / "cache")}
    return inherited | places | {"no_proxy": "127.0.0.1"}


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
