import json
import random

import pytest

from gateway.background import retention
from gateway.telemetry.masking import Mask
from gateway.times import HOUR
from tests.support.collector import attributes_of
from tests.support.faults import query
from tests.support.upstream import saying

CARD = "4242424242424242"


async def echo(seen):
    text = json.dumps({"token": "tok_secret", "said": f"charged {seen.arguments['card']['number']}"})
    return seen.result({"content": [{"type": "text", "text": text}]})


async def test_capture_is_by_tool_and_masked_in_spans_and_the_record(collector, gateways, upstream):
    rules = r"pay: {sensitive: card.number, capture: {mask: token, mask_patterns: '\S+@\S+'}}"
    agent = await gateways.start(rules)
    upstream.always("pay", echo)
    arguments = {"card": {"number": CARD, "brand": "visa"}, "to": "mail ann@example.test"}

    paid, _ = [await agent.call(tool, arguments, run="r") for tool in ("pay", "other")]
    captured, uncaptured = await agent.calls("r")
    (span,) = [it for it in map(attributes_of, await collector.take(4)) if "gen_ai.tool.call.result" in it]

    assert CARD in paid.text
    assert captured["arguments"] == {"card": {"number": "[masked]", "brand": "visa"}, "to": "mail [masked]"}
    assert json.loads(captured["result"]["content"][0]["text"]) == {"token": "[masked]", "said": "charged [masked]"}
    assert [json.loads(span[f"gen_ai.tool.call.{name}"]) for name in ("arguments", "result")] == [
        captured["arguments"],
        captured["result"],
    ]
    assert {"arguments", "result"}.isdisjoint(uncaptured)


async def test_capture_is_sampled_capped_and_encrypted(gateways, upstream, ledger_url, monkeypatch):
    monkeypatch.setattr(random, "random", iter([0.2, 0.3]).__next__)
    rules = "look: {effect: read, capture: {rate: 0.25, max_size: 20B, arguments: false}}"
    agent = await gateways.start(rules, environment={"ONCEWARD_LEDGER_KEY": "k" * 32})
    upstream.always("look", saying("é" * 100))

    for _ in range(2):
        await agent.call("look", run="r")
    kept, passed_over = await agent.calls("r")

    assert (kept["result"], "arguments" in kept, "result" in passed_over) == ('{"content":[{"type":…', False, False)
    assert b"content" not in bytes(query(ledger_url, "SELECT captured FROM calls ORDER BY id")[0][0])


async def test_sensitive_fields_are_masked_for_operators_and_in_refusals(gateways, upstream):
    agent = await gateways.start("pay: {on_repeat: refuse}", top="sensitive: [NUMBER, token]")
    upstream.always("pay", echo)

    first, again = [await agent.call("pay", {"card": {"number": int(CARD)}}) for _ in range(2)]
    shown = json.dumps(await agent.operation(first.operation))

    for text in (shown, again.text):
        assert ("charged [masked]" in text, CARD in text, "tok_secret" in text) == (True, False, False)


@pytest.mark.parametrize(
    ("value", "masked"),
    [
        ({"a": [{"pin": {"x": 1}}], "spin": 2}, {"a": [{"pin": "[masked]"}], "spin": 2}),
        ({"pin": 'a"b\\c', "log": 'sent "a\\"b\\\\c"'}, {"pin": "[masked]", "log": 'sent "[masked]"'}),
        ({"pin": "secret", "by": {"secret": 1}}, {"pin": "[masked]", "by": {"[masked]": 1}}),
        ('Made {"PIN" : "1234", "n": 1}, so use 1234', 'Made {"PIN" : "[masked]", "n": 1}, so use [masked]'),
        ('{"pin":1}\n{"pin":[2, {}]}', '{"pin":"[masked]"}\n{"pin":"[masked]"}'),
        ("{'pin': '12', 'spin': 3}", "{'pin': \"[masked]\", 'spin': 3}"),
        ('```json\n{"pin": "cut sho', '```json\n{"pin": "[masked]"'),
        (r'log: "{\"pin\": \"12\"}"', r'log: "{\"pin\": "[masked]"'),
        ({"text": '{ "n": 1 }'}, {"text": '{ "n": 1 }'}),
    ],
)
def test_mask_finds_a_field_and_its_echoes(value, masked):
    assert Mask([("pin",)], value)(value) == masked


@pytest.mark.parametrize(
    "path", ["cards[].number", "cards[*].number", "cards[0].number", "cards.0.number", "$.cards", "result.cards"]
)
def test_path_may_be_written_as_for_jq_or_jsonpath(path):
    masked = Mask([tuple(path.split("."))])({"cards": [{"number": CARD}], "number": 1})
    assert (CARD in str(masked), masked["number"]) == (False, 1)


@pytest.mark.parametrize("cards", [[{"number": CARD}], {"visa": {"number": CARD}}])
def test_star_stands_for_any_item(cards):
    assert CARD not in str(Mask([("cards", "*", "number")])({"cards": cards}))


async def test_capture_of_a_replay_does_not_show_what_the_first_call_sent(gateways, upstream):
    agent = await gateways.start("pay: {key: {of: args.order, compare: order}, sensitive: number, capture: true}")
    upstream.always("pay", echo)

    answers = [await agent.call("pay", {"order": 1, "card": {"number": it}}, run="r") for it in (CARD, "5555")]

    assert (answers[1].verdict, CARD in str(await agent.calls("r"))) == ("replayed", False)


async def test_record_of_calls_is_paged_and_pruned(gateways):
    agent = await gateways.start("look: read", upstream="default: once")
    for tool in ("look", "pay", "pay"):
        await agent.call(tool, run="r")

    first = (await agent.api("GET", "/v1/runs/r/calls", limit=2)).json()
    rest = (await agent.api("GET", "/v1/runs/r/calls", cursor=first["next"])).json()

    assert [call["decision"] for call in first["items"] + rest["items"]] == ["forwarded", "executed", "replayed"]
    gateways.clock.skip("2h")
    await retention.prune_all(agent.gateway.ledger, HOUR)
    assert await agent.calls("r") == []
