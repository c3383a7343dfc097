"""`onceward`, printing each new record for the CPU time of one round of its event loop."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

import uvloop

from gateway.cli.main import main

_run: Callable[..., Any] = uvloop.run


async def _timed(serving: Any) -> None:
    async def tick() -> None:
        await asyncio.sleep(0.5)
        longest = 0.0
        while True:
            before = time.thread_time()
            await asyncio.sleep(0.001)
            if (spent := time.thread_time() - before) > longest:
                longest = spent
                print(spent, flush=True)

    ticking = asyncio.create_task(tick())
    await serving
    ticking.cancel()


if __name__ == "__main__":
    uvloop.run = lambda serving: _run(_timed(serving))  # type: ignore[assignment,misc]
    main()
