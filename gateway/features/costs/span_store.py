"""Matches the spans of model calls to runs, by the traces that the runs' tool calls carried. Either may come first."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace
from sqlalchemy import BigInteger, Text, bindparam, delete, exists, func, insert, select, text, update

from gateway.core.identity import RunContext
from gateway.db.sql import Row, Statement, Transaction, dropping, inserting
from gateway.db.tables.runs import runs as runs_table
from gateway.db.tables.usage import run_traces, spans
from gateway.features.budgets.settings import Allowance
from gateway.features.costs import store as cost_store
from gateway.features.costs.rules import UsageSpan, UsageSpanKind, parts_of
from gateway.features.costs.settings import COUNTS, Usage
from gateway.features.costs.store import Total
from gateway.ledger import runs
from gateway.ledger.runs import Run
from gateway.times import DAY, MINUTE

WAITING_SPAN_LIFETIME = 60 * MINUTE
SPAN_LIFETIME = DAY
COMPARED = 1000
"""How many of a trace's latest spans are compared, to find those that only sum up others."""
_FORGOTTEN_AT_ONCE = 1000

_FACTS = ("trace", "id", "started", "ended", "named", "conversation", "provider")
_USAGE = ("model", *COUNTS)

_OF_TRACE = (spans.c.principal == bindparam("principal"), spans.c.trace == bindparam("trace"))
_ONE = (*_OF_TRACE, spans.c.id == bindparam("id"))
_LIVE = spans.c.expires_at > bindparam("now")
_HAS = Statement(select(spans.c.id).where(*_ONE))
_ADD = inserting(spans)
_LATEST = Statement(select(spans).where(*_OF_TRACE, _LIVE).order_by(spans.c.ended.desc(), spans.c.id).limit(COMPARED))
_ALL_WAITING = Statement(select(spans).where(*_OF_TRACE, _LIVE, text("waiting")))
_ASSIGN = Statement(
    update(spans).where(*_ONE).values(run=bindparam("to"), waiting=False, expires_at=bindparam("until"))
)
_WAITING = Statement(select(func.count()).where(spans.c.principal == bindparam("principal"), text("waiting"), _LIVE))
_DROP_WAITING = Statement(delete(spans).where(*_ONE, text("waiting")))

_TRACE, _RUN = bindparam("trace", type_=Text), bindparam("run", type_=Text)
_CARRY = Statement(
    insert(run_traces).from_select(
        ["trace", "run", "expires_at"],
        select(_TRACE, _RUN, bindparam("until", type_=BigInteger)).where(
            ~exists().where(run_traces.c.trace == _TRACE, run_traces.c.run == _RUN)
        ),
    )
)
_CARRYING = select(*runs.COLUMNS).select_from(run_traces.join(runs_table)).where(run_traces.c.trace == _TRACE)
_CARRIERS = Statement(
    _CARRYING.where(runs_table.c.principal == bindparam("principal"))
    .order_by(run_traces.c.expires_at.desc(), run_traces.c.run.desc())
    .limit(COMPARED)
)
_RUNS_COUNTING = Statement(select(*runs.COLUMNS).where(runs_table.c.id.in_(select(spans.c.run).where(*_OF_TRACE))))
_OWNERS_OF_TRACE = Statement(_CARRYING.with_only_columns(runs_table.c.principal).distinct())
_OWNERS_OF_NAME = Statement(select(runs_table.c.principal).where(runs_table.c.name == bindparam("name")))


_FORGET = [dropping(table, table.c.expires_at <= bindparam("now")) for table in (spans, run_traces)]


@dataclass(frozen=True, slots=True)
class StoredSpan:
    span: UsageSpan
    run: str | None
    """The id of the run in which the span counts. None if the span waits for a run, or only sums up others."""
    waiting: bool


def lock_name(principal: str, trace: str) -> bytes:
    return f"trace/{principal}/{trace}".encode()


def _add_span(tx: Transaction, principal: str, span: UsageSpan) -> bool:
    """Stores the span as waiting, unless it is stored already. Its trace must be locked."""
    if tx.row(_HAS, principal=principal, trace=span.trace, id=span.id):
        return False
    values = {name: getattr(span, name) for name in _FACTS} | {name: getattr(span.usage, name) for name in _USAGE}
    values |= {"ancestors": ",".join(span.ancestors), "kind": span.kind.value}
    tx.run(_ADD, **values, principal=principal, run=None, waiting=True, expires_at=tx.now + WAITING_SPAN_LIFETIME)
    return True


def of_trace(tx: Transaction, principal: str, trace: str) -> list[StoredSpan]:
    """Returns the trace's latest spans, and all its waiting ones."""
    rows = tx.rows(_LATEST, principal=principal, trace=trace, now=tx.now)
    if len(rows) == COMPARED:
        rows = list(dict.fromkeys(rows + tx.rows(_ALL_WAITING, principal=principal, trace=trace, now=tx.now)))
    return [_from_row(row) for row in rows]


def _from_row(row: Row) -> StoredSpan:
    columns = dict(zip(spans.c.keys(), row, strict=True))
    span = UsageSpan(
        **{name: columns[name] for name in _FACTS},
        ancestors=tuple(columns["ancestors"].split(",")),
        kind=UsageSpanKind(columns["kind"]),
        usage=Usage.model_construct(
            id=f"span/{columns['trace']}/{columns['id']}", **{name: columns[name] for name in _USAGE}
        ),
    )
    return StoredSpan(span, columns["run"], bool(columns["waiting"]))


def _assign(tx: Transaction, principal: str, span: UsageSpan, run_id: str | None) -> None:
    tx.run(_ASSIGN, principal=principal, trace=span.trace, id=span.id, to=run_id, until=tx.now + SPAN_LIFETIME)


def count_waiting(tx: Transaction, principal: str) -> int:
    return int(tx.rows(_WAITING, principal=principal, now=tx.now)[0][0])


def drop_if_waiting(tx: Transaction, principal: str, span: UsageSpan) -> bool:
    return tx.run(_DROP_WAITING, principal=principal, trace=span.trace, id=span.id) > 0


def _record_trace(tx: Transaction, run: Run, trace: str) -> bool:
    """Records that a call of this locked run carried the trace. Returns False if that was known already."""
    return tx.run(_CARRY, trace=trace, run=run.id, until=tx.now + SPAN_LIFETIME) > 0


def carriers(tx: Transaction, principal: str, trace: str) -> list[Run]:
    """Returns the runs whose calls carried the trace, the most recent to start doing so first."""
    return [runs.from_row(row) for row in tx.rows(_CARRIERS, principal=principal, trace=trace)]


def _runs_counting(tx: Transaction, principal: str, trace: str) -> list[Run]:
    """Returns the runs in which the trace's spans count."""
    return [runs.from_row(row) for row in tx.rows(_RUNS_COUNTING, principal=principal, trace=trace)]


def owners(tx: Transaction, span: UsageSpan) -> list[str]:
    """The principals that have a run which this span could join."""
    rows = [] if span.named else tx.rows(_OWNERS_OF_TRACE, trace=span.trace)
    if len(rows) != 1 and (name := span.named or span.conversation):
        rows = tx.rows(_OWNERS_OF_NAME, name=name)
    return [principal for (principal,) in rows]


def forget_expired(tx: Transaction) -> int:
    """Deletes a batch of expired spans and traces, and returns how many."""
    return sum(tx.run(statement, now=tx.now, most=_FORGOTTEN_AT_ONCE) for statement in _FORGET)


MOST_WAITING = 10_000


def locks_of(tx: Transaction, principal: str, batch: Sequence[UsageSpan], allowance: Allowance) -> list[bytes]:
    """Returns the locks that `receive` is likely to need before it locks the traces."""
    names = {span.named or span.conversation for span in batch} - {None}
    traces = {span.trace for span in batch}
    return [
        *(runs.lock_name(principal, name) for name in names),
        *(run.lock for trace in traces for run in carriers(tx, principal, trace)[:1]),
        *(run.lock for trace in traces for run in _runs_counting(tx, principal, trace)),
        *runs.principal_meters(principal, allowance).values(),
    ]


def receive(tx: Transaction, principal: str, batch: Sequence[UsageSpan], allowance: Allowance) -> int:
    """Stores and counts spans. Returns how many were dropped because too many are waiting for a run."""
    tx.lock(locks_of(tx, principal, batch, allowance))
    forget_expired(tx)
    tx.lock({lock_name(principal, span.trace) for span in batch})
    new = [span for span in batch if _add_span(tx, principal, span)]
    for trace in dict.fromkeys(span.trace for span in new):
        _reassign(tx, principal, trace, allowance)
    excess, dropped = count_waiting(tx, principal) - MOST_WAITING, 0
    for span in reversed(new):
        if dropped < excess:
            dropped += drop_if_waiting(tx, principal, span)
    return dropped


def _adopt_trace(tx: Transaction, run: Run, trace: str, allowance: Allowance) -> bool:
    """Reassigns the spans of a trace that this locked run has just started to carry. Returns whether any moved."""
    # Only the runs that will change: two that share a trace must not each wait for the other.
    changing = {
        run_id for stored, target in _moves(tx, run.principal, trace, allowance) for run_id in (stored.run, target)
    }
    tx.lock({runs.get(tx, run_id).lock for run_id in changing if run_id})
    tx.lock([lock_name(run.principal, trace)])
    return _reassign(tx, run.principal, trace, allowance)


def _reassign(tx: Transaction, principal: str, trace: str, allowance: Allowance) -> bool:
    """Counts each span of a locked trace in the right run. Returns whether any moved."""
    moves = _moves(tx, principal, trace, allowance)
    for stored, target in moves:
        if stored.run:
            cost_store.withdraw_usage(tx, _locked(tx, stored.run), stored.span.usage, allowance)
        if target:
            cost_store.record_usage(tx, _locked(tx, target), stored.span.usage, allowance, stored.span.provider)
        _assign(tx, principal, stored.span, target)
    return bool(moves)


def _moves(tx: Transaction, principal: str, trace: str, allowance: Allowance) -> list[tuple[StoredSpan, str | None]]:
    """Returns each span that must move, with the id of the run where it belongs."""
    kept = of_trace(tx, principal, trace)
    if not kept:
        return []
    parts = parts_of([stored.span for stored in kept])
    # In a long trace, the parts of a summing span may be among the spans that were not read.
    sums = parts.keys() | {
        stored.span.id for stored in kept if len(kept) >= COMPARED and not (stored.run or stored.waiting)
    }
    chooser = _RunChooser(tx, principal, trace, allowance)
    placed = (
        (stored, None if stored.span.id in sums else chooser.run_for(stored))
        for stored in _with_inherited_names(kept, parts)
    )
    return [
        (stored, target)
        for stored, target in placed
        if target != stored.run or (stored.waiting and stored.span.id in sums)
    ]


def _with_inherited_names(kept: list[StoredSpan], parts: dict[str, list[UsageSpan]]) -> list[StoredSpan]:
    """Often only the agent's span names the run, and its parts count in its place."""
    found = {stored.span.id: stored for stored in kept}
    for parent_id, children in parts.items():
        parent = found[parent_id].span
        for part in children if parent.named or parent.conversation else ():
            stored = found[part.id]
            named, conversation = stored.span.named or parent.named, stored.span.conversation or parent.conversation
            found[part.id] = dataclasses.replace(
                stored, span=dataclasses.replace(stored.span, named=named, conversation=conversation)
            )
    return list(found.values())


def _locked(tx: Transaction, run_id: str) -> Run:
    return runs.reread(tx, runs.get(tx, run_id))


class _RunChooser:
    """Chooses the run for each span of one trace."""

    def __init__(self, tx: Transaction, principal: str, trace: str, allowance: Allowance) -> None:
        self._tx = tx
        self._context = RunContext(principal, allowance=allowance)
        self._carriers = {run.id: run for run in carriers(tx, principal, trace)}
        self._by_name: dict[str, Run | None] = {}

    def run_for(self, stored: StoredSpan) -> str | None:
        span = stored.span
        if span.named:
            return self._find_or_create(span.named)
        # A framework may make up a conversation id, so the trace wins unless calls use that id as their run too.
        if span.conversation and (not self._carriers or self._has_calls(span.conversation)):
            return self._find_or_create(span.conversation)
        return stored.run if stored.run in self._carriers else next(iter(self._carriers), stored.run)

    def _find(self, name: str) -> Run | None:
        if name not in self._by_name:
            self._by_name[name] = runs.find(self._tx, replace(self._context, run=name))
        return self._by_name[name]

    def _has_calls(self, name: str) -> bool:
        run = self._find(name)
        return run is not None and (run.spent.calls > 0 or run.id in self._carriers)

    def _find_or_create(self, name: str) -> str:
        run = self._by_name[name] = self._find(name) or runs.enter(self._tx, replace(self._context, run=name))
        return run.id


NOT_NAMED = "(not named)"


def count_usage(tx: Transaction, run: Run, run_context: RunContext) -> Run:
    """Counts the model usage that a call reports or points to by its trace, before the budget is checked."""
    trace, allowance = run_context.trace, run_context.allowance
    if trace and _record_trace(tx, run, trace) and _adopt_trace(tx, run, trace, allowance):
        run = runs.get(tx, run.id)
    if run.spent.unpriced:
        run = cost_store.price_unpriced(tx, run, allowance)
    return cost_store.record_usage(tx, run, run_context.usage, allowance) if run_context.usage else run


def unpriced_models(tx: Transaction, run: Run) -> list[str]:
    return (
        [total.model or NOT_NAMED for total in cost_store.of_run(tx, run.id) if total.unpriced]
        if run.spent.unpriced
        else []
    )


def totals_by_model(tx: Transaction) -> list[Total]:
    """Returns each model's total over the whole ledger. A total can fall, as when parts replace a summing span."""
    return cost_store.by_model(itertools.chain.from_iterable(cost_store.of_principals(tx).values()))
