"""What both eras share: requests go to a child under ids of the gateway's own, and answers find their way back.

A caller's ids will not do. Two callers may use the same one, and so may one caller whose first request is still
running, and then a write would be recorded with another call's answer.
"""

import asyncio
import contextlib
import itertools
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from mcp_types import INTERNAL_ERROR

from gateway.protocol import answers, jsonvalue, messages, tasks
from gateway.protocol.answers import Received
from gateway.protocol.jsonvalue import Json, JsonObject, as_object
from gateway.upstreams.failures import MaybeSent, NotSent, TooLarge
from gateway.upstreams.stdio import responses
from gateway.upstreams.stdio.child import Child
from gateway.upstreams.stdio.lines import LongLine
from gateway.upstreams.stdio.mailbox import Mailbox
from gateway.upstreams.transport import Response

CANCELLED = "notifications/cancelled"
PROGRESS = "notifications/progress"

_LATE_POLL_SECONDS = 5
_MOST_SCANS = 3


def params_of(message: JsonObject) -> JsonObject:
    return as_object(message.get("params"))


def meta_of(message: JsonObject) -> JsonObject:
    return as_object(params_of(message).get("_meta"))


def with_params(message: JsonObject, **changes: Json) -> JsonObject:
    return message | {"params": params_of(message) | changes}


@dataclass(eq=False)
class Pending:
    """A request that the child has been sent, and that someone is waiting on."""

    number: int
    """The id that the child knows it by."""
    id: Json
    method: str
    progress_token: Json
    mailbox: Mailbox = field(default_factory=Mailbox)


class Conversation(ABC):
    def __init__(self, child: Child, principal: str) -> None:
        self.child = child
        self.principal = principal
        self.last_used = time.monotonic()
        self._numbers = itertools.count(1)
        self._pending: dict[int, Pending] = {}
        self._arriving = 0
        self._scans: set[asyncio.Task[None]] = set()
        self._task_polled_by = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._pending or self._arriving) or time.monotonic() < self._task_polled_by

    @property
    def listened_to(self) -> bool:
        """Whether a client is known to be there still."""
        return False

    async def run(self) -> None:
        cause = "the gateway stopped"
        try:
            cause = await self.child.run(self._hear)
            await asyncio.gather(*self._scans)
        finally:
            for scan in self._scans:
                scan.cancel()
            self._ended(cause)

    async def post(self, message: JsonObject) -> Response:
        """Raises NotSent or MaybeSent."""
        self._arriving += 1
        try:
            return await self._post(message)
        finally:
            self._arriving -= 1
            self.last_used = time.monotonic()

    @abstractmethod
    async def _post(self, message: JsonObject) -> Response: ...

    @abstractmethod
    def _route(self, received: Received) -> bool:
        """Passes on a request or a notification of the child's. False if there is nobody to take it."""

    def _for_child(self, request: JsonObject, pending: Pending) -> JsonObject:
        return request | {"id": pending.number}

    def _for_caller(self, answer: JsonObject, pending: Pending) -> JsonObject:
        return answer | {"id": pending.id}

    def _send(self, request: JsonObject) -> Pending:
        """Raises NotSent."""
        pending = Pending(next(self._numbers), request["id"], request["method"], meta_of(request).get("progressToken"))
        self._write(self._for_child(request, pending))
        self._pending[pending.number] = pending
        if pending.method == messages.TOOLS_CALL:
            self.child.chatter.call_sent(pending.number)
        return pending

    async def _response(self, pending: Pending) -> Response:
        """Plain JSON if the answer is the first thing to come, and otherwise a stream."""
        mailbox = pending.mailbox
        try:
            await mailbox.wait()
        except BaseException:
            self._hung_up(pending)
            raise
        if mailbox.answer is None or mailbox.has_messages:
            return responses.Stream(mailbox, lambda: self._hung_up(pending))
        return responses.whole(mailbox.answer)

    def _hung_up(self, pending: Pending) -> None:
        self._finish(pending, None)

    def _finish(self, pending: Pending, ending: bytes | MaybeSent | None) -> None:
        if self._pending.pop(pending.number, None):
            self.last_used = time.monotonic()
            pending.mailbox.close(ending)
            self.child.chatter.call_ended(pending.number)

    def _ended(self, cause: str) -> None:
        for pending in list(self._pending.values()):
            self._finish(pending, MaybeSent(cause))

    def _find(self, number: Json) -> Pending | None:
        return self._pending.get(number) if type(number) is int else None

    def _tell(self, message: JsonObject) -> None:
        with contextlib.suppress(NotSent):
            self._write(message)

    def _write(self, message: JsonObject) -> None:
        """Raises NotSent."""
        line = jsonvalue.encode(message)
        self.child.chatter.learn(message, line)
        self.child.write(line)

    def _hear(self, line: bytes | LongLine) -> None:
        if isinstance(line, LongLine):
            if pending := self._find(line.answered_id):
                self.child.chatter.withhold()
                self._finish(pending, TooLarge(line.excerpt, matched=True))
            else:
                self.child.chatter.log("child_stdout", line)
            return
        if jsonvalue.needs_scan(line):
            self._scans.add(scan := asyncio.create_task(self._hear_large(line)))
            scan.add_done_callback(self._scan_ended)
            self.child.listen(len(self._scans) < _MOST_SCANS)
        else:
            self._take(_messages_in(line), line)

    async def _hear_large(self, line: bytes) -> None:
        """Smaller lines overtake it, so that the child's other callers do not wait."""
        heard = False
        # As in `_messages_in`, noise may have run into the message.
        for start in sorted({0, max(line.find(b'{"'), 0)}):
            async for received in answers.receive_each(line[start:]):
                if _is_message(received) and (received.is_response or not start):
                    heard = True
                    self._take([received], line)
            if heard:
                return
        self._take([], line)

    def _scan_ended(self, scan: asyncio.Task[None]) -> None:
        self._scans.discard(scan)
        self.child.listen(len(self._scans) < _MOST_SCANS)

    def _take(self, found: list[Received], line: bytes) -> None:
        if not found:
            self.child.chatter.log("child_stdout", line)
        for received in found:
            body = received.body
            answered = None if "method" in body else self._find(body.get("id"))
            # A schema names the sensitive fields too, and what it says of them is no secret.
            if not (answered and answered.method == "tools/list"):
                self.child.chatter.learn(body, line)
            if "method" in body:
                if not self._route(received) and body.get("id") is not None:
                    self._tell(messages.error_response(body["id"], INTERNAL_ERROR, "No client can take this request"))
            elif answered:
                self._note_task(body, answered)
                self._finish(answered, jsonvalue.encode(self._for_caller(body, answered)))
            elif body.get("id") is None:
                self.child.chatter.log("child_stdout", line)

    def _note_task(self, answer: JsonObject, pending: Pending) -> None:
        """A task is work in flight too, though no request is open between two polls."""
        task = as_object(answer.get("result")) if pending.method == tasks.GET else tasks.handle_in(answer)
        if task and str(task.get("status")) not in tasks.ENDED:
            due = time.monotonic() + tasks.poll_interval(task) + _LATE_POLL_SECONDS
            self._task_polled_by = max(self._task_polled_by, due)


def _messages_in(line: bytes) -> list[Received]:
    found = answers.receive_all(line)
    if not found and (start := line.find(b'{"')) > 0:
        # Noise with no newline runs into the next message. A request there is more likely a log of one received.
        found = [received for received in answers.receive_all(line[start:]) if received.is_response]
    return list(filter(_is_message, found))


def _is_message(received: Received) -> bool:
    body = received.body
    return body.get("jsonrpc") == "2.0" and (
        isinstance(body["method"], str) if "method" in body else received.is_response
    )
