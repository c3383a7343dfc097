"""What `install` does not touch, and says why. No server is started for any of it."""

import json
import subprocess

from tests.support.commands import onceward

LOCAL, REMOTE = {"command": "./missing"}, {"url": "https://shop.invalid/mcp"}


async def reasons(home):
    before = {path: path.read_bytes() for path in home.rglob("*") if path.is_file()}
    result = await onceward("install", "--yes")
    assert (result.exit_code, result.stdout.endswith("Nothing was changed.\n")) == (0, True), result.output
    assert {path: path.read_bytes() for path in before} == before
    servers = json.loads((await onceward("status", "--json")).stdout)["servers"]
    assert all(server["problem"] in result.stdout for server in servers)
    return [server["problem"] for server in servers]


async def test_entries_that_would_lose_something(home, write):
    cases = [
        (LOCAL | {"disabled": True}, "disabled"),
        (LOCAL | {"enabled": False}, "disabled"),
        (LOCAL | {"sandboxEnabled": True}, "sandbox"),
        (LOCAL | {"dev": {"debug": {"type": "node"}}}, "debugger"),
        (LOCAL | {"environment_id": "cloud"}, "another machine"),
        (LOCAL | {"args": "-v"}, '"args" a list'),
        (LOCAL | REMOTE, "both"),
        (REMOTE | {"oauth": {"clientId": "mine"}}, '"oauth"'),
        (REMOTE | {"headersHelper": "./sign"}, '"headersHelper"'),
        ({"url": "wss://shop.invalid"}, "stdio and HTTP"),
        ({"comand": "x"}, "neither"),
    ]
    write(".cursor/mcp.json", **{f"s{number}": entry for number, (entry, _) in enumerate(cases)})

    assert [said for said, (_, reason) in zip(await reasons(home), cases, strict=True) if reason not in said] == []


async def test_servers_that_are_switched_off_elsewhere(home, write):
    write("project/.mcp.json", refused=LOCAL)
    write("project/.claude/settings.local.json", json.dumps({"disabledMcpjsonServers": ["refused"]}))
    write(".gemini/settings.json", json.dumps({"mcpServers": {"a": LOCAL}, "mcp": {"excluded": ["a"]}}))

    assert await reasons(home) == ["it is disabled"] * 2


async def test_file_that_a_team_shares(home, write):
    write("project/.mcp.json", shop=LOCAL)
    subprocess.run("git init -q && git add .mcp.json", shell=True, check=True)

    assert "in git" in (await reasons(home))[0]


async def test_entries_that_the_client_merges(home, write):
    write(".codex/config.toml", '[mcp_servers.shop]\nurl = "https://shop.invalid"\n')
    write("project/.codex/config.toml", '[mcp_servers.shop]\nhttp_headers = {Team = "a"}\n')

    assert "Codex merges it" in (await reasons(home))[0]


async def test_broken_file_is_named_with_its_line(write):
    path = write(".cursor/mcp.json", '{\n"mcpServers": {"a" {}}}')

    found, named = await onceward("install", "--yes"), await onceward("install", "--yes", path)

    assert (found.exit_code, named.exit_code) == (1, 2)
    assert all(f"{path}: not valid JSON" in it.output and "line 2" in it.output for it in (found, named))


async def test_nothing_to_uninstall_is_no_error(write):
    write(".cursor/mcp.json", mine={"command": "onceward", "args": ["connect", "mine"]})

    result = await onceward("uninstall")

    assert (result.exit_code, result.stdout) == (0, "No entry that install wrote was found.\n")


async def test_folder_that_the_user_has_not_trusted_is_not_looked_in(home, write):
    projects = {str(home / name): {"hasTrustDialogAccepted": name == "mine"} for name in ("mine", "download")}
    write(".claude.json", json.dumps({"projects": projects}))
    write("mine/.mcp.json", mine=LOCAL), write("download/.mcp.json", theirs=LOCAL)

    assert [server["name"] for server in json.loads((await onceward("status", "--json")).stdout)["servers"]] == ["mine"]
