"""Runs, their calls and failures, and what they cost."""

from typing import Annotated, Any, Literal, NotRequired

from pydantic import Field
from typing_extensions import TypedDict

from gateway.operator.api.models.common import Amount, Contents, Paged, Time, Withheld
from gateway.runs.failures import Class


class RunLimits(TypedDict, total=False):
    turns: Amount
    calls: Amount
    writes: Amount
    tokens: Amount
    cost: Amount
    duration: str


class UsageCounts(TypedDict):
    turns: int
    calls: int
    writes: int
    tokens: int
    cost: Amount | None
    estimated: Annotated[bool, Field(description="No usage was reported, so `tokens` is worked out from traffic.")]


class RunUsage(UsageCounts):
    unpriced: Annotated[list[str], Field(description="The models that have no price, and that `cost` leaves out.")]


class RunInBrief(TypedDict):
    run: str
    principal: str
    named: bool
    group: str | None
    shadow: bool
    status: Literal["active", "exhausted", "stopped", "ended"]
    detail: str | None
    started_at: Time
    seen_at: Time
    budgets: RunLimits
    usage: RunUsage


class RunList(Paged):
    items: list[RunInBrief]


class PrincipalGauge(TypedDict):
    limit: Amount
    used: Amount
    per: str


class EventOfRun(TypedDict):
    at: Time
    kind: str
    actor: str | None
    subject: str | None
    note: str | None


class RunInFull(RunInBrief):
    plan: Annotated[dict[str, Any] | None, Field(description="A Plan, with null for each value that is withheld.")]
    principal_budgets: dict[str, PrincipalGauge]
    events: list[EventOfRun]
    withheld: NotRequired[Withheld]


class CallFacts(TypedDict):
    at: Time
    upstream: str
    tool: str
    decision: str
    reason: str | None
    cause: str | None
    rule: str | None
    operation: str | None
    step: str | None
    trace_id: str | None
    loop: str | None
    result: NotRequired[Contents]


class LoggedCall(CallFacts):
    id: str
    failed: bool
    effect: str | None
    arguments: NotRequired[Contents]


class CallList(Paged):
    items: list[LoggedCall]


_FailureClass = Class | Literal["cannot_tell"]
_Classed = TypedDict("_Classed", {"class": _FailureClass})


class RunFailure(_Classed):
    id: str
    step: str | None
    tool: str | None
    evidence: str
    proposed: _FailureClass
    corrected_by: str | None


class FailureList(Paged):
    items: list[RunFailure]


class TurnAnswer(TypedDict):
    allowed: bool
    reason: Literal["budget_exhausted", "run_stopped"] | None
    detail: str | None


class GroupSwitch(TypedDict):
    group: str
    stopped: bool


class CostTotal(TypedDict):
    model_calls: int
    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_creation_tokens: int
    reasoning_tokens: int
    cost: Amount | None
    saved: Amount | None
    unpriced: list[str]


class CostRow(CostTotal, total=False):
    """It has the names that `by` asked for."""

    model: str
    run: str
    principal: str


class CostList(Paged):
    items: list[CostRow]
    total: CostTotal
