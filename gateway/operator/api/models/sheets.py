"""The sheet of a run or a group, a compensation's report, and certificates."""

from typing import Annotated, Any, Literal, NotRequired

from pydantic import Field
from typing_extensions import TypedDict

from gateway.core.operation import State, Verification
from gateway.features.undo.store import UndoStatus
from gateway.operator.api.models.common import (
    Contents,
    OwnersByRole,
    Paged,
    Time,
    UndoKindName,
    Withheld,
)
from gateway.runs.steps import StepStatus

RunOutcome = Literal["complete", "compensated", "incomplete"]


class StepAsPlanned(TypedDict):
    args: Contents
    after: list[str]


class StepSeen(TypedDict):
    """What a probe last found."""

    answer: str
    detail: str | None
    state: NotRequired[Contents]
    change: NotRequired[Contents]


StepHandoff = TypedDict("StepHandoff", {"field": str, "to": str, "as": str})


class CompensatingAct(TypedDict):
    operation: str
    state: State
    check: Verification


class StepCompensation(TypedDict):
    operation: str
    kind: UndoKindName
    tool: str | None
    task: str | None
    status: UndoStatus
    detail: str | None
    act: CompensatingAct | None
    ordered_by: str
    ordered_at: Time
    deadline: Time
    overdue: bool
    accepted_by: str | None


class StepCheckpoint(TypedDict):
    retry_from: Literal["before", "after_update", "after_handoff"] | None
    fixed: str | None
    may_resend: str | None
    duplicate_key: str | None
    undo: str | None
    must_check: str | None


class CheckpointRow(StepCheckpoint):
    step: str
    status: StepStatus


class CheckpointList(Paged):
    items: list[CheckpointRow]


class SheetRow(TypedDict):
    id: str
    status: StepStatus
    upstream: str | None
    tool: str | None
    planned: StepAsPlanned | None
    operation: Annotated[str | None, Field(description="The one of `operations` that gives the step its status.")]
    state: State | None
    answer: str | None
    check: Verification | None
    verified: Literal["confirmed", "contradicted", "unconfirmed"] | None
    seen: StepSeen | None
    checked_at: Time | None
    rule: str | None
    drift: bool | None
    accepted_by: str | None
    operations: list[str]
    duplicates: int
    handed_on: list[StepHandoff]
    remains: str
    compensation: StepCompensation | None
    checkpoint: StepCheckpoint
    owners: OwnersByRole


class EndReading(TypedDict):
    """One of the plan's end conditions. `holds` is null while it is unread or stale."""

    tool: str
    require: str | None
    holds: bool | None
    detail: str | None
    checked_at: Time | None


class OutstandingItem(TypedDict):
    kind: str
    step: NotRequired[str | None]
    operation: NotRequired[str | None]
    detail: NotRequired[str | None]
    owners: OwnersByRole


class OperatorChoice(TypedDict):
    choice: Literal["go_back", "go_on"]
    by: str | None
    at: Time
    reason: str | None


class _Verdict(TypedDict):
    run: str
    principal: str
    settled: bool
    outcome: RunOutcome
    totals: dict[StepStatus, int]


class RunSheet(_Verdict):
    group: str | None
    goal: str | None
    as_of: Time
    steps: list[SheetRow]
    unplanned: list[SheetRow]
    end: list[EndReading]
    outstanding: list[OutstandingItem]
    choices: list[OperatorChoice]
    withheld: NotRequired[Withheld]


class RunInGroup(_Verdict):
    duplicates: int
    outstanding: int


class GroupSheet(TypedDict):
    group: str
    settled: bool
    runs: list[RunInGroup]
    operations: dict[State, int]
    effects: int
    confirmed: int
    repeated: int
    duplicates: int
    unknown: list[str]


class ChosenUndo(TypedDict):
    kind: UndoKindName
    within: str
    upstream: str | None
    tool: str | None
    arguments: dict[str, Any] | None
    task: str | None


class CompensationRow(TypedDict):
    operation: str
    step: str | None
    tool: str
    status: StepStatus
    undo: ChosenUndo | None
    skipped: str | None
    compensation: StepCompensation | None


class CompensationReport(TypedDict):
    run: str
    dry_run: bool
    done: bool
    items: list[CompensationRow]


class EnvelopeSignature(TypedDict):
    keyid: str
    sig: str


class CertificateEnvelope(TypedDict):
    """A DSSE envelope."""

    payloadType: str
    payload: Annotated[str, Field(description="The certificate's JSON, in base64.")]
    signatures: list[EnvelopeSignature]


class PublicJwk(TypedDict):
    crv: str
    kty: str
    x: str
    kid: str
    alg: str
    use: str


class JwkSet(TypedDict):
    keys: list[PublicJwk]
