"""An effect that comes later than expected is neither repeated nor let past its checks."""

import sys

import pytest

from tests.pipeline.test_legs import asks, leg
from tests.support import stdio
from tests.support.client import until
from tests.support.shop import BEFORE, VERIFY, decide, open_shop, rules, until_it
from tests.support.trip import declare
from tests.support.upstream import Gate, lose_request, saying

ORDER = {"id": 7}


@pytest.fixture(autouse=True)
def orders(upstream):
    return open_shop(upstream)


@pytest.mark.parametrize("way", ["other run", "accept"])
async def test_write_known_to_have_landed_late_is_not_sent_again(gateways, upstream, way):
    agent = await gateways.start(rules(VERIFY, "key: id"), upstream="timeout: 1s")
    slow = upstream.next("refund", Gate())
    lost = await agent.call("refund", ORDER, run="r")
    gateways.clock.skip("61s")
    await until_it(agent, lost.operation, state="not_applied")
    slow.open()
    await until_it(agent, lost.operation, check="contradicted")
    resolved = await agent.api("POST", f"/v1/operations/{lost.operation}/resolve", {"outcome": "applied"})
    if way == "accept":
        await agent.act(f"/v1/operations/{lost.operation}/accept")
    await agent.call("refund", ORDER, run="r" if way == "accept" else "other")
    assert (upstream.count("refund"), resolved.status_code) == (1, 200)


async def test_task_that_is_still_working_is_not_started_again(gateways, upstream):
    task = {"taskId": "t", "status": "working", "pollIntervalMs": 50}

    async def start(seen):
        return seen.result(task | {"resultType": "task"})

    async def working(seen):
        return seen.result(task)

    upstream.always("refund", start), upstream.always("tasks/get", working)
    options = {"modern": True, "capabilities": {"extensions": {"io.modelcontextprotocol/tasks": {}}}}
    first = await gateways.start(rules(VERIFY))
    sent = await first.call("refund", ORDER, **options)
    await until(lambda: upstream.requests("tasks/get"))
    await first.stop()
    agent = await gateways.start(rules(VERIFY))
    await until_it(agent, sent.operation, state="unknown")
    gateways.clock.skip("61s")
    await agent.act(f"/v1/operations/{sent.operation}/check")
    await agent.call("refund", ORDER, **options)
    assert len(upstream.requests("refund")) == 1


CHILD = """
import json, sys
refunded, probes = False, 0
for line in sys.stdin:
    it = json.loads(line)
    name, result = it.get("params", {}).get("name"), {}
    if it.get("method") == "initialize":
        result = {"protocolVersion": "2025-11-25", "capabilities": {}, "serverInfo": {"name": "s", "version": "1"}}
    elif name == "refund":
        print("1", file=open(sys.argv[1], "a"), flush=True)
        refunded, again = True, refunded
        result = {"content": [], "isError": not again}
    elif name == "get_order":
        probes += 1
        state = {"status": "refunded" if refunded else "paid"}
        result = {"content": [], "structuredContent": state, "isError": probes == 1}
    if "id" in it:
        print(json.dumps({"jsonrpc": "2.0", "id": it["id"], "result": result}), flush=True)
"""


async def test_probe_of_another_stdio_process_frees_nothing(gateways, tmp_path):
    (tmp_path / "child.py").write_text(CHILD)
    verify = {"tool": "get_order", "applied": "state.status == 'refunded'", "absent": "state.status == 'paid'"}
    tools = {"get_order": "read", "refund": {"verify": verify | {"absent_after": "1m"}}}
    command = [sys.executable, tmp_path / "child.py", tmp_path / "effects"]
    agent = await gateways.start(file=stdio.write_config(gateways, {"shop": {"command": command, "tools": tools}}))
    session = await stdio.open_session(agent)
    first = await agent.call("refund", ORDER, session=session)
    gateways.clock.skip("61s")
    for _ in range(2):
        await agent.act(f"/v1/operations/{first.operation}/check")
    await agent.call("refund", ORDER, session=session)
    assert stdio.book(tmp_path, "effects") == [1]


FORGETFUL = """
import json, os, sys
status = "new"
for line in sys.stdin:
    it = json.loads(line)
    name, result = it.get("params", {}).get("name"), {"content": []}
    if it.get("method") == "initialize":
        result = {"protocolVersion": "2025-11-25", "capabilities": {}, "serverInfo": {"name": "s", "version": "1"}}
    elif name == "pay":
        status = "paid"
    elif name == "refund":
        os._exit(1)
    elif name == "get_order":
        result["structuredContent"] = {"status": status}
    if "id" in it:
        print(json.dumps({"jsonrpc": "2.0", "id": it["id"], "result": result}), flush=True)
"""


@pytest.mark.external
async def test_state_that_a_stdio_server_lost_in_a_crash_is_no_effect(gateways, tmp_path):
    (tmp_path / "child.py").write_text(FORGETFUL)
    tools = {"get_order": "read", "refund": {"verify": {"tool": "get_order", "compare": True, "absent_after": "1m"}}}
    server = {"command": [sys.executable, tmp_path / "child.py"], "tools": tools}
    agent = await gateways.start(file=stdio.write_config(gateways, {"shop": server}))
    session = await stdio.open_session(agent)
    await agent.call("pay", ORDER, session=session)
    gateways.clock.skip("61s")

    lost = await agent.call("refund", ORDER, session=session)

    shown = await agent.act(f"/v1/operations/{lost.operation}/check")
    assert (shown["state"], shown["seen"]) == ("unknown", {"status": "new"})


@pytest.mark.parametrize("way", ["resend", "leg"])
async def test_approval_and_require_hold_when_the_effect_is_made_later(gateways, upstream, orders, way):
    agent = await gateways.start(rules(BEFORE, "approval: {expires: 10m}", "forward_key: {arg: key, within: 24h}"))
    await decide(agent, (await agent.call("refund", modern=True, arguments=ORDER)).operation)
    upstream.next("refund", lose_request if way == "resend" else asks("one"))
    await agent.call("refund", ORDER, modern=True)
    orders[7] = {"status": "closed"}
    gateways.clock.skip("5h")
    await (agent.call("refund", ORDER) if way == "resend" else leg(agent, "one", "refund", arguments=ORDER))
    assert upstream.effects == []


async def test_resend_obeys_a_plan_that_now_forbids_the_tool(gateways, upstream):
    agent = await gateways.start(rules("forward_key: {arg: key, within: 24h}"))
    upstream.next("refund", lose_request)
    await agent.call("refund", ORDER, run="r")
    await declare(agent, {"forbidden": ["refund"]})
    await agent.call("refund", ORDER, run="r")
    assert upstream.effects == []


async def test_result_that_comes_after_a_probe_has_settled_the_write_is_kept_for_retries(gateways, upstream):
    late = Gate(saying("receipt 17"))

    async def commit_and_dawdle(seen):
        seen.commit()
        return await late(seen)

    agent = await gateways.start(rules(VERIFY), upstream="timeout: 1s")
    upstream.next("refund", commit_and_dawdle)
    settled = await agent.call("refund", ORDER)
    await until_it(agent, settled.operation, check="confirmed")

    late.open()
    await until(lambda: not agent.gateway.writes_in_flight)

    assert ((await agent.call("refund", ORDER)).texts[0], upstream.count("refund")) == ("receipt 17", 1)
