"""After `onceward install` and no other command, real clients make a timed-out charge once."""

import asyncio
import json

import pytest

from tests.agents.clients import ClaudeCode, Codex
from tests.agents.more_clients import Gemini, Opencode
from tests.install.configs import SECRET, every_config
from tests.support.stdio import book

pytestmark = [pytest.mark.external, pytest.mark.timeout(900)]

# Gemini CLI and opencode give a server's start no longer than a call.
LONG_ENOUGH_TO_START = 40


async def test_each_client_charges_once_and_uninstall_leaves_every_file_as_it_was(home, workshop, tmp_path):
    configs = every_config(home.project, workshop.url, tmp_path / "book", LONG_ENOUGH_TO_START)
    before = {name: home.write(name, text).read_bytes() for name, text in configs.items()}
    home.write(".claude/settings.json", json.dumps({"permissions": {"allow": ["mcp__till"]}}))
    home.environment["SHOP_TOKEN"] = "token"
    await home.run("onceward", "install", "--yes")
    path, home.environment["PATH"] = home.environment["PATH"], home.environment["PATH"].partition(":")[2]
    clients = [kind(home, timeout=5) for kind in (ClaudeCode, Codex, Gemini, Opencode)]
    names = [type(client).__name__ for client in clients]
    all_timed_out = asyncio.Barrier(len(clients))

    async def work(client, name):
        async with client.window() as model:
            for _ in range(2):
                assert "Paid" in await model.call("send_payment", to=name)
            assert "timed out" in await model.call("charge", order=name, dollars=40)
            await all_timed_out.wait()
            workshop.may_answer.set()
            assert "Charged as payment" in await model.call("charge", order=name, dollars=40)
            assert any("kiln" in tool for tool in await model.tools()) == (name != "Gemini")

    async with asyncio.TaskGroup() as group:
        for client, name in zip(clients, names, strict=True):
            group.create_task(work(client, name))

    assert sorted(workshop.charges) == [(name, 40) for name in names]
    payments = sorted(book(tmp_path, "book"), key=lambda payment: payment["to"])
    assert payments == [{"to": name, "key": SECRET, "folder": str(home.project)} for name in names]

    await home.run("onceward", "uninstall", "--yes", environment={"PATH": path})
    after = {name: (home.path / name).read_bytes() for name in configs}
    # Claude Code keeps its own state in this file, and writes it whenever it runs.
    assert servers_in(after.pop(".claude.json")) == servers_in(before.pop(".claude.json"))
    assert after == before


def servers_in(claude_file):
    whole = json.loads(claude_file)
    return json.dumps([scope["mcpServers"] for scope in (whole, *whole["projects"].values())])
