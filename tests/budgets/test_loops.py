import asyncio

import pytest

from tests.support.rejections import busy
from tests.support.upstream import Gate, lose_reply, saying, succeed

RULES = "look: read\npeek: read\nstatus: {effect: read, poll: true}\nclick: repeatable\ntap: repeatable\ndrop: deny"
LOOPED = ["ok", "ok", "warned", "warned", "warned", "blocked"]


def fate(answer):
    text = answer.error["message"] if answer.error else answer.text
    return "blocked" if answer.verdict == "loop_detected" else "warned" if "[onceward:loop_warning]" in text else "ok"


async def fates(agent, calls, run="r"):
    return [fate(await agent.call(*call if isinstance(call, tuple) else (call,), run=run)) for call in calls]


async def failing(seen):
    return seen.tool_error(f"no such thing as {seen.arguments}")


@pytest.fixture
async def agent(gateways, upstream):
    for tool in ("look", "peek", "status", "click", "tap"):
        upstream.always(tool, saying("the same"))
    return await gateways.start(RULES)


@pytest.mark.parametrize(("tool", "sent"), [("look", 6), ("click", 5), ("pay", 1), ("drop", 0)])
async def test_same_call_with_the_same_result_is_warned_and_then_refused(agent, upstream, tool, sent):
    assert await fates(agent, [tool] * 6) == LOOPED
    assert len(upstream.requests(tool)) == sent
    assert await fates(agent, [tool], run="another") == ["ok"]


@pytest.mark.parametrize("cycle", [["look", "peek"], ["click", "tap"], [("look", {"n": n}) for n in range(9)]])
async def test_cycle_is_a_loop(agent, cycle):
    assert await fates(agent, cycle * 6) == [fate for fate in LOOPED for _ in cycle]


async def test_warning_leaves_the_result_whole_and_a_refusal_one_block(agent):
    read, refusal = [[await agent.call(tool, run=tool) for _ in range(3)][-1] for tool in ("look", "drop")]
    assert (read.texts[0], len(read.texts)) == ("the same", 2)
    assert (refusal.text.startswith("[onceward:denied]"), len(refusal.texts), fate(refusal)) == (True, 1, "warned")


@pytest.mark.parametrize("tool", ["look", "click", "pay"])
async def test_errors_from_one_tool_with_changing_arguments_are_a_loop(agent, upstream, tool):
    upstream.always(tool, failing)
    assert await fates(agent, [(tool, {"n": n}) for n in range(6)]) == LOOPED


async def test_protocol_errors_carry_the_warning_in_their_message(agent, upstream):
    async def broken(seen):
        return seen.rpc_error(-32603, "boom")

    upstream.always("look", broken)
    assert await fates(agent, ["look"] * 6) == LOOPED


async def test_something_learnt_from_another_tool_ends_a_streak_of_errors(agent, upstream):
    upstream.always("look", failing)
    calls = [("look", {"n": n}) for n in range(6)]
    assert (await fates(agent, [*calls, "peek", ("look", {"n": 7})]))[-3:] == ["blocked", "ok", "ok"]


async def test_wanted_repeats_polls_and_different_calls_are_left_alone(agent, upstream):
    upstream.always("click", succeed)
    calls = ["click"] * 10 + ["status"] * 40 + [("look", {"n": n}) for n in range(10)]
    assert set(await fates(agent, calls)) == {"ok"}
    assert (upstream.count("click"), len(upstream.requests("status"))) == (10, 40)


async def test_new_effect_clears_a_loop_and_a_new_read_does_not(agent):
    await fates(agent, ["look"] * 5)
    assert await fates(agent, ["peek", "look", "pay", "look"]) == ["ok", "blocked", "ok", "ok"]


async def test_new_result_clears_a_loop(agent, upstream):
    await fates(agent, ["look"] * 4)
    upstream.next("look", saying("news"))
    assert await fates(agent, ["look"] * 3) == ["ok"] * 3


async def test_polled_read_gives_its_news_though_it_was_refused_as_a_loop(agent, upstream):
    for _ in range(8):
        upstream.next("look", saying("running"))
    upstream.always("look", saying("done"))

    *_, last, done = [await agent.call("look", run="r") for _ in range(9)]

    assert (last.verdict, "running" in last.text, "not sent" in last.text) == ("loop_detected", True, False)
    assert done.texts == ["done"]


async def test_answer_that_has_changed_is_given_even_if_it_is_not_new(agent, upstream):
    for state in ["on"] * 7 + ["off", "on"] * 7:
        upstream.next("look", saying(state))
    assert (await fates(agent, ["look"] * 21))[5:] == ["blocked"] * 2 + ["ok"] * 14


async def test_missing_files_do_not_block_one_that_exists(agent, upstream):
    for _ in range(7):
        upstream.next("look", failing)
    await fates(agent, [("look", {"n": n}) for n in range(6)])

    missing, found = [await agent.call("look", {"n": n}, run="r") for n in (6, 7)]

    assert (missing.verdict, "no such thing as {'n': 6}" in missing.text) == ("loop_detected", True)
    assert found.texts == ["the same"]


async def test_file_that_has_gone_is_news_among_other_missing_files(agent, upstream):
    await fates(agent, [("look", {"n": 0})])
    upstream.always("look", failing)
    await fates(agent, [("look", {"n": n}) for n in range(1, 7)])
    assert (await agent.call("look", {"n": 0}, run="r")).texts[0] == "no such thing as {'n': 0}"


@pytest.mark.parametrize("tool", ["look", "click"])
async def test_same_call_that_fails_in_a_new_way_each_time_is_no_loop(agent, upstream, tool):
    async def fewer_failures(seen):
        return seen.tool_error(f"{20 - len(upstream.seen)} tests failed")

    upstream.always(tool, fewer_failures)
    assert set(await fates(agent, [tool] * 16)) == {"ok"}


@pytest.mark.parametrize("tool", ["look", "click", "pay"])
async def test_errors_that_say_different_things_get_three_times_as_long(agent, upstream, tool):
    upstream.always(tool, failing)
    calls = [(tool, {"name": name}) for name in "abcdefghijklmnop"]
    assert await fates(agent, calls) == ["ok"] * 8 + ["warned"] * 7 + ["blocked"]


async def test_same_click_is_no_loop_while_the_page_changes(agent, upstream):
    async def page(seen):
        return await saying(f"page {len(upstream.requests('click'))}")(seen)

    upstream.always("look", page)
    assert set(await fates(agent, ["click", "look"] * 8)) == {"ok"}
    assert "blocked" in await fates(agent, ["click", "peek"] * 6)


async def confirmed_repeats(agent, times):
    """The fate of a tool with no rule, called once and then repeated with the token of each refusal."""
    answers = [await agent.call("pay", run="r")]
    for _ in range(times):
        refused = await agent.call("pay", run="r")
        assert (refused.verdict, fate(refused)) == ("repeat_unconfirmed", "ok")
        answers.append(await agent.call("onceward_repeat", {"confirm": refused.receipt["confirm"]}, run="r"))
    return [fate(answer) for answer in answers]


async def test_confirmed_repeats_with_new_answers_are_no_loop(agent, upstream):
    assert (set(await confirmed_repeats(agent, 9)), upstream.count("pay")) == ({"ok"}, 10)


async def test_confirmed_repeats_with_the_same_answer_are_a_loop(agent, upstream):
    upstream.always("pay", saying("the same"))
    assert (await confirmed_repeats(agent, 5), len(upstream.requests("pay"))) == (LOOPED, 5)


async def test_each_of_many_different_repeats_gets_its_token(agent):
    answers = [await agent.call("pay", {"n": n}, run="r") for n in [*range(7)] * 2]
    assert {(answer.verdict, fate(answer)) for answer in answers[7:]} == {("repeat_unconfirmed", "ok")}


async def test_already_applied_is_no_loop(gateways):
    agent = await gateways.start("pay: {on_repeat: refuse}")
    answers = [await agent.call("pay", run="r") for _ in range(8)]
    assert {(answer.verdict, fate(answer)) for answer in answers[1:]} == {("already_applied", "ok")}


async def test_pause_clears_a_loop_and_trying_again_does_not(agent, gateways):
    assert set((await fates(agent, ["look"] * 70))[5:]) == {"blocked"}
    later = []
    for pause in ("4m", "4m", "5m"):
        gateways.clock.skip(pause)
        later += await fates(agent, ["look"])
    assert later == ["blocked", "blocked", "ok"]


async def test_streak_of_errors_lets_a_write_try_after_each_pause(agent, gateways, upstream):
    for _ in range(6):
        upstream.next("pay", failing)
    await fates(agent, [("pay", {"n": n}) for n in range(5)])

    later = []
    for n in range(7):
        gateways.clock.skip("2m")
        later += await fates(agent, [("pay", {"later": n})])

    assert later == ["blocked", "blocked", "warned", "blocked", "blocked", "ok", "ok"]


async def test_retries_that_the_gateway_invited_are_no_loop(gateways, upstream):
    agent = await gateways.start("pay: {answer_within: 5ms}")
    gate = upstream.next("pay", Gate())
    upstream.always("mail", busy)

    waiting = await fates(agent, ["pay", "mail"] * 8)
    gate.open()
    await agent.until_state("succeeded")

    assert set(waiting) == {"ok"}
    assert (await agent.call("pay", run="r")).text == "done 1"


async def test_joins_are_no_loop(agent, upstream):
    gate = upstream.next("pay", Gate())
    burst = asyncio.gather(*(agent.call("pay", run="r") for _ in range(9)))
    await gate.reached.wait()
    await agent.until_joined(8)
    gate.open()
    assert {fate(answer) for answer in [*await burst, await agent.call("pay", run="r")]} == {"ok"}


@pytest.mark.parametrize(("outcome", "verdict"), [("applied", "replayed"), ("not_applied", "executed")])
async def test_loop_does_not_withhold_what_an_operator_has_settled(agent, upstream, outcome, verdict):
    upstream.next("pay", lose_reply)
    assert await fates(agent, ["pay"] * 6) == LOOPED
    await agent.resolve((await agent.operations())[0]["id"], outcome)
    assert (await agent.call("pay", run="r")).verdict == verdict


@pytest.mark.parametrize(
    ("top", "run", "expected", "recorded"),
    [
        ("", None, ["ok"] * 6, "recorded"),
        ("loops: {unnamed_runs: true}", None, LOOPED, "blocked"),
        ("loops: false", "r", ["ok"] * 6, None),
        ("loops: {warn: 2, block: 3}", "r", ["ok", "warned", "warned", *["blocked"] * 3], "blocked"),
        ("mode: observe", "r", ["ok"] * 6, "recorded"),
    ],
)
async def test_settings_say_where_loops_are_stopped(gateways, upstream, top, run, expected, recorded):
    upstream.always("look", saying("the same"))
    agent = await gateways.start(RULES, top=top)

    assert await fates(agent, ["look"] * 6, run) == expected
    (only,) = (await agent.api("GET", "/v1/runs")).json()["items"]
    assert (await agent.calls(only["run"]))[-1]["loop"] == recorded


async def test_each_mcp_session_can_be_its_own_unnamed_run(gateways, upstream):
    upstream.always("look", saying("the same"))
    agent = await gateways.start(RULES, top="run_per_session: true\nloops: {unnamed_runs: true}")

    first = [fate(await agent.call("look", session="one")) for _ in range(6)]

    assert (first, fate(await agent.call("look", session="two"))) == (LOOPED, "ok")
    assert (await agent.call("pay", session="one")).verdict == "executed"
    assert (await agent.call("pay", session="two")).verdict == "repeat_unconfirmed"


async def test_loop_is_counted_across_replicas_and_restarts(agent, gateways):
    other = await gateways.start(RULES)
    seen = [fate(await (agent, other)[n % 2].call("look", run="r")) for n in range(5)]
    await agent.stop()
    await other.stop()
    assert seen + await fates(await gateways.start(RULES), ["look"]) == LOOPED


async def test_quiet_run_gives_up_its_memory_and_its_loop_is_still_found(gateways, upstream, monkeypatch):
    monkeypatch.setattr("gateway.pipeline.run_cache._CROWD", 1)
    agent = await gateways.start("look: read")
    upstream.always("look", saying("the same"))
    for _ in range(5):
        await agent.call("look", run="quiet")
    await agent.gateway.call_recorder.flush()

    gateways.clock.skip("1m")
    await agent.call("look", run="other")

    assert [len(it.recent.calls) for it in agent.gateway.run_cache._known.values()] == [0, 1]
    assert (await agent.call("look", run="quiet")).verdict == "loop_detected"


async def test_busy_run_keeps_its_memory_in_a_crowd(agent, monkeypatch):
    monkeypatch.setattr("gateway.pipeline.run_cache._CROWD", 1)
    await fates(agent, ["look"] * 2)

    await agent.call("peek", run="other")

    assert [len(it.recent.calls) for it in agent.gateway.run_cache._known.values()] == [2, 1]


async def test_quiet_run_keeps_its_memory_while_a_call_is_in_flight(agent, gateways, upstream, monkeypatch):
    monkeypatch.setattr("gateway.pipeline.run_cache._CROWD", 1)
    await fates(agent, ["look"] * 2)
    gateways.clock.skip("1m")
    slow = upstream.next("look", Gate(saying("the same")))

    calling = asyncio.create_task(agent.call("look", run="r"))
    await slow.reached.wait()
    await agent.call("peek", run="other")
    slow.open()

    assert fate(await calling) == "warned"
    gateways.clock.skip("1m")
    await agent.call("peek", run="third")
    assert [len(it.recent.calls) for it in agent.gateway.run_cache._known.values()] == [0, 0, 1]


async def test_quiet_run_keeps_its_memory_while_it_is_looked_up(agent, gateways, monkeypatch):
    monkeypatch.setattr("gateway.pipeline.run_cache._CROWD", 1)
    await fates(agent, ["look"] * 5)
    gateways.clock.skip("1m")
    agent.gateway.run_cache.invalidate()
    glance = agent.gateway.ledger.read_inline

    async def overtaken(question):
        monkeypatch.setattr(agent.gateway.ledger, "read_inline", glance)
        answer = await glance(question)
        await agent.call("peek", run="other")
        return answer

    monkeypatch.setattr(agent.gateway.ledger, "read_inline", overtaken)

    assert await fates(agent, ["look"] * 2) == ["blocked"] * 2
    assert agent.gateway.ledger.read_inline is glance


async def test_slow_call_does_not_keep_other_quiet_runs_in_memory(agent, gateways, upstream, monkeypatch):
    monkeypatch.setattr("gateway.pipeline.run_cache._CROWD", 1)
    slow = upstream.next("look", Gate())
    calling = asyncio.create_task(agent.call("look", run="slow"))
    await slow.reached.wait()

    for run in ("first", "second", "third"):
        await agent.call("peek", run=run)
        gateways.clock.skip("1m")
    kept = [len(it.recent.calls) for it in agent.gateway.run_cache._known.values()]
    slow.open()
    await calling

    assert kept == [0, 0, 0, 1]


async def test_call_in_flight_is_judged_though_its_run_is_forgotten(agent, upstream, monkeypatch):
    monkeypatch.setattr("gateway.pipeline.run_cache._CROWD", 1)
    monkeypatch.setattr("gateway.pipeline.run_cache._MOST_RUNS", 1)
    await fates(agent, ["look"] * 2)
    slow = upstream.next("look", Gate(saying("the same")))

    calling = asyncio.create_task(agent.call("look", run="r"))
    await slow.reached.wait()
    await agent.call("peek", run="other")
    slow.open()

    assert fate(await calling) == "warned"
