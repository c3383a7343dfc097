"""The manual describes the sheet, the record and the certificate that a real run gives."""

import base64
import json
import re

from tests.docs.test_manual import first_column, page
from tests.support.shop import TRIP, open_shop
from tests.support.trip import declare, travel


async def test_pages_agree_with_a_real_run(gateways, upstream):
    open_shop(upstream)
    agent = await gateways.start(TRIP + "tip: {approval: true}")
    await declare(agent), await travel(agent)
    await agent.call("tip", {"amount": 5}, run="r")
    await agent.call("book", {"room": 8}, run="r", step="book")

    envelope = await agent.act("/v1/runs/r/certificate")
    record = (await agent.api("GET", "/v1/runs/r/record")).text
    checkpoint = (await agent.act("/v1/runs/r/settlement"))["steps"][0]["checkpoint"]
    script = {}
    exec(re.search(r"^```python\n(.*?)^```", page("runs"), re.M | re.S)[1], script)

    assert first_column("runs", "The payload") == json.loads(base64.b64decode(envelope["payload"])).keys()
    assert first_column("runs", "The record") - {"type"} == {json.loads(line)["type"] for line in record.splitlines()}
    assert first_column("runs", "Checkpoints") == checkpoint.keys()
    assert script["events_match"](json.dumps(envelope), record)
    assert not script["events_match"](json.dumps(envelope), record.replace('"confirmed"', '"accepted"'))
