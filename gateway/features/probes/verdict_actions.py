"""Holds a call whose doubt a probe is about to settle, so that an agent with few tries does not spend them on it."""

import asyncio
import contextlib

from gateway.config.config import Config
from gateway.core.identity import Call
from gateway.core.operation import Operation
from gateway.db.database import LedgerUnavailable
from gateway.db.sql import Transaction
from gateway.features.probes import store as probe_store
from gateway.features.probes.actions import verify_briefly
from gateway.features.probes.comparison_actions import LONGEST_HOLD
from gateway.features.probes.observation_store import earlier_successes
from gateway.features.probes.rules import DOUBTS
from gateway.ledger import details
from gateway.ledger.details import OperationDetails
from gateway.pipeline.gateway import Gateway
from gateway.pipeline.request import Client, Request

_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 1
_LAST_LOOKS_SECONDS = 3
"""For the probes after `absent_after`, of which one may fail."""
_OVERTIME_SECONDS = 0.5


def seconds_to_verdict(config: Config, stored: OperationDetails) -> float | None:
    """Until `absent_after` has passed. None if no probe is expected to settle the operation."""
    operation, verify = stored.operation, stored.rule_in(config).verify
    if not (verify and verify.absent_after and operation.state in DOUBTS and operation.may_settle):
        return None
    return (operation.changed_at + verify.absent_after + stored.overcount - stored.read_at) / 1000


def _seconds_to_show(tx: Transaction, config: Config, stored: OperationDetails) -> float | None:
    """Until the effect would show, if it is there, in a read that has been seen to lag."""
    doubt, probes = stored.operation, stored.rule_in(config).comparisons
    earlier = (it for probe in probes for it in earlier_successes(tx, doubt.server, doubt.tool, probe))
    lags = [it.within for it in earlier if it.within is not None and it.hidden_for is not None]
    return (doubt.changed_at + max(lags) - tx.now) / 1000 if lags else None


class Hold:
    """One call's wait for verdicts. With no `answer_within`, its time counts from the first doubt."""

    def __init__(self, gateway: Gateway, request: Request, client: Client, deadline: float | None) -> None:
        self._gateway, self._session, self._client = gateway, request.upstream_session, client
        self._ends = deadline or asyncio.get_running_loop().time() + LONGEST_HOLD / 1000

    async def ask_about(self, earlier: Operation, call: Call) -> None:
        """Asks the probe of the operation that stands in the call's way, and waits for its verdict. Raises HungUp."""
        if earlier.waiting and earlier.state in DOUBTS and earlier.content != call.content:
            with contextlib.suppress(LedgerUnavailable):
                await self._gateway.ledger.write(lambda tx: probe_store.note_held_back(tx, earlier), [earlier.content])
        await self.until_verdict(await verify_briefly(self._gateway, earlier, self._session))

    async def until_verdict(self, doubt: Operation) -> Operation:
        """The operation once it is settled, or as it is if that will not be in time. Raises HungUp."""
        if doubt.state not in DOUBTS:
            return doubt
        gateway, loop, pause = self._gateway, asyncio.get_running_loop(), _FIRST_PAUSE_SECONDS
        with contextlib.suppress(LedgerUnavailable, TimeoutError):
            stored = await gateway.ledger.read_inline(lambda tx: details.details_of(tx, doubt.id))
            revision, doubt, left = doubt.revision, stored.operation, seconds_to_verdict(gateway.config, stored)
            if left is not None and loop.time() + left > self._ends:
                left = await gateway.ledger.read(lambda tx: _seconds_to_show(tx, gateway.config, stored))
            if left is None or (ripe_at := loop.time() + left) > self._ends:
                return doubt
            async with self._client.waiting(min(ripe_at + _LAST_LOOKS_SECONDS, self._ends + _OVERTIME_SECONDS)):
                while doubt.revision == revision and doubt.may_settle:
                    until_ripe = ripe_at - loop.time()
                    await asyncio.sleep(min(pause, until_ripe + 0.01) if until_ripe > 0 else pause)
                    doubt = await verify_briefly(gateway, doubt, self._session)
                    pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        return doubt


async def may_be_reworded(gateway: Gateway, operation: Operation) -> bool:
    """Whether its caller may have given up unnoticed, and be waiting with the same action in other words."""
    with contextlib.suppress(LedgerUnavailable):
        return await gateway.ledger.read_inline(lambda tx: probe_store.has_held_back(tx, operation))
    return True
