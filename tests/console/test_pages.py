"""What the pages show, and what their forms do."""

import json
import re

from gateway.config.load import load_file
from gateway.db.sql import Transaction
from gateway.ledger import operations, queries
from gateway.operator.console.pages import inbox, lists, run
from gateway.tools.authoring import pinning
from tests.console import scenery
from tests.console.scenery import CARD, MARKUP, PEOPLE, REFUND
from tests.console.visitor import LINKS, signed_in
from tests.support.gateways import ENVIRONMENT
from tests.support.upstream import lose_reply

SHOWN = MARKUP.replace("\u202e", "⟨U+202E⟩").replace("\u3164", "⟨U+3164⟩")


async def all_pages(visitor, address):
    pages = [await visitor.open(address)]
    while pages[-1].next:
        pages.append(await visitor.open(pages[-1].next))
    return pages


def operations_on(pages):
    return [link.rpartition("/")[2] for page in pages for link in page.links if "/op_" in link]


async def test_every_page_keeps_markup_as_text_masks_and_shows_what_is_invisible(gateways, upstream, monkeypatch):
    agent = await scenery.open_gateway(gateways, upstream)
    made = await scenery.fill(agent, upstream, gateways.clock)
    visitor = await signed_in(agent)
    pages = {name: await visitor.open(address) for name, address in scenery.pages_of(LINKS, made).items()}
    pages["preview"] = await visitor.submit(pages["marked run"], "compensate")
    pages["missing"] = await visitor.open(LINKS.run(MARKUP + "?", "anonymous"))

    for name, page in pages.items():
        assert (name, page.status) == (name, 404 if name == "missing" else 200)
        assert (name, len(page.all("script")), len(page.all("img"))) == (name, 1, 1)
        assert not re.search(f"[\u202e\u3164]|{CARD}", page.text), name
    plain = {name for name, page in pages.items() if SHOWN not in page.text}
    assert plain == {"unknown", "contradicted"}
    assert f"The agent's own words, which nobody has checked {SHOWN}" in pages["approval"].text
    assert 'status "paid" "refunded"' in pages["approval"].text
    assert "[masked]" in pages["marked"].text and "1 retry absorbed" in pages["marked"].text
    assert "Loop blocked" in pages["looping"].text
    assert "Cost $0.45 of $2.00" in pages["marked run"].text
    for figure in ("Duplicates stopped 1", "Unknown outcomes 1", "Loops found 1", "Model spend $0.45", "latest 6 runs"):
        assert figure in pages["overview"].text

    kinds = "Contradicted book|Overdue notify|Approval refund|Unknown pay|Stopped looping|At a limit generous"
    assert re.findall(kinds, pages["inbox"].text) == kinds.split("|")
    assert re.search(r"Overdue notify .*? on-call .* Approval refund .*? lead ", pages["inbox"].text)
    monkeypatch.setattr(inbox, "PER_PAGE", 2)
    paged = [re.findall(kinds, page.text) for page in await all_pages(visitor, LINKS.to())]
    assert paged == [kinds.split("|")[start : start + 2] for start in (0, 2, 4)]

    probed = len(upstream.requests("get_booking"))
    await visitor.submit(pages["contradicted"], "check")
    assert len(upstream.requests("get_booking")) > probed
    assert "Holds state.booked" in (await visitor.submit(pages["trip"], "settle")).text
    await visitor.confirm(pages["marked"], "release")
    assert (await agent.operation(made.marked))["state"] == "released"
    stopped = await visitor.submit(pages["runs"], "stop")
    assert f"Stopped The group {SHOWN}" in (await visitor.open(LINKS.to(kind="stopped"))).text
    await visitor.submit(stopped, "resume")
    await visitor.submit(pages["contradicted"], "accept")
    await visitor.confirm(pages["unknown"], "not_applied")
    await visitor.submit(pages["approval"], "deny")
    await visitor.submit(pages["looping"], "resume")
    generous = await visitor.open(LINKS.run("generous", "anonymous"))
    assert "That did not go through. budget.writes" in (await visitor.submit(generous, "limits", writes="many")).text
    assert "Writes 4 of 9" in (await visitor.submit(generous, "limits", writes="9", cost="2.50")).text
    overdue = await visitor.open(LINKS.operation(operations_on([await visitor.open(LINKS.to())])[0]))
    await visitor.submit(overdue, "accept")
    empty = await visitor.open(LINKS.to())
    assert "Nothing is waiting" in empty.text and f'"url": "{agent.url}/mcp/shop"' in empty.text


async def test_evidence_counts_as_shown_only_on_its_own_page_and_a_stale_form_approves_nothing(gateways, upstream):
    orders = scenery.open_shop(upstream)
    agent = await gateways.start(scenery.TOOLS, top=PEOPLE)
    held = (await agent.call("refund", REFUND)).operation
    visitor, address = await signed_in(agent, "lead-token"), LINKS.approval(held)

    async def shown_to():
        return [it["actor"] for it in (await agent.operation(held))["events"] if it["kind"] == "shown"]

    assert address in (await visitor.open(LINKS.to())).links
    await agent.http.head(address)
    await visitor.open(address, **{"sec-purpose": "prefetch"})
    await visitor.open(address, **{"sec-fetch-dest": "image"})
    assert await shown_to() == []
    stale = await visitor.open(address)
    assert await shown_to() == ["lead"]

    orders[7] = {"total": 999}
    await agent.call("refund", REFUND)
    fresh = await visitor.submit(stale, "approve", note="looks right")
    assert (fresh.status, "total 999" in fresh.text, "looks right" in fresh.text) == (409, True, True)
    assert (await agent.call("refund", REFUND)).verdict == "approval_required"
    assert "Approved by lead" in (await visitor.submit(fresh, "approve")).text
    assert (await agent.call("refund", REFUND)).verdict == "executed"


async def test_approver_is_offered_nothing_else_and_can_do_nothing_else(gateways, upstream):
    agent = await gateways.start(top=PEOPLE)
    upstream.next("pay", lose_reply)
    operation = (await agent.call("pay", run="r", group="g")).operation
    visitor, operator = await signed_in(agent, "lead-token"), await signed_in(await gateways.start(top=PEOPLE))
    for address, actions in {
        LINKS.operation(operation): "check applied not_applied release accept by_hand",
        LINKS.run("r", "anonymous"): "stop resume limits settle compensate certify",
        LINKS.to("runs", group="g"): "stop resume",
        LINKS.to("tools"): "stop",
    }.items():
        page = await visitor.open(address)
        assert set(page.actions) <= {"sheet"}
        seen = (await operator.open(address)).hidden["seen"]
        assert {(await visitor.submit(page, action, seen=seen)).status for action in actions.split()} == {403}
    assert (await agent.operation(operation))["state"] == "unknown"
    assert (await agent.call("tip", run="r", group="g")).verdict == "executed"


async def test_run_of_any_name_has_a_page_whose_forms_act_on_it_alone(gateways):
    agent = await gateways.start(top=PEOPLE)
    visitor = await signed_in(agent)
    for name in ("..", ".", "a/../b", "/a//", "a/stop", "100%2F +?#é"):
        for token in ("bot-token", None):
            await agent.call("pay", run=name, token=token)
        page = await visitor.submit(await visitor.open(LINKS.run(name, "bot")), "stop")
        assert f"{name} Stopped" in page.text
        assert [(await agent.call("tip", run=name, token=it)).verdict for it in ("bot-token", None)] == [
            "run_stopped",
            "executed",
        ]
    assert LINKS.run("a/stop", "bot") in (await visitor.open(LINKS.run("a/stop", None))).links


async def test_compensation_goes_ahead_only_as_it_was_previewed(gateways, upstream):
    agent = await scenery.open_gateway(gateways, upstream)
    await agent.call("book", {"room": 1}, run="r")
    visitor = await signed_in(agent)
    preview = await visitor.submit(await visitor.open(LINKS.run("r", "anonymous")), "compensate")
    await agent.call("book", {"room": 2}, run="r")

    again = await visitor.submit(preview, "compensate")
    assert ("has changed since your preview" in again.text, upstream.count("cancel")) == (True, 0)
    await visitor.submit(again, "compensate")
    assert upstream.effects[2:] == [("cancel", {"id": 2}), ("cancel", {"id": 1})]


async def test_lists_and_a_long_run_are_read_in_bounded_pieces_that_miss_nothing(gateways, monkeypatch):
    monkeypatch.setattr(lists, "PER_PAGE", 2)
    monkeypatch.setattr(run, "CALLS_PER_PAGE", 5)
    monkeypatch.setattr(queries, "MOST_SEARCHED", 3)
    monkeypatch.setattr(queries, "LONG", 8)
    agent = await gateways.start()
    made = [(await agent.call("tip" if n % 7 else "pay", {"n": n}, run="r", key=f"k{n}")).operation for n in range(8)]
    visitor = await signed_in(agent)

    for filters, expected in [
        ({}, made),
        ({"tool": "tip", "state": "succeeded"}, made[1:7]),
        ({"run": "r", "tool": "pay"}, [made[0], made[7]]),
        ({"upstream": "other"}, []),
    ]:
        pages = await all_pages(visitor, LINKS.to("operations", **filters))
        assert (operations_on(pages), len(pages) >= 3) == (expected[::-1], True)
    assert operations_on([await visitor.open(LINKS.to("search", q="k3"))]) == [made[3]]
    assert (await visitor.open(LINKS.to("search", q=made[2]))).response.url.path == LINKS.operation(made[2])

    page = await visitor.open(LINKS.run("r", "anonymous"))
    earlier = await visitor.open(next(link for link in page.links if "before=" in link))
    assert operations_on([earlier, page]) == made and "too long for its sheet" in page.text
    assert len(json.loads((await visitor.submit(page, "sheet")).response.text)["steps"]) == 8
    assert "without 1 too long" in (await visitor.open(LINKS.to("overview"))).text

    for bad in (
        "?kind=x",
        "?unknown=1",
        "/operations?state=x",
        "/runs/r?before=-1",
        "/overview?runs=9",
        "/search?q=%00",
    ):
        assert (bad, (await visitor.open(f"/console{bad}")).status) == (bad, 400)


async def test_operation_with_many_events_is_shown_and_decided_from_its_first_and_last(gateways, monkeypatch):
    agent = await gateways.start()
    operation = (await agent.call("pay", key="k")).operation
    visitor, read, rows = await signed_in(agent), [], Transaction.rows

    def replay(tx):
        it = operations.require(tx, operation)
        for number in range(500):
            operations.add_event(tx, it, "replayed", note=f"({number})")

    def counted(*arguments, **parameters):
        read.append(len(found := rows(*arguments, **parameters)))
        return found

    await agent.gateway.ledger.write(replay)
    assert len((await agent.operation(operation))["events"]) == 502
    monkeypatch.setattr(Transaction, "rows", counted)
    page = await visitor.open(LINKS.operation(operation))

    assert re.findall(r"\((\d+)\)", page.text) == [str(it) for it in (*range(98), *range(400, 500))]
    assert "(97) 302 more" in page.text and "500 retries absorbed" in page.text
    assert ((await visitor.confirm(page, "release")).status, max(read)) == (200, 201)


async def test_changed_and_unclassified_tools_come_first_with_yaml_that_names_them(gateways, upstream):
    file = gateways.write_config("a_read: read\nz_pay: once")
    pinned = {"name": "z_pay", "description": "Pays.", "inputSchema": {"type": "object"}}
    pinning.pin(load_file(file).pins_file, {"shop": {"z_pay": [pinned]}}, (), write=True)
    agent = await gateways.start(file=file)
    odd = {"name": "send_x*${HOME}: #\u202e", "annotations": {"readOnlyHint": True}}
    scenery.list_tools(upstream, {"name": "a_read"}, odd, pinned | {"description": "Pays twice."})

    visitor = await signed_in(agent)
    page = await visitor.open(LINKS.to("tools"))
    assert re.findall(r"z_pay Changed|Unclassified|a_read Read", page.text) == [
        "z_pay Changed",
        "Unclassified",
        "a_read Read",
    ]
    assert f"{agent.file.name}:" in page.text and '"Pays." "Pays twice."' in page.text
    (line,) = re.findall(r"paste them under the upstream's tools ?\. (.*) Copy", page.text)
    rule = (
        load_file(gateways.write_config(line), environment=ENVIRONMENT).upstreams["shop"].policy.rule_for(odd["name"])
    )
    assert (rule.origin is not None, rule.effect) == (True, "once")

    stopped = await visitor.submit(page, "stop", upstream="shop")
    assert (await agent.call("tip")).verdict == "run_stopped"
    assert "All writes to shop" in (await visitor.open(LINKS.to())).text
    await visitor.submit(stopped, "resume", upstream="shop")
    assert (await agent.call("tip")).verdict == "executed"
