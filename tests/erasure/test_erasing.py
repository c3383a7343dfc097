"""After an erasure, a subject's values are nowhere, and everyone else's are where they were."""

import json

import pytest

from gateway.features.erasure import search_store
from gateway.runs import envelopes
from tests.erasure.searching import (
    ANN,
    ANNS,
    BOB,
    BOBS,
    in_backup,
    in_files,
    in_pages,
    in_routes,
    in_tables,
    places_with,
)
from tests.support.client import until
from tests.support.commands import onceward
from tests.support.shop import decide, giving
from tests.support.trip import declare, statuses
from tests.support.upstream import lose_reply

ABOUT = "subject: args.customer, capture: true"
TOOLS = f"""
get_customer: {{effect: read, {ABOUT}}}
list_customers: {{effect: read, capture: true}}
refund:
  subject: args.customer
  capture: true
  key: [customer, order]
  sums: [{{name: refunded, of: args.order, max: 100, by: args.customer}}]
  before: {{tool: get_customer, args: {{customer: args.customer}}}}
  verify: {{tool: get_customer, args: {{customer: args.customer}}, applied: "args.order in state.refunded"}}
  expect: {{memo: args.memo}}
  undo: {{tool: charge, args: {{to: args.customer, why: args.memo}}}}
pay: {{{ABOUT}, learn: {{tool: list_customers}}}}
close: {{{ABOUT}, approval: true, before: {{tool: get_customer, args: {{customer: args.customer}}}}}}
purge: {{effect: deny, {ABOUT}}}
"""
SECRETS = {ANN: ANNS, BOB: BOBS}


def about(customer, order=1):
    return {"customer": customer, "order": order, "memo": SECRETS[customer]}


def open_shop(upstream):
    async def get_customer(seen):
        who = seen.arguments["customer"]
        refunded = [it["order"] for tool, it in upstream.effects if tool == "refund" and it["customer"] == who]
        return giving(seen, {"customer": who, "memo": SECRETS[who], "refunded": refunded})

    async def list_customers(seen):
        return giving(seen, {"all": SECRETS, "payments": upstream.count("pay")})

    async def echo(seen):
        seen.commit()
        return giving(seen, seen.arguments)

    upstream.always("get_customer", get_customer)
    upstream.always("list_customers", list_customers)
    for tool in ("refund", "pay", "close", "charge"):
        upstream.always(tool, echo)


def plan_for(*customers):
    return {
        "goal": f"Refund {' and '.join(SECRETS[it] for it in customers)}",
        "steps": [{"id": it[:3], "tool": "refund", "args": about(it)} for it in customers],
        "end": [
            {"tool": "get_customer", "args": {"customer": it}, "require": f"state.memo == '{SECRETS[it]}'"}
            for it in customers
        ],
    }


async def erase(agent, subject=ANN, **more):
    return await agent.act("/v1/erasures", subject=subject, **more)


async def plant(agent, upstream):
    await declare(agent, plan_for(ANN, BOB), run="both", principal="anonymous")
    await declare(agent, plan_for(ANN), run="later", principal="anonymous")
    await agent.call("refund", about(ANN), run="both", step="ann", group="g")
    await agent.call("pay", about(BOB), run="both")
    await agent.call("close", about(BOB), run="both")
    await agent.act("/v1/runs/both/settlement")

    await agent.call("refund", about(ANN, 2), run="undone")
    await agent.act("/v1/runs/undone/compensate", note=ANNS)
    await agent.until_state("released")
    for tool in ("get_customer", "list_customers", "purge"):
        await agent.call(tool, about(ANN) if tool != "list_customers" else {}, run="ann")
    denied = await agent.call("close", about(ANN, 3), run="ann", reason=ANNS)
    await decide(agent, denied.operation, "deny", note=ANNS)
    await agent.call("close", about(ANN, 4), run="ann", reason=ANNS)
    upstream.next("pay", lose_reply)
    await agent.call("pay", about(ANN, 5), run="unknown")
    upstream.next("pay", lose_reply)
    lost = await agent.call("pay", about(ANN, 6), run="ann")
    await agent.act(f"/v1/operations/{lost.operation}/resolve", outcome="not_applied", note=ANNS)
    await agent.act("/v1/runs/ann/stop", note=ANNS)
    await agent.act("/v1/groups/other/stop", note=f"{ANN.upper()} said {ANNS}")


async def test_planted_values_are_in_no_route_page_export_table_file_or_backup(gateways, upstream, tmp_path):
    async def fail(seen):
        return seen.rpc_error(0, "down", status=503)

    open_shop(upstream)
    # The webhook's endpoint is down, so that its notices stay in the ledger.
    upstream.always("POST", fail)
    hook = f"webhooks: [{{url: '{upstream.url}/missing', secret: sixteen-bytes-or-more}}]"
    agent = await gateways.start(TOOLS, top=hook)
    await plant(agent, upstream)
    certificate = (await agent.api("POST", "/v1/runs/undone/certificate")).content
    planted = "approvals calls events notices operations payloads plans run_events stops"
    assert places_with(in_tables(gateways), ANNS) == [f"table {name}" for name in planted.split()]

    report = await erase(agent, note=f"{ANN} asked")

    stored = in_tables(gateways) | in_files(gateways) | await in_backup(gateways, tmp_path / "backup")
    everything = stored | await in_routes(agent) | await in_pages(agent)
    assert places_with(everything, ANN, ANN.upper(), ANNS) == []
    assert {"backup", "/v1/approvals", "/v1/runs/both/record"} <= set(places_with(everything, BOBS))
    assert any(place.startswith("/console") for place in places_with(everything, BOBS))
    assert (report["operations"], report["plans"], report["note"], report["warnings"]) == (7, 2, "[erased] asked", [])
    keys = envelopes.public_keys((await agent.api("GET", "/v1/keys")).content)
    assert envelopes.verify(certificate, keys).integrity


async def test_run_with_two_subjects_goes_on_for_the_other_on_every_replica(gateways, upstream):
    open_shop(upstream)
    agent, other = await gateways.start(TOOLS), await gateways.start(TOOLS)
    plan = plan_for(ANN, BOB) | {"strict": True}
    plan["steps"].append({"id": "again", "tool": "refund", "args": about(ANN, 2)})
    await declare(agent, plan, principal="anonymous")
    await other.call("refund", about(ANN), run="r", step="ann")
    await agent.act("/v1/runs/r/settlement")

    await erase(agent)

    assert [end["holds"] for end in (await other.act("/v1/runs/r/settlement"))["end"]] == [True, True]
    calls = (("ann", about(ANN)), ("bob", about(BOB)), ("again", about(ANN, 2)), ("again", about(BOB, 9)))
    verdicts = [(await other.call("refund", arguments, run="r", step=step)).verdict for step, arguments in calls]
    assert verdicts == ["result_expired", "executed", "denied", "denied"]
    assert await statuses(other) == ["executed", "executed", "planned"]
    assert all("customer" in seen.arguments for seen in upstream.requests("get_customer"))


@pytest.mark.parametrize("subject", [7.0, " 7\n"])
async def test_number_and_text_name_one_subject_and_a_short_one_takes_nothing_else(gateways, subject):
    agent = await gateways.start("pay: {subject: args.to}")
    for to in (7, "7", 7.0, [8, "7"], 77, "07", None, {"id": 7}):
        assert (await agent.call("pay", {"to": to, "amount": 7}, key=json.dumps(to))).verdict == "executed"

    assert (await erase(agent, subject))["operations"] == 4

    kept = [(await agent.operation(it["id"]))["arguments"] for it in await agent.operations()]
    assert sorted(json.dumps(it["to"]) for it in kept if it) == ['"07"', "77", "null", '{"id": 7}']


@pytest.mark.parametrize("key", [{}, {"ONCEWARD_LEDGER_KEY": "k" * 32}], ids=["plain", "encrypted"])
async def test_calls_are_found_by_todays_rule_and_by_the_rule_that_they_were_made_under(gateways, monkeypatch, key):
    monkeypatch.setattr(search_store, "_SLICE_SECONDS", 0)
    masked = "look: {effect: read, subject: args.to, capture: {mask: [to]}}"
    before = await gateways.start(f"pay: {{capture: true}}\nold: {{subject: args.to}}\n{masked}", environment=key)
    for tool, to in (("pay", 7), ("pay", 8), ("old", 7), ("look", 7), ("look", 8)):
        await before.call(tool, {"to": to}, run="r")
    await before.stop()
    agent = await gateways.start("pay: {subject: args.to}", environment=key)

    report = await erase(agent, 7)

    assert (report["operations"], report["captures"]) == (2, 2)
    assert [bool(call.get("arguments")) for call in await agent.calls("r")] == [False, True, False, False, True]
    assert not any("subjects" in call for call in await agent.calls("r"))


async def test_call_whose_expression_fails_is_erased_if_it_names_the_subject_and_others_are_reported(gateways):
    agent = await gateways.start("pay: {subject: args.customer}")
    await agent.call("pay", {"client": ANN})
    keyed = await agent.call("pay", {"customer": ANN}, key=f"pay-{ANN}")
    ruleless = await agent.call("mail", {"text": f"Dear\n{ANN}"})
    await agent.call("mail", {"text": f"jo{ANN}"})

    report = await erase(agent)

    assert (report["operations"], sorted(report["still_named"])) == (2, sorted([keyed.operation, ruleless.operation]))


async def test_erasing_again_takes_only_what_was_written_since_and_each_erasure_is_listed(gateways, upstream):
    agent = await gateways.start("pay: {subject: args.customer}")
    upstream.next("pay", lose_reply)
    lost = await agent.call("pay", about(ANN))
    first = await onceward("ledger", "erase", ANN, "--note", "ticket 1", gateway=agent)
    await agent.act(f"/v1/operations/{lost.operation}/resolve", outcome="applied", note=ANNS)

    second = await onceward("ledger", "erase", ANN, "--json", gateway=agent)

    assert "operations: 1" in first.stdout and lost.operation in first.stdout
    assert (json.loads(second.stdout)["operations"], places_with(in_tables(gateways), ANN, ANNS)) == (0, [])
    page = (await agent.api("GET", "/v1/erasures", limit=1)).json()
    (older,) = (await agent.api("GET", "/v1/erasures", cursor=page["next"])).json()["items"]
    assert (older["by"], older["note"], older["operations"]) == ("operator", "ticket 1", 1)


async def test_only_an_operator_erases_and_only_one_subject_that_is_named(gateways):
    agent = await gateways.start(top="principals: {bot: {token: bot-token}, lead: {token: lead-token, role: approver}}")
    for body in ({}, *({"subject": it} for it in ("", " ", None, True, [ANN], {"id": ANN}, "x" * 1001))):
        response = await agent.api("POST", "/v1/erasures", body)
        assert (response.status_code, response.json()["detail"][:8]) == (400, "subject:")
    for token, status in (("bot-token", 403), ("lead-token", 403), (None, 401)):
        assert (await agent.api("POST", "/v1/erasures", {"subject": ANN}, token=token)).status_code == status
    assert "No rule has a `subject`" in (await erase(agent))["warnings"][0]


async def test_prune_leaves_nothing_of_a_finished_run_or_a_denied_call_and_spares_steps_to_come(gateways, upstream):
    open_shop(upstream)
    agent = await gateways.start(TOOLS, top="retention: 1m")
    await declare(agent, plan_for(ANN), run="done", principal="anonymous")
    await declare(agent, plan_for(BOB), run="paused", principal="anonymous")
    await agent.call("refund", about(ANN), run="done", step="ann")
    await agent.act("/v1/runs/done/settlement")
    await decide(agent, (await agent.call("close", about(ANN), run="denied")).operation, "deny")
    await until(lambda: agent.calls("denied"))
    prune = ("ledger", "prune", "--ledger", gateways.ledger_url, "--retention", "1ms", "--json")

    assert json.loads((await onceward(*prune)).stdout)["kept"] == 0

    assert places_with(in_tables(gateways) | in_files(gateways), ANN, ANNS) == []
    assert (await agent.call("close", about(ANN), run="denied")).verdict == "approval_denied"
    assert (await agent.call("refund", about(BOB), run="paused", step="bob")).verdict == "executed"
    assert [end["holds"] for end in (await agent.act("/v1/runs/done/settlement"))["end"]] == [True]
