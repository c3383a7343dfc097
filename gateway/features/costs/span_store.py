"""Matches the spans of model calls to runs, by the traces that the runs' tool calls carried. Either may come first."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import BigInteger, Text, bindparam, exists, func, insert, select, text, update

from gateway.core.identity import RunContext
from gateway.db.sets import among, listed
from gateway.db.sql import Row, Statement, Transaction, dropping, inserting
from gateway.db.tables.runs import runs as runs_table
from gateway.db.tables.usage import run_traces, spans
from gateway.features.budgets.settings import Allowance
from gateway.features.costs import store as cost_store
from gateway.features.costs.rules import UsageSpan, UsageSpanKind, parts_of
from gateway.features.costs.settings import COUNTS, Usage
from gateway.features.costs.store import Report, Total
from gateway.ledger import runs
from gateway.ledger.runs import Run
from gateway.times import DAY, MINUTE

WAITING_SPAN_LIFETIME = 60 * MINUTE
SPAN_LIFETIME = DAY
COMPARED = 1000
"""How many of a trace's latest spans are compared, to find those that only sum up others."""
_FORGOTTEN_AT_ONCE = 1000

_FACTS = ("trace", "id", "ancestors", "kind", "started", "ended", "named", "conversation", "provider")
_USAGE = ("model", *COUNTS)

_OF_TRACE = (spans.c.principal == bindparam("principal"), spans.c.trace == bindparam("trace"))
_ONE = (*_OF_TRACE, spans.c.id == bindparam("id"))
_LIVE = spans.c.expires_at > bindparam("now")
_HAS = Statement(select(spans.c.id).where(*_ONE))
_ADD = inserting(spans)
_STORED = select(*(spans.c[name] for name in (*_FACTS, *_USAGE, "run", "waiting"))).where(*_OF_TRACE, _LIVE)
_LATEST = Statement(_STORED.order_by(spans.c.ended.desc(), spans.c.id).limit(COMPARED))
_ALL_WAITING = Statement(_STORED.where(text("waiting")))
_ASSIGN = Statement(
    update(spans).where(*_ONE).values(run=bindparam("to"), waiting=False, expires_at=bindparam("until"))
)
# With the principal in WHERE, SQLite would read all of its spans, and not the index of the waiting ones.
_WAITING = Statement(select(func.count().filter(_OF_TRACE[0], _LIVE)).where(text("waiting")))

_TRACE, _RUN = bindparam("trace", type_=Text), bindparam("run", type_=Text)
_CARRY = Statement(
    insert(run_traces).from_select(
        ["trace", "run", "expires_at"],
        select(_TRACE, _RUN, bindparam("until", type_=BigInteger)).where(
            ~exists().where(run_traces.c.trace == _TRACE, run_traces.c.run == _RUN)
        ),
    )
)
# Given a join, SQLite would try each of the principal's runs for each trace.
_OWNER = select(runs_table.c.principal).where(runs_table.c.id == run_traces.c.run).scalar_subquery()
_CARRYING = select(run_traces.c.run).where(bindparam("principal", type_=Text) == _OWNER)
_LATEST_FIRST = (run_traces.c.expires_at.desc(), run_traces.c.run.desc())
_CARRYING_UNTIL = _CARRYING.add_columns(run_traces.c.expires_at)
_CARRIERS = Statement(_CARRYING_UNTIL.where(run_traces.c.trace == _TRACE).order_by(*_LATEST_FIRST).limit(COMPARED))
_PLACE = func.row_number().over(partition_by=run_traces.c.trace, order_by=_LATEST_FIRST).label("place")
_PLACED = _CARRYING.add_columns(_PLACE).where(among(run_traces.c.trace, "traces")).subquery()
_LATEST_CARRIERS = Statement(select(_PLACED.c.run).where(_PLACED.c.place == 1))
_COUNTING = Statement(select(spans.c.run).where(*_OF_TRACE).distinct())
_BY_IDS = Statement(select(*runs.COLUMNS).where(among(runs_table.c.id, "ids")))
_BY_NAME = Statement(
    select(*runs.COLUMNS).where(
        runs_table.c.name == bindparam("name"), runs_table.c.principal == bindparam("principal")
    )
)
_OWNERS_OF_TRACES = Statement(select(run_traces.c.trace, _OWNER).where(among(run_traces.c.trace, "keys")).distinct())
_OWNERS_OF_NAMES = Statement(select(runs_table.c.name, runs_table.c.principal).where(among(runs_table.c.name, "keys")))

_FORGET = [dropping(table, table.c.expires_at <= bindparam("now")) for table in (spans, run_traces)]


class StoredSpan(Struct, frozen=True, gc=False):
    span: UsageSpan
    run: str | None
    """The id of the run in which the span counts. None if the span waits for a run, or only sums up others."""
    waiting: bool


Move = tuple[StoredSpan, str | None]
"""A span, and the id of the run where it belongs."""


def lock_name(principal: str, trace: str) -> bytes:
    return f"trace/{principal}/{trace}".encode()


def _insert(tx: Transaction, principal: str, stored: StoredSpan) -> None:
    span, lifetime = stored.span, WAITING_SPAN_LIFETIME if stored.waiting else SPAN_LIFETIME
    values = {name: getattr(span, name) for name in _FACTS} | {name: getattr(span.usage, name) for name in _USAGE}
    values |= {"ancestors": ",".join(span.ancestors), "kind": span.kind.value, "principal": principal}
    values |= {"run": stored.run, "waiting": stored.waiting, "expires_at": tx.now + lifetime}
    tx.queue(_ADD, (principal, span.trace, span.id), values)


def _assign(tx: Transaction, principal: str, span: UsageSpan, run_id: str | None) -> None:
    key = {"principal": principal, "trace": span.trace, "id": span.id}
    tx.queue(_ASSIGN, tuple(key.values()), key | {"to": run_id, "until": tx.now + SPAN_LIFETIME})


# Each export of a long trace reads most of the same rows again.
@functools.lru_cache(2 * COMPARED)
def _from_row(row: Row) -> StoredSpan:
    trace, span_id, ancestors, kind, started, ended, named, conversation, provider, *counts, run, waiting = row
    usage = Usage.model_construct(id=None, **dict(zip(_USAGE, counts, strict=True)))
    line = tuple(ancestors.split(","))
    span = UsageSpan(trace, span_id, line, UsageSpanKind(kind), started, ended, named, conversation, provider, usage)
    return StoredSpan(span, run, bool(waiting))


def count_waiting(tx: Transaction, principal: str) -> int:
    return int(tx.rows(_WAITING, principal=principal, now=tx.now)[0][0])


def _record_trace(tx: Transaction, run: Run, trace: str) -> bool:
    """Records that a call of this locked run carried the trace. Returns False if that was known already."""
    return tx.run(_CARRY, trace=trace, run=run.id, until=tx.now + SPAN_LIFETIME) > 0


def owners(tx: Transaction, batch: Sequence[UsageSpan]) -> list[list[str]]:
    """For each span, the principals that have a run which it could join."""
    of_trace = _principals_by_key(tx, _OWNERS_OF_TRACES, {span.trace for span in batch if not span.named})
    of_name = _principals_by_key(tx, _OWNERS_OF_NAMES, _names_in(batch))

    def of_span(span: UsageSpan) -> list[str]:
        found, name = [] if span.named else of_trace[span.trace], span.named or span.conversation
        return of_name[name] if len(found) != 1 and name else found

    return list(map(of_span, batch))


def _principals_by_key(tx: Transaction, statement: Statement, keys: Iterable[str]) -> dict[str, list[str]]:
    found = defaultdict[str, list[str]](list)
    for key, principal in tx.rows(statement, keys=listed(keys)):
        found[key].append(principal)
    return found


def _names_in(batch: Sequence[UsageSpan]) -> list[str]:
    return list({name for span in batch if (name := span.named or span.conversation)})


def forget_expired(tx: Transaction) -> int:
    """Deletes a batch of expired spans and traces, and returns how many."""
    return sum(tx.run(statement, now=tx.now, most=_FORGOTTEN_AT_ONCE) for statement in _FORGET)


MOST_WAITING = 10_000


def locks_of(tx: Transaction, principal: str, batch: Sequence[UsageSpan], allowance: Allowance) -> list[bytes]:
    """Returns the locks that `receive` is likely to need before it locks the traces."""
    carrying = tx.rows(_LATEST_CARRIERS, principal=principal, traces=listed({span.trace for span in batch}))
    return [
        *(runs.lock_name(principal, name) for name in _names_in(batch)),
        *(run.lock for run in _runs_with(tx, (run_id for (run_id,) in carrying))),
        *runs.principal_meters(principal, allowance).values(),
    ]


def receive(tx: Transaction, principal: str, batch: Sequence[UsageSpan], allowance: Allowance) -> int:
    """Stores and counts spans. Returns how many were dropped because too many are waiting for a run."""
    traces = {span.trace for span in batch}
    counting = tx.rows_for_each(_COUNTING, [{"principal": principal, "trace": trace} for trace in traces])
    may_lose = _runs_with(tx, (run_id for rows in counting for (run_id,) in rows))
    tx.lock([*locks_of(tx, principal, batch, allowance), *(run.lock for run in may_lose)])
    forget_expired(tx)
    tx.lock([lock_name(principal, trace) for trace in traces])
    known = tx.rows_for_each(_HAS, [{"principal": principal, "trace": span.trace, "id": span.id} for span in batch])
    new = [span for span, rows in zip(batch, known, strict=True) if not rows]
    chooser = _RunChooser(tx, RunContext(principal, allowance=allowance), _names_in(new))
    moves = _moves(tx, principal, list({span.trace: None for span in new}), chooser, new)
    _count_in_new_runs(tx, moves, allowance)
    waiting = {(span.trace, span.id): span for span in new}
    for stored, target in moves:
        if span := waiting.pop((stored.span.trace, stored.span.id), None):
            _insert(tx, principal, StoredSpan(span, target, waiting=False))
        else:
            _assign(tx, principal, stored.span, target)
    room = max(MOST_WAITING - count_waiting(tx, principal), 0) if waiting else 0
    for span in itertools.islice(waiting.values(), room):
        _insert(tx, principal, StoredSpan(span, None, waiting=True))
    return max(len(waiting) - room, 0)


def _adopt_trace(tx: Transaction, run: Run, trace: str, allowance: Allowance) -> bool:
    """Reassigns the spans of a trace that this locked run has just started to carry. Returns whether any moved."""
    principal, run_context = run.principal, RunContext(run.principal, allowance=allowance)
    # Only the runs that will change: two that share a trace must not each wait for the other.
    _lock_runs(tx, _moves(tx, principal, [trace], _RunChooser(tx, run_context)))
    tx.lock([lock_name(principal, trace)])
    moves = _moves(tx, principal, [trace], _RunChooser(tx, run_context))
    _count_in_new_runs(tx, moves, allowance)
    for stored, target in moves:
        _assign(tx, principal, stored.span, target)
    return bool(moves)


def _runs_with(tx: Transaction, ids: Iterable[str | None]) -> list[Run]:
    wanted = set(filter(None, ids))
    return [runs.from_row(row) for row in tx.rows(_BY_IDS, ids=listed(wanted))] if wanted else []


def _runs_of(tx: Transaction, moves: list[Move]) -> list[Run]:
    return _runs_with(tx, (run_id for stored, target in moves for run_id in (stored.run, target)))


def _lock_runs(tx: Transaction, moves: list[Move]) -> None:
    tx.lock({run.lock for run in _runs_of(tx, moves)})


def _count_in_new_runs(tx: Transaction, moves: list[Move], allowance: Allowance) -> None:
    """Moves the usage of each span, whose trace is locked, out of the run that had it and into the right one."""
    _lock_runs(tx, moves)
    locked = {run.id: run for run in _runs_of(tx, moves)}
    leaving = [_report(stored.span, stored.run) for stored, _ in moves if stored.run]
    cost_store.withdraw_reports(tx, locked, leaving, allowance)
    entering = [_report(stored.span, target) for stored, target in moves if target]
    cost_store.record_reports(tx, locked, entering, allowance)


def _report(span: UsageSpan, run_id: str) -> Report:
    return Report(run_id, f"span/{span.trace}/{span.id}", span.usage, span.provider)


def _moves(
    tx: Transaction, principal: str, traces: list[str], chooser: "_RunChooser", new: Sequence[UsageSpan] = ()
) -> list[Move]:
    """Returns each span of these traces that must move. The `new` ones are not stored yet, and count as waiting."""
    kept = {trace: list[StoredSpan]() for trace in traces}
    for span in new:
        kept[span.trace].append(StoredSpan(span, None, waiting=True))
    keys = [{"principal": principal, "trace": trace, "now": tx.now} for trace in traces]
    latest = tx.rows_for_each(_LATEST, keys)
    if not (new or any(latest)):
        return []
    compared = []
    for key, of_trace, rows, carrying in zip(
        keys, kept.values(), latest, tx.rows_for_each(_CARRIERS, keys), strict=True
    ):
        of_trace += map(_from_row, rows)
        # Older spans go on waiting unless the trace has some way to a run.
        if len(rows) == COMPARED and (carrying or _names_in([stored.span for stored in of_trace])):
            of_trace += map(_from_row, set(tx.rows(_ALL_WAITING, **key)).difference(rows))
        latest_first = sorted(((until, run_id) for run_id, until in carrying), reverse=True)
        compared.append((of_trace, dict.fromkeys(run_id for _, run_id in latest_first)))
    return [move for of_trace, carriers in compared for move in _moves_in_trace(of_trace, carriers, chooser)]


def _moves_in_trace(kept: list[StoredSpan], carriers: Collection[str], chooser: "_RunChooser") -> list[Move]:
    parts = parts_of([stored.span for stored in kept]) if len(kept) > 1 else {}
    # In a long trace, the parts of a summing span may be among the spans that were not read.
    sums = parts.keys() | {
        stored.span.id for stored in kept if len(kept) >= COMPARED and not (stored.run or stored.waiting)
    }
    placed = (
        (stored, None if stored.span.id in sums else chooser.run_for(stored, carriers))
        for stored in (_with_inherited_names(kept, parts) if parts else kept)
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
            found[part.id] = replace(stored, span=replace(stored.span, named=named, conversation=conversation))
    return list(found.values())


class _RunChooser:
    """Chooses the run for each span of one principal."""

    def __init__(self, tx: Transaction, run_context: RunContext, locked_names: Sequence[str] = ()) -> None:
        self._tx, self._context, self._locked = tx, run_context, set(locked_names)
        found = tx.rows_for_each(_BY_NAME, [{"principal": run_context.principal, "name": it} for it in locked_names])
        self._by_name = {
            name: runs.from_row(rows[0]) if rows else None for name, rows in zip(locked_names, found, strict=True)
        }

    def run_for(self, stored: StoredSpan, carriers: Collection[str]) -> str | None:
        """`carriers` are the ids of the runs whose calls carried the trace, the most recent to start doing so first."""
        span = stored.span
        if span.named:
            return self._find_or_create(span.named)
        # A framework may make up a conversation id, so the trace wins unless calls use that id as their run too.
        if span.conversation and (not carriers or self._has_calls(span.conversation, carriers)):
            return self._find_or_create(span.conversation)
        return stored.run if stored.run in carriers else next(iter(carriers), stored.run)

    def _find(self, name: str) -> Run | None:
        if name not in self._by_name:
            self._by_name[name] = runs.find(self._tx, replace(self._context, run=name))
        return self._by_name[name]

    def _has_calls(self, name: str, carriers: Collection[str]) -> bool:
        run = self._find(name)
        return run is not None and (run.spent.calls > 0 or run.id in carriers)

    def _find_or_create(self, name: str) -> str:
        # A name that was locked before it was looked up needs no second look.
        create = runs.create if name in self._locked else runs.enter
        run = self._by_name[name] = self._find(name) or create(self._tx, replace(self._context, run=name))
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


def count_new_usage(tx: Transaction, run: Run, run_context: RunContext) -> Run:
    """Like `count_usage`, for a call that may have nothing to count, or may have been counted already."""
    has_news = run_context.usage or run_context.trace or run.spent.unpriced
    return count_usage(tx, run, run_context) if has_news and not run_context.counted else run


def unpriced_models(tx: Transaction, run: Run) -> list[str]:
    return (
        [total.model or NOT_NAMED for total in cost_store.of_run(tx, run.id) if total.unpriced]
        if run.spent.unpriced
        else []
    )


def totals_by_model(tx: Transaction) -> list[Total]:
    """Returns each model's total over the whole ledger. A total can fall, as when parts replace a summing span."""
    return cost_store.by_model(itertools.chain.from_iterable(cost_store.of_principals(tx).values()))
