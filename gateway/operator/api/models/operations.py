"""Operations, and their approvals."""

from typing import Annotated, Any, NotRequired

from pydantic import Field
from typing_extensions import TypedDict

from gateway.core.operation import State, Verification
from gateway.features.approvals.store import ApprovalStatus
from gateway.operator.api.models.common import (
    AfterApprovalName,
    Contents,
    EffectName,
    OwnersByRole,
    Paged,
    Time,
    Withheld,
)


class OperationInBrief(TypedDict):
    """One intended side effect, however many calls ask for it."""

    id: str
    principal: str
    upstream: str
    tool: str
    effect: EffectName
    state: State
    approved: Annotated[bool, Field(description="It was sent on a person's approval, or has one that still stands.")]
    revision: Annotated[str, Field(description="Give it with a decision, which is then refused if this has changed.")]
    detail: str | None
    check: Verification
    accepted_by: str | None
    rule: str
    owners: OwnersByRole
    undoes: str | None
    repeats: str | None
    run: str
    key: str | None
    step: str | None
    trace_id: str | None
    created_at: Time
    sent_at: Time | None
    changed_at: Time


class OperationList(Paged):
    items: list[OperationInBrief]


class ProbeLook(TypedDict):
    """One answer of a probe, and how many times in a row it came."""

    probe: str
    answer: str
    detail: str | None
    rule: str
    at: Time
    last_at: Time
    times: int


class ApprovalRound(TypedDict):
    """One request for approval, and what was decided."""

    operation: str
    round: int
    status: ApprovalStatus
    digest: str
    decided_by: str | None
    note: str | None
    formality: bool | None
    asked_at: Time
    expires_at: Time
    shown_at: Time | None
    decided_at: Time | None
    then: AfterApprovalName
    approvers: list[str]


class EventOfOperation(TypedDict):
    at: Time
    kind: str
    state: State
    actor: str | None
    run: str | None
    note: str | None


class OperationInFull(OperationInBrief):
    arguments: Contents
    result: Contents
    error: Contents
    before: Contents
    planned_change: Contents
    seen: Contents
    change: Contents
    drift: bool
    duplicate_of: str | None
    looks: list[ProbeLook]
    approvals: list[ApprovalRound]
    duplicates: int
    events: list[EventOfOperation]
    withheld: NotRequired[Withheld]


class HoldingRule(TypedDict):
    origin: str | None
    digest: str
    tier: str | None
    why: str


class ApprovalEvidence(ApprovalRound):
    """What an approver is shown. The optional fields are gone once the evidence has been pruned."""

    principal: NotRequired[str]
    run: NotRequired[str]
    upstream: NotRequired[str]
    tool: NotRequired[str]
    arguments: Contents
    state: Contents
    planned_change: Contents
    goal: Any
    reason: Annotated[Any, Field(description="The agent's own words.")]
    rule: NotRequired[HoldingRule]
    reversible: NotRequired[bool]
    undo: NotRequired[str]
    owners: NotRequired[OwnersByRole]


class ApprovalInBrief(TypedDict):
    operation: str
    upstream: str | None
    tool: str | None
    principal: str | None
    run: str | None
    asked_at: Time
    expires_at: Time


class ApprovalList(Paged):
    items: list[ApprovalEvidence] | list[ApprovalInBrief]
