"""A write from its claim to its recorded outcome. It belongs to the operation, and outlives any caller."""

import asyncio

from gateway.config.conditions import CannotEvaluate
from gateway.config.rules import Rule
from gateway.core.call import Call, with_forwarded_key
from gateway.core.identity import Intent
from gateway.core.operation import PROBED, Operation, State
from gateway.core.outcome import Ending, Outcome, judge_final, releaser, with_no_effect
from gateway.db.sql import Transaction
from gateway.features.probes import actions as probe_actions
from gateway.features.undo import store as undo_store
from gateway.ledger import details, finish, operations, payloads, runs
from gateway.pipeline.attempt import attempt
from gateway.pipeline.exchange import Exchange
from gateway.pipeline.feed import AttemptResult, Feed, RecordedResult
from gateway.protocol import jsonvalue, tasks
from gateway.protocol.answers import Received
from gateway.protocol.jsonvalue import JsonObject
from gateway.telemetry import logs, tracing
from gateway.times import DAY, MINUTE, format_duration
from gateway.upstreams.failures import UpstreamFailure

LATE_ANSWERS_FOR = 5 * MINUTE
"""How long past its timeout a write is still listened for."""
_TASKS_FOLLOWED_FOR = DAY
_SAVE_SECONDS = 5
_CANCEL_SECONDS = 1
LEASE_LOST = Outcome(Ending.NO_EFFECT, "the gateway lost its lease on the ledger before it could send")


def launch(exchange: Exchange, call: Call, operation: Operation, term: int) -> Feed:
    feed = exchange.gateway.flights[operation.id] = _Flight(exchange, call, operation, term).feed
    return feed


def record(
    exchange: Exchange, intent: Intent, rule: Rule, sent: Operation, outcome: Outcome
) -> asyncio.Future[Operation]:
    """Applies the policy to an outcome, and saves it, for however long that takes."""

    def complain(error: CannotEvaluate) -> None:
        logs.warning("condition_failed", operation=sent.id, tool=intent.tool, cause=str(error))

    judged = with_no_effect(intent, rule, sent, outcome, complain)
    undoing = releaser(intent, sent, judged, exchange.upstream.config.policy, complain)
    locks = [sent.content, runs.lock_name(intent.principal, intent.run)]
    config = exchange.gateway.config

    def save(tx: Transaction) -> Operation:
        ended = finish.finish(tx, sent, judged, undoing)
        undoable = rule.undo and ended.state is State.SUCCEEDED and operations.get(tx, ended.id)
        if undoable and (remedy := details.details_of(tx, ended.id).remedy_in(config)):
            undo_store.keep_remedy(tx, ended, remedy)
        return ended

    return exchange.gateway.ledger.write_with_retry(save, locks)


class _Flight:
    def __init__(self, exchange: Exchange, call: Call, operation: Operation, term: int) -> None:
        self.feed = Feed(operation)
        self._exchange = exchange
        self._call = call
        self._operation = operation
        self._timeout = exchange.upstream.config.timeout
        self._alarms = exchange.gateway.alarms
        self._task = exchange.gateway.spawn(self._run(term))

    async def _run(self, term: int) -> None:
        gateway = self._exchange.gateway
        share = ("writes", self._exchange.principal, self._exchange.upstream.name)
        gateway.limiter.hold(share)
        try:
            arrival = await self._send(term)
            await self._land(arrival)
            if arrival.outcome.ending is Ending.BECAME_TASK and arrival.outcome.answer:
                await self._land(AttemptResult(await self._follow(arrival.outcome.answer.body), 200))
        except Exception as error:
            logs.fault("write_failed", error, operation=self._operation.id)
            await self._land(AttemptResult(Outcome(Ending.LOST, "the gateway failed while it handled the answer")))
        finally:
            gateway.limiter.release(share)
            if gateway.flights.get(self._operation.id) is self.feed:
                del gateway.flights[self._operation.id]

    async def _send(self, term: int) -> AttemptResult:
        exchange = self._exchange
        await self._dress()
        span, headers, body = exchange.outbound()
        self._alarms.set(self._timeout / 1000, self._time_out)
        exchange.gateway.sending[self._operation.id] = self._cancel
        try:
            # A replica that was paused past its lease may have been overruled since it made the claim.
            if not exchange.gateway.replica.holds(term):
                return AttemptResult(LEASE_LOST)
            arrival = await attempt(exchange, self._call, self.feed, headers, body)
            if arrival.outcome.answer:
                tracing.note_response(span, arrival.outcome.answer.body)
            else:
                span.error = "MaybeSent" if arrival.outcome.ending is Ending.LOST else "NotSent"
            return arrival
        finally:
            exchange.gateway.sending.pop(self._operation.id, None)
            self._alarms.clear(self._time_out)
            self._alarms.clear(self._give_up)
            self._alarms.clear(self._task.cancel)
            span.end()

    def _time_out(self) -> None:
        """It is unknown from now on, and its answer is listened for a while longer."""
        overdue = Outcome(Ending.LOST, f"no answer came within {format_duration(self._timeout)}")
        self._exchange.gateway.spawn(self._land(AttemptResult(overdue)))
        self._alarms.set(LATE_ANSWERS_FOR / 1000, self._task.cancel)

    def _cancel(self) -> None:
        """Some servers answer a cancelled call, and others never do."""
        self._alarms.set(_CANCEL_SECONDS, self._give_up)

    def _give_up(self) -> None:
        self._exchange.gateway.spawn(self._land(AttemptResult(Outcome(Ending.LOST, "the user cancelled it"))))
        self._task.cancel()

    async def _dress(self) -> None:
        """Gives the request the operation's own arguments, and its key."""
        exchange, arguments = self._exchange, self._call.intent.arguments
        key = self._call.rule.forward_key if self._operation.forwarded else None
        if key and key.arg:
            arguments = with_forwarded_key(arguments, key.arg, self._operation.id)
        if arguments is not (given := exchange.message.params.get("arguments")) and (arguments or given):
            await exchange.put_arguments(arguments)
        if key and key.header:
            exchange.upstream_headers[key.header] = self._operation.id

    async def _land(self, arrival: AttemptResult) -> None:
        if answer := arrival.outcome.answer:
            await payloads.store_ahead(self._exchange.gateway.ledger.write, self._operation.id, answer.raw)
        saved = record(self._exchange, self._call.intent, self._call.rule, self._operation, arrival.outcome)
        unsaved = self._alarms.set(_SAVE_SECONDS, lambda: self.feed.land(RecordedResult(self._operation, None)))
        try:
            operation = await saved
        except asyncio.CancelledError:
            # The gateway is stopping with the ledger down. An operator will need this to resolve the operation.
            logs.warning("outcome_not_saved", operation=self._operation.id, ending=arrival.outcome.ending.name.lower())
            raise
        finally:
            self._alarms.clear(unsaved)
        if operation.due_at and operation.state in PROBED:
            probe_actions.remember_session(self._exchange.gateway, operation, self._exchange.line)
            # Ahead of the answer, so that the caller's next write cannot hide what this one did.
            operation = await probe_actions.verify_briefly(self._exchange.gateway, operation, self._exchange.line)
        if operation.state is State.UNKNOWN:
            logs.warning("outcome_unknown", operation=operation.id, tool=operation.tool, cause=operation.detail)
        elif saved.result().state is State.NOT_APPLIED and arrival.outcome.ending in (Ending.SUCCEEDED, Ending.ERRORED):
            self._warn_if_overruled(operation)
        self.feed.land(RecordedResult(operation, arrival))

    def _warn_if_overruled(self, operation: Operation) -> None:
        if operation.owner is None:
            advice = "The server answered after it was settled as not_applied. A retry may have doubled it."
            logs.warning("late_answer", operation=operation.id, tool=operation.tool, advice=advice)

    async def _follow(self, handle: JsonObject) -> Outcome:
        """A task's handle is not an outcome. Polls the task to its end, whether or not a caller does."""
        loop = asyncio.get_running_loop()
        task = state = tasks.handle_in(handle) or {}
        began = answered = loop.time()
        while loop.time() - answered < self._timeout / 1000 and loop.time() - began < _TASKS_FOLLOWED_FOR / 1000:
            await asyncio.sleep(0 if state.get("status") in tasks.ENDED else tasks.poll_interval(state))
            try:
                async with asyncio.timeout(self._timeout / 1000):
                    state = (await self._ask(tasks.GET, task)).body.get("result") or {}
                    if not state:
                        return Outcome(Ending.LOST, "the server no longer knows its task")
                    if state.get("status") in tasks.ENDED:
                        return await self._task_outcome(task, state)
                answered = loop.time()
            except (UpstreamFailure, TimeoutError):
                state = task | {"status": "working"}
        return Outcome(Ending.LOST, "its task could not be followed to its end")

    async def _task_outcome(self, task: JsonObject, state: JsonObject) -> Outcome:
        if state["status"] == "cancelled":
            return Outcome(Ending.LOST, "its task was cancelled before it ended")
        if not self._exchange.message.modern:
            fetched = await self._ask(tasks.RESULT, task)
            if fetched.body.get("error") is None:
                return judge_final(fetched)
            if state["status"] == "completed":
                return Outcome(Ending.LOST, "its task completed, and the result could not be fetched")
            return Outcome(Ending.ERRORED, answer=fetched, tools_own=False)
        answer = tasks.answer_in(state)
        if answer is None:
            return Outcome(Ending.LOST, "its task ended with no result")
        return judge_final(Received(jsonvalue.encode(answer), answer))

    async def _ask(self, method: str, task: JsonObject) -> Received:
        return await self._exchange.line.ask(method, {"taskId": task["taskId"]})
