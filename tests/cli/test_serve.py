import stat
import subprocess
import sys

import pytest
from mcp import Client
from mcp.server import MCPServer

from tests.support.asgi import serving
from tests.support.client import until
from tests.support.commands import onceward


async def test_upstream_alone_serves_lists_the_once_tools_and_logs_each_decision(
    gateways, tmp_path, state_folder, monkeypatch
):
    shop = MCPServer("shop")
    for name in ("get_order", "charge"):
        shop.add_tool(lambda card: "ok", name)

    async with serving(shop.streamable_http_app()) as url:
        arguments = ["--upstream", url, "--read", "get_*", "--listen", "127.0.0.1:0"]
        gateway = await gateways.spawn(arguments=arguments, environment={})
        async with Client(f"{gateway.url}/mcp") as client:
            for tool in ("charge", "charge", "get_order"):
                await client.call_tool(tool, {"card": "s3cret"}, meta={"onceward/key": "s3cret"})
        (tools,) = await until(lambda: gateway.log("tools"))

    await until(lambda: len(gateway.log("decision")) == 3)
    token = state_folder / "operator.token"
    monkeypatch.chdir(tmp_path)
    assert (tools["once"], tools["read"]) == (["charge"], ["get_order"])
    assert [line["decision"] for line in gateway.log("decision")] == ["executed", "replayed", "forwarded"]
    assert not [secret for secret in ("s3cret", token.read_text().strip()) if secret in str(gateway.log())]
    assert {
        stat.S_IMODE(path.stat().st_mode) for path in (token, *state_folder.glob("onceward.db*")) if path.is_file()
    } == {0o600}
    assert "charge" in (await onceward("ops", "list", ONCEWARD_URL=gateway.url)).stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((), "there is no onceward.yaml here"),
        (("-c", "nope.yaml"), "nope.yaml: cannot read the file"),
        (("--upstream", "localhost:9000"), "--upstream: expected an http://"),
        (("--upstream", "http://127.0.0.1:9", "--listen", "8484"), "--listen: expected HOST:PORT"),
        (("--upstream", "http://127.0.0.1:9", "--listen", "0.0.0.0:0"), "anyone who can reach"),
        (("--read", "x"), "go with --upstream"),
    ],
)
async def test_wrong_call_exits_2_and_says_why(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    result = await onceward("serve", *arguments)
    assert (result.exit_code, cause in result.stderr, list(tmp_path.iterdir())) == (2, True, [])


def test_help_does_not_load_the_server():
    code = "import sys, gateway.cli.main; print(sorted({'uvicorn', 'sqlalchemy', 'mcp'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
