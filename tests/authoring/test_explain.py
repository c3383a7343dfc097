import json

import pytest

from tests.support.commands import onceward

CONFIG = """
    principals: {bot: {token: "${NOT_SET}"}}
    upstreams:
      shop:
        url: ${NOT_SET}
        tools:
          refund:
            key: [order]
            ignore: [reason]
            cases:
              - {when: "has(args.dry_run)", effect: read}
"""


async def explain(*arguments):
    return json.loads((await onceward("policy", "explain", *arguments, "--json")).stdout)


async def test_call_gets_its_rule_and_identities_without_any_secret(write):
    write("onceward.yaml", CONFIG)
    first = await explain("refund", '{"order": 7, "reason": "late"}', "--run", "r")
    assert (first["effect"], first["rule"], first["content"]) == ("once", "onceward.yaml:6", {"order": 7})
    assert [(it["kind"], it["lasts"]) for it in first["identities"]] == [("inferred", "1d"), ("business", "for good")]
    assert (await explain("refund", '{"order": 7.0}', "--run", "r"))["identities"] == first["identities"]
    keyed = await explain("refund", '{"order": 7}', "--key", "k", "--step", "s")
    assert keyed["identities"][0]["made_of"] == ["principal", "upstream", "key"]


async def test_case_refusal_and_default_are_told_apart(write):
    write("onceward.yaml", CONFIG)
    dry = await explain("refund", '{"dry_run": true}')
    assert (dry["effect"], dry["rule"], dry["identities"]) == ("read", "onceward.yaml:10", [])
    assert (await explain("refund"))["refused"] == {"reason": "key_required", "detail": "order"}
    assert "none: the default" in (await onceward("policy", "explain", "other")).stdout


CHECKED = """
    upstreams:
      shop:
        url: ${NOT_SET}
        autonomy: draft
        tools:
          get: read
          charge: {forward_key: {arg: token, within: 1h}}
          rehearse: {mode: shadow}
          ship: {tier: draft, before: {tool: get}, approval: {when: "state.total > 100"}}
          refund:
            tier: draft
            allow: "args.amount <= 500"
            approval: {when: "args.amount > 100", by: lead}
            verify: {tool: get, args: {id: args.id}, applied: state.back, absent: "!state.back", absent_after: 30s}
            undo: {task: Ring them}
"""


@pytest.mark.parametrize(
    ("tool", "amount", "refused"),
    [
        ("refund", 100, None),
        ("refund", 101, ("approval_required", "`args.amount > 100` holds")),
        ("refund", 501, ("denied", "with these arguments, because `args.amount <= 500` is false")),
        ("charge", 1, ("approval_required", "it has no tier, and autonomy ends at draft")),
        ("ship", 1, ("approval_required", "only if `state.total > 100` holds for what get gives")),
        ("rehearse", 1, None),
    ],
)
async def test_call_that_would_be_denied_or_held_is_told_why(write, tool, amount, refused):
    write("onceward.yaml", CHECKED)
    found = (await explain(tool, json.dumps({"amount": amount})))["refused"]
    assert (found and (found["reason"], found["detail"])) == refused


async def test_checks_are_shown_as_they_were_written(write):
    write("onceward.yaml", CHECKED)
    charge, refund = await explain("charge", '{"token": "made up"}'), (await explain("refund"))["settings"]
    key = {"arg": "token", "header": None, "within": "1h", "retries": 0, "replays_errors": False}
    assert charge["settings"] == {"forward_key": key, "autonomy": "draft"}
    assert charge["content"] == {}
    assert (refund["verify"]["args"], refund["verify"]["absent_after"]) == ({"id": "args.id"}, "30s")
    assert (refund["approval"]["by"], refund["undo"]["kind"]) == (["lead"], "manual")


@pytest.mark.parametrize("wrong", [["{order: 7}"], ["[]"], ["--upstream", "shops"], ["--run", ""]])
async def test_wrong_call_is_refused(write, wrong):
    write("onceward.yaml", CONFIG)
    assert (await onceward("policy", "explain", "refund", *wrong)).exit_code == 2
