"""A large SQLite ledger is scanned while the gateway serves, and no write is sent until it has passed."""

import asyncio
import threading
from pathlib import Path

import pytest

from gateway.background import corruption_scan
from gateway.db.sqlite import Sqlite
from gateway.ledger import replicas
from gateway.server import CannotStart
from tests.support.faults import connect, query

pytestmark = pytest.mark.sqlite


@pytest.fixture
async def large(gateways, monkeypatch):
    """The ledger counts as large, and its scan waits for the event that this gives."""
    await (await gateways.start()).stop()
    go_on, check = threading.Event(), Sqlite.check
    monkeypatch.setattr(corruption_scan, "LARGE_BYTES", 0)
    monkeypatch.setattr(Sqlite, "check", lambda database: go_on.wait() and check(database))
    yield go_on
    go_on.set()


def damage_a_table_that_no_write_reads(url):
    ((page,),) = query(url, "SELECT rootpage FROM sqlite_master WHERE name = 'signing_keys'")
    ((size,),) = query(url, "PRAGMA page_size")
    query(url, "PRAGMA wal_checkpoint(TRUNCATE)")
    with Path(url.removeprefix("sqlite:///")).open("r+b") as file:
        file.seek((page - 1) * size)
        file.write(b"\xff" * size)


async def test_reads_are_served_during_the_scan_and_writes_after_it(gateways, upstream, large):
    agent = await gateways.start("look: read")
    write = asyncio.create_task(agent.call("charge", key="k"))

    await agent.call("look")
    assert (await agent.http.get("/readyz")).status_code == 200
    assert (len(upstream.seen), write.done()) == (1, False)

    large.set()
    assert (await write).verdict == "executed"


async def test_write_that_outwaits_the_scan_is_refused_unsent(gateways, upstream, large, monkeypatch):
    monkeypatch.setattr(replicas, "TIMEOUT_SECONDS", 0.01)
    agent = await gateways.start()

    assert (await agent.call("charge", key="k")).verdict == "ledger_unavailable"
    assert upstream.seen == []


async def test_corrupt_ledger_sends_no_write_and_is_not_ready(gateways, upstream, large):
    damage_a_table_that_no_write_reads(gateways.ledger_url)
    agent = await gateways.start()
    write = asyncio.create_task(agent.call("charge", key="k"))

    large.set()

    assert "is corrupt" in (await write).text
    assert ((await agent.http.get("/readyz")).status_code, upstream.seen) == (503, [])


async def test_older_format_is_scanned_before_it_is_migrated(gateways, large):
    with connect(gateways.ledger_url) as connection:
        connection.execute("UPDATE alembic_version SET version_num = '0002'")
    damage_a_table_that_no_write_reads(gateways.ledger_url)
    large.set()

    with pytest.raises(CannotStart, match="is corrupt"):
        await gateways.start()
