"""An answer that nobody was there to receive is missed, so that a restarted agent collects it."""

import asyncio
import json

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
