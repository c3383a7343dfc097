"""Clients and servers built on the official SDKs, each in its own process, on both sides of the gateway."""

import asyncio
import contextlib
import functools
import json
import sys

import httpx
import mcp
import pytest

from tests.external.programs import PEERS, listening
from tests.support.client import MODERN, until

pytestmark = [pytest.mark.external, pytest.mark.timeout(600)]

RECEIPT = "onceward/receipt"
ONCE = '"charge*": once'
LEGACY_SERVERS = ["python-1", "typescript"]


class Shop:
    def __init__(self, url, http):
        self.url = url
        self._http = http

    async def charges(self):
        return (await self._http.get("/charges")).json()

    async def answer(self):
        """Lets every charge, waiting or still to come, have its answer."""
        (await self._http.post("/answer")).raise_for_status()


class Agent:
    def __init__(self, process):
        self._process = process

    async def report(self):
        line = await asyncio.wait_for(self._process.stdout.readline(), 90)
        assert line, "the agent exited: see its captured stderr"
        return json.loads(line)

    async def order(self, order):
        self._process.stdin.write(json.dumps(order).encode() + b"\n")
        return await self.report()

    async def charge(self, seconds=60):
        return await self.order({"tool": "charge", "arguments": {"amount": 40}, "seconds": seconds})

    async def time_out_on_charge(self, shop):
        # The shop withholds its answer, so this times out however fast the machine is.
        assert await self.charge(seconds=1) == {"timed_out": True}
        await until(shop.charges)


@pytest.fixture(scope="module")
def url_of_shop(python_with_sdk_1, node):
    """Each kind is started once, since importing an SDK takes longer than a test does."""
    commands = {
        "python-1": [python_with_sdk_1, PEERS / "shop.py"],
        "python-2": [sys.executable, PEERS / "shop.py"],
        "typescript": [*node, PEERS / "shop.cjs"],
    }
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda kind: stack.enter_context(listening(*commands[kind])))


@pytest.fixture(params=[*LEGACY_SERVERS, "python-2"])
async def shop(request, url_of_shop):
    url = url_of_shop(request.param)
    async with httpx.AsyncClient(base_url=url.removesuffix("/mcp"), timeout=60, trust_env=False) as http:
        (await http.post("/reset")).raise_for_status()
        yield Shop(url, http)


@pytest.fixture(params=["python-1", "typescript"], ids="{}-client".format)
def agent_of(request, python_with_sdk_1, node):
    command = {"python-1": [python_with_sdk_1, PEERS / "agent.py"], "typescript": [*node, PEERS / "agent.cjs"]}

    @contextlib.asynccontextmanager
    async def connected(url):
        pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
        process = await asyncio.create_subprocess_exec(*command[request.param], url, **pipes)
        try:
            agent = Agent(process)
            agent.first_session = (await agent.report())["session"]
            yield agent
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()

    return connected


async def test_retry_without_the_gateway_charges_twice(shop, agent_of):
    async with agent_of(shop.url) as agent:
        await agent.time_out_on_charge(shop)
        await shop.answer()
        result = (await agent.charge())["result"]

    assert result["content"][0]["text"] == "charge 2"
    assert await shop.charges() == [40, 40]


@pytest.mark.parametrize("write", ["in-flight", "ended"])
@pytest.mark.parametrize("session", ["same-session", "new-session"])
async def test_retry_after_a_timeout_gets_the_result_of_the_only_charge(gateways, shop, agent_of, session, write):
    gateway = await gateways.start(ONCE, url=shop.url)
    async with agent_of(f"{gateway.url}/mcp") as agent:
        await agent.time_out_on_charge(shop)
        if session == "new-session":
            assert (await agent.order("reconnect"))["session"] != agent.first_session
        if write == "in-flight":
            retry = asyncio.create_task(agent.charge())
            await gateway.until_joined()
            await shop.answer()
        else:
            await shop.answer()
            await gateway.until_state("succeeded")
            retry = agent.charge()
        result = (await retry)["result"]

    assert not result.get("isError")
    assert result["content"][0]["text"] == "charge 1"
    assert result["_meta"][RECEIPT]["decision"] == "replayed"
    assert await shop.charges() == [40]
    assert [operation["state"] for operation in await gateway.operations()] == ["succeeded"]


async def receipts_of_two_calls(client, tool, arguments):
    results = [await client.call_tool(tool, arguments) for _ in range(2)]
    assert all(result.is_error for result in results)
    return [(result.meta[RECEIPT]["decision"], result.meta[RECEIPT]["state"]) for result in results]


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [("refund", {"amount": 40}), ("charge", {"amount": "forty"}), ("charge", {}), ("charge", {"amount": 1.5})],
    ids=["unknown-tool", "wrong-type", "missing-argument", "fraction"],
)
async def test_call_that_the_sdk_refuses_is_not_applied_and_may_be_sent_again(gateways, shop, tool, arguments):
    gateway = await gateways.start(url=shop.url)
    async with mcp.Client(f"{gateway.url}/mcp") as client:
        assert await receipts_of_two_calls(client, tool, arguments) == [("executed", "not_applied")] * 2

    assert await shop.charges() == []


async def test_lost_session_is_renewed_and_the_charge_is_made_once(gateways, shop):
    gateway = await gateways.start(url=shop.url)
    await shop.answer()

    lost = await gateway.call("charge", {"amount": 40}, key="k", session="forgotten")
    async with mcp.Client(f"{gateway.url}/mcp", mode="legacy") as client:
        result = await client.call_tool("charge", {"amount": 40}, meta={"onceward/key": "k"})

    assert (lost.status, result.meta[RECEIPT]["decision"], await shop.charges()) == (404, "executed", [40])


async def test_client_that_checks_output_schemas_accepts_a_note(gateways, upstream, agent_of):
    async def listing(seen):
        closed = {"type": "object", "properties": {"id": {"type": "integer"}}, "additionalProperties": False}
        return seen.result({"tools": [{"name": "charge", "inputSchema": {"type": "object"}, "outputSchema": closed}]})

    async def hello(seen):
        server = {"capabilities": {"tools": {}}, "serverInfo": {"name": "shop", "version": "1"}}
        return seen.result(server | {"protocolVersion": "2025-11-25"}, headers={"mcp-session-id": "s"})

    upstream.always("initialize", hello)
    upstream.always("tools/list", listing)
    gateway = await gateways.start(ONCE)
    async with agent_of(f"{gateway.url}/mcp") as agent:
        await agent.charge()
        repeat = (await agent.charge())["result"]

    assert repeat["structuredContent"]["onceward_note"].startswith("[onceward:replayed]")


async def test_error_from_a_handler_is_errored_and_not_sent_again(gateways, shop):
    gateway = await gateways.start(ONCE, url=shop.url)
    async with mcp.Client(f"{gateway.url}/mcp") as client:
        receipts = await receipts_of_two_calls(client, "charge_then_fail", {"amount": 40})

    assert receipts == [("executed", "errored"), ("replayed", "errored")]
    assert await shop.charges() == [40]


@pytest.mark.parametrize(
    ("shop", "version"),
    [*((server, "2025-11-25") for server in LEGACY_SERVERS), ("python-2", MODERN)],
    indirect=["shop"],
)
async def test_python_2_client_falls_back_only_for_a_legacy_server(gateways, shop, version):
    gateway = await gateways.start(ONCE, url=shop.url)
    await shop.answer()
    async with mcp.Client(f"{gateway.url}/mcp") as client:
        assert client.protocol_version == version
        listed = [tool.name for tool in (await client.list_tools()).tools]
        assert listed == ["charge", "charge_then_fail", "onceward_repeat"]
        results = [await client.call_tool("charge", {"amount": 40}) for _ in range(2)]

    assert [result.content[0].text for result in results] == ["charge 1", "charge 1"]
    assert [result.meta[RECEIPT]["decision"] for result in results] == ["executed", "replayed"]
    assert await shop.charges() == [40]
