"""A task's handle is not an outcome: the task is followed to its end, and a retry gets the same handle."""

import pytest

from tests.support.gateways import TWO_AGENTS

MODERN = {"modern": True, "capabilities": {"extensions": {"io.modelcontextprotocol/tasks": {}}}}
TASK = {
    "taskId": "t1",
    "status": "working",
    "createdAt": "2026-01-01T00:00:00Z",
    "pollInterval": 1,
    "pollIntervalMs": 1,
}
RESULT = {"content": [{"type": "text", "text": "paid"}]}
ABOUT = {"taskId": "t1"}


@pytest.fixture
def task(upstream):
    """The task's state at the upstream, for the test to change."""
    state = dict(TASK)

    async def begin(seen):
        seen.commit()
        return seen.result({"task": TASK} if "task" in seen.params else TASK | {"resultType": "task"})

    async def get(seen):
        known = state and seen.headers.get("mcp-session-id", "first") == "first"
        return seen.result(state) if known else seen.rpc_error(-32602, "Task not found")

    async def result(seen):
        return seen.result(RESULT)

    upstream.always("pay", begin)
    upstream.always("tasks/get", get)
    upstream.always("tasks/result", result)
    return state


async def test_modern_task_is_followed_with_no_caller_and_its_result_is_replayed(gateways, upstream, task):
    agent = await gateways.start(upstream="default: once")
    first, retry = await agent.call("pay", **MODERN), await agent.call("pay", **MODERN)

    task.update(status="completed", result=RESULT)
    await agent.until_state("succeeded")
    fetched, late = await agent.ask("tasks/get", ABOUT, **MODERN), await agent.call("pay", **MODERN)

    assert [(answer.result["taskId"], answer.state) for answer in (first, retry)] == [("t1", "sent")] * 2
    assert fetched.result["result"]["_meta"]["onceward/receipt"]["state"] == "succeeded"
    assert (late.texts[0], upstream.count("pay")) == ("paid", 1)
    assert upstream.requests("tasks/get")[0].headers["mcp-name"] == "t1"


async def test_legacy_retry_in_a_new_session_gets_the_handle_and_then_the_result(gateways, upstream, task):
    agent = await gateways.start(upstream="default: once")
    as_task, second = {"task": {"ttl": 1000}}, {"mcp-session-id": "second"}
    await agent.call("pay", params=as_task, session="first")

    retry = await agent.call("pay", params=as_task, session="second")
    working = await agent.ask("tasks/get", ABOUT, headers=second)
    task.update(status="completed")
    result = await agent.ask("tasks/result", ABOUT, headers=second)
    late = await agent.call("pay", params=as_task, session="third")

    assert (retry.result["task"], working.result["status"], late.result["task"]) == (TASK, "working", TASK)
    assert (result.texts, result.state, upstream.count("pay")) == (["paid"], "succeeded", 1)
    again = await agent.ask("tasks/result", ABOUT, headers={"mcp-session-id": "third"})
    assert again.texts[1].startswith("[onceward:replayed]")


@pytest.mark.parametrize(
    ("end", "state"),
    [
        ({"status": "failed", "error": {"code": -32603, "message": "no"}}, "errored"),
        ({"status": "completed", "result": RESULT | {"isError": True}}, "errored"),
        ({"status": "cancelled"}, "unknown"),
        (None, "unknown"),
    ],
)
async def test_task_that_does_not_succeed_frees_nothing(gateways, upstream, task, end, state):
    agent = await gateways.start()
    await agent.call("pay", **MODERN)

    task.update(end) if end else task.clear()
    await agent.until_state(state)

    assert ((await agent.call("pay", **MODERN)).state, upstream.count("pay")) == (state, 1)


async def test_callers_own_poll_settles_a_task_whose_gateway_stopped(gateways, upstream, task):
    stopped = await gateways.start()
    await stopped.call("pay", **MODERN)
    await stopped.stop()
    agent = await gateways.start()
    await agent.until_state("unknown")

    task.update(status="completed", result=RESULT)
    await agent.ask("tasks/get", ABOUT, **MODERN)

    assert [operation["state"] for operation in await agent.operations()] == ["succeeded"]


@pytest.mark.parametrize("method", ["tasks/get", "tasks/cancel"])
async def test_task_is_hidden_from_other_principals(gateways, upstream, task, method):
    agent = await gateways.start(top=TWO_AGENTS)
    await agent.call("pay", token="ann-token", **MODERN)

    answer = await agent.ask(method, ABOUT, headers={"authorization": "Bearer bob-token"}, request_id="bobs", **MODERN)

    assert (answer.error["code"], [seen for seen in upstream.seen if seen.id == "bobs"]) == (-32602, [])


@pytest.mark.parametrize(("status", "state"), [("completed", "unknown"), ("failed", "errored")])
async def test_error_in_fetching_a_result_is_not_taken_for_no_effect(gateways, upstream, task, status, state):
    async def gone(seen):
        return seen.rpc_error(-32602, "Task not found")

    agent = await gateways.start("pay: {no_effect: \"text.contains('not found')\"}")
    upstream.always("tasks/result", gone)
    task.update(status=status)

    await agent.call("pay", params={"task": {}}, session="first")

    await agent.until_state(state)
