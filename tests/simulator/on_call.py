"""An operator who looks at the upstream and tells the ledger the truth, and who decides on held calls."""

import asyncio
import contextlib

from gateway.db import database
from gateway.features.approvals import store as approval_store
from gateway.ledger import queries
from gateway.operator import resolutions

NAME = "operator"
_CONTRADICTED = "SELECT id FROM operations WHERE checked = 'contradicted' AND accepted_by IS NULL"
_DUE = "SELECT 1 FROM operations WHERE id = ? AND due_at IS NOT NULL"


async def attend(world):
    random = world.random
    pace = random.choice((0.5, 4, 12))
    while True:
        await asyncio.wait([world.calm], timeout=random.uniform(0.1, pace))
        await asyncio.sleep(0.1 if world.faults.active else 0.5)
        if world.scheduler.now >= world.storage.down_until:
            for operation in list(world.history.operations.values()):
                _consider(world, operation)
            for (contradicted,) in world.history.rows(_CONTRADICTED):
                _act(world, world.history.operations[contradicted], resolutions.accept)


def _consider(world, operation):
    chance = world.random.random() if world.faults.active else 1
    if operation.state == "held":
        if chance < 0.7:
            _act(world, operation, _decide, approve=chance > 0.25)
    elif _is_in_doubt(world, operation, chance):
        if operation.applied or _nothing_can_land(world, operation):
            _act(world, operation, resolutions.resolve, applied=operation.applied)
    elif operation.state in ("succeeded", "errored") and chance > 0.98 and world.faults.active:
        _act(world, operation, resolutions.release)


def _is_in_doubt(world, operation, chance):
    """What a probe or a key can settle is left alone once the faults have stopped. Until then it is raced for."""
    if operation.state == "unknown":
        given_up = operation.errand.compared and not world.history.rows(_DUE, operation.id)
        return chance < 0.1 or given_up or not (operation.errand.verified or operation.key_holds(world.clock()))
    return operation.state in ("errored", "awaiting_input") and chance < 0.1


def _decide(tx, held, *, actor, note, approve):
    resolutions.decide_approval(tx, held, actor, approval_store.latest(tx, held).digest, note, approve=approve)


def _nothing_can_land(world, operation):
    """What `absent_after` asks of a probe. A claim that is not yet sent is invisible here: the lease must stop it."""
    return world.clock.leases_agree and not any(attempt.in_transit for attempt in operation.attempts)


def _act(world, operation, decide, **verdict):
    with world.storage.transaction() as tx, contextlib.suppress(database.WrongState):
        decide(tx, queries.by_id(tx, operation.id).operation, actor=NAME, note=None, **verdict)
        world.storage.connection.commit()
    world.committed(NAME)
