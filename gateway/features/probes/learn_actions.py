"""Gathers evidence for `learn`. It never changes an operation, and a restart only loses what was not yet seen."""

import asyncio
import contextlib
from dataclasses import replace

from gateway.core.operation import Operation
from gateway.db.database import LedgerUnavailable
from gateway.db.sql import Transaction
from gateway.features.probes import observation_store
from gateway.features.probes import store as probe_store
from gateway.features.probes.comparison_actions import LEARNING_SECONDS, LONGEST_LAG, compare
from gateway.features.probes.rules import DOUBTS, ProbeAnswer
from gateway.ledger import details, operations
from gateway.ledger.operations import Payload
from gateway.pipeline.gateway import Gateway
from gateway.upstreams.sessions import UpstreamSession

_PAUSE_SECONDS = (0.1, 0.2, 0.4, 0.8, 1.5, 3, 6, LONGEST_LAG / 1000 - 11)
_AS_EVIDENCE = {ProbeAnswer.APPLIED: ProbeAnswer.CHANGED, ProbeAnswer.ABSENT: ProbeAnswer.UNCHANGED}


async def watch(gateway: Gateway, operation: Operation, session: UpstreamSession) -> None:
    """Looks once ahead of the answer, before the caller's next write can hide this one, and then in the background."""
    first = gateway.spawn(_look(gateway, operation, session))

    async def keep_looking() -> None:
        more = await first
        for pause in _PAUSE_SECONDS:
            if not more:
                return
            await asyncio.sleep(pause)
            more = await _look(gateway, operation, session)

    gateway.spawn(keep_looking())
    await asyncio.wait([first], timeout=LEARNING_SECONDS)


async def look_briefly(gateway: Gateway, operation: Operation, session: UpstreamSession) -> None:
    await asyncio.wait([gateway.spawn(_look(gateway, operation, session))], timeout=LEARNING_SECONDS)


async def _look(gateway: Gateway, operation: Operation, session: UpstreamSession) -> bool:
    """Asks each of the rule's reads once. True if one may yet show something."""
    with contextlib.suppress(LedgerUnavailable):
        stored = await gateway.ledger.read_inline(lambda tx: details.details_of(tx, operation.id))
        rule, intent = stored.rule_in(gateway.config), stored.intent_in(gateway.config)
        if intent is None or rule.verify or stored.operation.revision != operation.revision:
            return False
        answers = await asyncio.gather(*(compare(gateway, stored, intent, probe, session) for probe in rule.learn))
        found = [it for it in answers if it]
        changed = [it for it in found if it.reading and it.reading.changed]

        def record(tx: Transaction) -> None:
            for reading in (it.reading for it in found if it.reading):
                observation_store.record(tx, operation, reading)
            if operation.state in DOUBTS and not operations.reread(tx, operation).pruned:
                shown = (changed or [it for it in found if it.seen] or found)[0]
                answer = _AS_EVIDENCE.get(shown.result.answer, shown.result.answer)
                probe_store.add_result(tx, operation, "learn", replace(shown.result, answer=answer), rule.digest)
                if shown.seen and not rule.expect:
                    operations.put_json_payload(tx, operation, Payload.SEEN, shown.seen)

        if found:
            await gateway.ledger.write(record, [operation.content], brief=True)
        return any(not it.result.final and it.result.answer is not ProbeAnswer.APPLIED for it in found)
    return False
