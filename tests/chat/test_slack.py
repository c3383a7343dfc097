"""Approvals and unknown writes in Slack, against a stand-in for it."""

import asyncio
import json
import re

import pytest
from aiohttp import web

from gateway.config.document import BadConfig
from gateway.operator.slack import clicks, hooks, posting, store
from tests.chat.stand_in import Slack, signed, within
from tests.support.client import until
from tests.support.shop import BEFORE, decide, open_shop, rules
from tests.support.upstream import lose_reply

LEAD, BOSS, STRANGER = "U0LEAD", "U0BOSS", "U0STRANGER"
PEOPLE = f"principals: {{lead: {{slack: {LEAD}, role: approver}}, boss: {{slack: {BOSS}, role: operator}}}}\n"
HELD = rules(BEFORE, "approval: true")
CARD = "4242424242424242"
REFUND = {"id": 7, "amount": 5, "card": CARD}
HOSTILE = "<!channel> <@U0BOSS> @here <#C0X> <https://evil.example|the console> [x](https://evil.example) evil.com"
LIVE = re.compile(r"<[!@#h]|@\w|://|evil\.")


@pytest.fixture
async def slack(monkeypatch):
    monkeypatch.setattr("gateway.background.webhooks.POLL_SECONDS", 0.02)
    monkeypatch.setattr(hooks, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(posting, "SWEEP_SECONDS", 0.1)
    monkeypatch.setattr(clicks, "ANSWER_SECONDS", 60)
    async with Slack().serving() as slack:
        yield slack


@pytest.fixture
def start(gateways, upstream, slack):
    open_shop(upstream)
    return lambda tools=HELD, people=PEOPLE: gateways.start(tools, top=slack.section() + people + "sensitive: [card]")


async def send(agent, request):
    return (await agent.http.post("/slack/interactions", **request)).status_code


async def click(agent, message, *what):
    assert await send(agent, signed(message.click(*what))) == 200


async def decisions(agent, operation):
    return [(it["status"], it["decided_by"]) for it in (await agent.operation(operation))["approvals"]]


async def test_click_approves_once_under_the_name_of_who_clicked(start, slack, upstream):
    agent = await start()
    held = await agent.call("refund", REFUND, reason=f"the card {CARD} was charged twice")
    asked = await slack.showing("waits for approval")

    await asyncio.gather(*(click(agent, asked, "Approve", LEAD, "checked the order") for _ in range(2)))
    await slack.showing("Approved, and not sent yet")
    verdicts = [(await agent.call("refund", REFUND)).verdict for _ in range(2)]
    await click(agent, asked, "Approve", LEAD)
    done = await slack.showing("*Approved*")

    assert all(text in asked.text for text in ('"amount": 5', '"status": "paid"', "charged twice", "Not reversible"))
    assert CARD not in json.dumps(asked.body)
    assert (verdicts[0], upstream.count("refund")) == ("executed", 1)
    events = (await agent.operation(held.operation))["events"]
    assert [(it["actor"], it["note"]) for it in events if it["kind"] == "approved"] == [("lead", "checked the order")]
    assert (list(slack.messages), done.buttons) == ([asked.ts], {})
    assert "Decided by: lead" in done.text and "amount" not in done.text


async def test_forged_or_old_request_and_a_strangers_click_do_nothing(start, slack):
    agent = await start()
    held = await agent.call("refund", REFUND)
    asked = await slack.showing("waits for approval")
    good, strangers = asked.click("Approve", LEAD), asked.click("Approve", STRANGER)
    forged = [
        {"content": good},
        signed(good, secret="another secret"),
        signed(strangers) | {"content": strangers.replace(STRANGER, LEAD)},
        signed(good, age=301),
        signed(good, age=-600),
        signed(good) | {"content": b"\xff"},
    ]

    assert [await send(agent, request) for request in forged] == [403] * len(forged)
    assert [await send(agent, signed(body)) for body in (strangers, "ssl_check=1", "payload=%5B")] == [200] * 3
    await slack.told(STRANGER, "you are no approver")
    assert await decisions(agent, held.operation) == [("waiting", None)]


async def test_replayed_click_does_nothing_even_where_a_new_one_would(start, slack):
    first = await start()
    held = await first.call("refund", REFUND)
    asked = await slack.showing("waits for approval")
    request = signed(asked.click("Approve", STRANGER))
    await send(first, request)
    promoted = await start(people=PEOPLE.replace(LEAD, STRANGER))

    await send(promoted, request)
    assert await decisions(first, held.operation) == [("waiting", None)]
    await click(promoted, asked, "Approve", STRANGER)
    assert await decisions(first, held.operation) == [("approved", "lead")]


async def test_click_on_evidence_that_has_changed_does_nothing(start, slack, upstream):
    agent, orders = await start(), open_shop(upstream)
    held = await agent.call("refund", REFUND)
    old = await slack.showing("waits for approval")
    orders[7] = {"total": 9000}
    await agent.call("refund", REFUND)
    new, void = await slack.showing("9000"), await slack.showing("void")

    for label in ("Approve", "Deny"):
        await click(agent, old, label, LEAD)

    await slack.told(LEAD, "not the digest of the present evidence")
    assert await decisions(agent, held.operation) == [("void", None), ("waiting", None)]
    assert (void.ts, void.buttons, list(new.buttons)) == (old.ts, {}, ["Approve", "Deny"])


async def test_only_those_whom_the_rule_names_decide(start, slack):
    agent = await start(rules("approval: {by: lead}"))
    held = await agent.call("refund", REFUND)
    asked = await slack.showing("Approvers: lead")

    await click(agent, asked, "Approve", BOSS)
    await slack.told(BOSS, "only lead may decide")
    await click(agent, asked, "Deny", LEAD, "wrong order")

    assert await decisions(agent, held.operation) == [("denied", "lead")]
    assert "wrong order" in (await agent.call("refund", REFUND)).text


async def test_only_an_operator_resolves_and_only_what_the_message_showed(start, slack, upstream):
    agent = await start()
    upstream.next("pay", lose_reply)
    lost = await agent.call("pay", REFUND, key="k")
    asked = await slack.showing("outcome is unknown")

    await click(agent, asked, "It happened", LEAD)
    await slack.told(LEAD, "only an operator")
    await click(agent, asked, "It did not happen", BOSS)
    settled = await slack.showing("Settled: it did not happen")
    upstream.next("pay", lose_reply)
    again = await agent.call("pay", REFUND, key="k")
    await click(agent, asked, "It did not happen", BOSS)
    await slack.told(BOSS, "look again")
    assert (await agent.operation(again.operation))["state"] == "unknown"
    await click(agent, await slack.showing("outcome is unknown"), "It happened", BOSS)
    await slack.showing("Settled: it happened")

    assert [label for label, button in asked.buttons.items() if "confirm" in button] == ["It did not happen"]
    assert '"amount": 5' in asked.text and CARD not in asked.text and lost.operation in asked.text
    assert (settled.ts, "Resolved by: boss" in settled.text) == (asked.ts, True)
    assert ((await agent.call("pay", REFUND, key="k")).verdict, upstream.count("pay")) == ("replayed", 2)


async def test_replicas_post_once_and_a_restarted_one_shows_what_was_decided_elsewhere(start, slack, gateways):
    replicas = [await start(), await start()]
    held = [await replicas[number % 2].call("refund", {"id": number}) for number in range(4)]
    ledger = replicas[0].gateway.ledger

    async def all_are_posted():
        return len(await ledger.read(store.messages)) == 4 and not await ledger.read(store.busy_for)

    await until(all_are_posted)
    for replica in replicas:
        await replica.stop()
    # A replica that was stopped in its turn holds it this long.
    gateways.clock.skip("31s")
    restarted = await start()

    await decide(restarted, held[0].operation, "deny")
    assert "Decided by: operator" in (await slack.showing("Denied")).text
    gateways.clock.skip("61m")
    await until(lambda: gateways.clock.skip("1s") or sum("expired" in it.text for it in slack.messages.values()) == 3)

    assert (slack.calls.count("chat.postMessage"), [it.buttons for it in slack.messages.values()]) == (4, [{}] * 4)


async def test_agents_text_neither_mentions_nor_links(start, slack):
    agent = await start("'*': {approval: true}")
    await agent.call(HOSTILE, {HOSTILE: f"{HOSTILE}\u202e\u3164"}, reason=HOSTILE, run=HOSTILE)
    asked = await slack.showing("waits for approval")

    heading, *rest = asked.body["blocks"]
    assert "evil" not in json.dumps([heading, asked.body["text"]])
    assert [part for part in within(rest) if part.get("type") == "mrkdwn"] == []
    assert LIVE.findall(json.dumps(rest, ensure_ascii=False)) == []
    assert asked.text.count("evil[.]com") == 5 and "⟨U+202E⟩⟨U+3164⟩" in asked.text


@pytest.mark.parametrize(
    "filler", ["x" * 100_000, "\U0001f600" * 9000, '"\n<a' * 3000], ids=["long", "wide", "escaped"]
)
async def test_evidence_that_does_not_fit_is_cut_and_cannot_be_approved_there(start, slack, filler):
    agent = await start(rules("approval: true"))
    await agent.call(
        "refund", {"memo": filler, "to": "hidden"}, reason=filler[:2000], run=filler[:200].replace("\n", "")
    )
    asked = await slack.showing("not all of the evidence")
    assert list(asked.buttons) == ["Deny"]


async def test_after_a_429_no_replica_calls_until_slack_allows(start, slack, gateways):
    agent, _ = await start(), await start()
    slack.answers = [
        web.json_response({"ok": False, "error": "ratelimited"}, status=429, headers={"retry-after": "600"}),
        web.Response(status=503, text="<html>", content_type="text/html"),
    ]
    await agent.call("refund", {"id": 1})
    await agent.call("refund", {"id": 2})
    await until(lambda: agent.gateway.ledger.read(lambda tx: store.busy_for(tx) > 500_000))
    gateways.clock.skip("5m")
    await asyncio.sleep(0.2)
    assert slack.calls == ["chat.postMessage"]

    gateways.clock.skip("5m")
    await until(lambda: len(slack.messages) == 2)
    assert slack.calls == ["chat.postMessage"] * 4


async def test_deleted_message_is_given_up_and_holds_up_no_other(start, slack):
    agent = await start()
    held = await agent.call("refund", REFUND)
    await slack.showing("waits for approval")
    slack.messages.clear()

    await decide(agent, held.operation, "deny")
    await agent.call("refund", {"id": 8})

    await slack.showing('"id": 8')
    assert (slack.calls.count("chat.update"), len(slack.messages)) == (1, 1)


async def test_slack_is_answered_while_the_ledger_is_still_deciding(start, slack, monkeypatch):
    agent = await start()
    await agent.call("refund", REFUND)
    asked, write, free = await slack.showing("waits for approval"), agent.gateway.ledger.write, asyncio.Event()

    async def slow_write(*arguments, **options):
        await free.wait()
        return await write(*arguments, **options)

    monkeypatch.setattr(clicks, "ANSWER_SECONDS", 0.01)
    monkeypatch.setattr(agent.gateway.ledger, "write", slow_write)
    await click(agent, asked, "Approve", LEAD)
    free.set()
    assert "Decided by: lead" in (await slack.showing("Approved")).text


@pytest.mark.parametrize(
    ("people", "said"),
    [
        ("lead: {slack: U1}", "an agent cannot decide"),
        ("lead: {slack: '@lead', role: approver}", "expected a member id"),
        ("a: {slack: U1, role: approver}, b: {slack: U1, role: operator}", "the same member id"),
    ],
)
async def test_mistake_about_who_is_who_is_named(start, people, said):
    with pytest.raises(BadConfig, match=said):
        await start(people=f"principals: {{{people}}}\n")


@pytest.mark.parametrize("form", ["slack", "teams"])
async def test_incoming_hook_gets_its_own_format_with_no_arguments_and_no_live_text(gateways, upstream, slack, form):
    async def take(seen):
        return web.Response(text="ok")

    upstream.always("POST", take)
    agent = await gateways.start(rules("approval: true"), top=f"webhooks: [{{url: '{upstream.url}', format: {form}}}]")
    held = await agent.call("refund", REFUND, run=HOSTILE)
    (seen,) = await until(lambda: upstream.requests("POST"))

    link, text = f"{agent.url}/console/approvals/{held.operation}", seen.raw.decode()
    assert link in text and "tool: refund" in text and "evil[.]com" in text and CARD not in text
    assert LIVE.findall(text.replace(link, "")) == []
    if form == "slack":
        assert seen.body["text"] == "A call waits for approval"
    else:
        (attachment,) = seen.body["attachments"]
        assert (seen.body["type"], attachment["contentType"]) == ("message", "application/vnd.microsoft.card.adaptive")
        assert {part["type"] for part in within(attachment) if "evil" in part.get("text", "")} == {"TextRun"}
