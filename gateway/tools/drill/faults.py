"""The faults, the write that each trial aims one at, and the injector that fires it."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

from gateway.tools.drill.writes import RelayedWrite, effects_of


class Fault(StrEnum):
    REPLY_LOST = "reply_lost"
    REQUEST_LOST = "request_lost"
    LATE_ANSWER = "late_answer"
    LATE_CHECK = "late_check"
    CRASH = "crash"
    STOP = "stop"
    CANCEL = "cancel"
    HANDOFF = "handoff"


@dataclass(frozen=True)
class Target:
    """One of the clean run's writes."""

    upstream: str
    tool: str
    nth: int
    """How many writes of this tool had taken effect before it."""
    verified: bool
    last: bool


@dataclass(frozen=True)
class PlannedFault:
    fault: Fault
    target: Target | None
    """None for a stop that is there before the agent starts."""


def schedule(faults: Sequence[Fault], targets: Sequence[Target], rounds: int, seed: int) -> Iterator[PlannedFault]:
    """Aims each fault at every target before any target again. A fault's order does not depend on other faults."""
    orders = {fault: _shuffled_targets(fault, targets, seed) for fault in faults}
    for number in range(rounds):
        for fault, order in orders.items():
            yield PlannedFault(fault, order[number % len(order)])


def _shuffled_targets(fault: Fault, targets: Sequence[Target], seed: int) -> list[Target | None]:
    order: list[Target | None] = list(targets)
    if fault is Fault.LATE_CHECK:
        order = [target for target in targets if target.verified] or order
    elif fault is Fault.STOP:
        # An agent that has nothing left to do would never meet the stop.
        order = [target for target in targets if not target.last] or [None]
    random.Random(f"{seed} {fault}").shuffle(order)
    return order


_LOSE_THE_REPLY = (Fault.REPLY_LOST, Fault.LATE_CHECK, Fault.CRASH, Fault.HANDOFF)

FaultActions = Mapping[Fault, Callable[[], Awaitable[None]]]
"""For each fault, what is done to the gateway, the agent or the run while the write's answer is held."""


class BreakConnection(Exception):
    """Tells the relay to break the gateway's connection."""


class Injector:
    def __init__(
        self, aim: PlannedFault | None, delay: float, writes: list[RelayedWrite], actions: FaultActions
    ) -> None:
        self.faulted_write: RelayedWrite | None = None
        self.delayed_a_check = False
        self.stopped = False
        self.failure: Exception | None = None
        """The error of a fault's action, if one failed."""
        self._aim = aim
        self._delay = delay
        self._writes = writes
        self._actions = actions
        self._checks_wait_until: float | None = None

    def before_write(self, write: RelayedWrite) -> None:
        """Called before a write goes upstream. Raises BreakConnection to lose the request."""
        write.during_stop = self.stopped
        if self._fault_for(write) is Fault.REQUEST_LOST:
            self.faulted_write = write
            raise BreakConnection

    async def after_commit(self, write: RelayedWrite) -> None:
        """Called when the upstream has applied a write. Raises BreakConnection to lose the reply."""
        fault = self._fault_for(write)
        if fault in (None, Fault.REQUEST_LOST):
            return
        self.faulted_write = write
        if fault is Fault.LATE_ANSWER:
            await asyncio.sleep(self._delay)
        elif fault in self._actions:
            try:
                await self._actions[fault]()
            except Exception as error:
                self.failure = error
        if fault in _LOSE_THE_REPLY:
            raise BreakConnection

    async def before_read(self) -> None:
        """Delays each read after the lost reply, be it the gateway's probe or the agent's own check."""
        if self.faulted_write and self._aim and self._aim.fault is Fault.LATE_CHECK:
            now = asyncio.get_running_loop().time()
            self._checks_wait_until = self._checks_wait_until or now + self._delay
            self.delayed_a_check = True
            await asyncio.sleep(self._checks_wait_until - now)

    def _fault_for(self, write: RelayedWrite) -> Fault | None:
        if self.faulted_write or self._aim is None or (target := self._aim.target) is None:
            return None
        same = [other for other in self._writes if (other.upstream, other.tool) == (target.upstream, target.tool)]
        before = effects_of(other for other in same if other is not write)
        return self._aim.fault if write in same and len(before) >= target.nth else None
