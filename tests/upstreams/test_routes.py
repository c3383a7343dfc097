"""Servers that redirect, set cookies or want a User-Agent."""

import contextlib
import json

import pytest
from aiohttp import web
from yarl import URL

from gateway.upstreams.http.requests import within_origin
from tests.support.gateways import TWO_AGENTS
from tests.support.upstream import ScriptedUpstream

HELLO = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "a", "version": "1"}}


class Front:
    """Answers every request with a result, unless `intercept` gives a response."""

    def __init__(self):
        self.seen, self.intercept = [], lambda request, message: None

    def calls(self):
        return [request for request, message in self.seen if message.get("method") == "tools/call"]

    async def handle(self, request):
        message = json.loads(await request.read() or "{}")
        self.seen.append((request, message))
        instead = self.intercept(request, message)
        return answer(message) if instead is None else instead


def answer(message, **headers):
    return web.json_response({"jsonrpc": "2.0", "id": message.get("id"), "result": {"content": []}}, headers=headers)


def moving(location, status=307):
    return lambda request, _: (
        web.Response(status=status, headers={"location": location}) if request.path == "/mcp" else None
    )


@pytest.fixture
async def front():
    front = Front()
    runner = web.ServerRunner(web.Server(front.handle, access_log=None), shutdown_timeout=0.01)
    await runner.setup()
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        front.url = f"http://127.0.0.1:{runner.addresses[0][1]}/mcp"
        yield front


@pytest.mark.parametrize(("status", "modern"), [(307, False), (308, True)])
async def test_write_goes_only_to_the_address_that_a_harmless_request_has_found(gateways, front, status, modern):
    front.intercept = moving("/mcp/", status)
    agent = await gateways.start("charge: {forward_key: {header: X-Dedup}}", url=front.url)

    answers = [await agent.call("charge", {"n": n}, modern=modern, headers={"x-tenant": "a"}) for n in (1, 2)]

    assert [it.verdict for it in answers] == ["executed"] * 2
    ahead = "server/discover" if modern else "ping"
    assert [(it.path, message["method"], "x-dedup" in it.headers) for it, message in front.seen] == [
        ("/mcp", ahead, False),
        ("/mcp/", ahead, False),
        *[("/mcp/", "tools/call", True)] * 2,
    ]
    assert {it.headers["x-tenant"] for it, _ in front.seen} == {"a"}
    assert front.seen[0][0].headers["user-agent"]


async def test_write_that_meets_a_new_redirect_is_not_sent_again(gateways, front):
    agent = await gateways.start(upstream="default: once", url=front.url)
    await agent.ask("ping")
    front.intercept = moving("/mcp/")

    verdicts = [(await agent.call(tool)).verdict for tool in ("charge", "charge", "ship")]

    assert verdicts == ["outcome_unknown", "outcome_unknown", "executed"]
    assert [it.path for it in front.calls()] == ["/mcp", "/mcp/"]


async def test_redirect_that_cannot_be_followed_sends_no_write_and_no_credential(gateways, front):
    agent = await gateways.start("look: read", url=front.url, upstream="headers: {X-Api-Key: hush}")
    async with ScriptedUpstream().serving() as other:
        cases = {"another origin": moving(other.url), "in a loop": moving("/mcp"), "HTTP 302": moving("/login", 302)}
        for cause, front.intercept in cases.items():
            for refused in (await agent.call("charge"), await agent.call("look")):
                assert (refused.verdict, cause in refused.text) == ("upstream_unavailable", True)
    assert other.seen == []
    assert "charge" not in str(front.seen)


async def test_redirect_of_a_get_does_not_move_the_messages(gateways, front):
    agent = await gateways.start(url=front.url)
    front.intercept = lambda request, message: moving("/docs", 302)(request, message) if not message else None
    await agent.http.get("/mcp")
    await agent.call("charge")
    assert [it.path for it in front.calls()] == ["/mcp"]


@pytest.mark.parametrize(
    ("url", "location", "target"),
    [
        ("https://a.example/mcp", "mcp/?k=a%2Fb", "https://a.example/mcp/?k=a%2Fb"),
        ("https://a.example/mcp", "HTTPS://A.example:443/v2", "https://a.example/v2"),
        ("https://a.example/mcp", "http://a.example/mcp/", "https://a.example/mcp/"),
        ("https://a.example:8443/mcp", "http://a.example:8443/mcp/", "https://a.example:8443/mcp/"),
        ("http://a.example/mcp", "https://a.example/mcp", "https://a.example/mcp"),
        ("http://a.example:81/mcp", "https://a.example/mcp", None),
        ("https://a.example/mcp", "https://a.example:444/mcp", None),
        ("https://a.example/mcp", "//b.example/mcp", None),
        ("https://a.example/mcp", "https://a.example@b.example/", None),
        ("https://a.example/mcp", "https://user@a.example/", None),
        ("https://a.example/mcp", "ftp://a.example/", None),
        ("https://a.example/mcp", "https://[", None),
        ("https://a.example/mcp", "/a\r\nx: y", None),
    ],
)
def test_location_is_followed_only_within_the_origin(url, location, target):
    assert within_origin(URL(url), location) == (target and URL(target, encoded=True))


async def test_each_session_keeps_its_own_cookie_on_every_replica(gateways, front):
    names = iter("ab")

    def balance(request, message):
        if message.get("method") == "initialize":
            assert "cookie" not in request.headers
            name = next(names)
            return answer(message, **{"mcp-session-id": name, "set-cookie": f"lb=node-{name}/x+y=; Path=/; HttpOnly"})
        return answer(message, **{"mcp-session-id": request.headers["mcp-session-id"]})

    front.intercept = balance
    replicas = [await gateways.start(url=front.url) for _ in range(2)]
    begun = [(await replicas[0].ask("initialize", HELLO)).response.headers for _ in range(2)]
    sessions = [headers["mcp-session-id"] for headers in begun]

    for number, (replica, session) in enumerate((replica, it) for replica in replicas for it in sessions):
        called = await replica.call("charge", {"n": number}, session=session, headers={"cookie": "lb=forged"})
        assert called.response.headers["mcp-session-id"] == session

    sent = [(it.headers["mcp-session-id"], it.headers["cookie"]) for it in front.calls()]
    assert sent == [("a", "lb=node-a/x+y="), ("b", "lb=node-b/x+y=")] * 2
    assert "node" not in str(begun)


async def test_cookies_outside_a_session_stay_with_their_principal_and_account(gateways, front):
    front.intercept = lambda _, message: answer(message, **{"set-cookie": f"last={len(front.seen)}"})
    agent = await gateways.start("look: read", url=front.url, top=TWO_AGENTS)
    callers = [("ann-token", "a"), ("bob-token", "a"), ("ann-token", "b")]

    for token, tenant in callers * 2:
        await agent.call("look", modern=True, token=token, headers={"x-tenant": tenant})

    assert [it.headers.get("cookie") for it in front.calls()] == [None] * 3 + ["last=1", "last=2", "last=3"]
