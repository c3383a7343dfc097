"""A repeat of a tool with no rule, or of a write that was turned away, is sent only with the token from its refusal."""

import asyncio

import pytest

from tests.pipeline.test_giving_up import give_up_on
from tests.support.gateways import TWO_AGENTS
from tests.support.upstream import Gate, commit_then_fail, lose_reply, saying

REPEAT = "onceward_repeat"


def failing(text):
    async def fail(seen):
        return seen.tool_error(text)

    return fail


async def refused_repeat(agent, tool="test", arguments=None, **options):
    await agent.call(tool, arguments, **options)
    return await agent.call(tool, arguments, **options)


def confirm(agent, refusal, **options):
    return agent.call(REPEAT, {"confirm": refusal.receipt["confirm"]}, **options)


@pytest.mark.parametrize("modern", [False, True])
async def test_test_fix_test_gets_the_new_answer(gateways, upstream, modern):
    agent = await gateways.start()
    upstream.next("test", saying("1 failed"))
    upstream.next("test", saying("all passed"))

    refusal = await refused_repeat(agent, "test", {"path": "a"}, modern=modern)
    assert (refusal.verdict, refusal.receipt["retry"], refusal.result["isError"]) == (
        "repeat_unconfirmed",
        "confirm",
        True,
    )
    assert refusal.text.endswith("1 failed")
    assert refusal.receipt["confirm"] in refusal.text
    assert "succe" not in refusal.text

    again = await confirm(agent, refusal, modern=modern)
    assert (again.verdict, again.text) == ("executed", "all passed")
    sent = upstream.requests("test")
    assert [seen.arguments for seen in sent] == [{"path": "a"}] * 2
    assert sent[1].headers.get("mcp-name") == ("test" if modern else None)
    assert (await agent.call("test", {"path": "a"}, modern=modern)).text.endswith("all passed")


async def test_blind_retries_are_never_sent(gateways, upstream):
    agent = await gateways.start()
    assert [(await agent.call("pay")).verdict for _ in range(3)] == ["executed", *["repeat_unconfirmed"] * 2]
    assert upstream.count("pay") == 1


async def test_token_gives_one_effect_however_and_whenever_it_is_used(gateways, upstream):
    agent, replica = await gateways.start(), await gateways.start()
    refusal = await refused_repeat(agent, run="a")

    await asyncio.gather(*(confirm(either, refusal, run=run) for either in (agent, replica) for run in "ab"))
    gateways.clock.skip("2d")
    later = await confirm(await gateways.start(), refusal, run="c")

    assert (upstream.count("test"), later.verdict) == (2, "repeat_unconfirmed")
    assert (await confirm(agent, later, run="a")).verdict == "executed"


async def test_token_used_in_another_run_does_not_strand_the_first(gateways, upstream):
    agent = await gateways.start()
    refusal = await refused_repeat(agent, run="a")
    await confirm(agent, refusal, run="b")

    spent = await confirm(agent, await agent.call("test", run="a"), run="a")
    assert ((await confirm(agent, spent, run="a")).verdict, upstream.count("test")) == ("executed", 3)


async def test_token_cannot_be_made_up_or_borrowed(gateways, upstream):
    agent = await gateways.start(top=TWO_AGENTS)
    refusal = await refused_repeat(agent, token="ann-token")
    other = (await agent.call("pay", token="ann-token")).operation
    made_up = [refusal.operation, f"{other}.{refusal.receipt['confirm'].partition('.')[2]}", "", None, 7, ["x"]]

    for token in made_up:
        assert (await agent.call(REPEAT, {"confirm": token}, token="ann-token")).verdict == "denied"
    assert (await confirm(agent, refusal, token="bob-token")).verdict == "denied"
    assert (await confirm(agent, refusal, token="ann-token", headers={"x-tenant": "b"})).verdict == "denied"
    assert (len(upstream.effects), upstream.requests(REPEAT)) == (2, [])


async def test_lost_or_missed_answer_gives_no_token(gateways, upstream):
    agent = await gateways.start("slow: {on_repeat: confirm, answer_within: 20ms}")
    upstream.next("pay", lose_reply)
    gate = upstream.next("slow", Gate())

    lost = await refused_repeat(agent, "pay")
    assert (await agent.call("slow")).verdict == "in_progress"
    gate.open()
    await agent.until_state("succeeded", tool="slow")
    missed = await agent.call("slow")

    assert [(it.verdict, it.receipt.get("confirm")) for it in (lost, missed)] == [
        ("outcome_unknown", None),
        ("replayed", None),
    ]


async def test_repeat_whose_reply_is_lost_is_not_sent_again(gateways, upstream):
    agent = await gateways.start()
    refusal = await refused_repeat(agent)
    upstream.next("test", lose_reply)

    answers = [await confirm(agent, refusal), await confirm(agent, refusal), await agent.call("test")]
    assert ([it.verdict for it in answers], upstream.count("test")) == (["outcome_unknown"] * 3, 2)


async def test_repeat_passes_the_checks_of_a_new_write(gateways, upstream):
    agent = await gateways.start(top="budgets: {run: {writes: 1}}")
    refusal = await refused_repeat(agent, run="r")
    assert (await confirm(agent, refusal, run="r")).verdict == "budget_exhausted"

    denying = await gateways.start("test: deny")
    assert ((await confirm(denying, refusal, run="r")).verdict, upstream.count("test")) == ("denied", 1)


async def test_repeat_needs_an_approval_of_its_own(gateways, upstream):
    refusal = await refused_repeat(await gateways.start())
    agent = await gateways.start("test: {on_repeat: confirm, approval: true}")

    held = await confirm(agent, refusal)
    assert (held.verdict, upstream.count("test")) == ("approval_required", 1)
    digest = (await agent.api("GET", f"/v1/approvals/{held.operation}")).json()["digest"]
    await agent.act(f"/v1/approvals/{held.operation}", decision="approve", digest=digest)
    await confirm(agent, refusal)
    await confirm(agent, refusal)
    assert upstream.count("test") == 2


@pytest.mark.parametrize("rule", ["effect: once", "effect: repeatable", "effect: idempotent", "key: [id]"])
async def test_any_rule_can_ask_for_confirmation(gateways, upstream, rule):
    agent = await gateways.start(f"test: {{{rule}, on_repeat: confirm}}")
    refusal = await refused_repeat(agent, "test", {"id": 1})
    assert (refusal.verdict, upstream.count("test")) == ("repeat_unconfirmed", 1)
    assert ((await confirm(agent, refusal)).verdict, upstream.count("test")) == ("executed", 2)


@pytest.mark.parametrize(("config", "names"), [("default: once", {}), ("", {"key": "k"}), ("", {"step": "s"})])
async def test_default_once_a_key_or_a_step_replays(gateways, config, names):
    replay = await refused_repeat(await gateways.start(upstream=config), **names)
    assert (replay.verdict, replay.receipt.get("confirm")) == ("replayed", None)


@pytest.mark.parametrize("names", [{}, {"key": "k"}, {"step": "s", "run": "r"}])
async def test_once_can_be_confirmed_after_it_was_turned_away(gateways, upstream, names):
    agent = await gateways.start("pay: once")
    upstream.next("pay", failing("429 Too Many Requests"))

    refusal = await refused_repeat(agent, "pay", **names)
    assert (refusal.verdict, upstream.count("pay")) == ("replayed" if names else "repeat_unconfirmed", 0)
    assert (await confirm(agent, refusal, **names)).verdict == "executed"
    replay = await agent.call("pay", **names)
    await confirm(agent, refusal, **names)
    assert (replay.verdict, replay.texts[0], replay.receipt.get("confirm")) == ("replayed", "done 1", None)
    assert upstream.count("pay") == 1


@pytest.mark.parametrize("first", [None, lose_reply, commit_then_fail, failing("timed out")])
async def test_once_cannot_be_confirmed_after_what_may_have_had_an_effect(gateways, upstream, first):
    agent = await gateways.start("pay: once")
    upstream.next("pay", first) if first else None
    again = await refused_repeat(agent, "pay")
    assert "confirm" not in again.receipt
    assert REPEAT not in again.text


async def test_token_is_void_once_the_tool_has_become_once(gateways, upstream):
    refusal = await refused_repeat(await gateways.start())
    agent = await gateways.start("test: once")
    assert ((await confirm(agent, refusal)).verdict, upstream.count("test")) == ("replayed", 1)


@pytest.mark.parametrize(
    ("tools", "config", "listed"),
    [
        ("", "", True),
        ("a: once", "", True),
        ("a: {effect: repeatable, on_repeat: confirm}", "", True),
        ("a: read", "", False),
        ("a: repeatable", "", False),
        ("a: {on_repeat: refuse}", "", False),
        ("", "default: deny", False),
        ("", "mode: observe", False),
        ("", "mode: shadow", False),
    ],
)
async def test_tool_is_listed_only_where_it_can_be_used(gateways, upstream, tools, config, listed):
    async def listing(seen):
        return seen.result({"tools": [{"name": "a"}, {"name": REPEAT, "description": "the server's own"}]})

    upstream.always("tools/list", listing)
    page = (await (await gateways.start(tools, upstream=config)).ask("tools/list")).result
    assert ["confirm" in str(tool) for tool in page["tools"] if tool["name"] == REPEAT] == [True] * listed


async def test_tool_is_listed_once_across_pages(gateways, upstream):
    async def listing(seen):
        last = "cursor" in seen.params
        return seen.result({"tools": [{"name": "look"}]} if last else {"tools": [{"name": "a"}], "nextCursor": "2"})

    upstream.always("tools/list", listing)
    agent = await gateways.start("look: read")
    pages = [(await agent.ask("tools/list", params)).result["tools"] for params in ({}, {"cursor": "2"})]
    assert [tool["name"] for page in pages for tool in page] == ["a", "look", REPEAT]


@pytest.mark.parametrize("name", ["claudecode/toolUseId", "callId", "onceward/call"])
@pytest.mark.parametrize(
    ("rule", "new_call"), [("", "repeat_unconfirmed"), ("click: repeatable", "executed"), ("click: once", "replayed")]
)
async def test_call_id_tells_a_transports_retry_from_a_new_call(gateways, upstream, name, rule, new_call):
    agent = await gateways.start(rule)
    first, retry = [await agent.call("click", meta={name: "call-1"}) for _ in range(2)]
    assert (retry.verdict, upstream.count("click")) == ("replayed", 1)
    assert retry.result["structuredContent"] == first.result["structuredContent"]

    new, its_retry = [await agent.call("click", meta={name: "call-2"}) for _ in range(2)]
    assert (new.verdict, upstream.count("click")) == (new_call, 1 + (new_call == "executed"))
    assert its_retry.verdict == ("replayed" if new_call == "executed" else new_call)
    assert (await agent.call("click", {"other": 1}, meta={name: "call-1"})).verdict == "executed"


@pytest.mark.parametrize(("name", "clicks"), [("callId", 2), ("onceward/call", 1)])
async def test_only_the_applications_own_call_id_outlasts_a_long_pause(gateways, upstream, name, clicks):
    agent = await gateways.start("click: repeatable")
    await agent.call("click", run="r", meta={name: "call-1"})
    gateways.clock.skip("3d")
    await agent.call("click", run="r", meta={name: "call-1"})
    assert upstream.count("click") == clicks


async def test_missed_answer_of_a_tool_with_no_rule_never_passes_for_a_new_one(gateways, upstream):
    agent = await gateways.start("test: {on_repeat: confirm, answer_within: 20ms}")
    gate = upstream.next("test", Gate(saying("1 failed")))
    await agent.call("test")
    gate.open()
    await agent.until_state("succeeded", tool="test")
    gateways.clock.skip("10m")

    later = await agent.call("test")
    assert (later.texts[0], "this is the result from then" in later.texts[-1]) == ("1 failed", True)
    assert ((await agent.call("test")).verdict, len(upstream.requests("test"))) == ("repeat_unconfirmed", 1)


async def test_refusal_says_when_a_repeat_would_leave_out_a_change(gateways, upstream):
    agent = await gateways.start("pay: {ignore: [note]}")
    upstream.next("pay", failing("429 Too Many Requests"))
    same = await refused_repeat(agent, "pay", {"note": "a"})
    changed = await agent.call("pay", {"note": "b"})
    await confirm(agent, changed)

    assert ["without your changes to: note" in it.text for it in (same, changed)] == [False, True]
    assert upstream.effects == [("pay", {"note": "a"})]


@pytest.mark.parametrize(("between", "call_id", "noted"), [(None, None, False), ("fix", None, True), (None, "b", True)])
async def test_missed_answer_is_bare_only_for_what_can_only_be_its_retry(gateways, upstream, between, call_id, noted):
    agent = await gateways.start()
    slow, call = await give_up_on(agent, upstream, "test", run="r")
    slow.open()
    await call
    if between:
        await agent.call(between, run="r")
    answer = await agent.call("test", run="r", meta={"callId": call_id})
    assert (answer.verdict, "[onceward:replayed]" in answer.text) == ("replayed", noted)
