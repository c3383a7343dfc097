"""Sums of model calls, by run and by principal, for each model."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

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


@dataclass(frozen=True, slots=True)
class Total:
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

    def plus(self, other: "Total", times: int = 1) -> "Total":
        sums: dict[str, Any] = {
            name: min(getattr(self, name) + times * getattr(other, name), _LARGEST) for name in _INTEGERS
        }
        sums |= {name: amounts.EXACT.fma(times, getattr(other, name), getattr(self, name)) for name in _MONEY}
        return Total(self.model, **sums)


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


def add(tx: Transaction, run: Run, more: Total) -> None:
    """Adds to the totals of a locked run and of its principal."""
    model = more.model or ""
    _add_to(tx, run_costs, tx.row(_OF_RUN_AND_MODEL, run=run.id, model=model), more, run=run.id, model=model)
    row = tx.row(_FREE_SHARE, principal=run.principal, model=model)
    if row is None and not _has_room(tx, run.principal, model):
        model, row = OTHERS, tx.row(_FREE_SHARE, principal=run.principal, model=OTHERS)
    share = row[-1] if row else new_id("share")
    _add_to(tx, principal_costs, row, more, principal=run.principal, model=model, share=share)


def _has_room(tx: Transaction, principal: str, model: str) -> bool:
    known = tx.rows(_MODELS, principal=principal)
    return len(known) < MOST_MODELS or (model,) in known


def _add_to(tx: Transaction, table: Table, row: Row | None, more: Total, **key: str) -> None:
    total = _from_row(row).plus(more) if row else more
    values = {name: getattr(total, name) for name in _INTEGERS} | {name: str(getattr(total, name)) for name in _MONEY}
    if row:
        tx.run(_SET[table], **values, **{f"of_{name}": value for name, value in key.items()})
    else:
        tx.run(_INSERT[table], **values, **key)


def _from_row(row: Row) -> Total:
    cost, saved = row[len(_INTEGERS) + 1 : len(_INTEGERS) + 3]
    integers = dict(zip(_INTEGERS, row[1:], strict=False))
    return Total(row[0] or None, **integers, cost=Decimal(cost), saved=Decimal(saved))


def by_model(parts: Iterable[Total]) -> list[Total]:
    found: dict[str, Total] = {}
    for part in parts:
        model = part.model or ""
        found[model] = found[model].plus(part) if model in found else part
    return [total for _, total in sorted(found.items()) if total.reports]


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

_HAS = Statement(select(usages.c.id).where(*_ONE))
_ADD = inserting(usages)
_TAKE = Statement(delete(usages).where(*_ONE).returning(*_COLUMNS))
_PRICE = Statement(update(usages).where(*_ONE).values(cost=bindparam("cost"), saved=bindparam("saved")))
_UNPRICED_MODELS = Statement(select(usages.c.model, usages.c.provider).where(*_UNPRICED).distinct())
_UNPRICED_CALLS = Statement(select(*_COLUMNS, usages.c.provider).where(*_UNPRICED))


def record_usage(tx: Transaction, run: Run, usage: Usage, allowance: Allowance, provider: str | None = None) -> Run:
    """Counts a model call in a locked run, unless its id has been counted."""
    if usage.id and tx.row(_HAS, run=run.id, id=usage.id):
        return run
    usage = usage.consistent()
    bill = allowance.prices.bill(usage, tx.now, provider)
    # These rows are never pruned. So a report with a price and no id is kept only in the totals.
    if usage.id or bill is None:
        values = usage.model_dump() | {"id": usage.id or new_id("usage")} | _as_text(bill)
        tx.run(_ADD, **values, run=run.id, at=tx.now, provider=provider)
    return _add(tx, run, Total.of(usage, bill), allowance, since=run.started_at)


def withdraw_usage(tx: Transaction, run: Run, usage: Usage, allowance: Allowance) -> Run:
    row = tx.row(_TAKE, run=run.id, id=usage.id)
    if row is None:
        return run
    at, cost, saved = row[len(_USAGE) :]
    entered = Total.of(_usage_in(row), None if cost is None else Bill(Decimal(cost), Decimal(saved)))
    return _add(tx, run, Total(entered.model).plus(entered, -1), allowance, since=at)


def price_unpriced(tx: Transaction, run: Run, allowance: Allowance) -> Run:
    """Prices the reports whose model had no price, and has one now."""
    trials = (
        allowance.prices.bill(Usage(model=model, output_tokens=1), tx.now, provider)
        for model, provider in tx.rows(_UNPRICED_MODELS, run=run.id)
    )
    if not any(trials):
        return run
    changes: dict[str | None, Total] = {}
    for row in tx.rows(_UNPRICED_CALLS, run=run.id):
        usage = _usage_in(row)
        if bill := allowance.prices.bill(usage, row[len(_USAGE)], row[-1]):
            tx.run(_PRICE, run=run.id, id=usage.id, **_as_text(bill))
            change = Total(usage.model, cost=bill.cost, saved=bill.saved, unpriced=-1)
            changes[usage.model] = change.plus(changes.get(usage.model, Total()))
    for change in changes.values():
        run = _add(tx, run, change, allowance, since=tx.now)
    return run


def _add(tx: Transaction, run: Run, more: Total, allowance: Allowance, *, since: int) -> Run:
    """Lowers the principal's meters too, when a report is withdrawn or replaces a larger estimate."""
    add(tx, run, more)
    spent = Spent(reports=more.reports, reported_tokens=more.tokens, unpriced=more.unpriced, cost=more.cost)
    after = runs.add(tx, run, spent, allowance)
    for name, scope in runs.principal_meters(run.principal, allowance).items():
        if (fall := amounts.EXACT.subtract(getattr(run.spent, name), getattr(after.spent, name))) > 0:
            meters.subtract(tx, scope, allowance.per, fall, since)
    return after


def _usage_in(row: Row) -> Usage:
    return Usage.model_construct(**dict(zip(_USAGE, row, strict=False)))


def _as_text(bill: Bill | None) -> dict[str, str | None]:
    return {"cost": str(bill.cost), "saved": str(bill.saved)} if bill else {"cost": None, "saved": None}
