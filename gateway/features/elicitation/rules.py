"""Which answers a person could change, how the question is worded, and which replies count."""

import json
from datetime import datetime

import msgspec

from gateway.config.config import Config, Principal, is_loopback
from gateway.config.rules import OnRepeat
from gateway.core.decide import Action, Decision
from gateway.core.identity import Call
from gateway.core.operation import Operation, State, Verification
from gateway.core.refusals import Cause, Refusal
from gateway.features.elicitation.settings import Matter
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import Json, JsonObject, as_object
from gateway.text import escaped, shortened
from gateway.times import SECOND

LONGEST_SHOWN = 4000
_TIME_TO_READ = 2 * SECOND
APPLIED, NOT_APPLIED = "applied", "not_applied"

_FIELDS: dict[Matter, tuple[str, JsonObject]] = {
    Matter.REPEATS: ("again", {"type": "boolean", "title": "Do it again", "default": False}),
    Matter.APPROVALS: ("approve", {"type": "boolean", "title": "Approve this call", "default": False}),
    Matter.UNKNOWNS: (
        "outcome",
        {
            "type": "string",
            "title": "What became of it",
            "enum": [APPLIED, NOT_APPLIED],
            "enumNames": ["It happened", "It did not happen, and may be sent again"],
        },
    ),
}
_ABOUT = {
    Cause.REPEAT_UNCONFIRMED: Matter.REPEATS,
    Cause.REPLY_LOST: Matter.UNKNOWNS,
    Cause.HELD_BACK: Matter.UNKNOWNS,
    Cause.APPROVAL_REQUIRED: Matter.APPROVALS,
}


class Question(msgspec.Struct, frozen=True, array_like=True):
    matter: Matter
    operation: str
    seen: str
    """The operation's revision or the evidence's digest, as the person was shown it."""
    asked_at: int

    def is_same_as(self, other: "Question") -> bool:
        return (self.matter, self.operation, self.seen) == (other.matter, other.operation, other.seen)


def matters_for(config: Config, agent: Principal, *, personal: bool) -> tuple[Matter, ...]:
    """What this caller's user may decide. The gateway cannot tell a person's reply from the client program's own.

    So with no word from the policy, approvals are asked only of a user who could as well read the operator's token.
    """
    if (given := config.elicit if agent.elicit is None else agent.elicit) is not None:
        return given
    if config.has_agents or not is_loopback(config.listen.host):
        return ()
    return tuple(Matter) if personal else (Matter.REPEATS, Matter.UNKNOWNS)


def takes_forms(capabilities: JsonObject) -> bool:
    """An empty declaration is the older way to say so."""
    declared = capabilities.get("elicitation")
    return isinstance(declared, dict) and (not declared or "form" in declared)


def matter_of(call: Call, decision: Decision, refusal: Refusal | None) -> tuple[Matter, Operation] | None:
    """What stands in the call's way, if it is something that a person can decide."""
    if decision.operation and decision.operation.id == call.intent.repeats and call.intent.confirmed_by:
        return None
    if refusal:
        matter = _ABOUT.get(refusal.cause)
        return (matter, refusal.operation) if matter and refusal.operation else None
    earlier = decision.operation
    if earlier is None or decision.action is not Action.REPLAY or decision.by_call_id or not earlier.heard:
        return None
    # A key of any kind says that the two calls are one action.
    if not call.inferred or call.business or call.rule.on_repeat is OnRepeat.REPLAY:
        return None
    if earlier.state not in (State.SUCCEEDED, State.ERRORED) or earlier.checked is Verification.CONTRADICTED:
        return None
    return Matter.UNKNOWNS if earlier.state is State.ERRORED else Matter.REPEATS, earlier


def form(matter: Matter, message: str) -> JsonObject:
    """An elicitation request. Its field is required, so a client that accepts every form unread decides nothing."""
    name, field = _FIELDS[matter]
    schema = {"type": "object", "properties": {name: field}, "required": [name]}
    return {"method": "elicitation/create", "params": {"mode": "form", "message": message, "requestedSchema": schema}}


def choice_in(matter: Matter, reply: Json) -> bool | None:
    """True to go ahead with the write, False if it has happened already. None for anything but an explicit answer."""
    reply = as_object(reply)
    value = as_object(reply.get("content")).get(_FIELDS[matter][0]) if reply.get("action") == "accept" else None
    if matter is Matter.UNKNOWNS:
        return value == NOT_APPLIED if value in (APPLIED, NOT_APPLIED) else None
    return True if value is True else None


def is_a_no(reply: Json, after: int) -> bool:
    """Whether a person has said no. A headless client cancels, or declines sooner than anyone could read."""
    reply = as_object(reply)
    if reply.get("action") == "accept":
        return any(value is False for value in as_object(reply.get("content")).values())
    return reply.get("action") == "decline" and after >= _TIME_TO_READ


def about_repeat(earlier: Operation, arguments: Json, answer: str) -> str:
    verb = "was done" if earlier.state is State.SUCCEEDED else "was tried, and answered with an error,"
    opening = f"This {verb} at {_local_time(earlier.sent_at)}. Do it again?"
    return _message(opening, earlier, {"Arguments": arguments, "The answer then": answer or None})


def about_doubt(earlier: Operation, arguments: Json, error: str, evidence: JsonObject) -> str:
    why = "the server answered with an error" if earlier.state is State.ERRORED else earlier.detail or "no answer came"
    opening = f"This was sent at {_local_time(earlier.sent_at)}, but {escaped(why)}. It may not have happened."
    advice = "This is what the server shows." if any(evidence.values()) else "Look at the server before you answer."
    return _message(f"{opening} {advice}", earlier, {"Arguments": arguments, "The error": error or None} | evidence)


def about_approval(held: Operation, evidence: JsonObject) -> str | None:
    """None if the evidence is too long to show whole. Nobody should approve what they cannot see."""
    facts = {
        "Arguments": evidence.get("arguments"),
        "The state now": evidence.get("state"),
        "The planned change": evidence.get("planned_change"),
        "The run's goal": evidence.get("goal"),
        "The agent's reason": evidence.get("reason"),
    }
    if any(len(_shown(value)) > LONGEST_SHOWN for value in facts.values()):
        return None
    opening = f"This needs approval, because {as_object(evidence.get('rule')).get('why')}. {evidence.get('undo')}"
    return _message(escaped(opening), held, facts)


def _message(opening: str, operation: Operation, facts: JsonObject) -> str:
    """What an agent or a server wrote is shown as JSON on one line, so it cannot pass for the gateway's words."""
    lines = [f"{label}: {_shown(value)}" for label, value in facts.items() if value is not None]
    call = f"Tool: {escaped(json.dumps(operation.tool, ensure_ascii=False))} on {operation.upstream} ({operation.id})"
    return "\n".join([f"Onceward: {opening}", "", call, *lines])


def _shown(value: Json) -> str:
    text = escaped(jsonvalue.start_of(value, 4 * LONGEST_SHOWN + 4).decode(errors="ignore"))
    return shortened(text, LONGEST_SHOWN)


def _local_time(moment: int) -> str:
    return datetime.fromtimestamp(moment / 1000).astimezone().strftime("%H:%M %Z on %Y-%m-%d")
