"""Sums of model calls, by run and by principal, for each model."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from decimal import Decimal
from operator import attrgetter
from typing import Any

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import ColumnElement, Select, Table, bindparam, delete, select, update

from gateway import amounts
from gateway.db.sql import Row, Statement, Transaction, inserting
from gateway.db.tables.runs import runs as runs_table
from gateway.db.tables.usage import principal_costs, run_costs, usages
from gateway.features.budgets.settings import Allowance
from gateway.features.costs.settings import COUNTS, Bill, Usage
from gateway.ledger import meters, queries, runs, time_ranges
from gateway.ledger.queries import Page
from gateway.ledger.runs import Run, Spent
from gateway.times import TimeRange, new_id

MOST_MODELS = 200
OTHERS = "(other)"
"""Stands for a principal's models beyond MOST_MODELS. Callers choose the names, and these sums are never pruned."""

_INTEGERS = (*COUNTS, "unpriced", "reports")
_MONEY = ("cost", "saved")
_LARGEST = 2**62
_NO_LIMITS = Allowance()


class Total(Struct, frozen=True, gc=False):
    model: str | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_creation_tokens: int = 0
    reasoning_tokens: int = 0
    cost: Decimal = amounts.ZERO
    saved: Decimal = amounts.ZERO
    unpriced: int = 0
    """Reports whose model has no price, and which `cost` and `saved` therefore leave out."""
    reports: int = 0

    @classmethod
    def of(cls, usage: Usage, bill: Bill | None) -> "Total":
        counted = cls(usage.model, **{name: getattr(usage, name) for name in COUNTS}, reports=1)
        return replace(counted, cost=bill.cost, saved=bill.saved) if bill else replace(counted, unpriced=1)

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def plus(self, *others: "Total") -> "Total":
        parts = (self, *others)
        sums: dict[str, Any] = {name: min(sum(map(attrgetter(name), parts)), _LARGEST) for name in _INTEGERS}
        sums |= {name: amounts.total(map(attrgetter(name), parts)) for name in _MONEY}
        return Total(self.model, **sums)

    def negated(self) -> "Total":
        integers: dict[str, Any] = {name: -getattr(self, name) for name in _INTEGERS}
        return replace(self, **integers, cost=self.cost.copy_negate(), saved=self.saved.copy_negate())


class Report(Struct, frozen=True, gc=False):
    """One model call, and the id of the run in which it counts."""

    run: str
    id: str | None
    usage: Usage
    provider: str | None = None


def _select(table: Table, *more: str) -> Select[*tuple[Any, ...]]:
    return select(*(table.c[name] for name in ("model", *_INTEGERS, *_MONEY, *more)))


def _update_totals(table: Table) -> Statement:
    keys = (column == bindparam(f"of_{column.name}") for column in table.primary_key)
    return Statement(update(table).where(*keys).values({name: bindparam(name) for name in (*_INTEGERS, *_MONEY)}))


_RUNS = _select(run_costs).where(run_costs.c.run == bindparam("run"))
_OF_RUN = Statement(_RUNS)
_OF_RUN_AND_MODEL = Statement(_RUNS.where(run_costs.c.model == bindparam("model")))
_ALL = Statement(_select(principal_costs, "principal"))
_PRINCIPALS = principal_costs.c.principal == bindparam("principal")
_OF_PRINCIPAL = Statement(_select(principal_costs, "principal").where(_PRINCIPALS))
_MODELS = Statement(select(principal_costs.c.model).where(_PRINCIPALS).distinct())
_FREE_SHARE = Statement(
    _select(principal_costs, "share")
    .where(_PRINCIPALS, principal_costs.c.model == bindparam("model"))
    .limit(1)
    .with_for_update(skip_locked=True)
)
_SET = {table: _update_totals(table) for table in (run_costs, principal_costs)}
_INSERT = {table: inserting(table) for table in (run_costs, principal_costs)}


def _add_to_runs(tx: Transaction, changes: dict[str, list[Total]]) -> None:
    each = [({"run": run, "model": more.model or ""}, more) for run, models in changes.items() for more in models]
    for (key, more), rows in zip(each, tx.rows_for_each(_OF_RUN_AND_MODEL, [key for key, _ in each]), strict=True):
        _add_to(tx, run_costs, rows[0] if rows else None, more, **key)


def _add_to_principal(tx: Transaction, principal: str, more: Total) -> None:
    model = more.model or ""
    row = tx.row(_FREE_SHARE, principal=principal, model=model)
    if row is None and not _has_room(tx, principal, model):
        model, row = OTHERS, tx.row(_FREE_SHARE, principal=principal, model=OTHERS)
    share = row[-1] if row else new_id("share")
    _add_to(tx, principal_costs, row, more, principal=principal, model=model, share=share)


def _has_room(tx: Transaction, principal: str, model: str) -> bool:
    known = tx.rows(_MODELS, principal=principal)
    return len(known) < MOST_MODELS or (model,) in known


def _add_to(tx: Transaction, table: Table, row: Row | None, more: Total, **key: str) -> None:
    total = _from_row(row).plus(more) if row else more
    values = {name: getattr(total, name) for name in _INTEGERS} | {name: str(getattr(total, name)) for name in _MONEY}
    names = {f"of_{name}": value for name, value in key.items()} if row else key
    tx.queue((_SET if row else _INSERT)[table], tuple(key.values()), values | names)


def _from_row(row: Row) -> Total:
    cost, saved = row[len(_INTEGERS) + 1 : len(_INTEGERS) + 3]
    integers = dict(zip(_INTEGERS, row[1:], strict=False))
    return Total(row[0] or None, **integers, cost=Decimal(cost), saved=Decimal(saved))


def _sum_each_model(parts: Iterable[Total]) -> list[Total]:
    found = defaultdict[str | None, list[Total]](list)
    for part in parts:
        found[part.model].append(part)
    return [first.plus(*others) if others else first for first, *others in found.values()]


def by_model(parts: Iterable[Total]) -> list[Total]:
    return sorted((total for total in _sum_each_model(parts) if total.reports), key=lambda total: total.model or "")


def of_run(tx: Transaction, run_id: str) -> list[Total]:
    return by_model(map(_from_row, tx.rows(_OF_RUN, run=run_id)))


def of_principals(tx: Transaction, only: str | None = None) -> dict[str, list[Total]]:
    return _by_principal(tx.rows(_OF_PRINCIPAL, principal=only) if only else tx.rows(_ALL))


def _by_principal(rows: Iterable[Row]) -> dict[str, list[Total]]:
    shares: dict[str, list[Total]] = {}
    for row in rows:
        shares.setdefault(row[-1], []).append(_from_row(row))
    return {principal: models for principal, parts in shares.items() if (models := by_model(parts))}


def _chosen_runs(equal: dict[str, str], started: TimeRange) -> list[ColumnElement[bool]]:
    return queries.equal_filters(runs_table, equal) + time_ranges.conditions_on(runs_table.c.started_at, started)


def of_runs(tx: Transaction, equal: dict[str, str], started: TimeRange) -> dict[str, list[Total]]:
    """The sums of these runs, by principal."""
    query = _select(run_costs).add_columns(runs_table.c.principal).select_from(run_costs.join(runs_table))
    return _by_principal(tx.rows(Statement(query.where(*_chosen_runs(equal, started)))))


def runs_with_usage(tx: Transaction, equal: dict[str, str], started: TimeRange, page: Page) -> list[Run]:
    return queries.RUNS.page(tx, [runs_table.c.reports > 0, *_chosen_runs(equal, started)], page)


_USAGE = ("id", "model", *COUNTS)
_COLUMNS = [usages.c[name] for name in (*_USAGE, "at", "cost", "saved")]
_BILLS_OF_RUN = usages.c.run == bindparam("run")
_ONE = (_BILLS_OF_RUN, usages.c.id == bindparam("id"))
_UNPRICED = (_BILLS_OF_RUN, usages.c.cost.is_(None))

_GET = Statement(select(*_COLUMNS).where(*_ONE))
_ADD = inserting(usages)
_DELETE = Statement(delete(usages).where(*_ONE))
_PRICE = Statement(update(usages).where(*_ONE).values(cost=bindparam("cost"), saved=bindparam("saved")))
_UNPRICED_MODELS = Statement(select(usages.c.model, usages.c.provider).where(*_UNPRICED).distinct())
_UNPRICED_CALLS = Statement(select(*_COLUMNS, usages.c.provider).where(*_UNPRICED))


LockedRuns = dict[str, Run]
"""Locked runs of one principal, by id. A function that adds to them replaces them here."""


def record_usage(tx: Transaction, run: Run, usage: Usage, allowance: Allowance) -> Run:
    """Counts a model call in a locked run, unless its id has been counted."""
    locked = {run.id: run}
    record_reports(tx, locked, [Report(run.id, usage.id, usage)], allowance)
    return locked[run.id]


def record_reports(tx: Transaction, locked: LockedRuns, reports: Sequence[Report], allowance: Allowance) -> None:
    """Counts each report whose id its run has not counted before."""
    counted = {(report.run, report.id) for report, _ in _stored(tx, reports)}
    changes = defaultdict[str, list[Total]](list)
    for report in reports:
        if (report.run, report.id) in counted:
            continue
        usage = report.usage.consistent()
        bill = allowance.prices.bill(usage, tx.now, report.provider)
        # These rows are never pruned. So a report with a price and no id is kept only in the totals.
        if report.id or bill is None:
            key = {"run": report.run, "id": report.id or new_id("usage")}
            facts = {"at": tx.now, "provider": report.provider}
            tx.queue(_ADD, tuple(key.values()), vars(usage) | key | facts | _as_text(bill))
        changes[report.run].append(Total.of(usage, bill))
    _add(tx, locked, changes, allowance)


def withdraw_reports(tx: Transaction, locked: LockedRuns, reports: Sequence[Report], allowance: Allowance) -> None:
    by_time = defaultdict[int, dict[str, list[Total]]](dict)
    for report, row in _stored(tx, reports):
        tx.queue(_DELETE, (report.run, report.id), {"run": report.run, "id": report.id})
        at, cost, saved = row[len(_USAGE) :]
        entered = Total.of(_usage_in(row), None if cost is None else Bill(Decimal(cost), Decimal(saved)))
        by_time[at].setdefault(report.run, []).append(entered.negated())
    for at, changes in by_time.items():
        _add(tx, locked, changes, allowance, since=at)


def _stored(tx: Transaction, reports: Sequence[Report]) -> list[tuple[Report, Row]]:
    with_ids = [report for report in reports if report.id]
    found = tx.rows_for_each(_GET, [{"run": report.run, "id": report.id} for report in with_ids])
    return [(report, rows[0]) for report, rows in zip(with_ids, found, strict=True) if rows]


def price_unpriced(tx: Transaction, run: Run, allowance: Allowance) -> Run:
    """Prices the reports whose model had no price, and has one now."""
    trials = (
        allowance.prices.bill(Usage(model=model, output_tokens=1), tx.now, provider)
        for model, provider in tx.rows(_UNPRICED_MODELS, run=run.id)
    )
    if not any(trials):
        return run
    locked, changes = {run.id: run}, list[Total]()
    for row in tx.rows(_UNPRICED_CALLS, run=run.id):
        usage = _usage_in(row)
        if bill := allowance.prices.bill(usage, row[len(_USAGE)], row[-1]):
            tx.run(_PRICE, run=run.id, id=usage.id, **_as_text(bill))
            changes.append(Total(usage.model, cost=bill.cost, saved=bill.saved, unpriced=-1))
    _add(tx, locked, {run.id: changes} if changes else {}, allowance, since=tx.now)
    return locked[run.id]


def _add(
    tx: Transaction, locked: LockedRuns, changes: dict[str, list[Total]], allowance: Allowance, since: int | None = None
) -> None:
    """Adds to the totals of the runs and of their principal, with one change for each row.

    The principal's meters fall when a report is withdrawn or replaces a larger estimate. What they lose was added at
    `since` or later, or else since its run began.
    """
    if not changes:
        return
    changes = {run_id: _sum_each_model(parts) for run_id, parts in changes.items()}
    principal = next(iter(locked.values())).principal
    _add_to_runs(tx, changes)
    for more in _sum_each_model(itertools.chain.from_iterable(changes.values())):
        _add_to_principal(tx, principal, more)
    before = {run_id: locked[run_id] for run_id in changes}
    for run_id, (first, *others) in changes.items():
        more = first.plus(*others) if others else first
        spent = Spent(reports=more.reports, reported_tokens=more.tokens, unpriced=more.unpriced, cost=more.cost)
        # With no allowance, since the meters are changed below for all the runs at once.
        locked[run_id] = runs.add(tx, before[run_id], spent, _NO_LIMITS)
    for name, scope in runs.principal_meters(principal, allowance).items():
        rises = []
        for old in before.values():
            rise = amounts.EXACT.subtract(getattr(locked[old.id].spent, name), getattr(old.spent, name))
            if rise < 0:
                meters.subtract(tx, scope, allowance.per, rise.copy_negate(), since or old.started_at)
            elif rise > 0:
                rises.append(rise)
        if rises:
            meters.add(tx, scope, allowance.per, amounts.total(rises))


def _usage_in(row: Row) -> Usage:
    return Usage.model_construct(**dict(zip(_USAGE, row, strict=False)))


def _as_text(bill: Bill | None) -> dict[str, str | None]:
    return {"cost": str(bill.cost), "saved": str(bill.saved)} if bill else {"cost": None, "saved": None}
