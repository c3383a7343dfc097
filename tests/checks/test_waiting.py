"""A call is held for a verdict that is near, and then answered or sent. What happened is a success."""

import asyncio

import pytest

from tests.support.client import until
from tests.support.shop import VERIFY, open_shop, rules, until_it
from tests.support.upstream import Gate, commit_then_fail, lose_reply, lose_request, saying

ORDER = {"id": 7}
SOON = VERIFY.replace("absent_after: 1m", "absent_after: 200ms")
NEAR = VERIFY.replace("absent_after: 1m", "absent_after: 15s")


@pytest.fixture(autouse=True)
def orders(upstream):
    return open_shop(upstream)


def failing(text):
    async def fail(seen):
        return seen.tool_error(text)

    return fail


async def held(agent, arguments=ORDER, state="unknown", **options):
    """A call that is waiting for its verdict."""
    call = asyncio.create_task(agent.call("refund", arguments, **options))
    await agent.until_state(state)
    return call


@pytest.mark.parametrize("fault", [lose_request, failing("timed out"), failing("oops"), saying("Error: timed out")])
async def test_first_call_whose_effect_is_absent_is_sent_again(gateways, upstream, fault):
    agent = await gateways.start(rules(SOON))
    upstream.next("refund", fault)

    answer = await agent.call("refund", ORDER, key="k")

    assert (answer.verdict, answer.text, upstream.count("refund")) == ("executed", "done 1", 1)
    assert [it["state"] for it in await agent.operations()] == ["succeeded", "not_applied"]


async def test_outage_costs_two_sends_a_call_and_the_next_try_gets_through(gateways, upstream):
    agent = await gateways.start(rules(SOON))
    for _ in range(2):
        upstream.next("refund", failing("503 service unavailable"))

    first, second = [await agent.call("refund", ORDER) for _ in range(2)]

    assert (first.text, first.state) == ("503 service unavailable", "not_applied")
    assert (second.text, len(upstream.requests("refund"))) == ("done 1", 3)


async def test_rate_limit_is_told_at_once_and_its_blind_retry_is_sent(gateways, upstream):
    agent = await gateways.start(rules(SOON))
    upstream.next("refund", failing("429 Too Many Requests"))

    first, retry = [await agent.call("refund", ORDER) for _ in range(2)]

    assert (first.text, retry.text, upstream.count("refund")) == ("429 Too Many Requests", "done 1", 1)


@pytest.mark.parametrize(("fault", "state"), [(lose_request, "unknown"), (saying("Error: timed out"), "errored")])
async def test_late_commit_ends_the_wait_in_a_success(gateways, upstream, fault, state):
    agent = await gateways.start(rules(NEAR))
    upstream.next("refund", fault)
    call = await held(agent, state=state)

    upstream.requests("refund")[0].commit()

    answer = await call
    assert (answer.state, "isError" in answer.result, "did happen" in answer.text) == ("succeeded", False, True)
    assert ((await agent.call("refund", {"id": 8})).verdict, upstream.count("refund")) == ("executed", 2)


@pytest.mark.parametrize("rule", [rules(VERIFY), rules(NEAR, "answer_within: 10s")])
async def test_verdict_that_is_too_far_off_is_not_waited_for(gateways, upstream, rule):
    agent = await gateways.start(rule)
    upstream.next("refund", lose_request)

    answer = await agent.call("refund", ORDER)

    assert (answer.verdict, answer.receipt["retry_after"] > 0) == ("outcome_unknown", True)


@pytest.mark.parametrize("landed", [False, True])
@pytest.mark.parametrize("fault", [lose_request, failing("timed out")])
async def test_reworded_retry_waits_for_the_verdict(gateways, upstream, fault, landed):
    agent = await gateways.start(rules(VERIFY))
    upstream.next("refund", fault)
    await agent.call("refund", ORDER)
    gateways.clock.skip("45s")
    retry = asyncio.create_task(agent.call("refund", ORDER | {"why": "again"}))
    asked = len(upstream.requests("get_order"))
    await until(lambda: len(upstream.requests("get_order")) > asked + 2)

    upstream.requests("refund")[0].commit() if landed else gateways.clock.skip("16s")

    assert ((await retry).verdict, upstream.count("refund")) == ("already_applied" if landed else "executed", 1)


@pytest.mark.parametrize("landed", [False, True])
async def test_caller_that_gave_up_unnoticed_and_reworded_gets_one_effect(gateways, upstream, landed):
    agent = await gateways.start(rules(NEAR))
    upstream.next("refund", lose_request)
    first = await held(agent)
    reworded = asyncio.create_task(agent.call("refund", ORDER | {"why": "again"}))
    (doubt,) = await agent.operations()

    async def waits():
        return "held_back" in [it["kind"] for it in (await agent.operation(doubt["id"]))["events"]]

    await until(waits)
    upstream.requests("refund")[0].commit() if landed else gateways.clock.skip("16s")

    await asyncio.gather(first, reworded)
    assert upstream.count("refund") == 1


async def test_call_that_was_cancelled_while_it_waited_is_not_sent_again(gateways, upstream):
    agent = await gateways.start(rules(NEAR))
    upstream.next("refund", lose_request)
    call = await held(agent, request_id="mine")

    await agent.post({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": "mine"}})
    gateways.clock.skip("16s")

    assert ((await call).state, len(upstream.requests("refund"))) == ("not_applied", 1)


async def test_two_callers_that_wait_for_one_verdict_make_one_effect(gateways, upstream):
    agents = [await gateways.start(rules(SOON)) for _ in range(2)]
    gate = upstream.next("refund", Gate(lose_request))
    calls = [asyncio.create_task(agent.call("refund", ORDER)) for agent in agents]
    await gate.reached.wait()
    await agents[0].until_joined()

    gate.open()

    assert ([it.texts[0] for it in await asyncio.gather(*calls)], upstream.count("refund")) == (["done 1"] * 2, 1)


async def test_observe_mode_relays_an_error_and_holds_nothing(gateways, upstream):
    agent = await gateways.start(rules(NEAR, "mode: observe"))
    upstream.next("refund", failing("timed out"))
    upstream.next("refund", commit_then_fail)

    answers = [await agent.call("refund", {"id": order}) for order in (7, 8)]

    assert [it.text for it in answers] == ["timed out", "the mail server is down"]
    await until_it(agent, answers[1].operation, state="succeeded")


def object_of(**types):
    return {"type": "object", "properties": {name: {"type": it} for name, it in types.items()}, "required": [*types]}


@pytest.mark.external
@pytest.mark.parametrize(
    ("schema", "result", "structure"),
    [
        (object_of(refunded="integer"), "result: {refunded: state.total}", {"refunded": 10}),
        (object_of(status="string"), "result: \"{'status': state.status}\"", {"status": "refunded"}),
        (object_of(status="string", total="integer"), "", {"status": "refunded", "total": 10}),
        (object_of(refunded="string"), "result: {refunded: state.total}", None),
        (object_of(total="integer"), "", None),
        (object_of(refund_id="string"), "result: {refund_id: state.missing}", None),
    ],
)
async def test_success_meets_the_output_schema_or_else_is_an_error(gateways, upstream, schema, result, structure):
    async def listing(seen):
        return seen.result({"tools": [{"name": "refund", "inputSchema": {}, "outputSchema": schema}]})

    upstream.always("tools/list", listing)
    agent = await gateways.start(rules(VERIFY.replace("1m}", f"1m, {result}}}")))
    upstream.next("refund", lose_reply)

    answer = await agent.call("refund", ORDER)

    given = answer.result.get("structuredContent")
    assert (given and {name: it for name, it in given.items() if "onceward" not in name}) == structure
    assert (answer.verdict, "did happen" in answer.text) == ("executed" if structure else "already_applied", True)
