"""A caller's connection, spoken to in raw bytes."""

import asyncio
import json
import re

import pytest

from tests.support.client import request, until
from tests.support.upstream import Gate


@pytest.mark.parametrize("size", [1000, 100_000, 1_000_000])
async def test_hang_up_is_noticed_whatever_the_size_of_the_request(gateways, upstream, size):
    agent, slow, arguments = await gateways.start(), upstream.next("pay", Gate()), {"memo": "a" * size}
    message, _ = request("tools/call", {"name": "pay", "arguments": arguments, "_meta": {"onceward/run": "one"}})
    body = json.dumps(message).encode()
    _, writer = await asyncio.open_connection("127.0.0.1", agent.http.base_url.port)
    writer.write(b"POST /mcp HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n")
    writer.write(b"content-length: %d\r\n\r\n%b" % (len(body), body[:-80_000]))
    await until(lambda: agent.gateway.callers)
    writer.write(body[-80_000:])
    await slow.reached.wait()

    writer.close()
    await until(lambda: not agent.gateway.callers)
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
    monkeypatch.setattr("gateway.server._KEEP_ALIVE_SECONDS", 0.3)
    agent, slow = await gateways.start(), upstream.next("slow", Gate())
    reader, writer = await asyncio.open_connection("127.0.0.1", agent.http.base_url.port)

    writer.write(post("first") + b"HEAD /mcp HTTP/1.1\r\nhost: localhost\r\n\r\n" + post("slow"))
    await slow.reached.wait()
    await asyncio.sleep(0.4)
    slow.open()
    received = await reader.read()
    writer.close()

    assert b" ".join(re.findall(rb"(?<=HTTP/1.1 )\d+|executed", received)) == b"200 executed 405 200 executed"


async def test_connection_is_not_closed_as_idle_during_its_next_call(gateways, upstream):
    agent, slow = await gateways.start(), upstream.next("slow", Gate())
    await agent.call("first")
    (closing,) = [ring for ring in agent.gateway.alarms._due if "keep_alive" in repr(ring)]

    calling = asyncio.create_task(agent.call("slow"))
    await slow.reached.wait()
    armed = closing in agent.gateway.alarms._due
    slow.open()

    assert (armed, (await calling).verdict) == (False, "executed")
