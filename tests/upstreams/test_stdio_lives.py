"""A stdio server lives while its client is there, and may do what the official SDKs' clients let it do."""

import json
import sys
from pathlib import Path

import pytest

from gateway.upstreams.stdio import eras
from tests.support.client import HEADERS
from tests.support.stdio import HELLO, open_session, until_gone, write_config

PLAIN = [sys.executable, "-I", "-S", Path(__file__).parent / "children" / "plain.py", "answer"]


@pytest.fixture
def start(gateways):
    async def start(command=PLAIN, **upstream):
        shop = {"command": command, "default": "read", **upstream}
        return await gateways.start(file=write_config(gateways, {"shop": shop}, loops=False))

    return start


def listening(gateway, session):
    return gateway.http.stream("GET", "/mcp", headers=HEADERS | {"mcp-session-id": session})


async def test_idle_server_stays_while_its_client_listens_and_goes_after_it(start, monkeypatch):
    monkeypatch.setattr(eras, "_KEEP_ALIVE_SECONDS", 0.05)
    gateway = await start(idle_timeout="1s")
    attached = await open_session(gateway)
    async with listening(gateway, attached) as stream:
        pid = (await gateway.call("pid", session=attached)).text
        await until_gone((await gateway.call("pid", session=await open_session(gateway))).text)

        lines = stream.aiter_lines()
        assert await anext(lines) == ":"
        assert (await gateway.call("pid", session=attached)).text == pid
        await lines.aclose()
    await until_gone(pid)


async def test_server_whose_client_listens_does_not_make_room(start):
    gateway = await start(max_children=1)
    attached = await open_session(gateway)
    async with listening(gateway, attached):
        assert "max_children is 1" in (await gateway.ask("initialize", HELLO)).message["error"]["message"]
        assert (await gateway.call("pid", session=attached)).status == 200


async def test_launcher_may_exit_and_leave_the_server_on_its_pipes(start):
    launch = "import os, sys, time\nif not os.fork():\n time.sleep(0.4)\n os.execv(sys.argv[1], sys.argv[1:])"
    gateway = await start([sys.executable, "-I", "-S", "-c", launch, *PLAIN])
    pid = (await gateway.call("pid", session=await open_session(gateway))).text
    await gateway.stop()
    await until_gone(int(pid))


async def test_server_may_wait_for_the_answer_to_a_ping_before_it_answers_initialize(start):
    script = """
        read -r hello
        echo '{"jsonrpc":"2.0","id":"p","method":"ping"}'
        read -r pong
        echo '{"jsonrpc":"2.0","id":1,"result":{"pong":'"$pong"'}}'
        read -r end
    """
    answer = await (await start(["sh", "-c", script])).ask("initialize", HELLO)
    assert answer.message["result"]["pong"] == {"jsonrpc": "2.0", "id": "p", "result": {}}


async def test_answer_may_have_a_bom_a_quoted_id_bad_utf8_and_crlf(start):
    gateway = await start()
    assert (await gateway.call("sloppy", session=await open_session(gateway))).text == "caf\ufffd"


async def test_server_gets_the_companys_proxy_and_ca_but_no_login(start, monkeypatch):
    network = {"HTTPS_PROXY": "http://proxy.invalid", "NODE_EXTRA_CA_CERTS": "/ca.pem"}
    gateway = await start()
    for name, value in (network | {"ALL_PROXY": "socks5://ann:hunter2@proxy.invalid"}).items():
        monkeypatch.setenv(name, value)
    seen = json.loads((await gateway.call("environment", modern=True)).text)["env"]
    assert (network.items() <= seen.items(), "ALL_PROXY" in seen) == (True, False)
