"""A caller's requests about a task. A write's task gives its outcome through the ledger, like any write."""

import asyncio
from functools import partial

from gateway.config.conditions import CannotEvaluate
from gateway.config.rules import Effect
from gateway.core.decide import without_result
from gateway.core.identity import Intent, as_named, matching_case, task_digest
from gateway.core.operation import State
from gateway.core.outcome import judge_final
from gateway.core.refusals import Cause, Refusal
from gateway.db.database import LedgerUnavailable
from gateway.db.ledger import TIMEOUT_SECONDS
from gateway.ledger import outcomes, queries
from gateway.ledger.queries import StoredOperation
from gateway.pipeline import answers, explaining, joining, notes, send
from gateway.pipeline.answers import Answer
from gateway.pipeline.gateway import Gateway
from gateway.pipeline.relay import relay
from gateway.pipeline.request import Client, Request
from gateway.protocol import jsonvalue, messages
from gateway.protocol.jsonvalue import JsonObject
from gateway.protocol.messages import Received


async def about_task(gateway: Gateway, request: Request, client: Client) -> Answer | None:
    """Answers a tasks/* request from the ledger, or relays it. Raises LedgerUnavailable."""
    message = request.message
    if not isinstance(message.params["taskId"], str):
        raise message.invalid("taskId must be a string")
    task = task_digest(request.upstream.name, message.params["taskId"])
    stored = await gateway.ledger.read(lambda tx: queries.by_task(tx, task, request.session))
    if stored and stored.operation.principal != request.principal:
        stored = None
    if stored is None or stored.handle is None or message.method not in (messages.TASKS_GET, messages.TASKS_RESULT):
        return await relay(gateway, request, client)
    operation = stored.operation
    if stored.result is None and (message.modern or operation.session == request.session):
        return await relay(gateway, request, client, partial(_record_if_ended, gateway, request, client, stored))
    # A legacy server shows a task only to the session that began it, and a retry comes in a new one.
    if operation.state is State.SENT and message.method == messages.TASKS_RESULT:
        try:
            async with client.waiting(None):
                stored = await joining.wait_until_ended(gateway, request, client, operation)
        except TimeoutError:
            return Answer(refusal=Refusal(Cause.IN_PROGRESS, operation))
    if stored.result is None and stored.operation.state is not State.SENT:
        return Answer(refusal=without_result(stored.operation))
    return Answer(_from_ledger(gateway, request, client, stored))


def _from_ledger(gateway: Gateway, request: Request, client: Client, stored: StoredOperation) -> JsonObject:
    message, operation, answer = request.message, stored.operation, stored.result
    task = messages.task_in(stored.handle or {}) or {}
    if answer and (message.modern or message.method == messages.TASKS_RESULT):
        answer = answers.executed(answer, answers.receipt("executed", operation, stored.run, operation.protected_until))
        answer = notes.with_contradiction(answer, operation)
        # A legacy call that repeats a task gets its handle, which has no room for the note.
        if message.method == messages.TASKS_RESULT and operation.heard and operation.effect is Effect.ONCE:
            named = operation.key is not None or operation.step is not None
            answer = notes.added(answer, explaining.not_done_again(operation), text_only=named)
        if not client.gone:
            gateway.ledger.write_later(lambda tx: outcomes.heard(tx, operation), [operation.content], retry=True)
    if answer and message.method == messages.TASKS_RESULT:
        return {"jsonrpc": "2.0"} | answer | {"id": message.id}
    return messages.result_response(message.id, messages.task_state(task, answer, modern=message.modern))


async def _record_if_ended(
    gateway: Gateway, request: Request, client: Client, stored: StoredOperation, received: Received
) -> JsonObject | None:
    """The caller may see the end before the owner does, or when the owner has died. It is saved before it is heard."""
    message, operation, result = request.message, stored.operation, received.body.get("result")
    if not isinstance(result, dict):
        return None
    answer = {"result": result} if message.method == messages.TASKS_RESULT else messages.answer_in_task(result)
    if answer is None:
        return None
    arguments = await gateway.ledger.read(lambda tx: queries.arguments_of(tx, operation)) or {}
    run = as_named(stored.run)
    intent = Intent(
        operation.principal, operation.upstream, operation.tool, arguments, run, headers=request.identifying_headers
    )
    rule = request.upstream.config.policy.rule_for(intent.tool)
    try:
        rule = matching_case(rule, arguments, intent.principal, run)
    except CannotEvaluate:
        rule = request.upstream.config.policy.default
    saved = send.record(
        gateway, request, intent, rule, operation, judge_final(Received(jsonvalue.encode(answer), answer))
    )
    if not (await asyncio.wait([saved], timeout=TIMEOUT_SECONDS))[0]:
        raise LedgerUnavailable("it did not take the task's outcome")
    return _from_ledger(gateway, request, client, StoredOperation(saved.result(), stored.run, answer, stored.handle))
