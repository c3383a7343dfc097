"""Group commit."""

import asyncio
import contextlib
import threading

import pytest

from gateway.ledger import settings
from gateway.ledger.ledger import Ledger, database_at
from gateway.ledger.migrate import migrate
from tests.support.faults import query


@pytest.fixture
async def ledger(ledger_url):
    database = database_at(ledger_url)
    migrate(database)
    async with contextlib.aclosing(Ledger(database)) as opened:
        yield opened


async def test_group_is_one_transaction_whose_members_meet_and_survive_a_bad_one(ledger, ledger_url, monkeypatch):
    busy, may_go, begin = threading.Event(), threading.Event(), ledger.database.begin
    monkeypatch.setattr(ledger.database, "begin", lambda *given: (busy.set(), may_go.wait(), begin(*given))[-1])

    def good(tx):
        return tx, settings.shared_secret(tx, "good")

    def bad(tx):
        settings.shared_secret(tx, "bad")
        raise KeyError

    blocker = ledger.insist(lambda tx: None)
    await asyncio.to_thread(busy.wait)
    group = [ledger.insist(work) for work in (good, bad, good)]
    may_go.set()
    first, failure, last, _ = await asyncio.gather(*group, blocker, return_exceptions=True)

    assert (first == last, type(failure)) == (True, KeyError)
    assert query(ledger_url, "SELECT name FROM settings") == [("good",)]


@pytest.mark.sqlite
def test_sqlite_is_in_wal_mode_with_full_sync(ledger_url):
    database = database_at(ledger_url)
    migrate(database)
    with contextlib.closing(database.connect()) as connection:
        assert [connection.execute(f"PRAGMA {name}").fetchone()[0] for name in ("journal_mode", "synchronous")] == [
            "wal",
            2,
        ]


@pytest.mark.sqlite
async def test_change_that_joins_a_transaction_late_is_dated_no_earlier_than_it_was_asked_for(ledger, monkeypatch):
    begun, may_go, begin, now = threading.Event(), threading.Event(), ledger.database.begin, [1]
    monkeypatch.setattr(ledger.database, "clock", lambda: now[0])
    monkeypatch.setattr(ledger.database, "begin", lambda *given: (begin(*given), begun.set(), may_go.wait())[0])
    monkeypatch.setattr("gateway.ledger.writer._LOOP_SECONDS", 60)

    first = ledger.insist(lambda tx: tx)
    await asyncio.to_thread(begun.wait)
    now[0] = 2
    late = ledger.insist(lambda tx: (tx, tx.now))
    may_go.set()

    assert await late == (await first, 2)
