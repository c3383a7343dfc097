"""For one step: where a retry may start, what is fixed, and how to go back."""

from gateway.config.rules import Effect
from gateway.core.operation import State
from gateway.ledger.payloads import Payload
from gateway.protocol.jsonvalue import JsonObject
from gateway.runs.account import Member
from gateway.runs.steps import Line, Status
from gateway.times import format_time

_RESENT = {
    Status.PLANNED: "the call",
    Status.NOT_EXECUTED: "the call",
    Status.EXECUTED: "the same call, which gets the stored answer and is not sent",
}


def checkpoint(line: Line, owners: dict[str, str], *, handed_on: bool) -> JsonObject:
    status, member = line.status, line.decisive
    operation = member.operation if member else None
    restart = {Status.PLANNED: "before", Status.NOT_EXECUTED: "before", Status.EXECUTED: "after_update"}.get(status)
    if operation and operation.state is State.DENIED:
        restart = None
    resend = _RESENT[status] if restart else None
    if operation and status is Status.EXECUTED and not operation.never_twice and operation.window is None:
        resend = "the same call, which is harmless" if operation.effect is Effect.IDEMPOTENT else None
    fixed = operation and status in (Status.EXECUTED, Status.PENDING_CANCEL)
    return {
        "retry_from": "after_handoff" if restart == "after_update" and handed_on else restart,
        "fixed": f"{operation.tool}, sent at {format_time(operation.first_sent_at)}" if operation and fixed else None,
        "may_resend": resend,
        "duplicate_key": _key_of(member) if member else f"step {line.id}",
        "undo": _undo_of(member) if member and fixed else None,
        "must_check": (owners.get("system") or "an operator") if status is Status.UNKNOWN else None,
    }


def _key_of(member: Member) -> str | None:
    operation = member.operation
    if operation.key is not None or operation.step is not None:
        return f"key {operation.key}" if operation.key is not None else f"step {operation.step}"
    if until := operation.protected_until:
        return f"its arguments, until {format_time(until)}"
    return "the policy's key" if operation.effect is Effect.ONCE else None


def _undo_of(member: Member) -> str:
    remedy = member.payload(Payload.REMEDY)
    return f"{remedy['tool'] or remedy['task']} ({remedy['kind']})" if remedy else "by hand"
