"""An error frees a write only where the server's own state shows that no handler ran."""

import asyncio

import pytest
from aiohttp import web
from mcp.server import MCPServer
from mcp.server.auth.middleware.bearer_auth import RequireAuthMiddleware
from mcp.server.mcpserver import Context
from mcp.server.request_state import RequestStateSecurity
from mcp.shared.exceptions import UrlElicitationRequiredError
from mcp_types import ElicitRequestURLParams, InputRequiredResult
from starlette.applications import Starlette
from starlette.routing import Route

from tests.support.asgi import serving

HELLO = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
SCHEMA = {
    "type": "object",
    "properties": {"amount": {"type": "integer"}, "memo": {"type": "string"}},
    "required": ["amount"],
    "additionalProperties": False,
}


def listing(schema):
    async def behaviour(seen):
        return seen.result({"tools": [{"name": "pay", "inputSchema": schema}]})

    return behaviour


def failing(text, *, commits):
    async def behaviour(seen):
        if commits:
            seen.commit()
        return seen.tool_error(text)

    return behaviour


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({"amount": 5}, "Input validation error: memo too long"),
        ({"amount": "5", "more": 1, "memo": None}, "Input validation error: amount too large"),
        ({"amount": "5"}, "Error executing tool pay: 1 validation error for payArguments\nmemo\n  too long"),
        ({"amount": 5}, "Unknown tool: pay"),
    ],
)
async def test_handler_that_commits_and_then_talks_like_an_sdk_is_not_run_again(gateways, upstream, arguments, text):
    agent = await gateways.start()
    upstream.always("tools/list", listing(SCHEMA))
    upstream.always("pay", failing(text, commits=True))

    states = [(await agent.call("pay", arguments, key="k")).state for _ in range(3)]

    assert (states, upstream.count("pay")) == (["errored"] * 3, 1)


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({"amount": "forty"}, "1 validation error for call[pay]\namount\n  Input should be a valid integer"),
        ({"amount": "5"}, 'validating "arguments": validating /properties/amount: type: 5 has type "string"'),
        ({}, "An error occurred invoking 'pay'."),
    ],
)
async def test_arguments_that_break_the_schema_can_be_corrected_under_their_step(gateways, upstream, arguments, text):
    agent = await gateways.start()
    upstream.always("tools/list", listing(SCHEMA))
    upstream.next("pay", failing(text, commits=False))

    refused = await agent.call("pay", arguments, run="r", step="s")
    corrected = await agent.call("pay", {"amount": 5}, run="r", step="s")

    assert (refused.state, refused.text, corrected.state) == ("not_applied", text, "succeeded")


async def test_validation_error_is_no_proof_while_the_tools_cannot_be_listed(gateways, upstream):
    async def down(seen):
        return seen.drop()

    agent = await gateways.start()
    upstream.always("tools/list", down)
    upstream.next("pay", failing("Input validation error: no amount", commits=True))

    assert (await agent.call("pay")).state == "errored"


async def test_reference_in_a_schema_is_not_fetched(gateways, upstream):
    agent = await gateways.start()
    upstream.always("tools/list", listing({"$ref": upstream.url}))
    upstream.next("pay", failing("Input validation error: no amount", commits=True))

    assert ((await agent.call("pay")).state, upstream.requests("GET")) == ("errored", [])


@pytest.mark.external
async def test_pattern_that_never_ends_is_given_up_while_other_calls_go_on(gateways, upstream):
    agent = await gateways.start()
    upstream.always("tools/list", listing({"properties": {"memo": {"pattern": "^(a+)+$"}}}))
    upstream.next("pay", failing("Input validation error: bad memo", commits=True))

    stuck = asyncio.create_task(agent.call("pay", {"memo": "a" * 80 + "!"}))

    assert ((await agent.call("book")).state, (await stuck).state) == ("succeeded", "errored")


@pytest.mark.parametrize(("page", "state", "verdict"), [("", "not_applied", "executed"), ("<html>", "unknown", None)])
async def test_bare_404_renews_a_session_that_is_seen_to_be_gone(gateways, upstream, page, state, verdict):
    async def only_in_the_new_session(seen):
        if seen.headers["mcp-session-id"] == "old":
            return web.Response(status=404, text=page)
        return seen.result(seen.commit())

    agent = await gateways.start()
    for name in ("pay", "ping"):
        upstream.always(name, only_in_the_new_session)

    lost = await agent.call("pay", key="k", session="old")
    (operation,) = await agent.operations()
    again = await agent.call("pay", key="k", session="new")

    assert (lost.status, operation["state"], again.verdict) == (404, state, verdict or "outcome_unknown")


@pytest.mark.parametrize("down", [(), ("ping", "initialize")], ids=["session-lives", "server-is-down"])
async def test_bare_404_after_a_commit_is_not_passed_to_a_client_that_would_send_again(gateways, upstream, down):
    async def not_found(seen):
        if seen.tool:
            seen.commit()
        return web.Response(status=404)

    agent = await gateways.start()
    for name in ("pay", *down):
        upstream.always(name, not_found)

    answers = [await agent.call("pay", key="k", session="s") for _ in range(3)]

    assert ([(it.status, it.verdict) for it in answers], upstream.count("pay")) == ([(200, "outcome_unknown")] * 3, 1)


async def test_write_that_the_sdks_token_check_refuses_is_sent_again(gateways):
    async with serving(Starlette(routes=[Route("/mcp", RequireAuthMiddleware(None, []))])) as url:
        agent = await gateways.start(url=url)

        assert [(await agent.call("pay", key="k")).state for _ in range(2)] == ["not_applied"] * 2


async def open_session(agent):
    session = (await agent.ask("initialize", HELLO)).response.headers["mcp-session-id"]
    await agent.post({"jsonrpc": "2.0", "method": "notifications/initialized"}, {"mcp-session-id": session})
    return session


async def test_call_is_sent_again_once_the_user_has_authorised(gateways):
    shop, authorised, charges = MCPServer("shop"), [], []

    @shop.tool()
    async def pay() -> str:
        if not authorised:
            page = ElicitRequestURLParams(message="Sign in", url="https://shop.example/", elicitation_id="e")
            raise UrlElicitationRequiredError([page])
        charges.append(1)
        return "paid"

    async with serving(shop.streamable_http_app()) as url:
        agent = await gateways.start(url=url)
        session = await open_session(agent)
        asked = await agent.call("pay", key="k", session=session)
        authorised.append(True)
        answers = [await agent.call("pay", key="k", session=session) for _ in range(2)]

    assert (asked.error["code"], [it.verdict for it in answers], charges) == (-32042, ["executed", "replayed"], [1])


async def test_call_starts_again_when_the_server_no_longer_takes_its_request_state(gateways):
    charges = []

    def shop():
        # Each server seals its states with a key of its own, so a restart makes them expire.
        server = MCPServer("shop", request_state_security=RequestStateSecurity.ephemeral())

        @server.tool()
        async def pay(context: Context) -> str | InputRequiredResult:
            if context.request_state is None:
                return InputRequiredResult(request_state="asked")
            charges.append(1)
            return "paid"

        return server.streamable_http_app()

    async def pay(agent, question=None):
        params = {"requestState": question.result["requestState"]} if question else {}
        return await agent.call("pay", key="k", modern=True, params=params)

    async with serving(shop()) as url:
        question = await pay(await gateways.start(url=url))
    async with serving(shop(), int(url.split(":")[2].removesuffix("/mcp"))):
        agent = await gateways.start(url=url)
        expired = await pay(agent, question)
        paid = await pay(agent, await pay(agent))

    assert (expired.error["message"], paid.text, charges) == ("Invalid or expired requestState", "paid", [1])


async def test_call_in_a_session_that_the_server_has_not_initialized_is_sent_again(gateways, upstream):
    async def too_early(seen):
        return seen.rpc_error(-32602, "Received request before initialization was complete")

    agent = await gateways.start()
    for name in ("pay", "tools/list"):
        upstream.next(name, too_early)

    await agent.call("pay", key="k", session="stale")

    assert ((await agent.call("pay", key="k", session="new")).verdict, upstream.count("pay")) == ("executed", 1)


@pytest.mark.parametrize(
    "page",
    [
        {"status": 403, "text": "<html>Blocked</html>", "headers": {"www-authenticate": "Bearer"}},
        {"status": 404, "text": '{"jsonrpc":"2.0","id":null,"error":{"code":-32600,"message":"upstream timed out"}}'},
    ],
)
async def test_proxys_page_that_borrows_a_servers_marks_proves_nothing(gateways, upstream, page):
    async def commit_behind_the_page(seen):
        seen.commit()
        return web.Response(**page)

    agent = await gateways.start()
    upstream.always("pay", commit_behind_the_page)
    assert [(await agent.call("pay", key="k")).verdict for _ in range(2)] == ["outcome_unknown"] * 2
    assert upstream.count("pay") == 1
