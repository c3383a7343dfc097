"""The filled ledger is one that a gateway can use, and the verdict can fail."""

import contextlib
import sqlite3

import aiohttp
import pytest

from bench import gateways, intents, upstream
from bench.checks import Invalid
from bench.scale import report, requests, seed, storage
from bench.scale.measure import DATABASES, POSTGRES, Measured, Sample, measure


def measured(operations, latency, cpu):
    return Measured(operations, 0, [1], {"list": [Sample(latency, cpu)]}, {"list": ["SCAN operations"]})


@pytest.mark.parametrize(("latency", "cpu", "misses"), [(1.4, 1.4, False), (1.6, 1, True), (1, 1.6, True)])
def test_growth_of_more_than_half_misses_the_target_and_shows_the_plan(latency, cpu, misses):
    small, large = measured(10, 1, 1), measured(1000, latency, cpu)
    assert bool(report.missed(small, large)) is misses
    assert ("SCAN operations" in report.markdown(small, large)) is misses


@pytest.mark.external
async def test_copies_multiply_every_table_and_a_list_that_finds_nothing_gives_no_figure(tmp_path):
    url = f"sqlite:///{tmp_path}/ledger.db"

    def counts():
        with contextlib.closing(sqlite3.connect(tmp_path / "ledger.db")) as connection:
            assert not connection.execute("PRAGMA foreign_key_check").fetchall()
            astray = (
                "SELECT 1 FROM calls JOIN operations ON operations.id = operation WHERE operations.run <> calls.run"
            )
            assert not connection.execute(astray).fetchall()
            assert connection.execute("SELECT count(DISTINCT open_shape) FROM operations").fetchone() == (1,)
            tables = "runs operations identities memberships holds payloads events calls".split()
            return [connection.execute(f"SELECT count(*) FROM {table}").fetchone()[0] for table in tables]

    async with upstream.serving() as server, aiohttp.ClientSession() as http:
        settings = {"ledger": url, "upstreams": {"shop": {"url": server.url, "tools": intents.POLICY}}}
        async with gateways.serving(settings, tmp_path, "seed", forked=True) as gateway:
            with pytest.raises(Invalid, match="items of a list by key"):
                await requests.prepared("list by key", http, gateway, seed.OPERATIONS)(0)
            await seed.write(gateway)
    before = counts()
    await storage.fill(url, 3 * seed.OPERATIONS)
    assert all(before) and counts() == [3 * count for count in before]


@pytest.mark.external
@pytest.mark.timeout(600)
@pytest.mark.parametrize("database", DATABASES)
async def test_every_request_is_measured_on_both_ledgers(database, tmp_path):
    small, large = await measure(database, (2000, 3000), 1, 2, tmp_path, starts=1)

    assert ("| 3 | one, on all replicas |" in report.markdown(small, large)) is (database == POSTGRES)
    for ledger in (small, large):
        assert len(ledger.start_seconds) == 1
        assert list(ledger.samples) == list(requests.NAMES)
        assert all(ledger.plans[name] for name in requests.LISTINGS)
