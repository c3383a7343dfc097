"""Watches for a write that lands after a comparing probe found it absent, since a cut connection brings no answer."""

from dataclasses import replace

from gateway.config.rules import Effect
from gateway.core.operation import State
from gateway.db.sql import Transaction
from gateway.features.probes import comparison_actions, observation_store, rival_store
from gateway.features.probes.comparison_rules import StateDifference, shows_twice
from gateway.features.probes.rules import backoff
from gateway.ledger import duplicates, operations, outcomes
from gateway.ledger.details import OperationDetails
from gateway.pipeline.gateway import Gateway
from gateway.times import HOUR

_WATCHED_FOR = HOUR


async def look_for_duplicate(gateway: Gateway, stored: OperationDetails) -> None:
    """For an operation that is `not_applied` and due. Raises LedgerUnavailable."""
    freed = stored.operation
    twice = not freed.landed_late and await _shows_twice(gateway, stored)

    def record(tx: Transaction) -> None:
        current = operations.reread(tx, freed)
        if current.revision != freed.revision:
            return
        if current.landed_late:
            duplicates.report_if_doubled(tx, current)
        elif twice and not current.accepted_by:
            outcomes.record_late_effect(tx, current, "a probe sees its effect beside that of its retry")
        else:
            over = twice is None or current.accepted_by or tx.now > current.changed_at + _WATCHED_FOR
            operations.amend(tx, current, due_at=None if over else tx.now + backoff(current.looks))

    await gateway.ledger.write(record, [freed.content])


async def _shows_twice(gateway: Gateway, stored: OperationDetails) -> bool | None:
    """None if the read will never be able to show that."""
    freed, probe, intent = stored.operation, stored.rule_in(gateway.config).verify, stored.intent_in(gateway.config)
    if not (probe and probe.compare and intent) or freed.effect is Effect.IDEMPOTENT:
        return None
    baseline, tries = await gateway.ledger.read(
        lambda tx: (observation_store.baselines_of(tx, freed).get(probe.name), duplicates.later_tries(tx, freed))
    )
    standing = [it for it in tries if it.state is not State.NOT_APPLIED]
    if baseline is None or len(standing) > 1:
        return None
    if not standing or standing[0].state is not State.SUCCEEDED:
        return False
    retry, others = await gateway.ledger.read(
        lambda tx: (
            observation_store.observed_of(tx, standing[0]).get(probe.name),
            observation_store.earlier_successes(tx, freed.server, freed.tool, probe),
        )
    )
    if retry is None or (retry.fields and not retry.gained):
        return None
    after = await comparison_actions.read_state(gateway, intent, probe, gateway.probe_sessions.get(freed.id))
    if after.failure or not shows_twice(StateDifference(probe, intent, baseline, after.state), retry, others):
        return False
    search = replace(comparison_actions.search_for(gateway, intent, probe, baseline), own=standing[0].id)
    echoed = {name: intent.arguments[name] for name in retry.echoed if name in intent.arguments}
    return None if await gateway.ledger.read(lambda tx: rival_store.any_with(tx, search, echoed)) else True
