"""Carries out an erasure, in small transactions between which calls are served. Making it again finishes it."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from gateway.db.ledger import Ledger
from gateway.db.sql import Row, Transaction
from gateway.db.write_ahead_log import empty_write_ahead_log
from gateway.features.erasure import capture_store, note_store, operation_store, plan_store, record_store
from gateway.features.erasure.rules import Subject
from gateway.features.erasure.search_store import Pages, SubjectSearch
from gateway.ledger import outbox, runs
from gateway.pipeline.gateway import Gateway

_Found = TypeVar("_Found")
_Result = TypeVar("_Result")

_CHANGES_AT_ONCE = 25
_PAUSE_SECONDS = 0.003


@dataclass
class ErasureResult:
    at: int = 0
    note: str | None = None
    counts: record_store.Counts = field(default_factory=record_store.Counts)
    unfinished: list[str] = field(default_factory=list)
    still_named: list[str] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    log_emptied: bool = True


async def erase(gateway: Gateway, subject: Subject, actor: str, note: str | None) -> ErasureResult:
    """Raises LedgerUnavailable."""
    ledger, search = gateway.ledger, SubjectSearch(subject, gateway.config)
    report = ErasureResult(note=note and subject.taken_out_of(note))
    counts = report.counts
    try:
        await _erase_operations(ledger, search, actor, report)
        await gateway.call_recorder.flush()
        async for calls in _walk(ledger, capture_store.PAGES, partial(capture_store.look, search)):
            counts.captures += sum(await _change(ledger, calls, capture_store.forget))
        async for planned in _walk(ledger, plan_store.PAGES, partial(plan_store.look, search)):
            for run in planned:
                counts.plans += await ledger.write(partial(plan_store.erase, search, found=run), [run.lock])
        counts.mentions += await _erase_notes(ledger, search)
    finally:
        # It holds plans, and the notes of stops.
        gateway.run_cache.invalidate()
    report.at = await ledger.write(lambda tx: record_store.add(tx, actor, report.note, counts))
    report.log_emptied = await empty_write_ahead_log(ledger)
    return report


async def _erase_operations(ledger: Ledger, search: SubjectSearch, actor: str, report: ErasureResult) -> None:
    def apply(tx: Transaction, found: operation_store.FoundOperation) -> operation_store.Erased:
        return operation_store.apply(tx, search.subject, actor, found)

    async for findings in _walk(ledger, operation_store.PAGES, partial(operation_store.look, search)):
        report.unreadable += [found.operation.id for found in findings if found.unreadable]
        for change in await _change(ledger, findings, apply, lambda found: found.operation.content):
            report.counts.operations += change.erased
            report.counts.mentions += change.states
            report.unfinished += [change.operation] if change.unfinished else []
            report.still_named += [change.operation] if change.still_named else []


async def _erase_notes(ledger: Ledger, search: SubjectSearch) -> int:
    def erase_in_run(tx: Transaction, run_id: str) -> tuple[int, tuple[str, str]]:
        run = runs.get(tx, run_id)
        return note_store.erase_in_run(tx, run_id), (run.principal, run.name)

    in_runs = await _change(ledger, sorted(search.runs), erase_in_run)
    erased = sum(count for count, _ in in_runs)
    for column in note_store.COLUMNS if search.subject.is_distinctive else ():
        async for keys in _walk(ledger, column.pages, partial(note_store.look, search.subject)):
            erased += sum(await _change(ledger, keys, column.erase))
    in_notices = note_store.NoticeSearch(search.subject, search.operations, {names for _, names in in_runs})
    async for notices in _walk(ledger, note_store.NOTICES, in_notices.look):
        erased += sum(await _change(ledger, notices, note_store.reword_notice, lambda _: outbox.LOCK))
    return erased


async def _walk(
    ledger: Ledger, pages: Pages, look: Callable[[Transaction, Row], _Found | None]
) -> AsyncIterator[list[_Found]]:
    """Searches in read transactions, which keep no write waiting."""
    after: Row | None = None
    while True:
        found, after = await ledger.read_inline(partial(pages.look_through, after=after, look=look))
        if after is None:
            return
        yield found
        await asyncio.sleep(_PAUSE_SECONDS)


async def _change(
    ledger: Ledger,
    found: list[_Found],
    change: Callable[[Transaction, _Found], _Result],
    lock_of: Callable[[_Found], bytes] | None = None,
) -> list[_Result]:
    def change_all(tx: Transaction, batch: Iterable[_Found]) -> list[_Result]:
        return [change(tx, one) for one in batch]

    results: list[_Result] = []
    for start in range(0, len(found), _CHANGES_AT_ONCE):
        batch = found[start : start + _CHANGES_AT_ONCE]
        results += await ledger.write(partial(change_all, batch=batch), list(map(lock_of, batch)) if lock_of else ())
    return results
