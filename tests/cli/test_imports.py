"""A start takes its time and memory for imports, so a command must not load what it does not use."""

import asyncio
import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from gateway import libraries
from gateway.server import CannotStart
from tests.support.client import Client
from tests.support.gateways import ENVIRONMENT

ROOT = Path(__file__).parents[2]

ON_FIRST_USE = {*libraries.ON_FIRST_USE, "psycopg", "sqlalchemy.orm", "gateway.operator.console"}


def imported(log):
    return set(re.findall(r"^import time:.*\| +(\S+)$", log, re.MULTILINE))


def imported_by(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "gateway", *map(str, arguments)]
    return imported(subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stderr)


@pytest.mark.sqlite
async def test_gateway_on_a_new_ledger_serves_calls_and_operators_without_the_optional_parts(gateways, upstream):
    file = gateways.write_config("look: read\ncharge: once")
    script = f"""
import asyncio, pathlib, sys
import gateway.cli.main, gateway.process
from gateway import server
from gateway.config.load import load_file

async def main():
    async with server.running(load_file(pathlib.Path({str(file)!r}))) as running:
        print(running.url, flush=True)
        await asyncio.to_thread(input)
    print(*sys.modules)

asyncio.run(main())
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", script, cwd=ROOT, env=os.environ | ENVIRONMENT, **pipes
    )
    try:
        agent = Client((await process.stdout.readline()).decode().strip())
        await agent.call("look")
        assert [(await agent.call("charge", key="k")).verdict for _ in range(2)] == ["executed", "replayed"]
        assert len(await agent.operations()) == 1
        assert (await agent.http.get("/metrics")).status_code in (200, 401)
        await agent.http.aclose()
    finally:
        modules, _ = await process.communicate(b"\n")

    assert "gateway.server" in (loaded := set(modules.decode().split()))
    assert loaded & ON_FIRST_USE == set()


def test_operator_command_loads_neither_rules_nor_a_server(gateways):
    loaded = imported_by("ops", "list", "-c", gateways.write_config())

    assert "gateway.config.access" in loaded
    assert loaded & {"gateway.config.rules", "sqlalchemy", "aiohttp", "rich.console", "cel_expr_python"} == set()


def test_policy_check_loads_no_ledger_and_no_transport(gateways):
    loaded = imported_by("policy", "check", gateways.write_config("look: read"))

    assert "gateway.tools.authoring.policy_check" in loaded
    assert loaded & {"sqlalchemy", "aiohttp", *ON_FIRST_USE} == set()


@pytest.mark.parametrize("library", ["jinja2", "httpx2", "google"])
async def test_missing_library_stops_the_start_and_not_its_first_use(gateways, monkeypatch, library):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == library else find_spec(name))

    with pytest.raises(CannotStart, match=f"lacks {library}"):
        await gateways.start()
