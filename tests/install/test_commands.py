"""`install`, `uninstall` and `status` with real servers, and their entries run as a client runs them."""

import asyncio
import contextlib
import json
import os
import re
import stat
import webbrowser
from pathlib import Path

import httpx
import pytest
from mcp import Client, StdioServerParameters

from gateway.cli import install
from gateway.connect import gateways
from gateway.tools.clients import files
from gateway.tools.install import trial
from tests.install.configs import SECRET, every_config, till
from tests.support.commands import onceward
from tests.support.hosted import Hosted, browser_of
from tests.support.stdio import book, is_running

pytestmark = [pytest.mark.external, pytest.mark.timeout(600)]


async def run(*arguments, **environment):
    result = await onceward(*arguments, **environment)
    assert result.exit_code == 0, result.output
    assert SECRET not in result.output
    return result.stdout


async def upstreams():
    return [
        server["protected"] and server["upstream"] for server in json.loads(await run("status", "--json"))["servers"]
    ]


def entries(path):
    return json.loads(path.read_text("utf-8-sig"))["mcpServers"]


@contextlib.asynccontextmanager
async def window(entry):
    """With a PATH that lacks `onceward`."""
    env = {"PATH": "/usr/bin:/bin", "PYTHONPATH": str(Path(__file__).parents[2])} | entry.get("env", {})
    async with Client(
        StdioServerParameters(command=entry["command"], args=entry["args"], env=env), mode="legacy"
    ) as it:
        yield it


async def test_every_client_is_protected_and_comes_back_as_it_was(home, write, upstream, tmp_path):
    paths = [write(*item) for item in every_config(home / "project", upstream.url, tmp_path / "book").items()]
    before = [path.read_bytes() for path in paths]

    await run("install", "--yes", SHOP_TOKEN=SECRET)

    assert sorted(await upstreams()) == ["shop"] * 5 + ["till"] * 6
    assert {seen.headers["authorization"] for seen in upstream.requests("tools/list")} == {f"Bearer {SECRET}"}
    assert "get_balance: read" in gateways.personal_file().read_text()
    installed = [path.read_bytes() for path in paths]
    assert "Protected already: 11 servers." in await run("install", "--yes")
    assert [path.read_bytes() for path in paths] == installed
    async with window(entries(paths[1])["till"]) as client:
        for _ in range(2):
            await client.call_tool("send_payment", {"to": "ann"})
        assert "Connected now:\n  till  ~/project" in await run("status")
        gateway = gateways.find(gateways.personal_file())

        await run("uninstall", "--yes", paths[0])
        assert is_running(gateway.pid), "other clients still use it"
        await run("uninstall", "--yes")

    assert ([path.read_bytes() for path in paths], len(book(tmp_path, "book"))) == (before, 1)
    assert not is_running(gateway.pid)
    others = [path for path in home.rglob("*") if path.is_file() and path not in paths]
    assert [path for path in others if SECRET.encode() in path.read_bytes()] == []


async def test_second_install_adds_what_is_new_and_a_failing_server_keeps_its_entry(home, write, tmp_path):
    failing = till(tmp_path / "book", key="")
    path = write("dotfiles/mcp.json", till=till(tmp_path / "one"), failing=failing)
    path.chmod(0o640)
    (home / ".cursor").mkdir()
    (home / ".cursor/mcp.json").symlink_to(path)

    assert "TILL_KEY is not set" in await run("install", "--yes")

    assert (entries(path)["failing"], stat.S_IMODE(path.stat().st_mode)) == (failing, 0o640)
    policy = gateways.personal_file()
    policy.write_text(
        re.sub("send_payment: .*", 'send_payment: {approval: {when: "true"}}  # Mine', policy.read_text())
    )
    other = write(".gemini/settings.json", till=till(tmp_path / "two", "get_receipts"))

    await run("install", "--yes")

    assert (await upstreams(), "# Mine" in policy.read_text()) == (["till", False, "till-2"], True)
    async with window(entries(path)["till"]) as held, window(entries(other)["till"]) as free:
        await asyncio.gather(*(client.call_tool("send_payment", {"to": "ann"}) for client in (held, free)))
    assert (len(book(tmp_path, "one")), len(book(tmp_path, "two"))) == (0, 1)

    os.chdir(tmp_path)
    gateways.stop(policy)
    assert "1  calls held for approval" in await run("status")
    assert "send_payment" in await run("approvals", "list")
    async with httpx.AsyncClient(follow_redirects=True, trust_env=False) as browser:
        assert "Sign out" in (await browser.get((await run("console", "--link")).strip())).text
    await run("policy", "check", "--live")


async def test_nothing_changes_without_consent_and_nothing_that_a_client_saves_meanwhile_is_lost(
    write, tmp_path, monkeypatch
):
    servers = {"till": till(tmp_path / "book"), "edited": till(tmp_path / "book")}
    path = write(".claude.json", **servers)
    before = path.read_bytes()

    shown = await onceward("install")

    assert (shown.exit_code, path.read_bytes(), gateways.personal_file().exists()) == (2, before, False)
    assert "connect till" in shown.stdout and "--yes" in shown.stderr

    def while_the_client_saves(*arguments, try_entries=trial.try_entries):
        write(".claude.json", json.dumps({"numStartups": 2, "mcpServers": servers | {"edited": {"command": "new"}}}))
        return try_entries(*arguments)

    monkeypatch.setattr(trial, "try_entries", while_the_client_saves)
    result = await onceward("install", "--yes")

    assert (result.exit_code, await upstreams()) == (1, ["till", False])
    assert (json.loads(path.read_text())["numStartups"], entries(path)["edited"]) == (2, {"command": "new"})


async def test_crash_between_files_is_finished_or_undone_and_a_moved_program_is_mended(write, tmp_path, monkeypatch):
    paths = [write(name, till=till(tmp_path / "book")) for name in (".claude.json", ".cursor/mcp.json")]
    before = [path.read_bytes() for path in paths]

    def crash_at_the_second(path, contents, save_edit=files.save_edit):
        if path == paths[1]:
            raise RuntimeError
        save_edit(path, contents)

    with monkeypatch.context() as patch, pytest.raises(RuntimeError):
        patch.setattr(files, "save_edit", crash_at_the_second)
        await onceward("install", "--yes")
    assert await upstreams() == ["till", False]
    paths[0].write_text(paths[0].read_text().replace(gateways.program()[0], "/gone/onceward"))
    assert "BROKEN: /gone/onceward is gone" in await run("status")

    await run("install", "--yes")
    assert await upstreams() == ["till", "till"]
    await run("uninstall", "--yes")
    assert [path.read_bytes() for path in paths] == before


async def test_server_that_cannot_start_is_reported_with_the_cause(write):
    write(".cursor/mcp.json", gone={"command": "./no-such-program", "args": ["--token", SECRET]})

    assert 'its command "no-such-program" was not found' in await run("install", "--yes")

    assert not gateways.personal_file().exists()


@pytest.mark.parametrize("at_a_terminal", [True, False])
async def test_hosted_server_keeps_its_entry_until_the_user_has_signed_in(write, monkeypatch, at_a_terminal):
    monkeypatch.setattr(webbrowser, "open", browser_of("ann"))
    async with Hosted().serving() as hosted:
        path = write(".claude.json", shop={"type": "http", "url": hosted.url})
        before = path.read_bytes()
        if at_a_terminal:
            monkeypatch.setattr(install, "confirmed", lambda question: True)
            await run("install")
        else:
            assert "run `onceward login shop`" in await run("install", "--yes")
            assert path.read_bytes() == before
            await run("login", "shop")
            await run("install", "--yes")

        async with window(entries(path)["shop"]) as client:
            for _ in range(2):
                await client.call_tool("charge", {"order": 1})

        assert [effect for effect in hosted.books if effect[0] != "get_order"] == [("charge", "ann", 1)]
        assert "get_order: read" in gateways.personal_file().read_text()
        await run("uninstall", "--yes")
    assert path.read_bytes() == before
