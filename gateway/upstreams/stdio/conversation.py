"""Sends requests to one child under ids that the gateway chooses, and matches each answer to its request.

A caller's own ids cannot be used. Two callers may use the same one, and so may one caller whose first request is still
running, and then a write would be recorded with another call's answer.
"""

import asyncio
import contextlib
import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable

from msgspec import Struct, field

from gateway.protocol import jsonvalue, messages
from gateway.protocol.constants import INTERNAL_ERROR
from gateway.protocol.jsonvalue import Json, JsonObject, as_object
from gateway.protocol.messages import Received
from gateway.telemetry import logs
from gateway.upstreams.stdio import responses
from gateway.upstreams.stdio.child import Child
from gateway.upstreams.stdio.output import LongLine
from gateway.upstreams.stdio.responses import MessageQueue
from gateway.upstreams.transport import MaybeSent, NotSent, Response, TooLarge

CANCELLED = "notifications/cancelled"
PROGRESS = "notifications/progress"

_LATE_POLL_SECONDS = 5
_MAX_LARGE_LINES = 3


def params_of(message: JsonObject) -> JsonObject:
    return as_object(message.get("params"))


def meta_of(message: JsonObject) -> JsonObject:
    params = message.get("params")
    meta = params.get("_meta") if isinstance(params, dict) else None
    return meta if isinstance(meta, dict) else {}


def with_params(message: JsonObject, **changes: Json) -> JsonObject:
    return message | {"params": params_of(message) | changes}


class PendingRequest(Struct, eq=False):
    """A request that the child has been sent, and that someone is waiting on."""

    number: int
    """The id that the child knows it by."""
    id: Json
    method: str
    progress_token: Json
    queue: MessageQueue = field(default_factory=MessageQueue)


class Conversation(ABC):
    """All the messages between the gateway and one child. Each protocol era has a subclass."""

    def __init__(self, child: Child, principal: str) -> None:
        self.child = child
        self.principal = principal
        self.last_used = time.monotonic()
        self._numbers = itertools.count(1)
        self._pending: dict[int, PendingRequest] = {}
        self._posts_in_progress = 0
        self._large_lines: set[asyncio.Task[None]] = set()
        self._task_active_until = 0.0
        self._current = self

    def hand_over(self, successor: "Conversation") -> None:
        """Lets a conversation of another era go on with the same child."""
        successor._numbers, successor._pending = self._numbers, self._pending
        self._current = successor

    @property
    def busy(self) -> bool:
        return bool(self._pending or self._posts_in_progress) or time.monotonic() < self._task_active_until

    @property
    def has_listener(self) -> bool:
        """Whether a client is known to be there still."""
        return False

    async def run(self) -> None:
        cause = "the gateway stopped"
        try:
            cause = await self.child.run(self._on_line)
            await asyncio.gather(*self._large_lines)
        finally:
            for task in self._large_lines:
                task.cancel()
            self._current._on_child_exit(cause)

    async def post(self, message: JsonObject) -> Response:
        """Raises NotSent or MaybeSent."""
        self._posts_in_progress += 1
        try:
            return await self._post(message)
        finally:
            self._posts_in_progress -= 1
            self.last_used = time.monotonic()

    @abstractmethod
    def _post(self, message: JsonObject) -> Awaitable[Response]: ...

    @abstractmethod
    def _route(self, received: Received) -> bool:
        """Passes on a request or a notification of the child's. False if there is nobody to take it."""

    def _for_child(self, request: JsonObject, pending: PendingRequest) -> JsonObject:
        """The request as this era's child takes it, apart from its id."""
        return request

    @abstractmethod
    def _for_caller(self, answer: JsonObject, pending: PendingRequest) -> JsonObject:
        """The answer as its caller gets it, apart from its id."""

    def _send(self, request: JsonObject) -> PendingRequest:
        """Raises NotSent."""
        pending = PendingRequest(
            next(self._numbers), request["id"], request["method"], meta_of(request).get("progressToken")
        )
        self._write(self._for_child(request, pending) | {"id": pending.number})
        self._pending[pending.number] = pending
        if pending.method == messages.TOOLS_CALL:
            self.child.log.call_sent(pending.number)
        return pending

    async def _response(self, pending: PendingRequest) -> Response:
        """Plain JSON if the answer is the first thing to come, and otherwise a stream."""
        queue = pending.queue
        try:
            await queue.wait()
        except BaseException:
            self._on_caller_gone(pending)
            raise
        if queue.answer is None or queue.has_messages:
            return responses.EventStream(queue, lambda: self._on_caller_gone(pending))
        return responses.json_body(queue.answer)

    def _on_caller_gone(self, pending: PendingRequest) -> None:
        self._finish(pending, None)

    def _finish(self, pending: PendingRequest, ending: bytes | MaybeSent | None) -> None:
        if self._pending.pop(pending.number, None):
            self.last_used = time.monotonic()
            pending.queue.close(ending)
            self.child.log.call_ended(pending.number)

    def _on_child_exit(self, cause: str) -> None:
        for pending in list(self._pending.values()):
            self._finish(pending, MaybeSent(cause))

    def _find(self, number: Json) -> PendingRequest | None:
        if type(number) is int:
            return self._pending.get(number)
        # The official SDKs take "7" for 7.
        is_numeral = isinstance(number, str) and number.isascii() and number.isdigit() and len(number) < 20
        return self._pending.get(int(number)) if is_numeral else None

    def _try_write(self, message: JsonObject) -> None:
        with contextlib.suppress(NotSent):
            self._write(message)

    def _write(self, message: JsonObject) -> None:
        """Raises NotSent."""
        line = jsonvalue.encode(message)
        self.child.log.learn(message, line)
        self.child.write(line)

    def _on_line(self, line: bytes | LongLine) -> None:
        """Smaller lines overtake a large one, so that the child's other callers do not wait."""
        try:
            if isinstance(line, LongLine):
                self._current._handle_too_long(line)
            elif jsonvalue.needs_scan(line):
                self._large_lines.add(task := asyncio.create_task(self._handle_large_line(line)))
                task.add_done_callback(self._large_line_done)
                self._limit_reading()
            else:
                self._handle_line(line)
        except Exception as error:
            logs.fault("child_failed", error)

    def _limit_reading(self) -> None:
        self.child.set_reading(len(self._large_lines) < _MAX_LARGE_LINES)

    def _large_line_done(self, task: asyncio.Task[None]) -> None:
        self._large_lines.discard(task)
        self._limit_reading()

    def _handle_too_long(self, line: LongLine) -> None:
        if line.excerpt.is_answer and (pending := self._find(line.id)):
            self.child.log.withhold()
            self._finish(pending, TooLarge(line.excerpt, matched=True))
        else:
            self.child.log.add_line("child_stdout", line)

    def _handle_line(self, line: bytes) -> None:
        for start in _starts_in(line):
            taken = False
            for text in messages.split_batch(line[start:]):
                taken |= self._take(messages.receive(text), line, start)
            if taken:
                return
        self.child.log.add_line("child_stdout", line)

    async def _handle_large_line(self, line: bytes) -> None:
        for start in _starts_in(line):
            taken = [self._take(received, line, start) async for received in messages.receive_each(line[start:])]
            if any(taken):
                return
        self.child.log.add_line("child_stdout", line)

    def _take(self, received: Received | None, line: bytes, start: int) -> bool:
        """Handles it if it is a message. A request after noise is more likely a log of one received."""
        if not (received and _is_message(received) and (not start or received.is_response)):
            return False
        self._current._handle_message(received, line)
        return True

    def _handle_message(self, received: Received, line: bytes) -> None:
        body = received.body
        answered = None if "method" in body else self._find(body.get("id"))
        # A schema names the sensitive fields too, and what it says of them is no secret.
        if not (answered and answered.method == "tools/list"):
            self.child.log.learn(body, line)
        if "method" in body:
            if not self._route(received) and body.get("id") is not None:
                self._try_write(messages.error_response(body["id"], INTERNAL_ERROR, "No client can take this request"))
        elif answered:
            self._note_task(body, answered)
            self._finish(answered, messages.encoded(self._for_caller(body, answered) | {"id": answered.id}))
        elif body.get("id") is None:
            self.child.log.add_line("child_stdout", line)

    def _note_task(self, answer: JsonObject, pending: PendingRequest) -> None:
        """A task is work in flight too, though no request is open between two polls."""
        task = as_object(answer.get("result")) if pending.method == messages.TASKS_GET else messages.task_in(answer)
        if task and str(task.get("status")) not in messages.ENDED_TASK_STATUSES:
            due = time.monotonic() + messages.poll_interval(task) + _LATE_POLL_SECONDS
            self._task_active_until = max(self._task_active_until, due)


def _starts_in(line: bytes) -> tuple[int, ...]:
    """Where a message may begin. Noise with no newline runs into the next message."""
    if (start := line.find(b'{"')) > 0:
        return 0, start
    return (0,) if start == 0 or b"{" in line else ()


def _is_message(received: Received) -> bool:
    body = received.body
    return body.get("jsonrpc") == "2.0" and (
        isinstance(body["method"], str) if "method" in body else received.is_response
    )
