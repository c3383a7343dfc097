"""Every list and export takes `since` and `until`, in the API and in the commands."""

import json

import pytest

from gateway.operator.api.app import ROUTES
from gateway.times import format_time, parse_moment
from tests.support.commands import onceward
from tests.support.upstream import lose_reply

RULES = """
wire: {effect: once, approval: {expires: 30d}}
"*tip": {effect: once, mode: observe}
"""


async def two_days(gateways, upstream):
    """One of everything, and again a day later. Returns the agent and a moment in between."""
    agent = await gateways.start(RULES)
    for day, tip in (("first", "old_tip"), ("second", "tip")):
        if day == "second":
            between = format_time(gateways.clock() + 60_000)
            gateways.clock.skip("1d")
        await agent.call("wire", {"day": day}, run=day, usage={"model": day, "input_tokens": 5})
        for _ in range(2):
            await agent.call(tip, run=day)
        upstream.next(f"pay_{day}", lose_reply)
        await agent.call(f"pay_{day}", run="both")
        await agent.act("/v1/erasures", subject="nobody", note=day)
    return agent, between


async def test_each_list_is_split_by_a_moment(gateways, upstream):
    agent, between = await two_days(gateways, upstream)
    lists = [
        route for route in ROUTES if route.method == "GET" and "items" in getattr(route.gives, "__annotations__", ())
    ]
    assert len(lists) >= 9
    await agent.act("/v1/writes/stop")

    for route in lists:
        path = route.path.replace("{run:path}", "both")
        whole, earlier, later = [
            (await agent.api("GET", path, **times)).json()["items"]
            for times in ({}, {"until": between}, {"since": between})
        ]
        assert later and (earlier or path == "/v1/writes"), path
        assert sorted(map(json.dumps, earlier + later)) == sorted(map(json.dumps, whole)), path


async def test_since_is_included_until_is_not_and_pages_keep_to_the_range(gateways, upstream):
    agent, _ = await two_days(gateways, upstream)
    newest = (await agent.operations())[0]

    assert newest in await agent.operations(since=newest["created_at"])
    assert newest not in await agent.operations(until=newest["created_at"])
    first = (await agent.api("GET", "/v1/operations", since="1h", limit=3)).json()
    rest = await agent.operations(since="1h", cursor=first["next"])
    assert first["items"] + rest == (await agent.operations())[:4]
    assert (await agent.api("GET", "/v1/costs", since="1h")).json()["total"]["input_tokens"] == 5
    assert len(await agent.operations(since="0001-01-01", until="9999-12-31T23:59:59-23:00")) == 8
    for times, cause in [({"since": "yesterday"}, "since: "), ({"since": "1h", "until": "2h"}, "later than until")]:
        response = await agent.api("GET", "/v1/runs", **times)
        assert response.status_code == 400 and cause in response.json()["detail"]


@pytest.mark.parametrize(
    "text",
    [
        "2026-03-01",
        "2026-03-01t00:00:00z",
        "2026-03-01 00:00",
        "2026-03-01T02:00:00+02:00",
        "2026-03-01T02:00:00.0 02:00",
        "1d",
    ],
)
def test_ways_to_write_a_moment(text):
    assert format_time(parse_moment(text, now=1772409600000)) == "2026-03-01T00:00:00.000Z"


async def test_commands_and_exports_take_a_range(gateways, upstream, tmp_path):
    agent, _ = await two_days(gateways, upstream)

    for command in (
        "runs list",
        "runs calls both",
        "runs failures both",
        "runs checkpoints both",
        "approvals list",
        "costs",
        "policy observed",
    ):
        done = await onceward(*command.split(), "--since", "1h", "--json", gateway=agent)
        assert len(json.loads(done.stdout)["items"]) == 1, command
    chosen = (await onceward("runs", "export", "--since", "1h", gateway=agent)).stdout
    assert {json.loads(line).get("run") for line in chosen.splitlines()} - {None} == {"second"}

    await onceward("runs", "export", "both", "--since", "1h", "-o", tmp_path / "part.jsonl", gateway=agent)
    head, *lines = map(json.loads, (tmp_path / "part.jsonl").read_text().splitlines())
    timed = [(line["type"], line["tool"]) for line in lines if line["type"] in ("call", "operation", "failure")]
    assert timed == [(kind, "pay_second") for kind in ("call", "operation", "failure")]
    assert head["lines"] == len(lines) + 1
    assert "only a part" in (await onceward("report", tmp_path / "part.jsonl")).stderr
