"""`init --from` reads each client's file in that client's own spelling."""

import json
import tomllib
from pathlib import Path

import pytest

from gateway.config.load import load_file
from tests.support.commands import onceward

GATEWAY = "http://127.0.0.1:8484/mcp"
VARIABLES = {"TOKEN": "t", "ORG": "o", "KEY": "k"}


@pytest.fixture
def init(write):
    """Gives the entries that are printed, and the servers that are written."""

    async def run(name, contents):
        source = write(name, contents if isinstance(contents, str) else json.dumps(contents))
        result = await onceward("init", "--from", source, **VARIABLES)
        assert result.exit_code == 0, result.output
        assert "hunter2" not in result.output + Path("onceward.yaml").read_text()
        printed = result.stdout.partition("in place of the old ones:\n")[2].partition("\nCheck these")[0]
        upstreams = load_file(Path("onceward.yaml"), environment=VARIABLES).upstreams
        entries = (tomllib if name.endswith(".toml") else json).loads(printed)
        return entries, {name: upstream.server for name, upstream in upstreams.items()}

    return run


async def test_claude_codes_projects_each_keep_their_server_and_folder(init, tmp_path):
    one, two = (tmp_path / name for name in ("one", "two"))
    one.mkdir(), two.mkdir()
    projects = {
        str(one): {"mcpServers": {"db": {"command": "./one"}}},
        str(two): {
            "mcpServers": {"db": {"command": "./two"}, "off": {"command": "./x"}},
            "disabledMcpServers": ["off"],
        },
    }

    entries, servers = await init(".claude.json", {"mcpServers": {"all": {"command": "./all"}}, "projects": projects})

    assert {name: (*it.command, it.cwd) for name, it in servers.items()} == {
        "all": ("./all", tmp_path),
        "db": ("./one", one),
        "db-2": ("./two", two),
    }
    assert entries["projects"][str(two)] == {"mcpServers": {"db": {"type": "http", "url": f"{GATEWAY}/db-2"}}}


async def test_codex_names_its_variables(init, upstream, tools):
    entries, servers = await init(
        "config.toml",
        f"""
        [mcp_servers.web]
        url = "{upstream.url}"
        bearer_token_env_var = "TOKEN"
        env_http_headers = {{ X-Org = "ORG" }}
        disabled_tools = ["refund"]
        [mcp_servers.local]
        command = "./missing"
        env_vars = ["KEY"]
        """,
    )

    assert servers["web"].headers == {"authorization": "Bearer t", "x-org": "o"}
    assert servers["local"].env == {"KEY": "k"}
    assert entries["mcp_servers"]["web"] == {"url": f"{GATEWAY}/web", "disabled_tools": ["refund"]}


async def test_gemini_keeps_the_tools_that_it_excludes(init):
    server = {"command": "./missing", "env": {"KEY": "$KEY"}, "excludeTools": ["refund"], "apiKey": "hunter2"}

    entries, servers = await init(".gemini/settings.json", {"mcpServers": {"a": server}})

    assert servers["a"].env == {"KEY": "k"}
    assert entries == {"mcpServers": {"a": {"type": "http", "url": f"{GATEWAY}/a", "excludeTools": ["refund"]}}}


async def test_opencode(init):
    server = {"type": "local", "command": ["./missing", "-v"], "environment": {"KEY": "{env:KEY}"}}

    entries, servers = await init("mine.json", {"mcp": {"a": server, "off": {"enabled": False}}})

    assert (servers["a"].command, servers["a"].env) == (("./missing", "-v"), {"KEY": "k"})
    assert entries == {"mcp": {"a": {"type": "remote", "url": f"{GATEWAY}/a"}}}


async def test_flat_map(init):
    entries, _ = await init("servers.json", {"$schema": "x", "a": {"command": "./missing"}})

    assert entries == {"a": {"type": "http", "url": f"{GATEWAY}/a"}}


async def test_env_file_is_read_and_not_copied(init, write):
    write(".env", "export KEY='k' # mine\nLOG_LEVEL=debug\n")
    server = {"command": "./missing", "envFile": "${workspaceFolder}/.env"}

    _, servers = await init(".vscode/mcp.json", {"servers": {"a": server}})

    assert servers["a"].env == {"KEY": "k", "LOG_LEVEL": "debug"}
    assert 'KEY: "${KEY}"' in Path("onceward.yaml").read_text()


async def test_entry_that_install_wrote_is_read_as_its_server(init):
    server = {"command": "/bin/onceward", "args": ["connect", "a", "-c", "/o.yaml", "--", "./missing", "-v"]}

    _, servers = await init("mcp.json", {"mcpServers": {"a": server}})

    assert servers["a"].command == ("./missing", "-v")
