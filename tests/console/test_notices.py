"""After an action, and at any other time, a page says how things stand and not what was asked for."""

import asyncio
import socket

import pytest

from gateway.background import hourly_stats
from gateway.ledger import stops
from gateway.times import DAY
from tests.console import scenery
from tests.console.scenery import PEOPLE, TOP, USAGE, lose_track_of
from tests.console.visitor import LINKS, Visitor, signed_in
from tests.support.client import OPERATOR_TOKEN, until
from tests.support.shop import VERIFY, claim_success, decide, mail_is_down, open_shop, rules, until_it
from tests.support.store import Store
from tests.support.trip import certified, declare, travel
from tests.support.upstream import Gate, commit_then_fail

RUN = LINKS.run("r", "anonymous")


async def compensate(visitor, address=RUN, **scope):
    return await visitor.submit(await visitor.submit(await visitor.open(address), "compensate", **scope), "compensate")


async def run_of(agent, run="r"):
    return (await agent.api("GET", f"/v1/runs/{run}")).json()


async def test_compensation_says_what_was_undone_and_what_stands(gateways, upstream):
    agent = await scenery.open_gateway(gateways, upstream)
    visitor = await signed_in(agent)
    await agent.call("get_order", {"id": 1}, run="reader")
    assert (await compensate(visitor, LINKS.run("reader", "anonymous"))).notice == "There was nothing to undo."

    first, _ = [await agent.call("book", {"room": room}, run="r") for room in (1, 2)]
    assert "After 1. book room: 1 After 2. book room: 2" in (await visitor.open(RUN)).text
    page = await compensate(visitor, back_to=first.operation)
    assert page.notice == "1 write compensated, 1 left standing. The sheet says which."
    assert "cancel on shop Undo Succeeded" in page.text


async def test_sent_correction_and_stuck_undo_are_named_and_reach_the_inbox(gateways, upstream):
    agent = await scenery.open_gateway(gateways, upstream)
    visitor = await signed_in(agent)
    await declare(agent, principal="anonymous")
    await travel(agent)
    upstream.next("cancel", mail_is_down)
    page, inbox = await compensate(visitor), await visitor.open(LINKS.to())

    assert page.notice == "Nothing has been compensated yet, 2 not finished. The sheet says which."
    assert "notify is not wholly compensated. Its correction has been sent." in page.text
    assert "The undo of book may or may not have happened." in page.text
    assert (inbox.text.count("Stuck undo "), "is errored" in inbox.text) == (2, True)


@pytest.mark.parametrize("refund", ["before the charge", "for two charges", "still held"])
async def test_undo_takes_no_refund_that_may_not_have_undone_its_write(gateways, upstream, refund):
    approval = ", approval: true" if refund == "still held" else ""
    agent = await gateways.start(
        f"charge: {{undo: {{tool: refund, args: {{id: args.id}}}}}}\nrefund: {{key: [id]{approval}}}"
    )
    charges = [("r", "charge", {"id": 1, "n": n}) for n in range(2 if refund == "for two charges" else 1)]
    other = [("other", "refund", {"id": 1})]
    for run, tool, arguments in other + charges if refund == "before the charge" else charges + other:
        await agent.call(tool, arguments, run=run)

    report = await agent.act("/v1/runs/r/compensate")
    assert [item["status"] for item in report["items"]] == ["compensated"] * (len(charges) - 1) + ["pending_cancel"]
    assert {it["tool"] for it in await agent.operations(run="r")} == {"charge"}
    assert upstream.count("refund") == (refund != "still held")


async def test_resume_says_what_still_holds_the_run_up_and_limits_are_no_resume(gateways):
    agent = await gateways.start(top="budgets: {run: {writes: 1}}")
    visitor = await signed_in(agent)
    for tool in ("pay", "tip"):
        await agent.call(tool, run="r", group="g")

    async def is_in_the_inbox():
        return "At a limit r" in (await visitor.open(LINKS.to())).text

    page = await visitor.submit(await visitor.open(RUN), "limits", calls="50")
    assert (
        page.notice.endswith("still held up: This run has reached its limit of 1 writes.") and await is_in_the_inbox()
    )
    assert [event["kind"] for event in (await run_of(agent))["events"]] == ["exhausted", "limits_set"]
    assert (await certified(agent))["choices"] == []

    page = await visitor.submit(await visitor.submit(page, "stop"), "resume")
    assert "still held up" in page.notice and await is_in_the_inbox()
    await agent.act("/v1/groups/g/stop")
    page = await visitor.submit(await visitor.open(RUN), "limits", writes="5", calls="None")
    assert (
        page.notice
        == "Its limits are now writes 5. The run is still held up: An operator has stopped this run's group."
    )
    assert ("resume" in page.actions, await is_in_the_inbox()) == (False, False)
    assert LINKS.to("runs", group="g") in page.links

    page = await visitor.submit(await visitor.open(LINKS.to("runs", group="gg")), "stop")
    assert page.notice.startswith("No run is in a group named gg")


async def test_run_is_not_active_under_a_cap_or_a_stop_of_all_writes(gateways):
    agent = await gateways.start("pay: {sums: [{of: args.amount, max: 10, per: 1h}]}\nwire: {approval: true}")
    visitor = await signed_in(agent)
    await agent.call("pay", {"amount": 11}, run="r")
    assert "r Exhausted" in (page := await visitor.open(RUN)).text and "of 10 per 1h, has refused" in page.text
    gateways.clock.skip("2h")
    assert (await run_of(agent))["status"] == "active"

    held = (await agent.call("wire", run="r")).operation
    await agent.act("/v1/writes/stop")
    assert "r Stopped" in (await visitor.open(RUN)).text
    page = await visitor.submit(await visitor.open(LINKS.approval(held)), "approve")
    assert page.notice == "Approved. It is held up for now: An operator has stopped all writes."
    assert "goes through" not in page.text

    await agent.act("/v1/writes/stop", upstream="shop")
    page = await visitor.submit(await visitor.open(LINKS.to("tools")), "resume", upstream="")
    assert page.notice == "Writes to shop are still stopped."


async def test_call_that_never_left_is_not_said_to_have_been_sent(gateways):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        agent = await gateways.start("wire: {approval: {expires: 1h}}", url=f"http://127.0.0.1:{deaf.getsockname()[1]}")
        used, expired = [(await agent.call("wire", {"n": n})).operation for n in range(2)]
        await decide(agent, used)
        await agent.call("wire", {"n": 0})
    visitor = await signed_in(agent)
    page = await visitor.open(LINKS.approval(used))
    assert "having had no effect" in page.text and "has been sent" not in page.text

    gateways.clock.skip("2h")
    assert (await until_it(agent, expired, state="not_applied"))["sent_at"] is None
    assert not {"Sent", "Tried"} & set((await visitor.open(LINKS.operation(expired))).text.split())


async def test_judged_write_keeps_the_servers_answer_and_links_to_the_next_try(gateways, upstream):
    agent = await gateways.start()
    visitor = await signed_in(agent)
    for tool in ("pay", "tip"):
        upstream.next(tool, commit_then_fail)
    paid, tipped = [(await agent.call(tool)).operation for tool in ("pay", "tip")]

    released = await visitor.confirm(await visitor.open(LINKS.operation(tipped)), "release")
    assert "It happened" not in released.text
    await visitor.confirm(await visitor.open(LINKS.operation(paid)), "not_applied")
    again = (await agent.call("pay")).operation
    page = await visitor.open(LINKS.operation(paid))
    assert "the mail server is down" in page.text and LINKS.operation(again) in page.links

    refusal = await agent.call("pay")
    repeat = (await agent.call("onceward_repeat", {"confirm": refusal.receipt["confirm"]})).operation
    text = (await visitor.open(LINKS.operation(repeat))).text
    assert "Confirmed as a deliberate repeat" in text and f"Repeat of {again}" in text


async def test_write_that_happened_twice_names_its_twin(gateways, upstream):
    agent = await gateways.start()
    visitor = await signed_in(agent)
    upstream.next("pay", slow := Gate())
    call = asyncio.create_task(agent.call("pay"))
    await slow.reached.wait()
    first = (await agent.operations())[0]["id"]
    await agent.gateway.ledger.write(lambda tx: lose_track_of(tx, first))
    await agent.resolve(first, "not_applied")
    second = (await agent.call("pay")).operation
    slow.open()
    await call
    await until_it(agent, first, duplicate_of=second)

    for one, other in ((first, second), (second, first)):
        page = await visitor.open(LINKS.operation(one))
        assert "This write happened twice" in page.text and LINKS.operation(other) in page.links


async def test_settled_contradiction_is_told_from_an_open_one(gateways, upstream):
    open_shop(upstream)
    agent = await gateways.start(rules(VERIFY))
    visitor = await signed_in(agent)
    upstream.always("refund", claim_success)
    made = [(await agent.call("refund", {"id": n}, run=f"r{n}")).operation for n in (1, 2)]
    gateways.clock.skip("2m")
    for operation in made:
        await agent.act(f"/v1/operations/{operation}/check")
    inbox = (await visitor.open(LINKS.to())).text
    assert "refund on shop id: 1" in inbox and "refund on shop id: 2" in inbox
    await agent.act(f"/v1/operations/{made[0]}/accept")

    for check, operation in zip(("contradiction_settled", "contradicted"), made, strict=True):
        page = await visitor.open(LINKS.to("operations", check=check))
        assert [link for link in page.links if "/op_" in link] == [LINKS.operation(operation)]
        assert f"Succeeded {check.replace('_', ' ').capitalize()}" in page.text


async def test_costs_say_what_they_leave_out_and_stay_on_their_day(gateways, monkeypatch):
    monkeypatch.setattr(hourly_stats, "PAUSE_SECONDS", 3600)
    agent = await gateways.start(top=TOP)
    for model in ("house", "homemade"):
        await agent.call("pay", run="r", usage=USAGE | {"model": model})
    visitor = await signed_in(agent)
    for address, mark in (RUN, "at least $0.45"), (LINKS.to("runs"), "at least"), (LINKS.to("overview"), "homemade"):
        assert mark in (await visitor.open(address)).text
    await agent.stop()

    gateways.clock.skip("3d")
    ledger = (await gateways.start(top=TOP)).gateway.ledger

    async def spent_earlier():
        by_hour, _ = await ledger.read(lambda tx: hourly_stats.since(tx, 0))
        return [it["spend"] for hour, it in by_hour.items() if hour < gateways.clock() - 2 * DAY and it["spend"]]

    assert await until(spent_earlier) == [450_000]


async def test_refused_edit_shows_until_it_is_taken_back(gateways):
    agent = await gateways.start("pay: once")
    visitor, good = await signed_in(agent), agent.file.read_text()

    async def is_shown():
        return "earlier policy still applies" in (await visitor.open(LINKS.to())).text

    agent.file.write_text(good.replace("pay: once", "pay: {efect: once}"))
    await until(is_shown)
    assert "efect" in (await visitor.open(LINKS.to("runs"))).text
    agent.file.write_text(good)
    await until(lambda: not agent.gateway.refused_edit)
    assert not await is_shown()


async def test_ledger_in_doubt_is_accepted_from_the_inbox_with_a_confirmation(gateways):
    agent = await gateways.start()
    visitor = await signed_in(agent)
    await agent.gateway.ledger.write(lambda tx: stops.doubt_ledger(tx, "It was set back."))
    page = await visitor.submit(await visitor.open(LINKS.to()), "accept")
    assert (page.status, (await agent.call("pay")).verdict != "executed") == (400, True)
    assert (await visitor.confirm(page, "accept")).notice == "No writes are stopped."
    assert (await agent.call("pay")).verdict == "executed"


async def test_tools_page_shows_what_a_read_has_learned(gateways, upstream):
    Store(upstream)
    scenery.list_tools(upstream, {"name": "cancel"}, {"name": "get_order"})
    agent = await gateways.start("get_order: read\ncancel: {learn: {tool: get_order, args: [order_id]}}")
    await agent.call("cancel", {"order_id": "o-1"})
    assert (
        "get_order: changed status in 1 of 1 success" in (await (await signed_in(agent)).open(LINKS.to("tools"))).text
    )


async def test_form_that_is_sent_twice_is_done_once_on_any_replica(gateways, upstream):
    first, second = [await scenery.open_gateway(gateways, upstream) for _ in range(2)]
    await first.call("book", {"room": 1}, run="r")
    visitor = await signed_in(first)

    for action in ("limits", "stop", "resume", "compensate"):
        page = await visitor.open(RUN)
        page = await visitor.submit(page, action) if action == "compensate" else page
        form = page.hidden | {"action": action, "note": "why"} | ({"calls": "9"} if action == "limits" else {})
        answers = await asyncio.gather(
            *(first.http.post(agent.url + RUN, data=form) for agent in (first, second, first))
        )
        assert [answer.status_code for answer in answers] == [303] * 3
    kinds = [event["kind"] for event in (await run_of(first))["events"]]
    assert kinds == ["limits_set", "stopped", "resumed", "compensation_ordered"]


async def test_note_is_never_lost_without_a_word(gateways):
    agent = await gateways.start("wire: {approval: true}")
    visitor = await signed_in(agent)
    page = await visitor.open(LINKS.approval((await agent.call("wire")).operation))
    await visitor.submit(page, "deny", note="first")
    assert "Your note was not saved second" in (await visitor.submit(page, "deny", note="second")).text

    await visitor.http.post(LINKS.to("sign-out"), data=page.hidden)
    text = (await visitor.submit(page, "deny", note="third")).text
    assert "signed out, so nothing was done" in text and "Your note was not saved third" in text
    assert "planted" not in (await visitor.submit(page, note="planted", headers={"sec-fetch-site": "cross-site"})).text


async def test_second_sign_in_tab_gets_its_page(gateways):
    visitor = Visitor(await gateways.start())
    tabs = [await visitor.open(LINKS.to(name)) for name in ("runs", "operations")]
    pages = [await visitor.submit(tab, token=OPERATOR_TOKEN) for tab in tabs]
    assert [(it.status, it.response.url.path) for it in pages] == [(200, "/console/runs"), (200, "/console/operations")]


async def test_shared_run_name_offers_each_owner(gateways):
    agent = await gateways.start(top=PEOPLE)
    for token in ("bot-token", None):
        await agent.call("pay", run="r", token=token)
    page = await (await signed_in(agent)).open(LINKS.to("operations", run="r"))
    assert {LINKS.to("operations", run="r", principal=it) for it in ("bot", "anonymous")} <= set(page.links)


async def test_change_of_limits_with_none_typed_is_refused_and_keeps_the_note(gateways):
    agent = await gateways.start()
    visitor = await signed_in(agent)
    await agent.call("pay", run="r")
    text = (await visitor.submit(await visitor.open(RUN), "limits", note="why I came")).text
    assert "at least one limit" in text and "why I came" in text
