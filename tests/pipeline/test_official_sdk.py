"""The official SDK's client and server, with the gateway between them."""

import asyncio
import contextlib
from typing import Annotated
from urllib.parse import urlsplit

import pytest
from mcp import Client, MCPError
from mcp.server import MCPServer
from mcp.server.mcpserver import Context, Elicit, ElicitationResult, Resolve
from mcp.server.mcpserver.exceptions import ToolError
from mcp_types import ElicitResult
from pydantic import BaseModel

from tests.support.asgi import serving

both_eras = pytest.mark.parametrize("mode", ["legacy", "auto"])


class Confirmation(BaseModel):
    sure: bool


def confirm():
    return Elicit("Sure?", Confirmation)


class Shop:
    def __init__(self):
        self.books = []
        self.reached = asyncio.Event()
        self.may_finish = asyncio.Event()

    def app(self):
        server = MCPServer("shop")

        @server.tool()
        async def slow_charge(amount: int) -> int:
            self.reached.set()
            await self.may_finish.wait()
            self.books.append(amount)
            return len(self.books)

        @server.tool()
        async def charge(amount: int) -> int:
            self.books.append(amount)
            if amount < 0:
                raise ToolError("could not print the receipt")
            return len(self.books)

        @server.tool()
        async def careful_charge(answer: Annotated[ElicitationResult[Confirmation], Resolve(confirm)]) -> str:
            self.books.append(answer.action)
            return answer.action

        @server.tool()
        async def charge_then_ask(ctx: Context) -> str:
            self.books.append("asked")
            return (await ctx.elicit("Receipt?", Confirmation)).action

        return server.streamable_http_app()


@pytest.fixture
async def shop():
    shop = Shop()
    async with serving(shop.app()) as shop.url:
        yield shop


def state_of(result):
    return result.meta["onceward/receipt"]["state"]


@both_eras
@pytest.mark.parametrize("effect", ["once", "repeatable"])
async def test_client_times_out_retries_in_a_new_session_and_gets_the_real_result(shop, gateways, mode, effect):
    gateway = await gateways.start(f"slow_charge: {effect}", url=shop.url)
    async with Client(f"{gateway.url}/mcp", mode=mode) as client:
        with pytest.raises(MCPError, match=r"(?i)timed out"):
            await client.call_tool("slow_charge", {"amount": 5}, read_timeout_seconds=1)
        await shop.reached.wait()

    async with Client(f"{gateway.url}/mcp", mode=mode) as client:
        retry = asyncio.create_task(client.call_tool("slow_charge", {"amount": 5}))
        await gateway.until_joined()
        shop.may_finish.set()
        result = await retry

    assert (result.is_error, result.structured_content["result"], shop.books) == (False, 1, [5])
    assert ("onceward_note" in result.structured_content) == (effect != "once")


@both_eras
async def test_server_asks_for_input_in_the_middle_of_a_write(shop, gateways, mode):
    questions = []

    async def accept(context, params):
        questions.append(params.message)
        return ElicitResult(action="accept", content={"sure": True})

    gateway = await gateways.start("careful_charge: once", url=shop.url, top="elicit: false")
    async with Client(f"{gateway.url}/mcp", mode=mode, elicitation_callback=accept) as client:
        results = [await client.call_tool("careful_charge") for _ in range(2)]

    assert [result.structured_content["result"] for result in results] == ["accept"] * 2
    assert (questions, shop.books, len(await gateway.operations())) == (["Sure?"], ["accept"], 1)


@both_eras
async def test_commit_and_then_a_question_that_the_client_cannot_answer_is_one_effect(shop, gateways, mode):
    gateway = await gateways.start(url=shop.url)
    async with Client(f"{gateway.url}/mcp", mode=mode) as client:
        for _ in range(2):
            with contextlib.suppress(MCPError):
                await client.call_tool("charge_then_ask")

    assert (shop.books, [operation["state"] for operation in await gateway.operations()]) == (["asked"], ["errored"])


@both_eras
async def test_only_the_sdks_own_refusals_count_as_not_applied(shop, gateways, mode):
    gateway = await gateways.start(url=shop.url)
    calls = [("missing", {}), ("charge", {"amount": "many"}), ("charge", {"amount": -1})]
    async with Client(f"{gateway.url}/mcp", mode=mode) as client:
        states = [state_of(await client.call_tool(*call)) for call in calls]

    assert states == ["not_applied", "not_applied", "errored"]


async def test_restarted_upstream_that_forgot_the_session_takes_the_write_once(gateways):
    shop = Shop()
    async with contextlib.AsyncExitStack() as first_life:
        url = await first_life.enter_async_context(serving(shop.app()))
        gateway = await gateways.start(url=url)
        hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "t", "version": "1"}}
        session = (await gateway.ask("initialize", hello)).response.headers["mcp-session-id"]

    async with serving(shop.app(), urlsplit(url).port):
        stale = await gateway.call("charge", {"amount": 5}, session=session)
        async with Client(f"{gateway.url}/mcp", mode="legacy") as client:
            results = [await client.call_tool("charge", {"amount": 5}) for _ in range(2)]

    assert (stale.status, [state_of(result) for result in results], shop.books) == (404, ["succeeded"] * 2, [5])


async def test_modern_client_falls_back_when_the_upstream_is_legacy(gateways, upstream):
    async def no_session(seen):
        return seen.rpc_error(-32600, "Bad Request: Missing session ID", 400, id="server-error")

    async def hello(seen):
        return seen.result(
            {"protocolVersion": "2025-06-18", "capabilities": {}, "serverInfo": {"name": "s", "version": "1"}}
        )

    async def no_tools(seen):
        return seen.result({"tools": []})

    upstream.always("server/discover", no_session)
    upstream.always("initialize", hello)
    upstream.always("tools/list", no_tools)
    gateway = await gateways.start()

    async with Client(f"{gateway.url}/mcp") as client:
        result = await client.call_tool("pay")

    assert (state_of(result), upstream.requests("pay")[0].headers["mcp-protocol-version"]) == (
        "succeeded",
        "2025-06-18",
    )
