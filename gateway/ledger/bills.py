"""Enters a model call in a run's account, prices it, and takes it out again. The run is locked throughout."""

from decimal import Decimal

from sqlalchemy import bindparam, delete, select, update

from gateway.budgets import amounts
from gateway.budgets.limits import Allowance, Spent
from gateway.budgets.prices import Bill
from gateway.budgets.usage import COUNTS, Usage
from gateway.ledger import costs, meters, runs
from gateway.ledger.costs import Total
from gateway.ledger.runs import Run
from gateway.ledger.sql import Row, Statement, Transaction, inserting
from gateway.ledger.tables.of_usage import usages
from gateway.names import new_id

_USAGE = ("id", "model", *COUNTS)
_COLUMNS = [usages.c[name] for name in (*_USAGE, "at", "cost", "saved")]
_OF_RUN = usages.c.run == bindparam("run")
_ONE = (_OF_RUN, usages.c.id == bindparam("id"))
_UNPRICED = (_OF_RUN, usages.c.cost.is_(None))

_HAS = Statement(select(usages.c.id).where(*_ONE))
_ADD = inserting(usages)
_TAKE = Statement(delete(usages).where(*_ONE).returning(*_COLUMNS))
_PRICE = Statement(update(usages).where(*_ONE).values(cost=bindparam("cost"), saved=bindparam("saved")))
_UNPRICED_MODELS = Statement(select(usages.c.model, usages.c.provider).where(*_UNPRICED).distinct())
_UNPRICED_CALLS = Statement(select(*_COLUMNS, usages.c.provider).where(*_UNPRICED))


def enter(tx: Transaction, run: Run, usage: Usage, allowance: Allowance, provider: str | None = None) -> Run:
    """Unless its id has been counted."""
    if usage.id and tx.row(_HAS, run=run.id, id=usage.id):
        return run
    usage = usage.consistent()
    bill = allowance.prices.bill(usage, tx.now, provider)
    # These rows are never pruned. With no id to know again and no price to wait for, the sums say it all.
    if usage.id or bill is None:
        values = usage.model_dump() | {"id": usage.id or new_id("usage")} | _as_text(bill)
        tx.run(_ADD, **values, run=run.id, at=tx.now, provider=provider)
    return _add(tx, run, Total.of(usage, bill), allowance, since=run.started_at)


def withdraw(tx: Transaction, run: Run, usage: Usage, allowance: Allowance) -> Run:
    row = tx.row(_TAKE, run=run.id, id=usage.id)
    if row is None:
        return run
    at, cost, saved = row[len(_USAGE) :]
    entered = Total.of(_usage_in(row), None if cost is None else Bill(Decimal(cost), Decimal(saved)))
    return _add(tx, run, Total(entered.model).plus(entered, -1), allowance, since=at)


def price_anew(tx: Transaction, run: Run, allowance: Allowance) -> Run:
    """Prices what had no price and has one now."""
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
    """The principal's meters follow the run down too: when a report goes, and when one replaces a larger estimate."""
    costs.add(tx, run, more)
    spent = Spent(reports=more.reports, reported_tokens=more.tokens, unpriced=more.unpriced, cost=more.cost)
    after = runs.add(tx, run, spent, allowance)
    for name, scope in meters.of_principal(run.principal, allowance).items():
        if (fall := amounts.EXACT.subtract(getattr(run.spent, name), getattr(after.spent, name))) > 0:
            meters.give_back(tx, scope, allowance.per, fall, since)
    return after


def _usage_in(row: Row) -> Usage:
    return Usage.model_construct(**dict(zip(_USAGE, row, strict=False)))


def _as_text(bill: Bill | None) -> dict[str, str | None]:
    return {"cost": str(bill.cost), "saved": str(bill.saved)} if bill else {"cost": None, "saved": None}
