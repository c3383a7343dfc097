"""A probe that compares a read before a write with one after it settles the write, or says that it cannot tell."""

import asyncio
import itertools
import json

import pytest

from gateway.background.retention import prune_all
from gateway.config.document import BadConfig
from tests.support.client import until
from tests.support.gateways import TWO_AGENTS
from tests.support.shop import giving, until_it
from tests.support.store import Store, comparing
from tests.support.upstream import Gate, commit_then_fail, lose_reply, lose_request, saying

ORDER = {"order_id": "o-1"}
OTHER = {"order_id": "o-2"}


@pytest.fixture
def store(upstream):
    return Store(upstream)


async def verdict_after(gateways, agent, answer, time="61s"):
    """The operation's state and its probe's last word, once that much time has passed."""
    gateways.clock.skip(time)
    shown = await agent.act(f"/v1/operations/{answer.operation}/check")
    return shown["state"], shown["looks"][-1]["detail"] or shown["looks"][-1]["answer"]


@pytest.mark.parametrize("fault", [lose_reply, commit_then_fail])
async def test_change_is_a_success_each_time_that_it_is_asked_for(gateways, upstream, store, fault):
    agent = await gateways.start(comparing())
    await agent.call("cancel", OTHER)
    upstream.next("cancel", fault)

    answers = [await agent.call("cancel", ORDER) for _ in range(3)]

    assert [(it.verdict, it.state, "isError" in it.result) for it in answers] == [
        (verdict, "succeeded", False) for verdict in ("executed", "replayed", "replayed")
    ]
    assert '{"status":{"from":"paid","to":"cancelled"}}' in answers[0].text
    assert ((await agent.call("note", ORDER | {"text": "next"})).verdict, upstream.count("cancel")) == ("executed", 2)


async def test_no_change_frees_the_write_only_after_absent_after(gateways, upstream, store):
    agent = await gateways.start(comparing(args="{order_id: args.order_id}"))
    upstream.next("cancel", lose_request)
    lost = await agent.call("cancel", ORDER)

    assert await verdict_after(gateways, agent, lost, "30s") == ("unknown", "absent")
    assert await verdict_after(gateways, agent, lost, "31s") == ("not_applied", "absent")
    assert ((await agent.call("cancel", ORDER)).verdict, upstream.count("cancel")) == ("executed", 1)


async def test_without_absent_after_no_change_frees_nothing(gateways, upstream, store):
    agent = await gateways.start(comparing().replace(", absent_after: 1m", ""))
    upstream.next("cancel", lose_request)

    assert await verdict_after(gateways, agent, await agent.call("cancel", ORDER), "1h") == ("unknown", "unchanged")


@pytest.mark.parametrize(
    ("tool", "arguments", "touches"),
    [
        ("note", ORDER | {"text": "hello"}, True),
        ("ship", {"orders": ["o-9", "O-1"]}, True),
        ("refund", {"payment": "pay-o-1"}, True),
        ("close_the_day", {}, True),
        ("note", OTHER | {"text": "hello"}, False),
        ("mail", {"to": "ann", "subject": "paid"}, False),
    ],
)
async def test_another_write_on_the_target_leaves_no_verdict(gateways, upstream, store, tool, arguments, touches):
    agent, replica = [await gateways.start(comparing(), top=TWO_AGENTS) for _ in range(2)]
    upstream.next("cancel", lose_request)
    lost = await agent.call("cancel", ORDER, token="ann-token")

    await replica.call(tool, arguments, token="bob-token", run="other")

    crowded = ("unknown", "another write may have touched the same target")
    assert await verdict_after(gateways, agent, lost) == (crowded if touches else ("not_applied", "absent"))


async def test_rival_that_has_been_pruned_still_leaves_no_verdict(gateways, upstream, store):
    agent = await gateways.start(comparing(), top="retention: 1h")
    upstream.next("cancel", lose_request)
    lost = await agent.call("cancel", ORDER)
    await agent.call("note", ORDER | {"text": "hello"})
    gateways.clock.skip("2d")

    await prune_all(agent.gateway.ledger, agent.gateway.config.retention)

    assert (await verdict_after(gateways, agent, lost))[0] == "unknown"


async def test_write_that_was_in_flight_before_the_baseline_is_a_rival_too(gateways, upstream, store):
    agent = await gateways.start(comparing())
    slow = upstream.next("note", Gate(lose_reply))
    noting = asyncio.create_task(agent.call("note", ORDER | {"text": "hello"}))
    await slow.reached.wait()
    gateways.clock.skip("2s")
    upstream.next("cancel", lose_request)
    lost = await agent.call("cancel", ORDER)

    upstream.requests("note")[0].commit()

    assert (await verdict_after(gateways, agent, lost, "1s"))[1] == "another write may have touched the same target"
    slow.open()
    await noting


async def test_earlier_error_that_may_yet_commit_is_a_rival_too(gateways, upstream, store):
    agent = await gateways.start(comparing())
    await agent.call("cancel", OTHER)
    upstream.next("cancel", failing("something went wrong"))
    await agent.call("cancel", ORDER | {"part": 1})
    upstream.next("cancel", lose_request)
    lost = await agent.call("cancel", ORDER | {"part": 2})

    upstream.requests("cancel")[1].commit()

    assert await verdict_after(gateways, agent, lost) == ("unknown", "another write may have touched the same target")


@pytest.mark.parametrize("ignored", [False, True])
@pytest.mark.parametrize("volatile", ["counter", "clock", "in a list"])
async def test_read_that_changes_by_itself_says_nothing_until_ignored(gateways, upstream, store, volatile, ignored):
    numbers = itertools.count()
    store.extra = {
        "counter": lambda: {"noise": next(numbers)},
        "clock": lambda: {"noise": f"2027-01-01T10:00:0{len(upstream.requests('cancel'))}Z"},
        "in a list": lambda: {"lines": [{"id": 1, "noise": next(numbers)}]},
    }[volatile]
    agent = await gateways.start(comparing(more="ignore: [noise]" if ignored else ""))
    upstream.next("cancel", lose_request)

    state, why = await verdict_after(gateways, agent, await agent.call("cancel", ORDER))

    assert (state, "ignore" in why) == (("not_applied", False) if ignored else ("unknown", True))


async def test_field_that_ticks_more_slowly_than_two_reads_is_no_effect(gateways, upstream, store):
    store.extra = lambda: {"age": max(len(upstream.requests("get_order")), 2)}
    agent = await gateways.start(comparing())
    upstream.next("cancel", lose_request)

    assert (await agent.call("cancel", ORDER)).state == "unknown"


async def test_success_that_changes_nothing_stops_no_run_and_ends_all_verdicts(gateways, upstream, store):
    agent = await gateways.start(comparing("remind"))
    quiet = await agent.call("remind", OTHER, run="r")
    assert await verdict_after(gateways, agent, quiet) == ("succeeded", "unchanged")
    upstream.next("remind", lose_reply)

    lost = await agent.call("remind", ORDER, run="r")

    assert await verdict_after(gateways, agent, lost) == ("unknown", "an earlier success changed nothing in this read")
    assert ((await agent.call("remind", ORDER)).verdict, upstream.count("remind")) == ("outcome_unknown", 2)


@pytest.mark.parametrize(
    ("outside", "why"), [({"owner": "bob"}, "other fields"), ({"status": "on_hold"}, "in another way")]
)
async def test_change_unlike_those_of_earlier_successes_is_no_proof(gateways, upstream, store, outside, why):
    async def someone_else(seen):
        store.extra = lambda: outside
        return seen.drop()

    agent = await gateways.start(comparing())
    await agent.call("cancel", OTHER)
    upstream.next("cancel", someone_else)

    state, detail = await verdict_after(gateways, agent, await agent.call("cancel", ORDER))

    assert (state, why in detail) == ("unknown", True)


async def test_someone_elses_new_row_is_not_taken_for_this_one(gateways, upstream, store):
    async def someone_else(seen):
        upstream.effects.append(("note", ORDER | {"text": "theirs"}))
        return seen.drop()

    agent = await gateways.start(comparing("note"))
    await agent.call("note", ORDER | {"text": "first"})
    upstream.next("note", someone_else)

    assert (await agent.call("note", ORDER | {"text": "mine"})).state == "unknown"


def failing(text):
    async def fail(seen):
        return seen.tool_error(text)

    return fail


@pytest.mark.parametrize(
    ("read", "is_a_state"),
    [
        (failing("Order o-1 not found"), True),
        (saying("Error: order not found"), True),
        (saying('{"error": "no such order"}'), True),
        (failing("Session not found"), False),
        (failing("Tool get_order not found"), False),
        (failing("the database is down"), False),
        (saying("Error: upstream timed out"), False),
        (saying('{"ok": false, "error": {"status": 503}}'), False),
        (saying("[" * 300 + "]" * 300), False),
        (lose_request, False),
    ],
)
async def test_not_found_is_a_state_and_a_failed_read_costs_only_the_verdict(gateways, upstream, read, is_a_state):
    upstream.always("get_order", read)
    agent = await gateways.start(comparing("create"))
    upstream.next("create", lose_request)

    state, _ = await verdict_after(gateways, agent, await agent.call("create", ORDER))

    assert (state, len(upstream.requests("create"))) == ("not_applied" if is_a_state else "unknown", 1)


async def test_record_that_appears_is_a_success_even_the_first_time(gateways, upstream):
    async def get_order(seen):
        return giving(seen, ORDER) if upstream.effects else seen.tool_error("order not found")

    upstream.always("get_order", get_order)
    agent = await gateways.start(comparing("create"))
    upstream.next("create", lose_reply)

    await until_it(agent, (await agent.call("create", ORDER)).operation, state="succeeded")


async def test_earlier_success_that_shows_late_does_not_pass_for_a_lost_write(gateways, upstream, store):
    agent = await gateways.start(comparing("note", "cancel"))
    store.shown = 0
    await agent.call("note", ORDER | {"text": "first"})
    upstream.next("cancel", lose_request)
    lost = await agent.call("cancel", ORDER, meta={})

    store.shown = None

    assert await verdict_after(gateways, agent, lost) == ("unknown", "another write may have touched the same target")


async def test_lost_reply_waits_for_a_read_that_is_known_to_lag(gateways, upstream, store):
    agent = await gateways.start(comparing())
    store.shown = 0
    first = await agent.call("cancel", OTHER)
    gateways.clock.skip("10s")
    store.shown = 1
    await until_it(agent, first.operation, check="confirmed")
    upstream.next("cancel", lose_reply)
    reads = len(upstream.requests("get_order"))
    call = asyncio.create_task(agent.call("cancel", ORDER))
    await until(lambda: len(upstream.requests("get_order")) > reads + 3)

    store.shown = None

    assert (await call).state == "succeeded"


async def test_write_waits_for_an_earlier_one_to_show_in_a_lagging_text(gateways, upstream):
    async def list_effects(seen):
        shown = upstream.effects if len(upstream.requests("list_effects")) > 5 else []
        return await saying("\n".join(f"{tool} {json.dumps(arguments)}" for tool, arguments in shown))(seen)

    upstream.always("list_effects", list_effects)
    verify = "{verify: {tool: list_effects, compare: true, absent_after: 15s}, answer_within: 40s}"
    agent = await gateways.start(f"list_effects: read\nbook: {verify}\npay: {verify}")
    await agent.call("book", {"room": 1})
    upstream.next("pay", lose_request)

    paying = asyncio.create_task(agent.call("pay", {"sum": 5}))
    await agent.until_state("unknown")
    gateways.clock.skip("16s")

    assert ((await paying).state, upstream.count("pay")) == ("succeeded", 1)


@pytest.mark.parametrize("fault", ["cut", "error"])
@pytest.mark.parametrize("read", ["items", "count"])
async def test_half_a_batch_is_neither_a_success_nor_sent_again(gateways, upstream, store, fault, read):
    async def half(seen):
        upstream.effects.append(("add", seen.arguments | {"items": seen.arguments["items"][:2]}))
        return seen.drop() if fault == "cut" else seen.tool_error("timed out")

    store.extra = (lambda: {"items": None}) if read == "count" else dict
    agent = await gateways.start(comparing("add"))
    await agent.call("add", OTHER | {"items": ["x", "y", "z"]})
    batch = {"items": ["ant", "bee", "cat", "dog"]}
    upstream.next("add", lose_reply)
    assert (await agent.call("add", {"order_id": "o-3"} | batch)).state == "succeeded"
    upstream.next("add", half)

    first = await agent.call("add", ORDER | batch)
    gateways.clock.skip("61s")
    retry = await agent.call("add", ORDER | batch)

    for answer in (first, retry):
        assert answer.result["isError"] and '"count":{"from":0,"to":2}' in answer.text
        assert ("only 2 of its 4 items show" if read == "items" else "whether all 4 items") in answer.text
    assert len(upstream.requests("add")) == 3


async def test_absent_is_a_further_condition(gateways, upstream, store):
    agent = await gateways.start(comparing(more="absent: \"state.status != 'paid'\""))
    upstream.next("cancel", lose_request)

    assert (await verdict_after(gateways, agent, await agent.call("cancel", ORDER)))[0] == "unknown"


async def test_what_was_seen_is_masked_for_the_model_and_the_operator(gateways, upstream, store):
    store.extra = lambda: {"card": {"pin": f"9{len(upstream.effects)}7"}}
    agent = await gateways.start(comparing().replace("get_order: read", "get_order: {effect: read, sensitive: card}"))
    await agent.call("cancel", OTHER)
    upstream.next("cancel", lose_reply)

    answer = await agent.call("cancel", ORDER)
    shown = await until(lambda: agent.operation(answer.operation))

    texts = answer.text + json.dumps([shown["seen"], shown["change"]])
    assert ("cancelled" in texts, '"917"' in texts, '"927"' in texts) == (True, False, False)


@pytest.mark.parametrize(
    ("probe", "words"),
    [
        ("verify: {tool: get_order}", "needs `compare: true`"),
        ("verify: {tool: get_order, compare: false}", "needs `compare: true`"),
        ("verify: {tool: get_order, compare: true, applied: state.ok}", "remove one"),
        ("verify: {tool: get_order, applied: state.ok, ignore: at}", "ignore is for a probe that compares"),
        ("verify: {tool: get_order, compare: true, args: {id: result.id}}", "args.id cannot use `result`"),
        ("learn: {tool: get_order, args: [args.id]}", "names of arguments"),
        ("learn: ", "this is empty"),
    ],
)
async def test_probe_that_cannot_work_is_refused_with_the_cause(gateways, probe, words):
    with pytest.raises(BadConfig, match=words):
        await gateways.start(f"get_order: read\ncancel: {{{probe}}}")
