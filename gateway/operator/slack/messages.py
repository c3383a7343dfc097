"""What a Slack message says of an approval or an unknown write. Evidence leaves the message once it is decided."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec

from gateway.background.webhook_formats import HEADLINES, slack_heading, slack_literal
from gateway.config.config import Config, Principal, Role, Topic
from gateway.core.operation import Operation, State
from gateway.db.sql import Transaction
from gateway.features.approvals import store as approval_store
from gateway.features.approvals.store import ApprovalRequest, ApprovalStatus
from gateway.features.erasure import record_store
from gateway.ledger import operations, runs, timelines
from gateway.links import Links
from gateway.operator import actions, resolutions
from gateway.operator.api import views
from gateway.operator.evidence import masked_evidence, present_status
from gateway.operator.slack.store import UNKNOWN
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import Json, JsonObject
from gateway.text import inert
from gateway.times import format_time

NOTE = "note"
LONGEST_NOTE = 1000
# Slack refuses a message at about 13,000 characters of blocks, with their JSON.
_ROOM = 8000
_EXCERPT = 700
_LONGEST_FACT = 300
_READER = Principal("slack", Role.APPROVER)
_LAST_EVENTS = 20
_APPROVAL_HEADLINES = {
    ApprovalStatus.WAITING: HEADLINES[Topic.APPROVAL_WAITING],
    ApprovalStatus.APPROVED: "Approved, and not sent yet",
    ApprovalStatus.USED: "Approved",
    ApprovalStatus.DENIED: "Denied",
    ApprovalStatus.VOID: "This request is void",
    ApprovalStatus.EXPIRED: "This request expired",
}
_OUTCOME_HEADLINES = {
    State.SENT: "The write is being sent again",
    State.SUCCEEDED: "Settled: it happened",
    State.NOT_APPLIED: "Settled: it did not happen",
}
_RESOLUTIONS = {actions.RESOLVE_APPLIED: "It happened", actions.RESOLVE_NOT_APPLIED: "It did not happen"}
_SEND_AGAIN = (
    "The agent's next retry will be sent. If the write did happen, or the server is still working on it, "
    "it then happens twice."
)


@dataclass(frozen=True, slots=True)
class Standing:
    """Where the matter of one message stands. It is cheap to read, as it holds no evidence."""

    operation: Operation
    approval: ApprovalRequest | None
    status: ApprovalStatus | None
    last_erasure: int = 0
    """Any erasure may have taken its subject out of the evidence for someone else's call."""

    @property
    def round(self) -> int:
        return self.approval.round if self.approval else UNKNOWN

    @property
    def needs_a_person(self) -> bool:
        return self.status is ApprovalStatus.WAITING if self.approval else self.operation.in_doubt

    @property
    def is_final(self) -> bool:
        under_way = self.status is ApprovalStatus.APPROVED if self.approval else self.operation.state is State.SENT
        return not (self.needs_a_person or under_way)

    @property
    def version(self) -> str:
        """Changes whenever the message must."""
        operation = self.operation
        stage = self.status or resolutions.revision_of(operation)
        return f"{stage}/{operation.pruned}/{operation.erased}/{self.is_final}/{self.last_erasure}"


def standings(tx: Transaction, operation_id: str) -> dict[int, Standing]:
    """By round. Empty for an operation that is not in the ledger."""
    if (operation := operations.get(tx, operation_id)) is None:
        return {}
    rounds = approval_store.rounds(tx, operation)
    erasure = record_store.newest_id(tx) if rounds else 0
    asked = (Standing(operation, it, present_status(it, tx.now), erasure) for it in rounds)
    return {standing.round: standing for standing in (*asked, Standing(operation, None, None))}


def content_of(tx: Transaction, config: Config, links: Links, standing: Standing) -> JsonObject:
    """The arguments of chat.postMessage or chat.update."""
    operation = standing.operation
    facts = {"Tool": operation.tool, "Server": operation.upstream, "Agent": operation.principal}
    facts |= {"Run": runs.get(tx, operation.run).name}
    if standing.approval and standing.status:
        headline, url = _APPROVAL_HEADLINES[standing.status], links.approval(operation.id)
        blocks = _approval(tx, config, operation, standing.approval, facts, waiting=standing.needs_a_person)
    elif standing.needs_a_person:
        headline, url = HEADLINES[Topic.UNKNOWN], links.operation(operation.id)
        blocks = _unknown(tx, config, operation, facts)
    else:
        headline = _OUTCOME_HEADLINES.get(operation.state, f"The write is now {operation.state}")
        url, blocks = links.operation(operation.id), [_listed(facts | _who_settled(tx, operation))]
    return {"text": headline, "blocks": [slack_heading(headline, url), *blocks]}


def _approval(
    tx: Transaction, config: Config, held: Operation, approval: ApprovalRequest, facts: dict[str, str], *, waiting: bool
) -> list[JsonObject]:
    if not waiting:
        return [_listed(facts | {"Decided by": approval.decided_by, "Note": approval.note})]
    evidence = masked_evidence(tx, config, held, approval)
    terms = {
        "Held because": evidence.get("rule", {}).get("why"),
        "Reversible" if evidence.get("reversible") else "Not reversible": evidence.get("undo"),
        "Approvers": ", ".join(approval.terms.by),
        "Expires": format_time(approval.expires_at),
    }
    parts = {
        "What will be sent": evidence["arguments"],
        "State when it was held": evidence["state"],
        "Planned change": evidence["planned_change"],
        "The run's goal": evidence["goal"],
        "The agent's reason, which nobody has checked": evidence["reason"],
    }
    shown, is_whole = _quoted(parts)
    value = f"{held.id} {approval.digest}"
    buttons = [_button("Deny", actions.DENY.name, value) | {"style": "danger"}]
    if is_whole and "rule" in evidence:
        buttons.insert(0, _button("Approve", actions.APPROVE.name, value) | {"style": "primary"})
    else:
        shown.append(slack_literal("This is not all of the evidence. To approve, read it in the console."))
    return [_listed(facts | terms), *shown, *_form(buttons)]


def _unknown(tx: Transaction, config: Config, operation: Operation, facts: dict[str, str]) -> list[JsonObject]:
    view = views.operation_in_full(tx, operation, config, _READER, _LAST_EVENTS)
    parts = {
        "What was sent": view["arguments"],
        "State before": view["before"],
        "State that a probe last saw": view["seen"],
        "The server's answer": view["error"] or view["result"],
    }
    value = f"{operation.id} {view['revision']}"
    confirm = {"title": _label("Let it be sent again?"), "text": _label(_SEND_AGAIN), "style": "danger"}
    confirm |= {"confirm": _label("It did not happen"), "deny": _label("Cancel")}
    now = resolutions.facts_of(tx, operation)
    buttons = [
        _button(label, action.name, value) | ({"confirm": confirm} if action.frees_a_write(now) else {})
        for action, label in _RESOLUTIONS.items()
        if action.is_possible(now)
    ]
    listed = _listed(facts | {"Sent": view["sent_at"], "Cause": view["detail"]})
    return [listed, *_quoted(parts)[0], *_form(buttons)]


def _who_settled(tx: Transaction, operation: Operation) -> dict[str, str | None]:
    events = timelines.of_operation(tx, operation.id, _LAST_EVENTS).events
    in_this_state = itertools.takewhile(lambda event: event.state == operation.state, reversed(events))
    last = next((event for event in in_this_state if event.kind == "resolved"), None)
    return {"Resolved by": last.actor, "Note": last.note} if last else {}


def _listed(facts: Mapping[str, str | None]) -> JsonObject:
    lines = (f"{name}: {_cut(inert(value), _LONGEST_FACT)}" for name, value in facts.items() if value)
    return slack_literal("\n".join(lines))


def _quoted(parts: JsonObject) -> tuple[list[JsonObject], bool]:
    """A block for each part that there is, and whether they are whole."""
    texts = {title: inert(_spelled(value), kept="\n") for title, value in parts.items() if value not in (None, "")}
    is_whole = sum(len(msgspec.json.encode(text)) for text in texts.values()) <= _ROOM
    shown = texts if is_whole else {title: _cut(text, _EXCERPT) for title, text in texts.items()}
    return [slack_literal(text, title=title, as_code=True) for title, text in shown.items()], is_whole


def _spelled(value: Json) -> str:
    """Of a value that cannot fit, only a start that is itself too long."""
    if isinstance(value, str):
        return value[: _ROOM + 1]
    spelled = jsonvalue.start_of(value, _ROOM + 4)
    try:
        return msgspec.json.format(spelled, indent=2).decode()
    except (msgspec.DecodeError, RecursionError):
        return spelled.decode(errors="ignore")


def _cut(text: str, most_bytes: int) -> str:
    start = text.encode()[:most_bytes].decode(errors="ignore")
    return text if start == text else f"{start}…"


def _label(text: str) -> JsonObject:
    return {"type": "plain_text", "text": text}


def _button(text: str, action: str, value: str) -> JsonObject:
    return {"type": "button", "text": _label(text), "action_id": action, "value": value}


def _form(buttons: list[JsonObject]) -> list[JsonObject]:
    field = {"type": "plain_text_input", "action_id": NOTE, "max_length": LONGEST_NOTE}
    note = {"type": "input", "block_id": NOTE, "optional": True, "label": _label("Note"), "element": field}
    return [note, {"type": "actions", "elements": buttons}] if buttons else []
