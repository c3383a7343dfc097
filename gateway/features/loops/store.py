"""Tells operators of a loop."""

from gateway.config.config import Topic
from gateway.db.sql import Transaction
from gateway.features.loops.rules import CallSummary
from gateway.ledger import outbox, runs
from gateway.ledger.runs import Run


def announce(tx: Transaction, run: Run, call: CallSummary, action: str) -> None:
    """Records an event and queues a webhook, once for each run, tool and action."""
    if runs.mark(tx, run, f"loop/{action}/{call.upstream}/{call.tool}"):
        runs.add_event(tx, run.id, "loop", subject=f"{call.upstream}/{call.tool}", note=action)
        outbox.about_run(tx, Topic.LOOP, run, upstream=call.upstream, tool=call.tool, action=action)
