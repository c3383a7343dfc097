"""Keeps the requestState and the tasks of what is not a write to the principal that was given them."""

from msgspec.structs import replace

from gateway.core.identity import task_digest
from gateway.ledger import task_owners
from gateway.pipeline.exchange import Exchange
from gateway.protocol import answers, jsonvalue, tasks
from gateway.protocol.jsonvalue import Json, JsonObject, as_object
from gateway.protocol.messages import lookalike

_STATE = "requestState"


async def inbound(exchange: Exchange) -> None:
    """Gives the message back the upstream's own requestState. Raises Rejected or LedgerUnavailable."""
    message = exchange.message
    watched = as_object(message.params.get("notifications"))
    if problem := lookalike(message.params, (_STATE, "taskId", "notifications")) or lookalike(watched, ("taskIds",)):
        raise message.invalid(problem)
    wanted = [message.params["taskId"]] if "taskId" in message.params else watched.get("taskIds")
    if isinstance(wanted, list) and len(await _owned(exchange, wanted)) < len(wanted):
        raise message.invalid("there is no such task")
    if (sealed := message.params.get(_STATE)) is None:
        return
    state = exchange.seal.open(_STATE, sealed) if isinstance(sealed, str) else None
    if state is None:
        raise message.invalid("this requestState was not given to this caller")
    params = message.params | {_STATE: state}
    body = message.body | {"params": params}
    exchange.message = replace(message, raw=jsonvalue.encode(body), body=body, params=params)


async def outbound(exchange: Exchange, response: JsonObject) -> JsonObject:
    """The same object if there is nothing to change. Raises LedgerUnavailable."""
    result, principal = as_object(response.get("result")), exchange.principal
    if answers.asks_for_input(response) and isinstance(result.get(_STATE), str):
        return response | {"result": result | {_STATE: exchange.seal.close(_STATE, result[_STATE])}}
    if isinstance(listed := result.get("tasks"), list) and exchange.message.method in ("tasks/list", None):
        own = await _owned(exchange, [as_object(task).get("taskId") for task in listed])
        return response | {
            "result": result | {"tasks": [task for task in listed if as_object(task).get("taskId") in own]}
        }
    # An answer about a task is no proof that the task is the asker's.
    if not str(exchange.message.method).startswith("tasks/") and (task := tasks.handle_in(response)):
        digest = task_digest(exchange.upstream.name, task["taskId"])
        await exchange.gateway.ledger.write(lambda tx: task_owners.add(tx, principal, digest), [digest])
    return response


async def _owned(exchange: Exchange, task_ids: list[Json]) -> list[str]:
    digests = [(name, task_digest(exchange.upstream.name, name)) for name in task_ids if isinstance(name, str)]
    return await exchange.gateway.ledger.read(
        lambda tx: [name for name, digest in digests if task_owners.owns(tx, exchange.principal, digest)]
    )
