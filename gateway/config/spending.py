"""Compiles the budgets and the prices."""

from gateway.config.schema import gateway, spending
from gateway.features.budgets.settings import Allowance
from gateway.features.costs.settings import Price, Prices


def allowance(file: gateway.ConfigFile) -> Allowance:
    prices = Prices({model: Price(**dict(price)) for model, price in file.prices.items()})
    return _overlaid(Allowance(prices=prices), file.budgets)


def allowances(file: gateway.ConfigFile, usual: Allowance) -> dict[str, Allowance]:
    return {name: _overlaid(usual, principal.budgets) for name, principal in file.principals.items()}


def _overlaid(beneath: Allowance, budgets: spending.BudgetsSection) -> Allowance:
    run, principal = budgets.run.over(beneath.run), budgets.principal.over(beneath.principal)
    return Allowance(run, principal, budgets.principal.per or beneath.per, beneath.prices)
