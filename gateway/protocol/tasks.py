"""Task handles and task states, in the 2025 revisions and in the modern ones."""

from mcp_types import CLIENT_CAPABILITIES_META_KEY

from gateway.protocol import answers
from gateway.protocol.jsonvalue import JsonObject, as_object
from gateway.protocol.messages import Message

GET = "tasks/get"
RESULT = "tasks/result"
ENDED = ("completed", "failed", "cancelled")

_TASKS_EXTENSION = "io.modelcontextprotocol/tasks"


def handle_in(response: JsonObject) -> JsonObject | None:
    """The task, if this answer to a tools/call is a handle and not an outcome."""
    result = as_object(response.get("result"))
    if result.get("resultType") == "task":
        task = result
    elif "content" not in result or not result["content"]:
        task = as_object(result.get("task"))
    else:
        return None
    return task if isinstance(task.get("taskId"), str) else None


def takes_handle(message: Message, handle: JsonObject) -> bool:
    """Whether the sender of this call understands that stored handle as an answer."""
    if as_object(handle.get("result")).get("resultType") != "task":
        return not message.modern and message.params.get("task") is not None
    return _TASKS_EXTENSION in as_object(as_object(message.meta.get(CLIENT_CAPABILITIES_META_KEY)).get("extensions"))


def answer_in(state: JsonObject) -> JsonObject | None:
    """The tool's answer inside a modern task's state, once there is one."""
    if state.get("status") == "completed" and isinstance(state.get("result"), dict):
        return {"result": state["result"]}
    if state.get("status") == "failed" and isinstance(state.get("error"), dict):
        return {"error": state["error"]}
    return None


def state_of(task: JsonObject, answer: JsonObject | None, *, modern: bool) -> JsonObject:
    """The result of tasks/get for a task that is still working, or that ended with `answer`."""
    state = {key: value for key, value in task.items() if key not in ("statusMessage", "_meta")}
    if modern:
        state["resultType"] = "complete"
    if answer is None:
        return state | {"status": "working"}
    if not modern:
        return state | {"status": "failed" if answers.failed(answer) else "completed"}
    if answer.get("error") is not None:
        return state | {"status": "failed", "error": answer["error"]}
    return state | {"status": "completed", "result": answer["result"]}


def poll_interval(task: JsonObject) -> float:
    """Seconds between polls of a task: what the server asks for, kept between 0.05 and 30."""
    wanted = task.get("pollIntervalMs", task.get("pollInterval"))
    return min(max(wanted if isinstance(wanted, int) else 1000, 50), 30_000) / 1000
