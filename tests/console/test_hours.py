"""The hourly counters count each thing once, whoever counts and whenever."""

import asyncio
from collections import Counter

import pytest

from gateway.background import hourly_stats, retention
from tests.console.scenery import TOP, USAGE
from tests.console.visitor import LINKS, signed_in
from tests.support.client import until
from tests.support.faults import connect, query
from tests.support.upstream import lose_reply


@pytest.fixture(autouse=True)
def nobody_counts_unasked(monkeypatch):
    monkeypatch.setattr(hourly_stats, "PAUSE_SECONDS", 3600)


async def totals(agent):
    by_hour, _ = await agent.gateway.ledger.read(lambda tx: hourly_stats.since(tx, 0))
    return sum(by_hour.values(), Counter())


def stored(gateways):
    return [
        tuple(it)
        for it in query(gateways.ledger_url, "SELECT writes, duplicates, unknowns FROM hours ORDER BY start")
        if any(it)
    ]


async def test_replicas_that_count_together_count_each_thing_once_in_its_own_hour(gateways, upstream, monkeypatch):
    monkeypatch.setattr(hourly_stats, "AT_ONCE", 2)
    gateways.clock.set(gateways.clock() // hourly_stats.HOUR * hourly_stats.HOUR + hourly_stats.HOUR)
    replicas = [await gateways.start(top=TOP) for _ in range(2)]
    for agent in replicas:
        await agent.call("pay", run="r", usage=USAGE)
    gateways.clock.skip("1h")
    upstream.next("tip", lose_reply)
    await agent.call("tip", run="r")
    expected = {"writes": 2, "duplicates": 1, "unknowns": 1, "spend": 900_000}

    await hourly_stats.catch_up(agent.gateway.ledger)
    assert stored(gateways) == [(1, 1, 0)]
    assert await totals(agent) == expected
    gateways.clock.skip("1m")
    found = await agent.gateway.ledger.read(lambda tx: hourly_stats.uncounted(tx, tx.now))
    await asyncio.gather(*(hourly_stats.catch_up(it.gateway.ledger) for it in replicas * 2))
    assert not await agent.gateway.ledger.write(lambda tx: hourly_stats.save_counts(tx, found))
    assert stored(gateways) == [(1, 1, 0), (1, 0, 1)]
    assert await totals(agent) == expected


async def test_counting_goes_on_in_the_background_and_after_pruning(gateways, monkeypatch):
    monkeypatch.setattr(hourly_stats, "PAUSE_SECONDS", 0.02)
    agent = await gateways.start()
    for round_ in (1, 2):
        await agent.call("pay", key=f"k{round_}")
        gateways.clock.skip("2d")
        await until(lambda count=round_: len(stored(gateways)) == count)
        assert await retention.prune_all(agent.gateway.ledger, hourly_stats.HOUR) == 1
        assert await totals(agent) == {"writes": round_}


async def test_overview_says_so_while_it_leaves_events_out(gateways, monkeypatch):
    monkeypatch.setattr(hourly_stats, "AT_ONCE", 2)
    agent = await gateways.start()
    visitor = await signed_in(agent)
    for key in "ab":
        await agent.call("pay", key=key)
    early = (await visitor.open(LINKS.to("overview"))).text
    gateways.clock.skip("1m")
    await hourly_stats.catch_up(agent.gateway.ledger)
    late = (await visitor.open(LINKS.to("overview"))).text

    assert "1 write sent" in early and "still being counted" in early
    assert "2 writes sent" in late and "still being counted" not in late


@pytest.mark.postgres
async def test_replica_does_not_wait_for_one_that_is_counting(gateways):
    agent = await gateways.start()
    for _ in range(2):
        await hourly_stats.catch_up(agent.gateway.ledger)
        await agent.call("pay")
        gateways.clock.skip("1m")
    with connect(gateways.ledger_url) as other, other.transaction():
        other.execute("SELECT * FROM bookmarks FOR UPDATE")
        await hourly_stats.catch_up(agent.gateway.ledger)
        assert stored(gateways) == [(1, 0, 0)]
    assert await totals(agent) == {"writes": 1, "duplicates": 1}
