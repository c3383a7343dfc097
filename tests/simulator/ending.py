"""What must hold once the faults have stopped."""

import asyncio
import json

from gateway.times import DAY
from tests.simulator import agents
from tests.simulator.calls import Errand, text_of
from tests.simulator.oracle import BUDGETS_EXACT, EVERYTHING_ENDS, LEDGER_TRUE, NEVER_ZERO, OUTCOMES_STAND

PATIENCE_SECONDS = 60
_RENEWAL_SECONDS = 1.3
"""By then each replica has renewed a lease that the last fault had nearly used up."""


def unfinished(world):
    left = [f"{operation}" for operation in world.history.operations.values() if operation.state in ("sent", "unknown")]
    left += [f"a waiter on {operation}" for (operation,) in world.history.rows("SELECT operation FROM waiters")]
    # A write that was found absent is watched for much longer, in case it lands after all.
    due = world.history.rows("SELECT id FROM operations WHERE due_at AND state NOT IN ('held', 'not_applied')")
    left += [f"a check of {operation}" for (operation,) in due]
    left += ["an agent with no answer" for agent in world.agents if not agent.done()]
    left += [f"{attempt} in transit" for attempt in world.attempts if attempt.in_transit]
    if world.scheduler.now <= max(world.storage.down_until, world.storage.stalled_until):
        left.append("the ledger's last fault")
    for host in world.hosts:
        if host.gateway is None or host.gateway.clients or host.gateway.writes_in_flight or host.process.paused:
            left.append(f"work on {host.name}")
    return left


async def quiet(world):
    deadline = world.scheduler.now + PATIENCE_SECONDS
    while left := unfinished(world):
        if world.scheduler.now > deadline:
            world.fail(EVERYTHING_ENDS, f"still there after {PATIENCE_SECONDS} s: {', '.join(left)}")
        await asyncio.sleep(0.25)


async def keep_retrying(world):
    """Once its call has been answered, a forwarded key settles a doubt only when the caller retries."""
    while True:
        await asyncio.sleep(0.5)
        for operation in list(world.history.operations.values()):
            if operation.state == "unknown" and not operation.errand.verified and operation.key_holds(world.clock()):
                await agents.call(world, operation.errand)


async def call_again(world):
    """Late retries, which the oracle judges as it does any call, and then new work, which must simply be done."""
    await asyncio.sleep(_RENEWAL_SECONDS)
    earlier = list(world.requests.values())
    for request in world.random.sample(earlier, min(2, len(earlier))):
        await agents.call(world, request.errand)
    errand = Errand("ann", world.random.choice(("pay", "click", "label")), "new", run="new")
    answers = [await agents.call(world, errand) for _ in range(2)]
    verdicts = [answer.verdict for answer in answers]
    if verdicts != ["executed", "replayed" if errand.effect == "once" else "executed"]:
        world.fail(NEVER_ZERO, f"with no faults, two calls of {errand} got {verdicts}")


def audit(world):
    """Compares the tables with the events that the oracle followed."""
    history = world.history
    world.oracle.heard()
    states = dict(history.rows("SELECT id, state FROM operations"))
    if states != {operation.id: operation.state for operation in history.operations.values()}:
        world.fail(LEDGER_TRUE, "the operations' states are not those that their events gave")
    for (unchecked,) in history.rows("SELECT id FROM operations WHERE checked = 'unchecked' AND accepted_by IS NULL"):
        operation = history.operations[unchecked]
        # The gateway stops looking at an answered operation after a day.
        recent = world.clock.travelled - operation.first.made_at < DAY
        conclusive = operation.errand.verified and not operation.errand.compared
        # No probe can tell a call that was turned away from the repeat that took over its key.
        later = (other for other in history.operations.values() if other.id > operation.id)
        repeated = operation.state == "errored" and any(other.key == operation.key for other in later)
        if conclusive and operation.state in ("succeeded", "errored") and recent and not repeated:
            world.fail(EVERYTHING_ENDS, f"the probe has neither confirmed nor refuted {operation}")
    for principal, run, writes in history.rows("SELECT principal, name, writes FROM runs"):
        if writes != (made := world.oracle.writes_of(principal, run)):
            world.fail(BUDGETS_EXACT, f"{principal}'s run {run} made {made} writes, and is charged for {writes}")
    rows = history.rows("SELECT operation, sealed_by, data FROM payloads WHERE kind = 'result'")
    results = {operation: world.storage.keys.open(key, data, f"{operation}/result") for operation, key, data in rows}
    for operation in history.operations.values():
        if operation.state in ("succeeded", "errored") and not operation.overruled:
            stored = text_of(json.loads(results.get(operation.id) or "{}"))
            if operation.attempt_answered_with(stored) is None and not world.oracle.may_be_pruned(operation):
                world.fail(OUTCOMES_STAND, f"the result of {operation} is not in the ledger")
