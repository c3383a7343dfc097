"""Runs each command as a new process, on inputs of one size."""

import asyncio
import contextlib
import json
import resource
import sys
import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import aiohttp

from bench import calls, gateways, intents, processes, upstream
from bench.checks import Invalid
from bench.commands import inputs
from bench.gateways import Gateway
from bench.intents import KEY, Intent
from bench.scale import seed, storage

_ROOT = Path(__file__).parents[2]
_RUN = "long"
_TRIES = 10
_Commands = AsyncGenerator[tuple[str, list[object], Gateway | None]]


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    """The command's own, and what it cost the gateway."""


async def write_run(gateway: Gateway, count: int, run: str = _RUN) -> None:
    """Raises Invalid. A write that outwaits the scan of a large ledger is made again."""
    async with aiohttp.ClientSession() as http:
        for intent in (Intent(f"{run}-item-{number}", KEY, run) for number in range(count)):
            body, headers = intents.request(intent), calls.headers(intent.tool)
            for _ in range(_TRIES):
                async with http.post(gateway.url, data=body, headers=headers) as response:
                    if '"executed"' in (answer := await response.text()):
                        break
            else:
                raise Invalid(f"a write was not executed: {answer}")


async def filled_ledger(folder: Path, upstream_url: str, operations: int) -> dict[str, object]:
    """The settings of a gateway whose ledger holds this many operations."""
    url = f"sqlite:///{folder}/{operations}.db"
    settings: dict[str, object] = {"ledger": url, "upstreams": {"shop": {"url": upstream_url, "tools": intents.POLICY}}}
    async with gateways.serving(settings, folder, "seed") as gateway:
        await seed.write(gateway)
    await storage.fill(url, operations)
    await storage.count_hours(url)
    return settings


async def _on_files(folder: Path, size: int) -> _Commands:
    """100 patterns, 100 tools and 200 recorded calls, times `size`."""
    async with inputs.listing(100 * size) as url:
        for kind in inputs.PATTERNS:
            file = inputs.write_config(folder / "checked.yaml", url, kind, 100 * size)
            yield f"policy check, {kind}", ["policy", "check", file], None
        file = inputs.write_config(folder / "checked.yaml", url, "prefixes", 100 * size, upstreams=5)
        yield "policy check, five upstreams", ["policy", "check", file], None
        old = inputs.write_config(folder / "old.yaml", url, "prefixes", 100 * size - 1)
        new = inputs.write_config(folder / "new.yaml", url, "prefixes", 100 * size)
        recorded = inputs.write_calls(folder / "calls.jsonl", 200 * size)
        yield "policy check --live", ["policy", "check", "--live", new], None
        yield "policy explain", ["policy", "explain", "shop0001_do", "-c", new], None
        yield "policy diff", ["policy", "diff", old, new], None
        yield "policy diff, with calls", ["policy", "diff", old, new, recorded], None
        yield "policy replay", ["policy", "replay", new, recorded], None
        yield "policy suggest", ["policy", "suggest", "-c", new], None
        yield "policy pin", ["policy", "pin", "-c", new], None
        yield "init", ["init", url, "-o", folder / "first.yaml"], None
    for words in ("policy schema", "status", "--help"):
        yield words, [*words.split()], None


async def _on_a_gateway(folder: Path, size: int) -> _Commands:
    """A ledger of 10,000 operations and a run of 100 writes, times `size`."""
    async with upstream.serving() as server:
        settings = await filled_ledger(folder, server.url, 10_000 * size)
        async with gateways.serving(settings, folder, "serving") as gateway:
            for run in (_RUN, "other"):
                await write_run(gateway, 100 * size, run)
            for words in ("ops list", "approvals list", "runs list", "writes status", "costs", "policy observed"):
                yield words, [*words.split()], gateway
            file = folder / "operator.yaml"
            file.write_text(json.dumps(settings | {"listen": gateway.origin.removeprefix("http://")}))
            yield "ops list, with a file", ["ops", "list", "-c", file], gateway
            yield "ops list --limit", ["ops", "list", "--limit", 100 * size], gateway
            for word in ("show", "calls", "settle", "checkpoints", "failures"):
                yield f"runs {word}", ["runs", word, _RUN], gateway
            record, certificate, keys = (folder / name for name in ("record.jsonl", "certificate.json", "last.log"))
            yield "runs compensate", ["runs", "compensate", _RUN, "--dry-run"], gateway
            yield "runs export", ["runs", "export", _RUN, "--contents", "-o", record], gateway
            yield "runs compare", ["runs", "compare", record, "other"], gateway
            yield "report", ["report", record], gateway
            yield "runs certify", ["runs", "certify", _RUN, "-o", certificate], gateway
            yield "certificate keys", ["certificate", "keys"], gateway
            keys = keys.rename(folder / "keys.json")
            yield "certificate verify", ["certificate", "verify", certificate, "--key", keys], None
            yield "ledger erase", ["ledger", "erase", "someone@example.com"], gateway
        yield "ledger migrate", ["ledger", "migrate", "-c", file], None
        yield "ledger prune", ["ledger", "prune", "-c", file], None
        yield "ledger backup", ["ledger", "backup", folder / "backup.db", "-c", file], None


def _cpu_seconds(gateway: Gateway | None) -> float:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime + (processes.cpu_seconds(gateway.process.pid) if gateway else 0)


async def _run(arguments: Sequence[str], environment: Mapping[str, str], folder: Path, gateway: Gateway | None) -> Cost:
    """Raises Invalid. The output is left in last.log."""
    with (folder / "last.log").open("wb") as log:
        began, cpu_before = time.monotonic(), _cpu_seconds(gateway)
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "gateway", *arguments, env=environment, cwd=folder, stdout=log, stderr=log
        )
        status = await process.wait()
        cost = Cost(time.monotonic() - began, _cpu_seconds(gateway) - cpu_before)
    # A check that has findings exits with 1.
    if status not in (0, 1) or "Traceback" in (folder / "last.log").read_text():
        raise Invalid(f"`onceward {' '.join(arguments)}` failed: {(folder / 'last.log').read_text().strip()}")
    return cost


async def time_commands(folder: Path, size: int, variables: Mapping[str, str]) -> dict[str, Cost]:
    """Raises Invalid."""
    folder.mkdir()
    own = {"HOME": str(folder), "XDG_CONFIG_HOME": str(folder / "config"), "PYTHONPATH": str(_ROOT)}
    environment, costs = gateways.plain_environment(folder) | own | dict(variables), {}
    for commands in (_on_files, _on_a_gateway):
        async with contextlib.aclosing(commands(folder, size)) as each:
            async for name, arguments, gateway in each:
                print(f"size {size}: {name}", file=sys.stderr)
                operator = {"ONCEWARD_URL": gateway.origin, "ONCEWARD_OPERATOR_TOKEN": gateway.token} if gateway else {}
                costs[name] = await _run(list(map(str, arguments)), environment | operator, folder, gateway)
    return costs
