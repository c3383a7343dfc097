"""A caller's connection, spoken to in raw bytes."""

import asyncio
import contextlib
import json
import re

import pytest
from aiohttp import web

from gateway.fronts import connections
from tests.support.client import request, until
from tests.support.upstream import Gate, event


@pytest.mark.parametrize("size", [1000, 100_000, 1_000_000])
async def test_hang_up_is_noticed_whatever_the_size_of_the_request(gateways, upstream, size):
    agent, slow, arguments = await gateways.start(), upstream.next("pay", Gate()), {"memo": "a" * size}
    message, _ = request("tools/call", {"name": "pay", "arguments": arguments, "_meta": {"onceward/run": "one"}})
    body = json.dumps(message).encode()
    _, writer = await asyncio.open_connection("127.0.0.1", agent.http.base_url.port)
    writer.write(b"POST /mcp HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n")
    writer.write(b"content-length: %d\r\n\r\n%b" % (len(body), body[:-80_000]))
    await until(lambda: agent.gateway.clients)
    writer.write(body[-80_000:])
    await slow.reached.wait()

    writer.close()
    await until(lambda: not agent.gateway.clients)
    slow.open()
    await agent.until_state("succeeded")

    assert ((await agent.call("pay", arguments, run="two")).verdict, upstream.count("pay")) == ("replayed", 1)


def post(tool):
    body = json.dumps(request("tools/call", {"name": tool})[0]).encode()
    head = b"POST /mcp HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
    return head % len(body) + body


async def test_pipelined_requests_are_answered_in_order_and_an_idle_connection_is_closed(
    gateways, upstream, monkeypatch
):
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0.3)
    agent, slow = await gateways.start(), upstream.next("slow", Gate())
    reader, writer = await asyncio.open_connection("127.0.0.1", agent.http.base_url.port)

    writer.write(post("first") + b"HEAD /mcp HTTP/1.1\r\nhost: localhost\r\n\r\n" + post("slow"))
    await slow.reached.wait()
    await asyncio.sleep(0.4)
    slow.open()
    received = await reader.read()
    writer.close()

    assert b" ".join(re.findall(rb"(?<=HTTP/1.1 )\d+|executed", received)) == b"200 executed 405 200 executed"


async def test_connection_is_not_closed_as_idle_during_its_next_call(gateways, upstream, monkeypatch):
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0.3)
    monkeypatch.setattr(connections, "CHECK_SECONDS", 0.05)
    agent, slow = await gateways.start(), upstream.next("slow", Gate())
    reader, writer = await asyncio.open_connection("127.0.0.1", agent.http.base_url.port)
    writer.write(post("first"))
    await reader.readuntil(b"executed")
    writer.write(post("slow"))
    await slow.reached.wait()

    # A connection that never sends anything is closed meanwhile.
    assert await exchanged(agent) == b""
    slow.open()

    await reader.readuntil(b"executed")
    writer.close()


@pytest.mark.parametrize(
    ("at_once", "later"),
    [(post("second"), b""), (b"", post("second") * 8), (b"", post("second")[:-5])],
    ids=["sent with it", "sent later", "sent in part"],
)
async def test_hang_up_is_noticed_with_pipelined_requests_waiting(gateways, upstream, caplog, at_once, later):
    agent, slow = await gateways.start(), upstream.next("slow", Gate())
    _, writer = await asyncio.open_connection("127.0.0.1", agent.http.base_url.port)
    writer.write(post("slow") + at_once)
    await slow.reached.wait()
    writer.write(later)

    writer.close()
    await until(lambda: not agent.gateway.clients)
    slow.open()
    await agent.until_state("succeeded")

    assert [record.getMessage() for record in caplog.records if record.levelname == "ERROR"] == []
    assert ((await agent.call("slow")).verdict, upstream.effects) == ("replayed", [("slow", {})])


def offering(protocol, message, options=b"Upgrade"):
    return message.replace(b"\r\n", b"\r\nconnection: %b\r\nupgrade: %b\r\n" % (options, protocol), 1)


async def exchanged(agent, *packets):
    """The statuses and decisions that come back until the gateway closes the connection."""
    reader, writer = await asyncio.open_connection("127.0.0.1", agent.http.base_url.port)
    for packet in packets:
        writer.write(packet)
        await asyncio.sleep(0.02)
    received = await asyncio.wait_for(reader.read(), 5)
    writer.close()
    return b" ".join(re.findall(rb"(?<=HTTP/1.1 )\d+|executed", received))


@pytest.mark.parametrize("protocol", [b"h2c", b"websocket"])
@pytest.mark.parametrize("cut", ["nowhere", "in the head", "before the body"])
async def test_offer_of_another_protocol_is_ignored(gateways, upstream, caplog, protocol, cut):
    """Java's HttpClient and `curl --http2` offer h2c with a plain POST."""
    sent = offering(protocol, post("first")) + offering(protocol, post("second"), b"Upgrade, close")
    at = {"nowhere": 0, "in the head": 50, "before the body": sent.index(b"{")}[cut]

    assert await exchanged(await gateways.start(), sent[:at], sent[at:]) == b"200 executed 200 executed"
    assert upstream.effects == [("first", {}), ("second", {})]
    assert "upgrade" not in caplog.text


async def test_body_that_follows_such_an_offer_is_not_taken_for_a_request(gateways, upstream):
    body = post("pay")
    head = b"POST /mcp HTTP/1.1\r\nhost: localhost\r\ncontent-type: text/plain\r\ncontent-length: %d\r\n\r\n"

    answers = await exchanged(await gateways.start(), offering(b"h2c", head % len(body)), body, LAST)

    assert (answers, upstream.effects) == (b"415 405", [])


async def test_request_for_a_tunnel_is_turned_down(gateways):
    tunnel = offering(b"h2c", b"CONNECT /mcp HTTP/1.1\r\nhost: localhost\r\n\r\n", b"Upgrade, close")

    assert await exchanged(await gateways.start(), tunnel) == b"405"


async def test_body_of_a_request_for_a_tunnel_is_not_taken_for_a_request(gateways, upstream):
    body = post("pay").replace(b"\r\n", b"\r\nconnection: close\r\n", 1)
    head = b"CONNECT /mcp HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n" % len(body)
    reader, writer = await asyncio.open_connection("127.0.0.1", (await gateways.start()).http.base_url.port)

    writer.write(head)
    answer = await reader.readuntil(b"\r\n\r\n")
    writer.write(body + b"HEAD /mcp HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n\r\n")
    with contextlib.suppress(ConnectionError):
        await reader.read()
    writer.close()

    assert (answer.split()[1], upstream.effects) == (b"405", [])


async def test_what_is_not_http_is_turned_down(gateways):
    assert await exchanged(await gateways.start(), b"{}\r\n\r\n") == b"400"


def badly_chunked(tool):
    return post(tool).partition(b"content-length")[0] + b"transfer-encoding: chunked\r\n\r\nno size\r\n"


@pytest.mark.parametrize("rest", [b"\0", badly_chunked("second")], ids=["stray byte", "bad chunk"])
async def test_write_gets_its_own_answer_though_what_follows_is_not_http(gateways, upstream, rest):
    """A 400 in its place would say that it was not sent."""
    assert await exchanged(await gateways.start(), post("pay") + rest) == b"200 executed 400"
    assert upstream.effects == [("pay", {})]


async def test_body_that_is_not_http_is_turned_down(gateways):
    assert await exchanged(await gateways.start(), badly_chunked("pay")) == b"400"


async def test_last_write_on_a_connection_gets_its_answer_though_a_stray_byte_comes_later(gateways, upstream):
    agent, slow = await gateways.start(), upstream.next("pay", Gate())
    reader, writer = await asyncio.open_connection("127.0.0.1", agent.http.base_url.port)
    writer.write(post("pay").replace(b"\r\n", b"\r\nconnection: close\r\n", 1))
    await slow.reached.wait()
    writer.write(b"\r\n")
    await agent.call("other")
    slow.open()

    assert b"executed" in await reader.read()
    writer.close()


async def test_request_that_gives_its_length_in_two_ways_is_turned_down(gateways, upstream):
    head, _, body = post("pay").partition(b"\r\n\r\n")
    sent = b"%b\r\ntransfer-encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (head, len(body), body)

    assert (await exchanged(await gateways.start(), sent), upstream.effects) == (b"400", [])


LAST = b"HEAD /mcp HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n\r\n"


async def test_any_number_of_pipelined_requests_is_answered(gateways):
    sent = b"HEAD /mcp HTTP/1.1\r\nhost: localhost\r\nx: %b\r\n\r\n" % (b"x" * 1000) * 200 + LAST

    assert (await exchanged(await gateways.start(), sent)).split() == [b"405"] * 201


@pytest.mark.parametrize("hosts", [b"", b"host: localhost\r\n" * 2], ids=["none", "two"])
async def test_request_needs_one_host(gateways, hosts):
    assert await exchanged(await gateways.start(), b"GET /healthz HTTP/1.1\r\n%b\r\n" % hosts) == b"400"


def chunked(tool, trailers):
    head, _, body = post(tool).partition(b"\r\n\r\n")
    head = head.partition(b"content-length")[0] + b"transfer-encoding: chunked"
    return b"%b\r\n\r\n%x\r\n%b\r\n0\r\n%b" % (head, len(body), body, trailers)


async def test_no_transfer_coding_but_chunked_is_taken(gateways, upstream):
    agent, sent = await gateways.start(), chunked("pay", b"\r\n") + LAST

    for codings in (b"gzip, chunked", b"gzip\r\ntransfer-encoding: chunked", b"gzip"):
        assert (await exchanged(agent, sent.replace(b"chunked", codings)), upstream.effects) == (b"400", [])
    assert await exchanged(agent, sent.replace(b"chunked", b"Chunked ")) == b"200 executed 405"


@pytest.mark.parametrize(
    ("before", "start"), [(b"", b"GET /mcp HTTP/1.1\r\nx: "), (chunked("pay", b""), b"x: ")], ids=["head", "trailer"]
)
async def test_endless_header_is_turned_down(gateways, before, start):
    assert await exchanged(await gateways.start(), before, start.ljust(256 * 1024 + 1, b"x")) == b"400"


async def test_trailer_is_not_taken_for_a_header(gateways, upstream):
    assert await exchanged(await gateways.start(), chunked("pay", b"x-late: 1\r\n\r\n") + LAST) == b"200 executed 405"
    assert "x-late" not in upstream.requests("pay")[0].headers


async def test_stream_to_a_client_of_http_1_0_has_no_chunks(gateways, upstream):
    async def streamed(seen):
        return web.Response(body=event(seen.message({"content": []})), content_type="text/event-stream")

    upstream.next("look", streamed)
    reader, writer = await asyncio.open_connection("127.0.0.1", (await gateways.start("look: read")).http.base_url.port)
    writer.write(post("look").replace(b"HTTP/1.1", b"HTTP/1.0"))
    head, _, body = (await reader.read()).partition(b"\r\n\r\n")
    writer.close()

    assert b"text/event-stream" in head and b"chunked" not in head
    assert json.loads(body.partition(b"data:")[2])["result"] == {"content": []}


async def test_answer_outlives_a_control_character_in_a_header_of_the_upstreams(gateways):
    async def answer(reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        message = json.loads(await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", head)[1])))
        body = json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": {"content": []}}).encode()
        writer.write(b"HTTP/1.0 200 OK\r\ncontent-type: application/json\r\nx-odd: a\x01b\r\n\r\n" + body)
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        agent = await gateways.start(url=f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/mcp")
        assert (await agent.call("pay")).verdict == "executed"
