"""Which calls are the same operation, and for how long."""

import asyncio
import json

import pytest

from tests.support.gateways import TWO_AGENTS
from tests.support.upstream import Gate, commit_then_fail, lose_reply


def spelled(arguments, request_id=1):
    params = '{"name":"pay"' + (f',"arguments":{arguments}}}' if arguments else "}")
    return f'{{"jsonrpc":"2.0","id":{request_id},"method":"tools/call","params":{params}}}'.encode()


@pytest.mark.parametrize(
    ("first", "second", "effects"),
    [
        ('{"n":1}', '{"n":1.0}', 1),
        ('{"n":100}', '{"n":1e2}', 1),
        ('{"n":0}', '{"n":-0.0}', 1),
        ('{"s":"é"}', '{"s":"\\u00e9"}', 1),
        ("{}", None, 1),
        ("null", "{}", 1),
        ('{"n":1}', '{"n":"1"}', 2),
        ('{"n":1}', '{"n":true}', 2),
        ('{"n":null}', "{}", 2),
        ('{"n":9007199254740992}', '{"n":9007199254740993}', 2),
        ('{"n":0.1}', '{"n":0.10000000000000000001}', 2),
        ('{"n":[1,2]}', '{"n":[2,1]}', 2),
    ],
)
async def test_content_is_compared_by_value(gateways, upstream, first, second, effects):
    agent = await gateways.start()
    await agent.post(spelled(first, 1))
    await agent.post(spelled(second, 2))
    assert upstream.count("pay") == effects


@pytest.mark.parametrize(
    ("rule", "naming", "inside", "beyond"),
    [
        ("once", {"run": "r"}, "1439m", "2m"),
        ("once", {}, "29m", "2m"),
        ("{scope: principal}", {}, "1439m", "2m"),
        ("{window: 5m}", {"run": "r"}, "4m", "2m"),
        ("{key: [n], window: 1h}", {"run": "r"}, "59m", "2m"),
    ],
)
async def test_window_ends_when_the_receipt_says(gateways, rule, naming, inside, beyond):
    agent = await gateways.start(f"pay: {rule}")
    first = await agent.call("pay", {"n": 1}, **naming)
    await agent.gateway.ledger.flush()

    gateways.clock.skip(inside)
    repeat = await agent.call("pay", {"n": 1}, **naming)
    gateways.clock.skip(beyond)
    later = await agent.call("pay", {"n": 1}, **naming)

    assert (repeat.verdict, later.verdict) == ("replayed", "executed")
    assert repeat.receipt["protected_until"] == first.receipt["protected_until"] < later.receipt["protected_until"]


@pytest.mark.parametrize(("rule", "naming"), [("once", {"key": "k"}), ("once", {"step": "s"}), ("{key: n}", {})])
async def test_keys_and_steps_last_for_good(gateways, rule, naming):
    agent = await gateways.start(f"pay: {rule}")
    first = await agent.call("pay", {"n": 1}, **naming)
    gateways.clock.skip("20d")

    assert (await agent.call("pay", {"n": 1}, **naming)).verdict == "replayed"
    assert "protected_until" not in first.receipt


@pytest.mark.parametrize(("rule", "effects"), [("once", 2), ("{scope: principal}", 1)])
async def test_scope_decides_whether_another_run_is_a_repeat(gateways, upstream, rule, effects):
    agent = await gateways.start(f"pay: {rule}")
    await agent.call("pay", run="a")
    await agent.call("pay", run="b")
    assert upstream.count("pay") == effects


@pytest.mark.parametrize("effect", ["once", "repeatable", "idempotent"])
async def test_key_makes_any_write_one_operation_and_two_keys_make_two(gateways, upstream, effect):
    agent = await gateways.start(f"pay: {effect}")
    verdicts = [(await agent.call("pay", key=key, run=run)).verdict for key, run in ("ax", "ay", "bx")]
    assert (verdicts, upstream.count("pay")) == (["executed", "replayed", "executed"], 2)


async def test_every_source_of_a_key_means_the_same_and_none_goes_upstream(gateways, upstream):
    agent = await gateways.start("pay: repeatable")

    await agent.call("pay", params={"idempotencyKey": "k"})
    await agent.call("pay", headers={"idempotency-key": '"k"'}, params={"idempotencyKey": "loses"})
    await agent.call("pay", key="k", headers={"idempotency-key": "loses"})

    (seen,) = upstream.requests("pay")
    assert "idempotencyKey" not in seen.params


@pytest.mark.parametrize(
    "naming",
    [
        {"run": "r 1", "headers": {"onceward-run": "loses"}},
        {"headers": {"onceward-run": "r 1"}, "path": "/mcp?run=loses"},
        {"path": "/mcp?run=r%201", "meta": {"baggage": "onceward.run=loses"}},
        {"meta": {"baggage": "a=b, onceward.run=r%201;p=1", "threadId": "loses"}},
        {"headers": {"baggage": "onceward.run=r%201"}},
        {"meta": {"threadId": "r 1"}},
        {"meta": {"vscode.conversationId": "r 1"}},
        {"meta": {"openai/session": "r 1"}},
    ],
)
async def test_first_source_that_names_a_run_wins(gateways, naming):
    agent = await gateways.start()
    assert (await agent.call("pay", **naming)).receipt["run"] == "r 1"


@pytest.mark.parametrize("naming", [{"key": "k" * 256}, {"key": ""}, {"key": {}}, {"run": "a\0b"}, {"step": ["s"]}])
async def test_unusable_name_is_refused_and_not_ignored(gateways, upstream, naming):
    agent = await gateways.start()
    answer = await agent.call("pay", **naming)
    assert (answer.error["code"], upstream.seen) == (-32602, [])
    assert f"onceward/{next(iter(naming))}" in answer.error["message"]


async def test_passing_back_the_receipts_name_for_an_unnamed_run_changes_nothing(gateways):
    agent = await gateways.start(upstream="default: once")
    first = await agent.call("pay")
    assert (await agent.call("pay", run=first.receipt["run"])).receipt == first.receipt | {"decision": "replayed"}


@pytest.mark.parametrize("rule", ["{many_per_step: true}", "repeatable"])
async def test_step_may_hold_several_different_calls(gateways, upstream, rule):
    agent = await gateways.start(f"pay: {rule}")
    verdicts = [(await agent.call("pay", {"n": n}, run="r", step="s")).verdict for n in (1, 2, 1)]
    assert verdicts == ["executed", "executed", "replayed"]


async def test_conflict_with_an_errored_operation_waits_for_an_operator(gateways, upstream):
    agent = await gateways.start()
    upstream.next("pay", commit_then_fail)
    errored = await agent.call("pay", {"n": 1}, key="k")

    conflict = await agent.call("pay", {"n": 2}, key="k")
    await agent.resolve(errored.operation, "not_applied")
    corrected = await agent.call("pay", {"n": 2}, key="k")

    assert (conflict.verdict, conflict.receipt["retry"], corrected.verdict) == (
        "key_conflict",
        "after_operator",
        "executed",
    )


async def test_require_key_and_a_missing_key_part_refuse(gateways, upstream):
    agent = await gateways.start("pay: {require_key: true}\nrefund: {key: [order.id]}")

    refused = [await agent.call("pay"), await agent.call("refund", {"order": {}})]

    assert ([answer.verdict for answer in refused], upstream.seen) == (["key_required"] * 2, [])
    assert "order.id" in refused[1].text
    assert (await agent.call("pay", step="s")).verdict == "executed"


async def test_business_key_wins_over_a_fresh_key_which_is_then_bound(gateways, upstream):
    agent = await gateways.start("refund: {key: [order]}")
    first = await agent.call("refund", {"order": 1}, key="a")

    second = await agent.call("refund", {"order": 1}, key="b")
    await agent.release(first.operation)

    assert (second.verdict, second.operation) == ("replayed", first.operation)
    assert (await agent.call("refund", {"order": 1}, key="b")).verdict == "released"
    assert (await agent.call("refund", {"order": 1, "amount": 2}, key="c")).verdict == "executed"


async def test_number_and_its_string_meet_under_one_business_key(gateways, upstream):
    agent = await gateways.start("refund: {key: [order]}")
    await agent.call("refund", {"order": 7})
    assert ((await agent.call("refund", {"order": "7"})).verdict, upstream.count("refund")) == ("key_conflict", 1)


async def test_tools_share_a_named_key_and_compare_only_what_it_lists(gateways, upstream):
    agent = await gateways.start("""
        refund: {key: {name: refund, of: ["args.order.id"], compare: [amount]}}
        credit: {key: {name: refund, of: ["args.ids[0]"], compare: [amount]}}
    """)
    await agent.call("refund", {"order": {"id": 7}, "amount": 5, "why": "a"})

    reworded = await agent.call("refund", {"order": {"id": 7}, "amount": 5, "why": "b"})
    other_tool = await agent.call("credit", {"ids": [7], "amount": 5})
    other_amount = await agent.call("credit", {"ids": [7], "amount": 6})

    assert [reworded.verdict, other_tool.verdict, other_amount.verdict] == [
        "replayed",
        "already_applied",
        "key_conflict",
    ]
    assert len(upstream.effects) == 1


async def test_principals_share_nothing_but_business_keys(gateways, upstream):
    agent = await gateways.start("refund: {key: [order]}", top=TWO_AGENTS)
    for token in ("ann-token", "bob-token"):
        assert (await agent.call("pay", key="k", run="r", token=token)).verdict == "executed"
    anns = await agent.call("refund", {"order": 1, "amount": 5}, token="ann-token")

    bobs = await agent.call("refund", {"order": 1, "amount": 6}, token="bob-token")

    assert (bobs.verdict, upstream.count("refund")) == ("already_applied", 1)
    assert not [shown for shown in (anns.operation, "done 3", "amount", "ann") if shown in json.dumps(bobs.message)]


async def test_another_principals_business_key_gets_the_refusal_that_fits_its_state(gateways, upstream):
    agent = await gateways.start("refund: {key: [order]}", top=TWO_AGENTS)
    slow = upstream.next("refund", Gate(lose_reply))
    anns = asyncio.create_task(agent.call("refund", {"order": 1}, token="ann-token"))
    await slow.reached.wait()

    during = await agent.call("refund", {"order": 1}, token="bob-token")
    slow.open()
    await anns
    after = await agent.call("refund", {"order": 1}, token="bob-token")

    assert [(answer.verdict, answer.operation) for answer in (during, after)] == [
        ("in_progress", None),
        ("outcome_unknown", None),
    ]


async def test_repeat_is_refused_where_the_rule_says_so(gateways):
    agent = await gateways.start("pay: {on_repeat: refuse}")
    await agent.call("pay")

    repeat = await agent.call("pay")

    assert (repeat.verdict, repeat.receipt["retry"]) == ("already_applied", "never")
    assert "done 1" in repeat.text


async def test_replay_speaks_the_era_of_the_retry(gateways):
    agent = await gateways.start()
    assert "resultType" not in (await agent.call("pay")).result
    assert (await agent.call("pay", modern=True)).result["resultType"] == "complete"
