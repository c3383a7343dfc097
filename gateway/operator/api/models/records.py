"""The lines of a run's record."""

from typing import Annotated, Any, Literal, NotRequired

from pydantic import Field
from typing_extensions import TypeAliasType, TypedDict

from gateway.core.operation import State, Verification
from gateway.operator.api.models.common import Contents, EffectName, OwnersByRole, Time
from gateway.operator.api.models.operations import ApprovalRound, EventOfOperation, ProbeLook
from gateway.operator.api.models.runs import CallFacts, EventOfRun, RunFailure, UsageCounts
from gateway.operator.api.models.sheets import EndReading, OutstandingItem, RunOutcome
from gateway.runs.steps import StepStatus


class RecordUsage(UsageCounts):
    unpriced: bool


class RecordHead(TypedDict):
    """The first line."""

    type: Literal["run"]
    run: str
    principal: str
    group: str | None
    goal: str | None
    task: str | None
    variant: str | None
    owners: OwnersByRole
    shadow: bool
    started_at: Time
    as_of: Time
    outcome: RunOutcome
    end: list[EndReading]
    outstanding: list[OutstandingItem]
    usage: RecordUsage
    policy_digest: str
    lines: Annotated[int, Field(description="How many lines the record has, with this one.")]
    since: NotRequired[Time]
    until: NotRequired[Time]


class RuleSafeguards(TypedDict):
    effect: str
    origin: str | None
    mode: str
    tier: str | None
    reversible: bool
    verified: bool
    shown: bool
    approval: Literal["always", "sometimes", "never"]
    held_by: list[str]
    ignore: list[list[str]]
    owners: OwnersByRole


class RecordRule(TypedDict):
    type: Literal["rule"]
    run: str
    upstream: str
    tool: str
    origin: str | None
    effect: str | None
    safeguards: RuleSafeguards | None


class RecordCall(CallFacts):
    type: Literal["call"]
    id: int
    run: str
    principal: str
    content: str
    hash: str | None
    err: bool
    key: NotRequired[str | None]
    lost: NotRequired[bool]
    args: NotRequired[dict[str, Any]]


class RecordStep(TypedDict):
    type: Literal["step"]
    run: str
    id: str
    tool: str
    status: StepStatus
    unplanned: bool
    planned: bool
    after: list[str]
    operations: list[str]


class RecordOperation(TypedDict):
    type: Literal["operation"]
    run: str
    id: str
    upstream: str
    tool: str
    effect: EffectName
    state: State
    detail: str | None
    key: str | None
    rule: str
    undoes: str | None
    accepted_by: str | None
    probed: bool
    step: str | None
    content: str
    shared: bool
    check: Verification
    sent_at: Time
    undo: str | None
    owners: OwnersByRole
    looks: list[ProbeLook]
    arguments: NotRequired[Contents]
    result: NotRequired[Contents]
    planned_change: NotRequired[Contents]


class RecordApproval(ApprovalRound):
    type: Literal["approval"]
    run: str


class RecordOperationEvent(EventOfOperation):
    type: Literal["event"]
    operation: str


class RecordRunEvent(EventOfRun):
    type: Literal["event"]


class RecordFailure(RunFailure):
    type: Literal["failure"]
    run: str


RecordLine = TypeAliasType(
    "RecordLine",
    RecordHead
    | RecordRule
    | RecordCall
    | RecordStep
    | RecordOperation
    | RecordApproval
    | RecordOperationEvent
    | RecordRunEvent
    | RecordFailure,
)
