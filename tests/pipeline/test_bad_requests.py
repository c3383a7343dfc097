"""Requests that could be read in two ways, or that come from the wrong place, reach no upstream."""

import pytest

from tests.support.client import HEADERS, request
from tests.support.gateways import TWO_AGENTS

CALL = b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"look"}}'
MODERN, ROUTING = request("tools/call", {"name": "pay"}, modern=True)

REFUSED = [
    (b'{"jsonrpc":', {}, 400, -32700, "not valid JSON"),
    (b"", {}, 400, -32700, "not valid JSON"),
    (CALL.replace(b"look", b"\xff"), {}, 400, -32700, "not UTF-8"),
    (CALL.replace(b"look", b"\\ud800"), {}, 400, -32700, "lone surrogate"),
    (CALL.replace(b"1", b"NaN"), {}, 400, -32700, "NaN"),
    (CALL.replace(b'"look"', b'"look","n\\u0061me":"pay"'), {}, 400, -32700, '"name" appears twice'),
    (CALL.replace(b'"look"', b'"look","arguments":{"a":' + b"[" * 300 + b"]" * 300 + b"}"), {}, 400, -32700, "nested"),
    (b"[" * 100_000, {}, 400, -32700, "nested"),
    (b"[" + CALL + b"]", {}, 400, -32600, "batches"),
    (b"7", {}, 400, -32600, "object"),
    (CALL.replace(b'"id":1,', b""), {}, 400, -32600, 'needs an "id"'),
    (CALL.replace(b"1", b"null"), {}, 400, -32600, 'needs an "id"'),
    (CALL.replace(b"1", b"[1]"), {}, 400, -32600, '"id" must be'),
    (CALL.replace(b'"look"', b'["look"]'), {}, 400, -32600, "params.name"),
    (CALL.replace(b'"look"', b'"look","arguments":"{}"'), {}, 400, -32600, "params.arguments"),
    (CALL.replace(b'"look"', b'"look","Name":"pay"'), {}, 400, -32600, "letter case"),
    (CALL.replace(b'"id"', '"paramſ":{"name":"pay"},"id"'.encode()), {}, 400, -32600, "letter case"),  # noqa: RUF001
    (CALL.replace(b"tools/call", b"Tools/Call"), {}, 400, -32600, "spelled exactly"),
    (CALL, {"mcp-name": "pay"}, 400, -32020, "mcp-name"),
    (CALL, {"mcp-method": "tools/list"}, 400, -32020, "mcp-method"),
    (MODERN, ROUTING | {"mcp-name": "=?base64?bG9vaw==?="}, 400, -32020, "mcp-name"),
    (MODERN, ROUTING | {"mcp-protocol-version": "2025-11-25"}, 400, -32020, "mcp-protocol-version"),
    (MODERN, {"mcp-protocol-version": "2026-07-28"}, 400, -32020, "mcp-method"),
    (CALL, {"content-type": "text/plain"}, 415, -32600, "Content-Type"),
    (CALL, {"content-encoding": "gzip"}, 415, -32600, "compressed"),
    (CALL, {"origin": "https://evil.example"}, 403, -31002, "Origin"),
    (CALL, {"origin": "http://localhost.evil.example"}, 403, -31002, "Origin"),
    (CALL, {"origin": "null"}, 403, -31002, "Origin"),
    (CALL, {"host": "evil.example"}, 403, -31002, "Host"),
    (b" " * (16 * 1024 * 1024) + CALL, {}, 413, -32600, "larger than"),
]


async def test_each_bad_request_gets_a_clear_refusal_and_reaches_no_upstream(gateways, upstream):
    agent = await gateways.start("look: read")

    for body, headers, status, code, cause in REFUSED:
        answer = await agent.post(body, headers)
        assert (cause, answer.status, answer.error["code"]) == (cause, status, code)
        assert cause in answer.error["message"]

    assert upstream.seen == []
    assert (await agent.post(CALL)).text == "done 1"


async def test_repeated_routing_header_is_refused(gateways, upstream):
    agent = await gateways.start()
    headers = [*HEADERS.items(), ("mcp-name", "look"), ("mcp-name", "pay")]
    assert ((await agent.http.post("/mcp", content=CALL, headers=headers)).status_code, upstream.seen) == (400, [])


@pytest.mark.parametrize(
    ("method", "path", "status"), [("POST", "/mcp/bank", 404), ("POST", "/mcp/shop/x", 404), ("PUT", "/mcp", 405)]
)
async def test_unknown_upstream_or_http_method_is_refused(gateways, upstream, method, path, status):
    agent = await gateways.start()
    response = await agent.http.request(method, path, content=CALL, headers=HEADERS)
    assert (response.status_code, "error" in response.json(), upstream.seen) == (status, True, [])


@pytest.mark.parametrize("method", ["GET", "DELETE"])
async def test_call_cannot_ride_in_the_body_of_another_http_method(gateways, upstream, method):
    agent = await gateways.start()
    await agent.http.request(method, "/mcp", content=CALL, headers=HEADERS | {"x-http-method-override": "POST"})
    assert [(seen.raw, "x-http-method-override" in seen.headers) for seen in upstream.seen] == [(b"", False)]


async def test_local_and_listed_origins_are_let_in(gateways):
    agent = await gateways.start(
        "look: read", top="allowed_origins: [https://app.example]\nallowed_hosts: [gw.example]"
    )
    for headers in ({"origin": "http://localhost:6274"}, {"origin": "https://app.example"}, {"host": "gw.example:443"}):
        assert (await agent.post(CALL, headers)).status == 200


async def test_with_agents_defined_only_an_agents_token_calls_tools(gateways, upstream):
    agent = await gateways.start(top=TWO_AGENTS)
    statuses = [(await agent.call("pay", token=token)).status for token in (None, "wrong", "operator-token-for-tests")]
    assert (statuses, upstream.seen) == ([401, 401, 403], [])
