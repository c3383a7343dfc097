"""Runs CPU-heavy work on the event loop in slices so that other callers are served in between.

A thread is no substitute: it would hold the GIL for 5 ms after each of the loop's system calls.
"""

import asyncio
import time
from collections.abc import Generator
from typing import TypeVar
from weakref import WeakKeyDictionary

_T = TypeVar("_T")

Sliced = Generator[None, None, _T]
"""Work that yields wherever it can be paused."""

_SLICE_SECONDS = 0.004
_PAUSE_SECONDS = 0.001
"""A loop that never sleeps takes the GIL straight back, and starves the ledger's writer."""
_turns: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakKeyDictionary()


async def run(work: Sliced[_T]) -> _T:
    """Runs the work to its end. Jobs take turns, so a round of the loop runs one slice however many are waiting."""
    turn = _turns.setdefault(asyncio.get_running_loop(), asyncio.Lock())
    begun = False
    while True:
        async with turn:
            await asyncio.sleep(_PAUSE_SECONDS if begun else 0)
            begun = True
            until = time.perf_counter() + _SLICE_SECONDS
            try:
                next(work)
                while time.perf_counter() < until:
                    next(work)
            except StopIteration as end:
                result: _T = end.value
                break
    # Yield once more, because the caller's next step with a large result may be slow too.
    await asyncio.sleep(0)
    return result
