"""Keeps recent spans, and the traces that runs' calls have carried, until the two have met."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace
from sqlalchemy import BigInteger, Text, bindparam, delete, exists, func, insert, select, text, update

from gateway.core.call import RunContext
from gateway.db.sql import Row, Statement, Transaction, dropping, inserting
from gateway.db.tables.runs import runs as runs_table
from gateway.db.tables.usage import run_traces, spans
from gateway.features.budgets.settings import Allowance
from gateway.features.costs import store as cost_store
from gateway.features.costs.rules import UsageSpan, UsageSpanKind, parts_of
from gateway.features.costs.settings import COUNTS, Usage
from gateway.features.costs.store import Total
from gateway.ledger import meters, runs
from gateway.ledger.runs import Run
from gateway.times import DAY, MINUTE

WAITS = 60 * MINUTE
REMEMBERED = DAY
COMPARED = 1000
"""How many of a trace's latest spans are held against each other."""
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
_PLACE = Statement(update(spans).where(*_ONE).values(run=bindparam("to"), waiting=False, expires_at=bindparam("until")))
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
_HOMES = Statement(select(*runs.COLUMNS).where(runs_table.c.id.in_(select(spans.c.run).where(*_OF_TRACE))))
_OWNERS_OF_TRACE = Statement(_CARRYING.with_only_columns(runs_table.c.principal).distinct())
_OWNERS_OF_NAME = Statement(select(runs_table.c.principal).where(runs_table.c.name == bindparam("name")))


_FORGET = [dropping(table, table.c.expires_at <= bindparam("now")) for table in (spans, run_traces)]


@dataclass(frozen=True, slots=True)
class Kept:
    span: UsageSpan
    run: str | None
    """The id of the run in which it counts. None while it waits, and for one that sums others."""
    waiting: bool


def lock_name(principal: str, trace: str) -> bytes:
    return f"trace/{principal}/{trace}".encode()


def keep(tx: Transaction, principal: str, span: UsageSpan) -> bool:
    """As waiting. False if it is here already. Its trace is locked."""
    if tx.row(_HAS, principal=principal, trace=span.trace, id=span.id):
        return False
    values = {name: getattr(span, name) for name in _FACTS} | {name: getattr(span.usage, name) for name in _USAGE}
    values |= {"ancestors": ",".join(span.ancestors), "kind": span.kind.value}
    tx.run(_ADD, **values, principal=principal, run=None, waiting=True, expires_at=tx.now + WAITS)
    return True


def of_trace(tx: Transaction, principal: str, trace: str) -> list[Kept]:
    """The latest, and all that wait."""
    rows = tx.rows(_LATEST, principal=principal, trace=trace, now=tx.now)
    if len(rows) == COMPARED:
        rows = list(dict.fromkeys(rows + tx.rows(_ALL_WAITING, principal=principal, trace=trace, now=tx.now)))
    return [_from_row(row) for row in rows]


def _from_row(row: Row) -> Kept:
    it = dict(zip(spans.c.keys(), row, strict=True))
    span = UsageSpan(
        **{name: it[name] for name in _FACTS},
        ancestors=tuple(it["ancestors"].split(",")),
        kind=UsageSpanKind(it["kind"]),
        usage=Usage.model_construct(id=f"span/{it['trace']}/{it['id']}", **{name: it[name] for name in _USAGE}),
    )
    return Kept(span, it["run"], bool(it["waiting"]))


def place(tx: Transaction, principal: str, span: UsageSpan, run_id: str | None) -> None:
    tx.run(_PLACE, principal=principal, trace=span.trace, id=span.id, to=run_id, until=tx.now + REMEMBERED)


def count_waiting(tx: Transaction, principal: str) -> int:
    return int(tx.rows(_WAITING, principal=principal, now=tx.now)[0][0])


def drop_if_waiting(tx: Transaction, principal: str, span: UsageSpan) -> bool:
    return tx.run(_DROP_WAITING, principal=principal, trace=span.trace, id=span.id) > 0


def carry(tx: Transaction, run: Run, trace: str) -> bool:
    """False if the run, which is locked, is known to have carried it."""
    return tx.run(_CARRY, trace=trace, run=run.id, until=tx.now + REMEMBERED) > 0


def carriers(tx: Transaction, principal: str, trace: str) -> list[Run]:
    """The one that took the trace up last comes first."""
    return [runs.from_row(row) for row in tx.rows(_CARRIERS, principal=principal, trace=trace)]


def homes(tx: Transaction, principal: str, trace: str) -> list[Run]:
    """Those in which the trace's spans count."""
    return [runs.from_row(row) for row in tx.rows(_HOMES, principal=principal, trace=trace)]


def owners(tx: Transaction, span: UsageSpan) -> list[str]:
    """The principals that have a run which this span could join."""
    rows = [] if span.named else tx.rows(_OWNERS_OF_TRACE, trace=span.trace)
    if len(rows) != 1 and (name := span.named or span.conversation):
        rows = tx.rows(_OWNERS_OF_NAME, name=name)
    return [principal for (principal,) in rows]


def forget_expired(tx: Transaction) -> int:
    """Some of them, and says how many."""
    return sum(tx.run(statement, now=tx.now, most=_FORGOTTEN_AT_ONCE) for statement in _FORGET)


MOST_WAITING = 10_000


def locks_of(tx: Transaction, principal: str, batch: Sequence[UsageSpan], allowance: Allowance) -> list[bytes]:
    """Those that `receive` is likely to need ahead of its traces' locks."""
    names = {span.named or span.conversation for span in batch} - {None}
    traces = {span.trace for span in batch}
    return [
        *(runs.lock_name(principal, name) for name in names),
        *(run.lock for trace in traces for run in carriers(tx, principal, trace)[:1]),
        *(run.lock for trace in traces for run in homes(tx, principal, trace)),
        *meters.of_principal(principal, allowance).values(),
    ]


def receive(tx: Transaction, principal: str, batch: Sequence[UsageSpan], allowance: Allowance) -> int:
    """Says how many were dropped because they have no run yet and too many are waiting."""
    tx.lock(locks_of(tx, principal, batch, allowance))
    forget_expired(tx)
    tx.lock({lock_name(principal, span.trace) for span in batch})
    new = [span for span in batch if keep(tx, principal, span)]
    for trace in dict.fromkeys(span.trace for span in new):
        _settle(tx, principal, trace, allowance)
    excess, dropped = count_waiting(tx, principal) - MOST_WAITING, 0
    for span in reversed(new):
        if dropped < excess:
            dropped += drop_if_waiting(tx, principal, span)
    return dropped


def take_up(tx: Transaction, run: Run, trace: str, allowance: Allowance) -> bool:
    """For a locked run that has begun to carry a trace. True if any span moved."""
    # Only the runs that will change: two that share a trace must not each wait for the other.
    changing = {run_id for it, home in _moves(tx, run.principal, trace, allowance) for run_id in (it.run, home)}
    tx.lock({runs.get(tx, run_id).lock for run_id in changing if run_id})
    tx.lock([lock_name(run.principal, trace)])
    return _settle(tx, run.principal, trace, allowance)


def _settle(tx: Transaction, principal: str, trace: str, allowance: Allowance) -> bool:
    """Puts the spans of a locked trace where they belong. True if that changed anything."""
    moves = _moves(tx, principal, trace, allowance)
    for it, home in moves:
        if it.run:
            cost_store.withdraw(tx, _locked(tx, it.run), it.span.usage, allowance)
        if home:
            cost_store.enter(tx, _locked(tx, home), it.span.usage, allowance, it.span.provider)
        place(tx, principal, it.span, home)
    return bool(moves)


def _moves(tx: Transaction, principal: str, trace: str, allowance: Allowance) -> list[tuple[Kept, str | None]]:
    """Each span that is not where all that is known now says it belongs, and the id of the run where it does."""
    kept = of_trace(tx, principal, trace)
    if not kept:
        return []
    parts = parts_of([it.span for it in kept])
    # With some of a long trace out of sight, a sum's parts may be among them.
    sums = parts.keys() | {it.span.id for it in kept if len(kept) >= COMPARED and not (it.run or it.waiting)}
    homes = _Homes(tx, principal, trace, allowance)
    placed = ((it, None if it.span.id in sums else homes.of(it)) for it in _with_inherited_names(kept, parts))
    return [(it, home) for it, home in placed if home != it.run or (it.waiting and it.span.id in sums)]


def _with_inherited_names(kept: list[Kept], parts: dict[str, list[UsageSpan]]) -> list[Kept]:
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
        self._visit = RunContext(principal, allowance=allowance)
        self._carriers = {run.id: run for run in carriers(tx, principal, trace)}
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


NOT_NAMED = "(not named)"


def report(tx: Transaction, run: Run, usage: Usage, allowance: Allowance) -> Run:
    """Counts a model call in a run that is locked, unless its id has been counted."""
    return cost_store.enter(tx, run, usage, allowance)


def catch_up(tx: Transaction, run: Run, run_context: RunContext) -> Run:
    """Counts all that a call tells of its run's model calls, before the budget is asked."""
    trace, allowance = run_context.trace, run_context.allowance
    if trace and carry(tx, run, trace) and take_up(tx, run, trace, allowance):
        run = runs.get(tx, run.id)
    if run.spent.unpriced:
        run = cost_store.price_anew(tx, run, allowance)
    return report(tx, run, run_context.usage, allowance) if run_context.usage else run


def unpriced_models(tx: Transaction, run: Run) -> list[str]:
    return [it.model or NOT_NAMED for it in cost_store.of_run(tx, run.id) if it.unpriced] if run.spent.unpriced else []


def totals_by_model(tx: Transaction) -> list[Total]:
    """One for each model, over the whole ledger. They can fall, as when a sum gives way to its parts."""
    return cost_store.by_model(itertools.chain.from_iterable(cost_store.of_principals(tx).values()))
