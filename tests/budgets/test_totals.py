"""Budgets of money and time, a principal's budgets, and `sums`."""

import asyncio
from collections import Counter

import pytest

from tests.support.faults import query
from tests.support.rejections import busy
from tests.support.upstream import lose_reply

PRICES = "prices: {house: {input: 3, output: 15}}\n"
SUMS = """
"refund*":
  sums:
    - {of: args.amount, max: 1, per: run}
    - {of: args.amount, max: 1.5, per: 24h, by: args.customer}
"""


async def test_hundred_parallel_calls_over_two_replicas_put_exactly_ten_through(gateways, upstream):
    replicas = [await gateways.start("look: read", top="budgets: {run: {turns: 10}}") for _ in range(2)]
    calls = (replicas[n % 2].call(("look", "pay", "pay")[n % 3], {"n": n}, run="r") for n in range(100))

    answers = await asyncio.gather(*calls)

    assert (len(upstream.seen), sum(answer.verdict == "budget_exhausted" for answer in answers)) == (10, 90)


@pytest.mark.parametrize("limit", ["turns", "calls", "writes"])
async def test_principals_limit_binds_all_its_runs_until_the_period_has_passed(gateways, upstream, limit):
    replicas = [await gateways.start(top=f"budgets: {{principal: {{per: 1h, {limit}: 5}}}}") for _ in range(2)]

    answers = await asyncio.gather(*(replicas[n % 2].call("pay", {"n": n}, run=f"r{n}") for n in range(20)))
    gateways.clock.skip("59m")
    early = await replicas[0].call("pay", run="new")
    gateways.clock.skip("2m")

    assert Counter(answer.verdict for answer in answers) == {"executed": 5, "budget_exhausted": 15}
    assert f"This caller has reached its limit of 5 {limit} per 1h" in early.text
    assert (await replicas[0].call("pay", run="new")).verdict == "executed"


async def test_principals_own_limits_override_field_by_field(gateways):
    ann = "{token: a, budgets: {run: {calls: 3}, principal: {writes: 1}}}"
    top = f"budgets: {{run: {{calls: 1, turns: 2}}}}\nprincipals: {{ann: {ann}, bob: {{token: b}}}}"
    agent = await gateways.start("look: read", top=top)

    async def passed(tool, token):
        answers = [await agent.call(tool, {"n": n}, token=token, run=tool) for n in range(4)]
        return sum(answer.verdict != "budget_exhausted" for answer in answers)

    assert [await passed("look", "a"), await passed("look", "b"), await passed("pay", "a")] == [2, 1, 1]


async def test_write_with_no_effect_is_given_back_to_the_principal(gateways, upstream):
    agent = await gateways.start(top="budgets: {principal: {writes: 1}}")
    upstream.next("pay", busy)
    verdicts = [(await agent.call("pay", {"n": n})).verdict for n in range(3)]
    assert verdicts == ["upstream_unavailable", "executed", "budget_exhausted"]


@pytest.mark.parametrize(("whose", "other_run"), [("run", None), ("principal", "budget_exhausted")])
async def test_cost_stops_the_first_call_after_it_is_reached(gateways, whose, other_run):
    agent = await gateways.start("look: read", top=PRICES + f"budgets: {{{whose}: {{cost: 0.9}}}}")
    usage = {"model": "house", "input_tokens": 100_000}

    answers = [await agent.call("look", run="r", usage=usage) for _ in range(3)]

    assert [answer.verdict for answer in answers] == [None, None, "budget_exhausted"]
    assert "$0.9 in cost" in answers[-1].text
    assert "Stop now, and report" in answers[-1].text
    assert (await agent.call("look", run="other")).verdict == other_run


async def test_duration_binds_only_a_named_run(gateways):
    agent = await gateways.start("look: read", top="budgets: {run: {duration: 20m}}")
    verdicts = []
    for _ in range(3):
        verdicts.append([(await agent.call("look", run=run)).verdict for run in ("r", None)])
        gateways.clock.skip("11m")
    assert verdicts == [[None, None], [None, None], ["budget_exhausted", None]]


@pytest.mark.parametrize("tool", ["look", "pay"])
async def test_model_is_warned_once_near_a_limit(gateways, tool):
    agent = await gateways.start("look: read", top="budgets: {run: {calls: 10}}")

    answers = [await agent.call(tool, {"n": n}, run="r") for n in range(11)]

    assert [n for n, answer in enumerate(answers, 1) if "[onceward:budget_warning]" in answer.text] == [8]
    assert answers[7].texts[0] == "done 8"
    assert "80% of its limit of 10 calls" in answers[7].texts[1]


async def test_sum_is_exact_and_shared_by_the_tools_of_its_rule(gateways, upstream):
    replicas = [await gateways.start(SUMS) for _ in range(2)]
    tools = ("refund", "refund_part")

    await asyncio.gather(
        *(replicas[n % 2].call(tools[n % 3 % 2], {"amount": 0.1, "customer": n}, run="r") for n in range(30))
    )

    assert len(upstream.effects) == 10


async def test_sum_over_a_period_is_kept_for_each_value_of_by(gateways):
    agent = await gateways.start(SUMS)

    async def refund(run, customer):
        return await agent.call("refund", {"amount": 1, "customer": customer}, run=run)

    answers = [await refund("a", 7), await refund("b", "7"), await refund("b", 8)]
    gateways.clock.skip("25h")

    assert [answer.verdict for answer in answers] == ["executed", "budget_exhausted", "executed"]
    assert "limited to 1.5 per 1d for each `customer`, and 0.5 is left" in answers[1].text
    assert [(await refund(run, 7)).verdict for run in ("b", "c")] == ["budget_exhausted", "executed"]


async def test_value_that_is_negative_or_no_number_buys_no_room(gateways, upstream):
    agent = await gateways.start(SUMS, top="loops: false")
    await agent.call("refund", {"amount": 1, "customer": 1}, run="r")
    odd = [{"amount": value, "customer": 1} for value in (-5, "1", True, None, [1], 1e300, 1e-300)]

    verdicts = {(await agent.call("refund", arguments, run="r")).verdict for arguments in [*odd, {"amount": 0}]}

    assert (verdicts, len(upstream.effects)) == ({"budget_exhausted"}, 1)


async def test_only_what_may_have_happened_counts_toward_a_sum(gateways, upstream):
    agent = await gateways.start(SUMS)
    upstream.next("refund", busy)
    upstream.next("refund", lose_reply)

    async def refund(key):
        return await agent.call("refund", {"amount": 1, "customer": key}, run="r", key=key)

    answers = [await refund(key) for key in "abc"]
    await agent.resolve(answers[1].operation, "not_applied")
    answers += [await refund("c"), await refund("c")]

    verdicts = ["upstream_unavailable", "outcome_unknown", "budget_exhausted", "executed", "replayed"]
    assert [answer.verdict for answer in answers] == verdicts


async def test_refunds_do_not_pile_up(gateways, upstream):
    agent = await gateways.start("pay: {sums: [{of: args.amount, max: 1}]}")
    for _ in range(5):
        upstream.next("pay", busy)

    for n in range(7):
        await agent.call("pay", {"amount": 1, "n": n}, run="r")

    assert (upstream.count("pay"), query(gateways.ledger_url, "SELECT amount FROM meters")) == (1, [("1",)])


@pytest.mark.parametrize(("second", "sent"), [("args.tip", 2), ("args.amount", 3)])
async def test_entries_that_share_a_total_add_each_value_once(gateways, upstream, second, sent):
    entries = f"{{name: money, of: args.amount, max: 100}}, {{name: money, of: {second}, max: 100}}"
    agent = await gateways.start(f"pay: {{sums: [{entries}]}}")
    for n in range(5):
        await agent.call("pay", {"amount": 30, "tip": 5, "n": n}, run="r")
    assert upstream.count("pay") == sent


@pytest.mark.parametrize("of", ["args.order.amount", "args.order.amount * 2"])
async def test_counted_argument_cannot_be_sent_again_in_another_letter_case(gateways, upstream, of):
    agent = await gateways.start(f"pay: {{sums: [{{of: {of}, max: 100, by: args.to}}]}}")
    honest = {"order": {"amount": 1}, "to": "a", "notes": {"Amount": "small"}}

    for twin in ({"order": {"amount": 1, "Amount": 5000}}, {"ORDER": {"amount": 5000}}, {"To": "b"}):
        assert "only in letter case" in (await agent.call("pay", honest | twin)).text
    await agent.call("pay", honest)

    assert upstream.effects == [("pay", honest)]
