"""Keeps recent spans, and the traces that runs' calls have carried, until the two have met."""

from dataclasses import dataclass

from sqlalchemy import BigInteger, Text, bindparam, delete, exists, func, insert, select, text, update

from gateway.budgets.spans import Kind, Span
from gateway.budgets.usage import COUNTS, Usage
from gateway.ledger import runs
from gateway.ledger.runs import Run
from gateway.ledger.sql import Row, Statement, Transaction, dropping, inserting
from gateway.ledger.tables.of_runs import runs as runs_table
from gateway.ledger.tables.of_usage import run_traces, spans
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
    span: Span
    run: str | None
    """The id of the run in which it counts. None while it waits, and for one that sums others."""
    waiting: bool


def lock_name(principal: str, trace: str) -> bytes:
    return f"trace/{principal}/{trace}".encode()


def keep(tx: Transaction, principal: str, span: Span) -> bool:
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
    span = Span(
        **{name: it[name] for name in _FACTS},
        ancestors=tuple(it["ancestors"].split(",")),
        kind=Kind(it["kind"]),
        usage=Usage.model_construct(id=f"span/{it['trace']}/{it['id']}", **{name: it[name] for name in _USAGE}),
    )
    return Kept(span, it["run"], bool(it["waiting"]))


def place(tx: Transaction, principal: str, span: Span, run_id: str | None) -> None:
    tx.run(_PLACE, principal=principal, trace=span.trace, id=span.id, to=run_id, until=tx.now + REMEMBERED)


def count_waiting(tx: Transaction, principal: str) -> int:
    return int(tx.rows(_WAITING, principal=principal, now=tx.now)[0][0])


def drop_if_waiting(tx: Transaction, principal: str, span: Span) -> bool:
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


def owners(tx: Transaction, span: Span) -> list[str]:
    """The principals that have a run which this span could join."""
    rows = [] if span.named else tx.rows(_OWNERS_OF_TRACE, trace=span.trace)
    if len(rows) != 1 and (name := span.named or span.conversation):
        rows = tx.rows(_OWNERS_OF_NAME, name=name)
    return [principal for (principal,) in rows]


def forget_expired(tx: Transaction) -> int:
    """Some of them, and says how many."""
    return sum(tx.run(statement, now=tx.now, most=_FORGOTTEN_AT_ONCE) for statement in _FORGET)
