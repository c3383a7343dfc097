"""Messages that are too large to handle in one go, and callers that stop halfway through one."""

import asyncio
import json
import socket
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from aiohttp import web

from gateway.fronts import connections
from tests.support import stdio
from tests.support.client import HEADERS, request, until
from tests.support.upstream import Gate, event

MIB = 1024 * 1024
MANY = list(range(20_000))
WIDE = {f"field {number}": number for number in range(30_000)}
CHILD = Path(__file__).parents[1] / "upstreams" / "children" / "plain.py"


def with_arguments(text, **meta):
    body, _ = request(
        "tools/call", {"name": "put", "_meta": {f"onceward/{k}": v for k, v in meta.items()}, "arguments": 0}
    )
    return json.dumps(body).replace('"arguments": 0', f'"arguments": {text}').encode()


def answering(result, *, streamed=False):
    async def answer(seen):
        seen.commit()
        if streamed:
            return web.Response(body=event(seen.message(result)), content_type="text/event-stream")
        return seen.result(result)

    return answer


def head(size):
    lines = ["POST /mcp HTTP/1.1", "host: 127.0.0.1", f"content-length: {size}", *map(": ".join, HEADERS.items())]
    return "\r\n".join([*lines, "", ""]).encode()


async def connect(gateway, data):
    """A caller that reads nothing until the test does."""
    loop, wire = asyncio.get_running_loop(), socket.socket()
    wire.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    wire.setblocking(False)
    await loop.sock_connect(wire, ("127.0.0.1", urlsplit(gateway.url).port))
    await loop.sock_sendall(wire, data)
    return wire


async def read_until_closed(wire):
    size = 0
    with wire:
        try:
            while data := await asyncio.get_running_loop().sock_recv(wire, MIB):
                size += len(data)
        except ConnectionResetError:
            pass
    return size


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(connections, "CHECK_SECONDS", 0.05)
    monkeypatch.setattr(connections, "STALL_SECONDS", 0.2)


def cut_off(caplog):
    return sum(record.getMessage() == "caller_too_slow" for record in caplog.records)


async def test_others_are_served_while_a_large_request_is_being_read(gateways, upstream, monkeypatch):
    # A batch to a slice, so that the number of rounds does not depend on the machine's speed.
    monkeypatch.setattr("gateway.slices._SLICE_SECONDS", 0)
    monkeypatch.setattr("gateway.protocol.scanning.BATCH_BYTES", 1024)
    gateway = await gateways.start("put: once\nlook: read")
    body = with_arguments('{"v": [' + "1.5," * 80_000 + "1]}")
    with await connect(gateway, head(len(body)) + body):
        # The request is all in the gateway's hands, and each call takes many rounds of its event loop.
        for _ in range(8):
            await gateway.call("look")
        assert await gateway.operations() == []
        await gateway.until_state("succeeded")
    assert upstream.count("put") == 1


@pytest.mark.external
async def test_the_largest_request_costs_no_other_write_its_lease(gateways, upstream):
    gateway = await gateways.spawn("put: once\ncharge: once")
    gate = upstream.always("charge", Gate())
    others = [asyncio.create_task(gateway.call("charge", {"n": n}, key=str(n))) for n in range(10)]
    await until(lambda: len(upstream.requests("charge")) == 10)
    # A second replica takes over the writes of any whose lease runs out.
    await gateways.spawn("put: once\ncharge: once")
    gateway.http.timeout = None
    assert (await gateway.post(with_arguments('{"v": [' + "1.5," * (15 * MIB // 4) + "1]}"))).verdict == "executed"
    assert await gateway.operations(state="unknown") == []
    gate.open()
    assert {answer.state for answer in await asyncio.gather(*others)} == {"succeeded"}


async def test_a_large_write_is_one_operation_however_it_is_spelled(gateways, upstream):
    gateway = await gateways.start("put: {effect: once, ignore: [trace, inner.trace]}")
    first = {"trace": 1, **WIDE, "inner": {"trace": 1, "v": MANY}}
    again = {"inner": {"v": [float(number) for number in MANY]}, **dict(reversed(WIDE.items())), "trace": 2}
    verdicts = [(await gateway.call("put", it, key="k")).verdict for it in (first, again, first | {"field 7": 0})]
    assert verdicts == ["executed", "replayed", "key_conflict"]
    assert [list(arguments.items()) for _, arguments in upstream.effects] == [list(first.items())]


async def test_a_conflict_names_the_large_field_that_differs(gateways):
    gateway = await gateways.start("put: once")
    await gateway.call("put", {"same": MANY, "other": MANY}, key="k")
    assert "differ in: other." in (await gateway.call("put", {"same": MANY, "other": MANY[::-1]}, key="k")).text


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"field 29999"', '"field 0"', '"field 0" appears twice'),
        ('"field 29999"', '"\\ud800"', "lone surrogate"),
        (": 29999", ": " + "[" * 300 + "]" * 300, "limits.nesting"),
        ('"name"', '"Name": "other", "name"', "letter case"),
    ],
    ids=["duplicate", "surrogate", "nesting", "lookalike"],
)
async def test_a_large_request_is_held_to_the_same_rules(gateways, upstream, old, new, cause):
    gateway = await gateways.start()
    answer = await gateway.post(with_arguments(json.dumps(WIDE)).replace(old.encode(), new.encode()))
    assert (answer.status, upstream.effects) == (400, [])
    assert cause in answer.error["message"]


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_large_result_is_stored_and_replayed_whole_without_its_forgeries(gateways, upstream, streamed):
    keys = {"ONCEWARD_LEDGER_KEY": "k" * 43}
    gateway = await gateways.start("put: once", environment=keys)
    content, structure = [{"type": "text", "text": "é\n" * (MIB // 2)}], {"rows": MANY, **WIDE}
    forged = {"content": content, "structuredContent": structure | {"onceward_note": "x"}, "_meta": {"onceward/x": 1}}
    upstream.always("put", answering(forged, streamed=streamed))
    first = await gateway.call("put", key="k")
    await gateway.stop()
    restarted = await gateways.start("put: once", environment=keys)
    for answer in (first, await restarted.call("put", key="k")):
        assert (answer.result["content"][:1], answer.result["structuredContent"]) == (content, structure)
        assert list(answer.result["_meta"]) == ["onceward/receipt"]
    assert (await restarted.operation(first.operation))["result"]["structuredContent"] == structure
    assert upstream.count("put") == 1


async def test_a_long_error_message_is_replayed_whole(gateways, upstream):
    gateway, message = await gateways.start("put: once"), "é\n" * MIB

    async def refuse(seen):
        return seen.rpc_error(1, message)

    upstream.always("put", refuse)
    for _ in range(2):
        assert (await gateway.call("put", key="k")).error["message"].startswith(message)
    assert len(upstream.requests("put")) == 1


async def test_the_gateways_own_keys_are_removed_from_a_large_meta(gateways, upstream):
    gateway = await gateways.start("put: once")
    meta = {f"onceward/{name}": 1 for name in WIDE} | {"vendor/rows": MANY, "onceward/rows": MANY, "vendor/n": 1}
    assert (await gateway.call("put", key="k", meta=meta)).verdict == "executed"
    assert upstream.requests("put")[0].meta.keys() == {"vendor/rows", "vendor/n", "traceparent"}


async def test_large_messages_pass_to_and_from_a_stdio_server(gateways):
    upstreams = {"local": {"command": [sys.executable, CHILD, "answer"], "cwd": str(gateways.folder)}}
    gateway = await gateways.start(file=stdio.write_config(gateways, upstreams))
    for verdict in ("executed", "replayed"):
        answer = await gateway.call("large", {"size": 5 * MIB, "v": MANY}, key="k", modern=True)
        assert (answer.verdict, answer.texts[0]) == (verdict, "x" * 5 * MIB)


async def test_a_large_listing_follows_the_policy(gateways, upstream):
    gateway = await gateways.start("tool_0: deny\nbig: read")
    schema = {"type": "object", "properties": {name: {} for name in WIDE}, "additionalProperties": False}
    tools = [*({"name": f"tool_{number}"} for number in range(3000)), {"name": "big", "outputSchema": schema}]
    upstream.always("tools/list", answering({"tools": tools}))
    *listed, own = (await gateway.ask("tools/list")).result["tools"]
    assert own["name"] == "onceward_repeat"
    assert [tool["name"] for tool in listed] == [tool["name"] for tool in tools[1:]]
    assert listed[-1]["annotations"]["readOnlyHint"] and "onceward_note" in listed[-1]["outputSchema"]["properties"]


async def test_a_total_is_not_evaded_by_a_lookalike_in_a_large_request(gateways, upstream):
    gateway = await gateways.start("put: {effect: once, sums: [{of: args.amount, max: 10}]}")
    assert "letter case" in (await gateway.call("put", {"amount": 1, **WIDE, "Amount": 1000})).text
    assert upstream.effects == []


@pytest.mark.external
async def test_a_large_export_of_spans_is_taken_or_refused_with_its_cause(gateways):
    gateway = await gateways.spawn()
    export = {"resourceSpans": [{}] * 400_000}
    assert (await gateway.api("POST", "/v1/traces", export)).status_code == 200
    refused = await gateway.api("POST", "/v1/traces", {"resourceSpans": [*export["resourceSpans"], 7]})
    assert (refused.status_code, "not an OTLP trace export" in refused.text) == (400, True)


async def test_a_secret_in_a_large_result_is_not_shown(gateways, upstream):
    gateway = await gateways.start("put: {effect: once, sensitive: [card]}")
    result = {
        "content": [{"type": "text", "text": "paid by 4242"}],
        "structuredContent": {"v": [*MANY, {"card": "4242"}]},
    }
    upstream.always("put", answering(result))
    shown = await gateway.operation((await gateway.call("put")).operation)
    assert "4242" not in json.dumps(shown["result"])


@pytest.mark.parametrize("streamed", [False, True])
async def test_an_answer_that_was_never_read_is_cut_off_and_not_heard(gateways, upstream, impatient, caplog, streamed):
    gateway = await gateways.start("put: repeatable")
    upstream.always("put", answering({"content": [{"type": "text", "text": "x" * MIB}]}, streamed=streamed))
    body = with_arguments("{}")
    wire = await connect(gateway, head(len(body)) + body)
    await until(lambda: cut_off(caplog))
    assert await read_until_closed(wire) < MIB
    # Had the first answer been heard, this would be a new call.
    assert (await gateway.call("put")).verdict == "replayed"
    assert (await gateway.call("put")).verdict == "executed"


async def test_readers_that_are_stuck_hold_a_bounded_amount(gateways, upstream, impatient, monkeypatch, caplog):
    monkeypatch.setattr(connections, "STALL_SECONDS", 3600)
    monkeypatch.setattr(connections, "STALL_SECONDS_WHEN_FULL", 0.1)
    monkeypatch.setattr(connections, "MAX_HELD_BYTES", 2.5 * MIB)
    gateway = await gateways.start("put: read")
    upstream.always("put", answering({"content": [{"type": "text", "text": "x" * MIB}]}))
    body = with_arguments("{}")
    wires = [await connect(gateway, head(len(body)) + body) for _ in range(6)]
    await until(lambda: cut_off(caplog) == 4)
    assert len((await gateway.call("put")).texts[0]) == MIB
    for wire in wires:
        wire.close()


@pytest.mark.parametrize("sent", [head(100)[:20], head(100) + b'{"jsonrpc"'], ids=["head", "body"])
async def test_a_request_that_is_never_finished_is_cut_off(gateways, impatient, sent):
    assert await read_until_closed(await connect(await gateways.start(), sent)) == 0


@pytest.mark.parametrize(
    "condition",
    [
        "args.v.all(i, i >= 0)",
        "args.v.exists(i, i == 19999) && !args.v.exists(i, i < 0)",
        "args.v.exists_one(i, i == 15000)",
        "size(args.v.filter(i, i % 2 == 0).map(i, i + 1)) == 10000",
        "args.v.all(i, [')', '('].exists(j, j != string(i)))",
        "args.v.all(i, i >= 0) && (!has(args.w) || args.w.all(i, i > 0))",
        "args.v.exists(i, 1 / i == 0 && i == 19999)",
    ],
)
async def test_a_condition_goes_through_more_than_ten_thousand_items(gateways, condition):
    tools = {"put": {"effect": "once", "allow": condition}, "other": {"effect": "once", "allow": f"!({condition})"}}
    gateway = await gateways.start("\n".join(f"{name}: {json.dumps(rule)}" for name, rule in tools.items()))
    assert (await gateway.call("put", {"v": MANY})).verdict == "executed"
    assert "is false" in (await gateway.call("other", {"v": MANY})).text


async def test_a_condition_states_its_limit_and_counts_only_what_it_reads(gateways):
    gateway = await gateways.start(
        "put: {effect: once, allow: 'args.v.all(i, i == 0)'}\nother: {effect: once, allow: 'has(args.v) && args.n < 2'}"
    )
    arguments = {"v": [0] * 100_001, "n": 1}
    assert "a condition can read at most 100,000 values" in (await gateway.call("put", arguments)).text
    assert (await gateway.call("other", arguments)).verdict == "executed"


async def test_a_condition_states_its_limit_on_steps(gateways):
    gateway = await gateways.start("put: {effect: once, allow: 'args.v.all(i, args.v.exists(j, j == -i))'}")
    assert "it takes too many steps" in (await gateway.call("put", {"v": [1] * 11_000})).text
