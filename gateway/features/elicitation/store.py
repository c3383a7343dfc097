"""Reads what a question shows, and records what the person decided, as an operator's decision would be."""

import contextlib

from gateway.config.config import Config, Principal
from gateway.core.operation import Operation, State
from gateway.db.database import WrongState
from gateway.db.sql import Transaction
from gateway.features.approvals import store as approval_store
from gateway.features.approvals.store import ApprovalStatus
from gateway.features.elicitation import rules
from gateway.features.elicitation.rules import Question
from gateway.features.elicitation.settings import Matter
from gateway.ledger import details, operations
from gateway.operator import resolutions
from gateway.protocol import messages
from gateway.telemetry.masking import Mask


def prepare(
    tx: Transaction, config: Config, agent: Principal, matter: Matter, subject: Operation
) -> tuple[str, str] | None:
    """The question's text, and the revision or digest that its answer is bound to. None if it cannot be asked."""
    current = operations.require(tx, subject.id)
    if current.revision != subject.revision or current.principal != agent.name:
        return None
    sensitive = config.sensitive_in(current.upstream, current.tool)
    with_state = config.may_see_probe_answers(agent, current.upstream, current.tool)
    if matter is Matter.APPROVALS:
        request = approval_store.latest(tx, current)
        if request is None or request.status is not ApprovalStatus.WAITING or request.terms.by or not with_state:
            return None
        evidence = approval_store.evidence_of(tx, request) or {}
        mask = Mask(sensitive, evidence)
        if not evidence or not (text := rules.about_approval(current, {k: mask(v) for k, v in evidence.items()})):
            return None
        return text, request.digest

    stored = details.details_of(tx, current.id)
    if not stored.has_arguments:
        return None
    response = stored.response if current.state is not State.UNKNOWN else None
    mask = Mask(sensitive, stored.intent.arguments, response, stored.before, stored.seen)
    arguments = mask(stored.intent.arguments)
    # Far more than is shown, so that the mask sees whole what the question would cut in two.
    answer = mask(messages.quote(response, 100 * rules.LONGEST_SHOWN)) if response else ""
    if matter is Matter.REPEATS:
        return rules.about_repeat(current, arguments, answer), resolutions.revision_of(current)
    states = {"The state before it": stored.before, "The state since": stored.seen} if with_state else {}
    evidence = {label: mask(seen.get("state")) for label, seen in states.items() if seen}
    return rules.about_doubt(current, arguments, answer, evidence), resolutions.revision_of(current)


def record(tx: Transaction, question: Question, person: str, *, goes_ahead: bool) -> bool:
    """False, with nothing recorded, if the operation has changed since the question."""
    if (subject := operations.get(tx, question.operation)) is None:
        return False
    with contextlib.suppress(WrongState, resolutions.Forbidden):
        if question.matter is Matter.APPROVALS:
            resolutions.decide_approval(tx, subject, person, question.seen, None, approve=True)
            return True
        resolutions.require_revision(tx, subject, question.seen)
        if question.matter is Matter.UNKNOWNS:
            resolutions.resolve(tx, subject, applied=not goes_ahead, actor=person, note=None)
        return True
    return False
