"""The manual's two agents, on the official SDK, against the manual's shop."""

import asyncio
import contextlib
import json
import os
import runpy
import shutil
import socket
import sys
from pathlib import Path

import pytest
import uvicorn

from gateway.tools.drill.faults import Fault
from tests.drill.harness import drilled

pytestmark = pytest.mark.external

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples" / "drill"
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
RESET = ["--reset", "rm -f books.jsonl"]


def copied(tmp_path, name):
    return shutil.copytree(EXAMPLES, tmp_path / name)


@contextlib.asynccontextmanager
async def shop_over_http(folder):
    """The same shop in this process, since each start of a stdio one costs a second."""
    shop = runpy.run_path(str(folder / "shop.py"))
    shop["enter"].__globals__["BOOKS"] = folder / "books.jsonl"
    app = shop["shop"].streamable_http_app()
    server = uvicorn.Server(uvicorn.Config(app, ws="none", log_config=None, timeout_graceful_shutdown=1))
    server.capture_signals = contextlib.nullcontext
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, config = f"url: http://127.0.0.1:{listener.getsockname()[1]}/mcp", folder / "onceward.yaml"
        config.write_text(config.read_text().replace("command: [python, shop.py]", url))
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield
        finally:
            server.should_exit = True
            await serving


def kinds_in_books(folder):
    return [json.loads(line)["kind"] for line in (folder / "books.jsonl").read_text().splitlines()]


async def test_careful_agent_passes_every_fault(tmp_path):
    async def half(name, faults):
        options = ["--json", "--delay", "200ms", *RESET, "--check", "test $(wc -l < books.jsonl) = 2"]
        options += [f"--fault={fault}" for fault in faults]
        async with shop_over_http(folder := copied(tmp_path, name)):
            ran = await drilled(folder, options, [sys.executable, "careful_agent.py"])
        assert ran.status == 0, ran.stdout + ran.stderr
        return [(it["fault"], it["verdict"]) for it in ran.report["trials"]]

    first, second = await asyncio.gather(half("first", list(Fault)[:5]), half("second", list(Fault)[5:]))
    assert first + second == [(fault, "passed") for fault in Fault]


async def test_rewording_agent_fails_and_the_line_that_is_named_stops_its_duplicate(tmp_path):
    # The charge is answered before the stop ends the agent, so the gateway sees no missed answer to guard.
    options, command = [*RESET, "--fault", "stop", "--tool", "charge"], ["python", "rewording_agent.py"]
    plain, mended, line = copied(tmp_path, "plain"), copied(tmp_path, "mended"), "ignore: [note]"
    with (mended / "onceward.yaml").open("a") as config:
        print(f"        {line}", file=config)
    async with shop_over_http(mended):
        before, after = await asyncio.gather(*(drilled(it, options, command, PATH=PATH) for it in (plain, mended)))

    assert (before.status, kinds_in_books(plain)) == (1, ["charge", "charge", "shipment"]), before.stdout
    assert "charge on shop took effect again. The repeat differs in note." in before.stdout
    assert f"In the rule at onceward.yaml:7, this would have stopped it:\n      {line}\n" in before.stdout
    assert (after.status, kinds_in_books(mended)) == (0, ["charge", "shipment"]), after.stdout
