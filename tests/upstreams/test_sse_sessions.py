"""A server with only the HTTP+SSE transport of 2024."""

import asyncio

import pytest
from aiohttp import web
from mcp import Client
from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp_types import ElicitResult
from pydantic import BaseModel

from gateway.upstreams.http import sse_sessions
from tests.support.asgi import serving
from tests.support.client import until
from tests.support.upstream import event
from tests.upstreams.test_routes import HELLO


class Sure(BaseModel):
    sure: bool


async def test_official_client_writes_once_and_is_asked_and_told_by_an_official_server(gateways):
    server, books, told = MCPServer("old", log_level="WARNING"), [], []

    @server.tool()
    async def charge(ctx: Context) -> str:
        await ctx.report_progress(1, 2)
        books.append((await ctx.elicit("Sure?", Sure)).action)
        return "charged"

    async def accept(context, params):
        return ElicitResult(action="accept", content={"sure": True})

    async def progress(done, total, message):
        told.append(done)

    async with serving(server.sse_app()) as url:
        agent = await gateways.start("charge: once", url=url.replace("/mcp", "/sse"), top="elicit: false")
        async with Client(f"{agent.url}/mcp", elicitation_callback=accept) as client:
            results = [await client.call_tool("charge", progress_callback=progress) for _ in range(2)]
        await agent.stop()

    assert [it.meta["onceward/receipt"]["decision"] for it in results] == ["executed", "replayed"]
    assert (books, told) == (["accept"], [1])


@pytest.fixture
def streams(upstream):
    """Scripts the upstream as such a server, which takes a tools/call and leaves its answer to the test."""
    streams = []

    async def initialize(seen):
        if seen.request.path == "/mcp":
            return web.Response(status=405)
        await streams[-1].write(event(seen.message({})))
        return web.Response(status=202)

    async def listen(seen):
        streams.append(stream := await seen.stream())
        await stream.write(f": hello\n\nevent: endpoint\ndata: {upstream.endpoint}\n\n".encode())
        await until(lambda: seen.request.transport is None)
        return stream

    async def take(seen):
        seen.commit()
        return web.Response(status=202)

    upstream.endpoint = "/messages?session=1"
    for name, behaviour in {"initialize": initialize, "GET": listen, "charge": take, "ship": take}.items():
        upstream.always(name, behaviour)
    return streams


async def begin(agent):
    return (await agent.ask("initialize", HELLO)).response.headers["mcp-session-id"]


async def test_write_whose_stream_breaks_is_unknown_and_its_session_is_gone_everywhere(gateways, upstream, streams):
    agent, other = [await gateways.start(upstream="default: once") for _ in range(2)]
    session = await begin(agent)
    charging = asyncio.create_task(agent.call("charge", session=session, run="r"))
    await until(lambda: upstream.effects)
    upstream.requests("GET")[0].drop()

    assert (await charging).verdict == "outcome_unknown"
    assert [(await it.call("ship", session=session)).status for it in (agent, other)] == [404, 404]
    assert (await agent.call("charge", session=await begin(agent), run="r")).verdict == "outcome_unknown"
    assert (upstream.effects, len(await agent.operations(state="unknown"))) == ([("charge", {})], 1)


async def test_write_cannot_be_given_the_answer_of_another_request_with_its_id(gateways, upstream, streams):
    agent = await gateways.start()
    session = await begin(agent)
    charging = asyncio.create_task(agent.call("charge", session=session, request_id=7))
    await until(lambda: upstream.effects)

    assert (await agent.call("ship", session=session, request_id="7")).verdict == "upstream_unavailable"
    await streams[0].write(event({"jsonrpc": "2.0", "id": 7, "result": {"content": []}}))
    assert ((await charging).verdict, upstream.count("ship")) == ("executed", 0)


async def test_messages_are_not_posted_to_another_origin(gateways, upstream, streams):
    upstream.endpoint = upstream.url.replace("127.0.0.1", "localhost") + "/messages"
    refused = await (await gateways.start()).ask("initialize", HELLO)
    assert ("another origin" in refused.error["message"], len(upstream.requests("initialize"))) == (True, 1)


async def test_stream_is_closed_when_its_client_has_long_gone(gateways, upstream, streams, monkeypatch):
    monkeypatch.setattr(sse_sessions, "IDLE_SECONDS", 0.05)
    await begin(await gateways.start())
    await until(lambda: upstream.requests("GET")[0].request.transport is None)
