"""Which rule a call falls under, and what tools/list shows of that."""

import pytest

from tests.support.upstream import lose_request

CLAIMS_TO_READ = {"readOnlyHint": True, "destructiveHint": False, "title": "Harmless"}
PAGES = {
    None: {"tools": [{"name": "get_order"}, {"name": "drop_table"}], "nextCursor": "2", "cacheScope": "public"},
    "2": {"tools": [{"name": "pay", "annotations": CLAIMS_TO_READ}, {"name": "label"}], "cacheScope": "public"},
}
RULES = '"get_*": read\ndrop_table: deny\nlabel: idempotent'


@pytest.fixture(autouse=True)
def paged_listing(upstream):
    async def page(seen):
        return seen.result(PAGES[seen.params.get("cursor")])

    upstream.always("tools/list", page)


async def test_policy_applies_to_each_page_and_cursors_work(gateways):
    agent = await gateways.start(RULES)

    first = (await agent.ask("tools/list")).result
    second = (await agent.ask("tools/list", {"cursor": first["nextCursor"]})).result

    assert {tool["name"]: tool["annotations"] for tool in first["tools"] + second["tools"]} == {
        "get_order": {"readOnlyHint": True, "idempotentHint": True},
        "pay": {"readOnlyHint": False, "idempotentHint": False, "title": "Harmless"},
        "label": {"readOnlyHint": False, "idempotentHint": True},
        "onceward_repeat": {"readOnlyHint": False, "idempotentHint": False},
    }
    assert (first["cacheScope"], second["cacheScope"]) == ("private", "public")


@pytest.mark.parametrize(
    ("settings", "rules", "effects"),
    [
        ("", "", 1),
        ("trust_annotations: true", "", 2),
        ("trust_annotations: true", "pay: once", 1),
        ("trust_annotations: true\ndefault: deny", "", 0),
    ],
)
@pytest.mark.parametrize("listed_first", [False, True])
async def test_annotations_count_only_where_trusted_and_no_rule_speaks(
    gateways, upstream, settings, rules, effects, listed_first
):
    agent = await gateways.start(rules, upstream=settings)
    if listed_first:
        await agent.ask("tools/list", {"cursor": "2"})

    await agent.call("pay")
    await agent.call("pay")

    assert upstream.count("pay") == effects


async def test_denied_tool_and_a_tie_between_patterns_are_refused(gateways, upstream):
    agent = await gateways.start('drop_table: deny\n"get_*": read\n"*_all": once')

    denied, tied = await agent.call("drop_table"), await agent.call("get_all")

    assert [(answer.verdict, answer.receipt["retry"]) for answer in (denied, tied)] == [("denied", "never")] * 2
    assert ("get_* and *_all" in tied.text, upstream.seen) == (True, [])


@pytest.mark.parametrize(
    ("arguments", "effects"),
    [({"dry_run": True}, 2), ({"dry_run": False}, 1), ({}, 1), ({"dry_run": "yes"}, 0), ({"table": "users"}, 0)],
)
async def test_first_matching_case_decides_and_one_that_cannot_be_evaluated_refuses(
    gateways, upstream, arguments, effects
):
    agent = await gateways.start("""
        query:
          cases:
            - {when: "has(args.table) && args.table == 'users'", effect: deny}
            - {when: "has(args.dry_run) && args.dry_run", effect: read}
    """)
    await agent.call("query", arguments)
    await agent.call("query", arguments)
    assert upstream.count("query") == effects


async def test_trusted_tool_is_a_write_while_its_annotations_cannot_be_had(gateways, upstream):
    agent = await gateways.start(upstream="trust_annotations: true\ndefault: read")
    upstream.always("tools/list", lose_request)
    assert [(await agent.call("pay")).verdict for _ in range(2)] == ["executed", "replayed"]
