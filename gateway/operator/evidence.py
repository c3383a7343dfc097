"""The evidence for an approval as people are shown it, wherever that is."""

from gateway.config.config import Config
from gateway.core.operation import Operation
from gateway.db.sql import Transaction
from gateway.features.approvals import store as approval_store
from gateway.features.approvals.store import ApprovalRequest, ApprovalStatus
from gateway.protocol.jsonvalue import JsonObject
from gateway.runs import record
from gateway.telemetry.masking import Mask

_MASKED = ("arguments", "state", "planned_change", "reason", "goal")


def present_status(approval: ApprovalRequest, now: int) -> ApprovalStatus:
    """A request expires by the clock, some time before the ledger says so."""
    lapsed = approval.status in (ApprovalStatus.WAITING, ApprovalStatus.APPROVED) and now >= approval.expires_at
    return ApprovalStatus.EXPIRED if lapsed else approval.status


def masked_evidence(tx: Transaction, config: Config, held: Operation, approval: ApprovalRequest) -> JsonObject:
    facts = approval_store.evidence_of(tx, approval) or {}
    mask = Mask(config.sensitive_in(held.upstream, held.tool), facts)
    view = facts | {name: mask(facts.get(name)) for name in _MASKED} | record.approval_json(approval)
    return view | {"status": present_status(approval, tx.now)}
