"""Fires one trial's fault, once, when its write passes the relay."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping

from gateway.tools.drill import books
from gateway.tools.drill.books import Write
from gateway.tools.drill.faults import Aim, Fault

_LOSE_THE_REPLY = (Fault.REPLY_LOST, Fault.LATE_CHECK, Fault.CRASH, Fault.HANDOFF)

Acts = Mapping[Fault, Callable[[], Awaitable[None]]]
"""What is done to the gateway, the agent or the run while the write's answer is held."""


class Cut(Exception):
    """The relay is to break the gateway's connection."""


class Injector:
    def __init__(self, aim: Aim | None, delay: float, writes: list[Write], acts: Acts) -> None:
        self.struck: Write | None = None
        self.delayed_a_check = False
        self.stopped = False
        self.failure: Exception | None = None
        """Why an act could not be done."""
        self._aim = aim
        self._delay = delay
        self._writes = writes
        self._acts = acts
        self._checks_wait_until: float | None = None

    def before_write(self, write: Write) -> None:
        """Raises Cut."""
        write.during_stop = self.stopped
        if self._fault_for(write) is Fault.REQUEST_LOST:
            self.struck = write
            raise Cut

    async def after_commit(self, write: Write) -> None:
        """Raises Cut."""
        fault = self._fault_for(write)
        if fault in (None, Fault.REQUEST_LOST):
            return
        self.struck = write
        if fault is Fault.LATE_ANSWER:
            await asyncio.sleep(self._delay)
        elif fault in self._acts:
            try:
                await self._acts[fault]()
            except Exception as error:
                self.failure = error
        if fault in _LOSE_THE_REPLY:
            raise Cut

    async def before_read(self) -> None:
        """A state check is any read that follows the lost reply: the gateway's probe, or the agent's own look."""
        if self.struck and self._aim and self._aim.fault is Fault.LATE_CHECK:
            now = asyncio.get_running_loop().time()
            self._checks_wait_until = self._checks_wait_until or now + self._delay
            self.delayed_a_check = True
            await asyncio.sleep(self._checks_wait_until - now)

    def _fault_for(self, write: Write) -> Fault | None:
        if self.struck or self._aim is None or (target := self._aim.target) is None:
            return None
        same = [it for it in self._writes if (it.upstream, it.tool) == (target.upstream, target.tool)]
        before = books.effects(it for it in same if it is not write)
        return self._aim.fault if write in same and len(before) >= target.nth else None
