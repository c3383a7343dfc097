"""Former names, until their importers use the new ones."""

from gateway.config.sections import ConfigFile, PolicyFile
from gateway.features.budgets.settings import RunBudgetSection

__all__ = ["ConfigFile", "PolicyFile", "RunBudgetSection"]
