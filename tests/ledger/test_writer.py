"""Group commit."""

import asyncio
import contextlib
import threading

import pytest
from msgspec.structs import replace
from sqlalchemy import select

from gateway.budgets.limits import Spent
from gateway.budgets.visits import Visit
from gateway.ledger import runs, settings, stops
from gateway.ledger.database import LedgerUnavailable
from gateway.ledger.ledger import Ledger, database_at
from gateway.ledger.migrate import migrate
from gateway.ledger.sql import Statement, inserting
from gateway.ledger.tables import of_gateways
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


async def test_appended_row_is_seen_at_once_and_one_that_is_refused_fails_only_its_own_change(ledger, ledger_url):
    add, names = inserting(of_gateways.settings), Statement(select(of_gateways.settings.c.name).order_by("name"))

    def appending(name):
        return ledger.insist(lambda tx: tx.append(add, name=name, value=""))

    changes = [appending("a"), ledger.insist(lambda tx: tx.rows(names)), appending("a"), appending("b")]
    first, seen, twice, last = await asyncio.gather(*changes, return_exceptions=True)

    assert (first, seen, type(twice), last) == (None, [("a",)], LedgerUnavailable, None)
    assert query(ledger_url, "SELECT name FROM settings ORDER BY name") == [("a",), ("b",)]


async def test_run_and_its_stops_are_read_afresh_after_a_change_in_the_same_transaction(ledger):
    def changing(tx):
        visit, found = Visit("ann", "r"), []
        runs.enter(tx, visit)
        stale = runs.enter(tx, visit)
        found.append(stops.over_read(tx, stale))
        stops.stop_run(tx, stale, "bob", None)
        runs.save_flags(tx, replace(stale, fenced=True))
        runs.add(tx, stale, Spent(calls=1), visit.allowance)
        runs.add(tx, runs.enter(tx, visit), Spent(calls=1), visit.allowance)
        run = runs.enter(tx, visit)
        return [*found, stops.over_read(tx, run).actor, run.fenced, run.spent.calls, run == runs.get(tx, run.id)]

    assert await ledger.write(changing, brief=True) == [None, "bob", True, 2, True]
