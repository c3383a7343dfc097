"""Sends one write upstream, once, and listens until its answer comes or cannot come."""

import asyncio
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from gateway.core.call import Call
from gateway.core.outcome import Ending, Outcome, judge_reply
from gateway.core.proof import is_rejection
from gateway.pipeline import proofs
from gateway.pipeline.request import Request
from gateway.protocol import messages, sse
from gateway.protocol.headers import LAST_EVENT, RawHeaders
from gateway.protocol.messages import Received
from gateway.upstreams.transport import MaybeSent, NotSent, TooLarge, UpstreamFailure
from gateway.upstreams.upstream import Reply

if TYPE_CHECKING:
    from gateway.pipeline.send import Feed

_LARGEST_FRAMED = 64 * 1024
_RESUME_FAILURES = 5
_RESUME_PAUSE_MS = (50, 250, 30_000)
"""The least, the usual and the most."""


class AttemptResult(Struct, frozen=True, gc=False):
    """What came back from an attempt, and how it came."""

    outcome: Outcome
    status: int | None = None
    headers: RawHeaders = []
    body: bytes = b""
    retry_after: int | None = None


async def attempt(request: Request, call: Call, feed: "Feed", headers: dict[str, str], body: bytes) -> AttemptResult:
    result = await _send(request, call, feed, headers, body)
    if result.outcome.ending is Ending.SUCCEEDED:
        return result
    rejected = proofs.Rejection(result.status, result.body, result.retry_after)
    return replace(result, outcome=await proofs.confirm_rejection(request, body, result.outcome, rejected))


async def _send(request: Request, call: Call, feed: "Feed", headers: dict[str, str], body: bytes) -> AttemptResult:
    stream, status = _Stream(request, feed), 200
    try:
        async with request.upstream.send(request.principal, "POST", headers, body) as reply:
            status = reply.status
            if not reply.is_stream:
                return await _whole(request, call, reply)
            feed.open(request.for_client(reply.headers))
            answer = await stream.listen(reply)
        answer = answer or await stream.resume()
    except TooLarge as error:
        ours = error.matched or error.excerpt.bears(request.message.id)
        if not (status == 200 and ours and error.excerpt.is_answer and error.excerpt.is_final):
            return AttemptResult(Outcome(Ending.LOST, str(error)))
        return AttemptResult(Outcome(Ending.ERRORED if error.excerpt.failed else Ending.SUCCEEDED, str(error)), 200)
    except NotSent as error:
        return AttemptResult(Outcome(Ending.NO_EFFECT, str(error)))
    except MaybeSent as error:
        return AttemptResult(Outcome(Ending.LOST, str(error)))
    if answer is None:
        return AttemptResult(Outcome(Ending.LOST, stream.broken or "the server's stream ended with no answer"))
    return AttemptResult(judge_reply(call, request.message.id, 200, answer), 200)


async def _whole(request: Request, call: Call, reply: Reply) -> AttemptResult:
    body = await reply.read()
    request_id, received = request.message.id, messages.receive(body) or _framed(body)
    if is_rejection(request_id, reply.status, body, received, reply.challenges if reply.status != 200 else ()):
        why = "the server could not read the request" if reply.status == 200 else f"it answered HTTP {reply.status}"
        outcome = Outcome(Ending.NO_EFFECT, why, received)
    else:
        outcome = judge_reply(call, request_id, reply.status, received)
    return AttemptResult(outcome, reply.status, reply.headers, body, reply.retry_after if reply.status != 200 else None)


def _sendable(event_id: bytes) -> str | None:
    """The event id as a header's value. None if it cannot be one, and the stream then cannot be resumed."""
    text = event_id.decode(errors="replace")
    return text if text.isprintable() else None


def _framed(body: bytes) -> Received | None:
    """An error under an error status may still be framed as an event."""
    if len(body) > _LARGEST_FRAMED:
        return None
    events = sse.Parser(len(body) + 2).feed(body + b"\n\n")
    return next((messages.receive(event.data) for event in reversed(events) if event.data), None)


class _Stream:
    """A write's event stream, across the connections that it takes."""

    def __init__(self, request: Request, feed: "Feed") -> None:
        self._request = request
        self._feed = feed
        self._last_id: str | None = None
        self._retry: int | None = None
        self.broken: str | None = None

    async def listen(self, reply: Reply) -> Received | None:
        self.broken = None
        try:
            async for event, received in reply.events():
                self._last_id = self._last_id if event.id is None else _sendable(event.id)
                self._retry = self._retry if event.retry is None else event.retry
                if received is None or not received.is_response:
                    self._feed.add(event, asks=received is not None and "id" in received.body)
                elif received.answers(self._request.message.id):
                    await reply.drain()
                    return received
                # Any other response is dropped: some clients would take it for the outcome, which is not recorded.
        except TooLarge:
            raise
        except MaybeSent as error:
            self.broken = str(error)
        return None

    async def resume(self) -> Received | None:
        """Asks a legacy server for the rest of the stream. That sends no write."""
        request, failures = self._request, 0
        least, usual, most = _RESUME_PAUSE_MS
        while self._last_id and not request.message.modern and failures < _RESUME_FAILURES:
            pause = min(max(usual if self._retry is None else self._retry, least), most) / 1000
            if self._retry is not None and not self.broken:
                self._feed.pause(pause)
            await asyncio.sleep(pause)
            before = self._last_id
            headers = request.upstream_session.headers | {LAST_EVENT: before}
            headers.pop("content-type", None)
            try:
                async with request.upstream.send(request.principal, "GET", headers) as reply:
                    if reply.status in (400, 404, 405):
                        return None
                    if not reply.is_stream:
                        raise MaybeSent(f"the server would not resume its stream (HTTP {reply.status})")
                    if answer := await self.listen(reply):
                        return answer
            except TooLarge:
                raise
            except UpstreamFailure as error:
                self.broken = str(error)
            # A server that set `retry` and closes with nothing new is polling. Any other is failing.
            polling = self._retry is not None and not self.broken
            failures = 0 if polling or self._last_id != before else failures + 1
        return None
