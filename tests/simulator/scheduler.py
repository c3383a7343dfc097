"""Simulated time, and one event loop for each simulated process, interleaved callback by callback."""

import asyncio
import contextvars
import heapq
import itertools
from collections import deque


class Callback:
    """Stands for asyncio's Handle, which only asyncio's own loops can run."""

    def __init__(self, function, args, context):
        self.function, self.args = function, args
        self.context = contextvars.copy_context() if context is None else context
        self.cancelled = False

    def cancel(self):
        self.cancelled = True


class Process(asyncio.AbstractEventLoop):
    """As much of an event loop as tasks, futures and timeouts need. It runs only when the scheduler picks it."""

    def __init__(self, scheduler):
        self.ready = deque()
        self.paused = False
        self.dead = False
        self.tasks = []
        self._scheduler = scheduler

    @property
    def running(self):
        return not (self.paused or self.dead)

    def time(self):
        return self._scheduler.now

    def call_soon(self, callback, *args, context=None):
        handle = Callback(callback, args, context)
        self.ready.append(handle)
        return handle

    def call_later(self, delay, callback, *args, context=None):
        return self.call_at(self._scheduler.now + delay, callback, *args, context=context)

    def call_at(self, when, callback, *args, context=None):
        handle = Callback(callback, args, context)
        self._scheduler.set_timer(when, self, handle)
        return handle

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coro, **options):
        task = asyncio.Task(coro, loop=self, **options)
        self.tasks.append(task)
        task.add_done_callback(self._reap)
        return task

    def _reap(self, task):
        if not task.cancelled() and task.exception():
            self._scheduler.error = task.exception()

    def get_debug(self):
        return False

    def call_exception_handler(self, context):
        """The garbage collector reports forgotten futures whenever it likes, so those cannot be part of a run."""

    def run_next(self):
        handle = self.ready.popleft()
        if handle.cancelled:
            return
        # asyncio exports this for other event loops, which have no other way to become the running one.
        asyncio._set_running_loop(self)
        try:
            handle.context.run(handle.function, *handle.args)
        except (Exception, asyncio.CancelledError) as error:
            self._scheduler.error = error


class Scheduler:
    def __init__(self, random):
        self.now = 1.0
        """Seconds on every process's monotonic clock."""
        self.error = None
        self._random = random
        self._processes = []
        self._timers = []
        self._order = itertools.count()

    def process(self):
        self._processes.append(Process(self))
        return self._processes[-1]

    def set_timer(self, when, process, handle):
        heapq.heappush(self._timers, (when, next(self._order), process, handle))

    def run(self, is_over):
        """Raises whatever a task or a callback raised."""
        try:
            while not (is_over() or self.error):
                able = [process for process in self._processes if process.ready and process.running]
                if able:
                    (able[0] if len(able) == 1 else self._random.choice(able)).run_next()
                else:
                    self._advance()
            if self.error:
                raise self.error
        finally:
            asyncio._set_running_loop(None)

    def _advance(self):
        while self._timers[0][-1].cancelled:
            heapq.heappop(self._timers)
        self.now = max(self.now, self._timers[0][0])
        while self._timers and self._timers[0][0] <= self.now:
            *_, process, handle = heapq.heappop(self._timers)
            process.ready.append(handle)

    def close(self):
        """Unwinds every task, so that none runs its `finally` in the middle of another seed."""
        try:
            for process in self._processes:
                process.dead = True
                while unfinished := [task for task in process.tasks if not task.done()]:
                    for task in unfinished:
                        task.cancel()
                    while process.ready:
                        process.run_next()
        finally:
            asyncio._set_running_loop(None)
