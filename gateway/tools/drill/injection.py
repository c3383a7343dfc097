"""Fires one trial's fault, once, when its write passes the relay."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping

from gateway.tools.drill import books
from gateway.tools.drill.books import Write
from gateway.tools.drill.faults import Aim, Fault

_LOSE_THE_REPLY = (Fault.REPLY_LOST, Fault.LATE_CHECK, Fault.CRASH, Fault.HANDOFF)

Acts = Mapping[Fault, Callable[[], Awaitable[None]]]
"""For each fault, what is done to the gateway, the agent or the run while the write's answer is held."""


class Cut(Exception):
    """Tells the relay to break the gateway's connection."""


class Injector:
    def __init__(self, aim: Aim | None, delay: float, writes: list[Write], actions: Acts) -> None:
        self.faulted_write: Write | None = None
        self.delayed_a_check = False
        self.stopped = False
        self.failure: Exception | None = None
        """The error of a fault's action, if one failed."""
        self._aim = aim
        self._delay = delay
        self._writes = writes
        self._actions = actions
        self._checks_wait_until: float | None = None

    def before_write(self, write: Write) -> None:
        """Called before a write goes upstream. Raises BreakConnection to lose the request."""
        write.during_stop = self.stopped
        if self._fault_for(write) is Fault.REQUEST_LOST:
            self.faulted_write = write
            raise Cut

    async def after_commit(self, write: Write) -> None:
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
            raise Cut

    async def before_read(self) -> None:
        """Delays each read after the lost reply, be it the gateway's probe or the agent's own check."""
        if self.faulted_write and self._aim and self._aim.fault is Fault.LATE_CHECK:
            now = asyncio.get_running_loop().time()
            self._checks_wait_until = self._checks_wait_until or now + self._delay
            self.delayed_a_check = True
            await asyncio.sleep(self._checks_wait_until - now)

    def _fault_for(self, write: Write) -> Fault | None:
        if self.faulted_write or self._aim is None or (target := self._aim.target) is None:
            return None
        same = [other for other in self._writes if (other.upstream, other.tool) == (target.upstream, target.tool)]
        before = books.effects(other for other in same if other is not write)
        return self._aim.fault if write in same and len(before) >= target.nth else None
