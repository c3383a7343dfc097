"""Counts each span in the run that it belongs to, and moves it when a later span or call knows better.

Runs are locked ahead of traces, because a call holds its run's lock by the time that it asks for its trace's.
"""

import dataclasses
from collections.abc import Sequence

from msgspec.structs import replace

from gateway.budgets.limits import Allowance
from gateway.budgets.spans import Span, parts_of
from gateway.budgets.visits import Visit
from gateway.ledger import bills, meters, runs, spans
from gateway.ledger.runs import Run
from gateway.ledger.spans import Kept
from gateway.ledger.sql import Transaction

MOST_WAITING = 10_000


def locks_of(tx: Transaction, principal: str, batch: Sequence[Span], allowance: Allowance) -> list[bytes]:
    """Those that `receive` is likely to need ahead of its traces' locks."""
    names = {span.named or span.conversation for span in batch} - {None}
    traces = {span.trace for span in batch}
    return [
        *(runs.lock_name(principal, name) for name in names),
        *(run.lock for trace in traces for run in spans.carriers(tx, principal, trace)[:1]),
        *(run.lock for trace in traces for run in spans.homes(tx, principal, trace)),
        *meters.of_principal(principal, allowance).values(),
    ]


def receive(tx: Transaction, principal: str, batch: Sequence[Span], allowance: Allowance) -> int:
    """Says how many were dropped because they have no run yet and too many are waiting."""
    tx.lock(locks_of(tx, principal, batch, allowance))
    spans.forget_expired(tx)
    tx.lock({spans.lock_name(principal, span.trace) for span in batch})
    new = [span for span in batch if spans.keep(tx, principal, span)]
    for trace in dict.fromkeys(span.trace for span in new):
        _settle(tx, principal, trace, allowance)
    excess, dropped = spans.count_waiting(tx, principal) - MOST_WAITING, 0
    for span in reversed(new):
        if dropped < excess:
            dropped += spans.drop_if_waiting(tx, principal, span)
    return dropped


def take_up(tx: Transaction, run: Run, trace: str, allowance: Allowance) -> bool:
    """For a locked run that has begun to carry a trace. True if any span moved."""
    # Only the runs that will change: two that share a trace must not each wait for the other.
    changing = {run_id for it, home in _moves(tx, run.principal, trace, allowance) for run_id in (it.run, home)}
    tx.lock({runs.get(tx, run_id).lock for run_id in changing if run_id})
    tx.lock([spans.lock_name(run.principal, trace)])
    return _settle(tx, run.principal, trace, allowance)


def _settle(tx: Transaction, principal: str, trace: str, allowance: Allowance) -> bool:
    """Puts the spans of a locked trace where they belong. True if that changed anything."""
    moves = _moves(tx, principal, trace, allowance)
    for it, home in moves:
        if it.run:
            bills.withdraw(tx, _locked(tx, it.run), it.span.usage, allowance)
        if home:
            bills.enter(tx, _locked(tx, home), it.span.usage, allowance, it.span.provider)
        spans.place(tx, principal, it.span, home)
    return bool(moves)


def _moves(tx: Transaction, principal: str, trace: str, allowance: Allowance) -> list[tuple[Kept, str | None]]:
    """Each span that is not where all that is known now says it belongs, and the id of the run where it does."""
    kept = spans.of_trace(tx, principal, trace)
    if not kept:
        return []
    parts = parts_of([it.span for it in kept])
    # With some of a long trace out of sight, a sum's parts may be among them.
    sums = parts.keys() | {it.span.id for it in kept if len(kept) >= spans.COMPARED and not (it.run or it.waiting)}
    homes = _Homes(tx, principal, trace, allowance)
    placed = ((it, None if it.span.id in sums else homes.of(it)) for it in _with_inherited_names(kept, parts))
    return [(it, home) for it, home in placed if home != it.run or (it.waiting and it.span.id in sums)]


def _with_inherited_names(kept: list[Kept], parts: dict[str, list[Span]]) -> list[Kept]:
    """Often only the agent's span names the run, and its parts count in its place."""
    found = {it.span.id: it for it in kept}
    for whole, its_parts in parts.items():
        above = found[whole].span
        for part in its_parts if above.named or above.conversation else ():
            it = found[part.id]
            named, conversation = it.span.named or above.named, it.span.conversation or above.conversation
            found[part.id] = dataclasses.replace(
                it, span=dataclasses.replace(it.span, named=named, conversation=conversation)
            )
    return list(found.values())


def _locked(tx: Transaction, run_id: str) -> Run:
    return runs.reread(tx, runs.get(tx, run_id))


class _Homes:
    """Chooses the run for each span of one trace."""

    def __init__(self, tx: Transaction, principal: str, trace: str, allowance: Allowance) -> None:
        self._tx = tx
        self._visit = Visit(principal, allowance=allowance)
        self._carriers = {run.id: run for run in spans.carriers(tx, principal, trace)}
        self._by_name: dict[str, Run | None] = {}

    def of(self, kept: Kept) -> str | None:
        span = kept.span
        if span.named:
            return self._begun(span.named)
        # A framework may make a conversation id up. It yields to the trace unless calls use it as their run too.
        if span.conversation and (not self._carriers or self._has_calls(span.conversation)):
            return self._begun(span.conversation)
        return kept.run if kept.run in self._carriers else next(iter(self._carriers), kept.run)

    def _found(self, name: str) -> Run | None:
        if name not in self._by_name:
            self._by_name[name] = runs.find(self._tx, replace(self._visit, run=name))
        return self._by_name[name]

    def _has_calls(self, name: str) -> bool:
        run = self._found(name)
        return run is not None and (run.spent.calls > 0 or run.id in self._carriers)

    def _begun(self, name: str) -> str:
        run = self._by_name[name] = self._found(name) or runs.enter(self._tx, replace(self._visit, run=name))
        return run.id
