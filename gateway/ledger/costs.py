"""Sums of model calls, by run and by principal, for each model."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from sqlalchemy import Select, Table, bindparam, select, update

from gateway.budgets import amounts
from gateway.budgets.prices import Bill
from gateway.budgets.usage import COUNTS, Usage
from gateway.ledger import queries
from gateway.ledger.queries import Page
from gateway.ledger.runs import Run
from gateway.ledger.sql import Row, Statement, Transaction, inserting
from gateway.ledger.tables.of_runs import runs
from gateway.ledger.tables.of_usage import principal_costs, run_costs
from gateway.names import new_id

MOST_MODELS = 200
OTHERS = "(other)"
"""Stands for a principal's further models. Callers choose the names, and these sums are never pruned."""

_WHOLE = (*COUNTS, "unpriced", "reports")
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
            name: min(getattr(self, name) + times * getattr(other, name), _LARGEST) for name in _WHOLE
        }
        sums |= {name: amounts.EXACT.fma(times, getattr(other, name), getattr(self, name)) for name in _MONEY}
        return Total(self.model, **sums)


def _select(table: Table, *more: str) -> Select[*tuple[Any, ...]]:
    return select(*(table.c[name] for name in ("model", *_WHOLE, *_MONEY, *more)))


def _setting(table: Table) -> Statement:
    keys = (column == bindparam(f"of_{column.name}") for column in table.primary_key)
    return Statement(update(table).where(*keys).values({name: bindparam(name) for name in (*_WHOLE, *_MONEY)}))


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
_SET = {table: _setting(table) for table in (run_costs, principal_costs)}
_INSERT = {table: inserting(table) for table in (run_costs, principal_costs)}


def add(tx: Transaction, run: Run, more: Total) -> None:
    """The run is locked."""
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
    values = {name: getattr(total, name) for name in _WHOLE} | {name: str(getattr(total, name)) for name in _MONEY}
    if row:
        tx.run(_SET[table], **values, **{f"of_{name}": value for name, value in key.items()})
    else:
        tx.run(_INSERT[table], **values, **key)


def _from_row(row: Row) -> Total:
    cost, saved = row[len(_WHOLE) + 1 : len(_WHOLE) + 3]
    wholes = dict(zip(_WHOLE, row[1:], strict=False))
    return Total(row[0] or None, **wholes, cost=Decimal(cost), saved=Decimal(saved))


def by_model(parts: Iterable[Total]) -> list[Total]:
    found: dict[str, Total] = {}
    for part in parts:
        model = part.model or ""
        found[model] = found[model].plus(part) if model in found else part
    return [total for _, total in sorted(found.items()) if total.reports]


def of_run(tx: Transaction, run_id: str) -> list[Total]:
    return by_model(map(_from_row, tx.rows(_OF_RUN, run=run_id)))


def of_principals(tx: Transaction, only: str | None = None) -> dict[str, list[Total]]:
    shares: dict[str, list[Total]] = {}
    for row in tx.rows(_OF_PRINCIPAL, principal=only) if only else tx.rows(_ALL):
        shares.setdefault(row[-1], []).append(_from_row(row))
    return {principal: models for principal, parts in shares.items() if (models := by_model(parts))}


def runs_with_usage(tx: Transaction, equal: dict[str, str], page: Page) -> list[Run]:
    return queries.RUNS.page(tx, [runs.c.reports > 0, *queries.matching(runs, equal)], page)
