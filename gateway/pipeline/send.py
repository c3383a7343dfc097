"""Sends a claimed write upstream once, listens until its answer comes or cannot come, and records the outcome.

The attempt belongs to the operation, and outlives any client.
"""

import asyncio
import contextlib
import re
from collections import deque
from collections.abc import Callable
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from gateway.config.conditions import CannotEvaluate
from gateway.config.rules import Effect, Rule
from gateway.core.identity import Call, Intent, with_forwarded_key
from gateway.core.operation import PROBED, Operation, State
from gateway.core.outcome import Ending, Outcome, is_rejection, judge_by_rule, judge_final, judge_reply, releaser
from gateway.db.sql import Transaction
from gateway.features.probes import actions as probe_actions
from gateway.features.probes import learn_actions
from gateway.features.undo import store as undo_store
from gateway.ledger import details, operations, outcomes, runs
from gateway.pipeline import rejections
from gateway.pipeline.claim import Claim
from gateway.pipeline.gateway import Gateway
from gateway.pipeline.request import Request
from gateway.protocol import jsonvalue, messages, sse
from gateway.protocol.headers import LAST_EVENT, RawHeaders
from gateway.protocol.jsonvalue import JsonObject
from gateway.protocol.messages import Received
from gateway.telemetry import logs, otel
from gateway.times import DAY, MINUTE, format_duration
from gateway.upstreams.transport import MaybeSent, NotSent, TooLarge, UpstreamFailure
from gateway.upstreams.upstream import Reply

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


class RecordedResult(Struct, frozen=True, gc=False):
    operation: Operation
    attempt: AttemptResult | None
    """None while the ledger cannot take the outcome. Until it has, no caller may hear it."""


def parse_event_id(event_id: str) -> tuple[str, int] | None:
    """The operation and position in an id that `Feed.add` gave."""
    found = _EVENT_ID.fullmatch(event_id)
    return (found[1], int(found[2])) if found else None


class Feed:
    """What a write in flight has to tell whoever is listening. It never waits for a listener."""

    def __init__(self, operation: Operation) -> None:
        self.operation = operation
        self.headers: RawHeaders | None = None
        """Set once the upstream answers with a stream."""
        self.paused_for: float | None = None
        """The upstream closed the stream on purpose, and asked to be polled after this many seconds."""
        self.passed_on = 0
        """The position up to which some caller has been given the events."""
        self.cancel: Callable[[], None] | None = None
        """While the server's answer is awaited: gives up on it, because the user cancelled the call."""
        self.on_recorded: Callable[[], None] | None = None
        self.recorded: RecordedResult | None = None
        self._events: deque[bytes] = deque()
        self._count = 0
        self._last_question = 0
        self._size = 0
        self._changed = asyncio.Event()

    @property
    def undecided(self) -> bool:
        return self.recorded is None or self.recorded.operation.state is State.SENT

    @property
    def has_question(self) -> bool:
        """The upstream is waiting on a request that no caller has been given."""
        return self._last_question > self.passed_on

    def open(self, headers: RawHeaders) -> None:
        self.headers = headers
        self._wake()

    def add(self, event: sse.Event, *, asks: bool = False) -> None:
        self._count += 1
        if asks:
            self._last_question = self._count
        if event.id is not None:
            # A caller that resumes from this id is recognised by any replica, and kept off the upstream's stream.
            event = replace(event, id=f"onceward/{self.operation.id}/{self._count}".encode())
        self._events.append(event.encode())
        self._size += len(self._events[-1])
        while self._size > _MOST_BYTES and len(self._events) > 1:
            self._size -= len(self._events.popleft())
        self._wake()

    def pause(self, seconds: float) -> None:
        self.paused_for = seconds
        self._wake()

    def finish(self, recorded: RecordedResult) -> None:
        self.recorded = recorded
        may_block = self.headers is not None or (recorded.attempt and len(recorded.attempt.body) > _ALWAYS_SENT_AT_ONCE)
        if self.on_recorded and may_block:
            self.on_recorded()
        self._wake()

    def after(self, position: int) -> tuple[int, bytes]:
        """The events since `position` that are still kept, and the position that they reach."""
        self.passed_on = self._count
        if position >= self._count:
            return self._count, b""
        wanted = min(self._count - position, len(self._events))
        return self._count, b"".join(self._events[-back] for back in range(wanted, 0, -1))

    async def changed(self, seconds: float | None = None) -> None:
        if seconds is None:
            await self._changed.wait()
            return
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._changed.wait()

    def _wake(self) -> None:
        self._changed.set()
        self._changed.clear()


async def attempt(request: Request, call: Call, feed: Feed, headers: dict[str, str], body: bytes) -> AttemptResult:
    result = await _send(request, call, feed, headers, body)
    if result.outcome.ending is Ending.SUCCEEDED:
        return result
    rejected = rejections.Rejection(result.status, result.body, result.retry_after)
    return replace(result, outcome=await rejections.confirm_rejection(request, body, result.outcome, rejected))


async def _send(request: Request, call: Call, feed: Feed, headers: dict[str, str], body: bytes) -> AttemptResult:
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

    def __init__(self, request: Request, feed: Feed) -> None:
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


LATE_ANSWERS_FOR = 5 * MINUTE
"""How long past its timeout a write is still listened for."""
_TASKS_FOLLOWED_FOR = DAY
_SAVE_SECONDS = 5
_CANCEL_SECONDS = 1
LEASE_LOST = Outcome(Ending.NO_EFFECT, "the gateway lost its lease on the ledger before it could send")
_MOST_BYTES = 16 * 1024 * 1024
_ALWAYS_SENT_AT_ONCE = 64 * 1024
_EVENT_ID = re.compile(r"onceward/(op_[0-9A-Z]{26})/([0-9]{1,12})")


def launch(gateway: Gateway, request: Request, claim: Claim) -> Feed:
    feed = gateway.writes_in_flight[claim.decision.own.id] = _Sender(gateway, request, claim).feed
    return feed


def record(
    gateway: Gateway, request: Request, intent: Intent, rule: Rule, sent: Operation, outcome: Outcome
) -> asyncio.Future[Operation]:
    """Applies the policy to an outcome, and saves it, for however long that takes."""

    def complain(error: CannotEvaluate) -> None:
        logs.warning("condition_failed", operation=sent.id, tool=intent.tool, cause=str(error))

    judged = judge_by_rule(intent, rule, sent, outcome, complain)
    undoing = releaser(intent, sent, judged, request.upstream.config.policy, complain)
    locks = [sent.content, runs.lock_name(intent.principal, intent.run)]
    config = gateway.config

    def save(tx: Transaction) -> Operation:
        ended = outcomes.finish(
            tx, sent, judged, undoing, key_is_kept=bool(rule.forward_key and rule.forward_key.within)
        )
        if ended.effect is Effect.IDEMPOTENT and ended.state is State.SUCCEEDED:
            outcomes.settle_earlier_tries(tx, ended, intent.headers)
        undoable = rule.undo and ended.state is State.SUCCEEDED and operations.get(tx, ended.id)
        if undoable and (undo_action := details.details_of(tx, ended.id).undo_action_in(config)):
            undo_store.store_action(tx, ended, undo_action)
        return ended

    return gateway.ledger.write_with_retry(save, locks)


class _Sender:
    def __init__(self, gateway: Gateway, request: Request, claim: Claim) -> None:
        self._gateway = gateway
        self._request = request
        self._call = claim.call
        self._operation = claim.decision.own
        self._timeout = request.upstream.config.timeout
        self._timers: list[asyncio.TimerHandle] = []
        self.feed = Feed(self._operation)
        self._task = gateway.spawn(self._run(claim.request.term))

    async def _run(self, term: int) -> None:
        gateway, share = self._gateway, ("writes", self._request.principal, self._request.upstream.name)
        gateway.limiter.hold(share)
        try:
            result = await self._send(term)
            await self._record_outcome(result)
            if result.outcome.ending is Ending.BECAME_TASK and result.outcome.answer:
                await self._record_outcome(AttemptResult(await self._follow(result.outcome.answer.body), 200))
        except Exception as error:
            logs.fault("write_failed", error, operation=self._operation.id)
            failure = Outcome(Ending.LOST, "the gateway failed while it handled the answer")
            await self._record_outcome(AttemptResult(failure))
        finally:
            gateway.limiter.release(share)
            if gateway.writes_in_flight.get(self._operation.id) is self.feed:
                del gateway.writes_in_flight[self._operation.id]

    async def _send(self, term: int) -> AttemptResult:
        request = await self._with_own_arguments()
        span, headers, body = request.outbound()
        self._after(self._timeout / 1000, self._time_out)
        # Some servers answer a cancelled call, and others never do.
        self.feed.cancel = partial(self._after, _CANCEL_SECONDS, self._give_up)
        try:
            # A replica that was paused past its lease may have been overruled since it made the claim.
            if not self._gateway.replica.holds(term):
                return AttemptResult(LEASE_LOST)
            result = await attempt(request, self._call, self.feed, headers, body)
            if result.outcome.answer:
                otel.note_response(span, result.outcome.answer.body)
            else:
                span.error = "MaybeSent" if result.outcome.ending is Ending.LOST else "NotSent"
            return result
        finally:
            self.feed.cancel = None
            for timer in self._timers:
                timer.cancel()
            span.end()

    def _after(self, seconds: float, action: Callable[[], object]) -> None:
        """Runs the action after that long, unless the attempt has ended by then."""
        self._timers.append(asyncio.get_running_loop().call_later(seconds, action))

    def _time_out(self) -> None:
        """The write is unknown from now on, and its answer is listened for a while longer."""
        self._record_lost(f"no answer came within {format_duration(self._timeout)}")
        self._after(LATE_ANSWERS_FOR / 1000, self._task.cancel)

    def _give_up(self) -> None:
        self._record_lost("the user cancelled it")
        self._task.cancel()

    def _record_lost(self, why: str) -> None:
        self._gateway.spawn(self._record_outcome(AttemptResult(Outcome(Ending.LOST, why))))

    async def _with_own_arguments(self) -> Request:
        """The request with the operation's own arguments and its forwarded key, which a retry's may differ from."""
        request, arguments, headers = self._request, self._call.intent.arguments, {}
        key = self._call.rule.forward_key if self._operation.forwarded else None
        if key and key.arg:
            arguments = with_forwarded_key(arguments, key.arg, self._operation.forwarded_key)
        if arguments is not (given := request.message.params.get("arguments")) and (arguments or given):
            request = request.with_params({"arguments": arguments})
            if request.message.modern:
                session = request.upstream_session
                headers = await self._gateway.param_headers.headers(session, self._call.intent.tool, arguments)
        if key and key.header:
            headers[key.header] = self._operation.forwarded_key
        return replace(request, upstream_headers=request.upstream_headers | headers) if headers else request

    async def _record_outcome(self, result: AttemptResult) -> None:
        gateway, sent, ending = self._gateway, self._operation, result.outcome.ending
        if answer := result.outcome.answer:
            await operations.store_segments(gateway.ledger.write, sent.id, answer.raw)
        saving = record(gateway, self._request, self._call.intent, self._call.rule, sent, result.outcome)
        too_slow = asyncio.get_running_loop().call_later(_SAVE_SECONDS, self.feed.finish, RecordedResult(sent, None))
        try:
            operation = saved = await saving
        except asyncio.CancelledError:
            # The gateway is stopping with the ledger down. An operator will need this to resolve the operation.
            logs.warning("outcome_not_saved", operation=sent.id, ending=ending.name.lower())
            raise
        finally:
            too_slow.cancel()
        if ending is Ending.SUCCEEDED and saved.state is State.ERRORED and saved.attempt == sent.attempt:
            # `error_when` may have made it one.
            result = replace(result, outcome=replace(result.outcome, ending=Ending.ERRORED))
        if operation.due_at and operation.state in PROBED:
            session = self._request.upstream_session
            probe_actions.remember_session(gateway, operation, self._call.rule, session)
            # Ahead of the answer, so that the caller's next write cannot hide what this one did.
            operation = await probe_actions.verify_briefly(gateway, operation, session)
        if self._call.rule.learn and operation.state in PROBED and not operation.was_turned_away:
            await learn_actions.watch(gateway, operation, self._request.upstream_session)
        overruled = saved.state is State.NOT_APPLIED and operation.owner is None
        if operation.state is State.UNKNOWN:
            logs.warning("outcome_unknown", operation=operation.id, tool=operation.tool, cause=operation.detail)
        elif overruled and ending in (Ending.SUCCEEDED, Ending.ERRORED):
            advice = "The server answered after it was settled as not_applied. A retry may have doubled it."
            logs.warning("late_answer", operation=operation.id, tool=operation.tool, advice=advice)
        self.feed.finish(RecordedResult(operation, result))

    async def _follow(self, handle: JsonObject) -> Outcome:
        """A task's handle is not an outcome. Polls the task to its end, whether or not a caller does."""
        loop = asyncio.get_running_loop()
        task = state = messages.task_in(handle) or {}
        began = answered = loop.time()
        while loop.time() - answered < self._timeout / 1000 and loop.time() - began < _TASKS_FOLLOWED_FOR / 1000:
            await asyncio.sleep(
                0 if state.get("status") in messages.ENDED_TASK_STATUSES else messages.poll_interval(state)
            )
            try:
                async with asyncio.timeout(self._timeout / 1000):
                    state = (await self._ask(messages.TASKS_GET, task)).body.get("result") or {}
                    if not state:
                        return Outcome(Ending.LOST, "the server no longer knows its task")
                    if state.get("status") in messages.ENDED_TASK_STATUSES:
                        return await self._task_outcome(task, state)
                answered = loop.time()
            except (UpstreamFailure, TimeoutError):
                state = task | {"status": "working"}
        return Outcome(Ending.LOST, "its task could not be followed to its end")

    async def _task_outcome(self, task: JsonObject, state: JsonObject) -> Outcome:
        if state["status"] == "cancelled":
            return Outcome(Ending.LOST, "its task was cancelled before it ended")
        if not self._request.message.modern:
            fetched = await self._ask(messages.TASKS_RESULT, task)
            if fetched.body.get("error") is None:
                return judge_final(fetched)
            if state["status"] == "completed":
                return Outcome(Ending.LOST, "its task completed, and the result could not be fetched")
            return Outcome(Ending.ERRORED, answer=fetched, tools_own=False)
        answer = messages.answer_in_task(state)
        if answer is None:
            return Outcome(Ending.LOST, "its task ended with no result")
        return judge_final(Received(jsonvalue.encode(answer), answer))

    async def _ask(self, method: str, task: JsonObject) -> Received:
        return await self._request.upstream_session.ask(method, {"taskId": task["taskId"]})
