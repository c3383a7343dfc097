"""The upstream gets one stable key for an operation, and with it a second send is safe."""

import pytest

from tests.support.upstream import lose_reply, lose_request

IN_ARGUMENT = "charge: {forward_key: {arg: idempotency_key, within: 24h}, ignore: note}"


def deduplicating(upstream, key_of):
    results = {}

    async def charge(seen):
        if key_of(seen) not in results:
            results[key_of(seen)] = seen.commit()
        return seen.result(results[key_of(seen)])

    async def charge_and_drop(seen):
        await charge(seen)
        return seen.drop()

    upstream.always("charge", charge)
    return charge_and_drop


async def test_model_that_mints_a_key_for_each_try_causes_one_effect(gateways, upstream):
    agent = await gateways.start(IN_ARGUMENT)
    upstream.next("charge", deduplicating(upstream, lambda seen: seen.arguments["idempotency_key"]))

    tries = [await agent.call("charge", {"amount": 5, "note": n, "idempotency_key": f"made-up-{n}"}) for n in range(3)]

    assert [(it.verdict, it.receipt.get("retry")) for it in tries] == [
        ("outcome_unknown", "later"),
        ("executed", None),
        ("replayed", None),
    ]
    sent = {"amount": 5, "note": 0, "idempotency_key": tries[0].operation}
    assert ([seen.arguments for seen in upstream.requests("charge")], upstream.count("charge")) == ([sent, sent], 1)


async def test_key_in_a_header_replaces_the_callers(gateways, upstream):
    agent = await gateways.start("charge: {forward_key: {header: Idempotency-Key, within: 1h}}")
    upstream.next("charge", deduplicating(upstream, lambda seen: seen.headers["idempotency-key"]))

    first, retry = [await agent.call("charge", headers={"idempotency-key": "mine"}) for _ in range(2)]

    assert [seen.headers["idempotency-key"] for seen in upstream.requests("charge")] == [first.operation] * 2
    assert (retry.verdict, upstream.count("charge")) == ("executed", 1)


@pytest.mark.parametrize(
    ("first", "later"),
    [
        (IN_ARGUMENT, "25h"),
        ("charge: {forward_key: {arg: idempotency_key}}", None),
        ("charge: once", IN_ARGUMENT),
        ("charge: {forward_key: {arg: other, within: 24h}}", IN_ARGUMENT),
    ],
    ids=["too late", "only a mark", "first send had no key", "first send had it elsewhere"],
)
async def test_unknown_is_not_sent_again_unless_its_key_still_protects_it(gateways, upstream, first, later):
    agent = await gateways.start(first)
    upstream.next("charge", lose_reply)
    await agent.call("charge")
    if later == "25h":
        gateways.clock.skip(later)
    elif later:
        agent = await gateways.start(later)

    assert ((await agent.call("charge")).receipt["retry"], len(upstream.requests("charge"))) == ("after_operator", 1)


async def test_within_counts_from_the_first_send(gateways, upstream):
    agent = await gateways.start(IN_ARGUMENT)
    upstream.always("charge", lose_request)
    for _ in range(3):
        await agent.call("charge")
        gateways.clock.skip("13h")

    assert len(upstream.requests("charge")) == 2


async def test_two_in_doubt_in_one_run_do_not_hold_each_other(gateways, upstream):
    agent = await gateways.start(IN_ARGUMENT)
    upstream.next("charge", lose_request), upstream.next("charge", lose_request)
    for order in (1, 2):
        await agent.call("charge", {"order": order}, run="r", key=str(order))

    assert [(await agent.call("charge", {"order": order}, run="r")).verdict for order in (1, 2)] == ["executed"] * 2


async def test_listed_schema_loses_the_argument_and_a_modern_server_gets_its_header(gateways, upstream):
    options = {"type": "object", "properties": {"key": {"type": "string", "x-mcp-header": "Key"}}, "required": ["key"]}
    schema = {"type": "object", "properties": {"options": options}}

    async def listing(seen):
        referring = {
            "properties": {"options": {"anyOf": [{"$ref": "#/$defs/O"}, {"type": "null"}]}},
            "$defs": {"O": options},
        }
        return seen.result(
            {"tools": [{"name": "charge", "inputSchema": schema}, {"name": "charge2", "inputSchema": referring}]}
        )

    upstream.always("tools/list", listing)
    agent = await gateways.start('"charge*": {forward_key: {arg: options.key}}')

    plain, referred = (
        tool["inputSchema"]["properties"]["options"] for tool in (await agent.ask("tools/list")).result["tools"][:2]
    )
    answer = await agent.call("charge", modern=True)

    assert plain == referred["anyOf"][0] == {"type": "object", "properties": {}, "required": []}
    (seen,) = upstream.requests("charge")
    assert seen.arguments["options"]["key"] == seen.headers["mcp-param-key"] == answer.operation
    assert (await agent.call("charge", {"options": "text"})).verdict == "denied"


async def test_unknown_is_not_sent_again_if_its_own_arguments_would_go_without_the_key(gateways, upstream):
    agent = await gateways.start("charge: {forward_key: {header: K, within: 24h}, ignore: note}")
    upstream.next("charge", lose_reply)
    await agent.call("charge", {"note": "first"})
    retried = """{when: "args.note == 'again'", forward_key: {header: K, within: 24h}}"""
    agent = await gateways.start(f"charge: {{ignore: note, cases: [{retried}]}}")

    retry = await agent.call("charge", {"note": "again"})

    assert (retry.verdict, retry.receipt["retry"], upstream.count("charge")) == ("outcome_unknown", "after_operator", 1)
