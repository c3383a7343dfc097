"""An operator's changes to the limits of one run."""

from collections.abc import Collection
from dataclasses import replace

import msgspec

from gateway.config.config import Config
from gateway.db.sql import Transaction
from gateway.features.budgets.settings import Budget
from gateway.ledger import inbox, runs
from gateway.ledger.runs import Run
from gateway.runs import status


def change_limits(tx: Transaction, run: Run, limits: Budget, removed: Collection[str]) -> None:
    """Where one of the run's own limits is removed, the policy's applies again."""
    run = runs.reread(tx, run)
    kept = replace(run.raised, **dict.fromkeys(removed))
    runs.raise_limits(tx, msgspec.structs.replace(run, raised=kept), limits)


def clear_limit_notice(tx: Transaction, run: Run, config: Config, actor: str) -> None:
    """Takes a run that had reached a limit out of the inbox, once no limit refuses it."""
    if inbox.is_listed_at_a_limit(tx, run) and not status.limits_in_the_way(tx, runs.get(tx, run.id), config):
        runs.add_event(tx, run.id, inbox.LIMIT_CLEARED, actor=actor)
