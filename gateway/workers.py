"""Runs several gateway processes on one socket and one ledger, and replaces any that dies."""

import multiprocessing
import os
import signal
import time
from collections.abc import Callable
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

from gateway.telemetry import logs

CANNOT_START = 2
"""The exit status of a worker that would fail in the same way if it were started again."""

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_RESTART_SECONDS = 1


def supervise(count: int, work: Callable[[int], None]) -> int:
    """Returns the exit status. `work` gets a descriptor that becomes readable when it is to stop.

    Call it before any thread or event loop exists, because it forks.
    """
    # Closing the pipe stops the workers, and the kernel closes it if this process is killed.
    read_end, write_end = os.pipe()
    stopping, replaced, status = False, False, 0

    def stop(*_: object) -> None:
        nonlocal stopping
        if not stopping:
            stopping = True
            os.close(write_end)

    def worker() -> None:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        # The fork copied the write end, and this copy would keep the pipe open.
        stop()
        work(read_end)

    def start() -> BaseProcess:
        process = multiprocessing.get_context("fork").Process(target=worker)
        process.start()
        return process

    for number in _STOP_SIGNALS:
        signal.signal(number, stop)
    workers = {process.sentinel: process for process in (start() for _ in range(count))}
    while workers:
        for sentinel in [ready for ready in wait(list(workers)) if isinstance(ready, int)]:
            ended = workers.pop(sentinel)
            ended.join()
            # A replacement that cannot start has met an outage. The others go on serving, and it tries again.
            if ended.exitcode == CANNOT_START and not replaced:
                status = CANNOT_START
                stop()
            if not stopping:
                logs.warning("worker_replaced", pid=ended.pid, status=ended.exitcode)
                time.sleep(_RESTART_SECONDS)
                replaced, process = True, start()
                workers[process.sentinel] = process
    return status
