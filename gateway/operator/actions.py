"""Every action that an operator can take: its route, the roles that may take it, and when it is allowed.

The API enforces these declarations, the CLI calls their routes, and the console draws its buttons from them.
`onceward --help` loads this module, so it imports nothing of the gateway, and names states and roles by their values.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Generic, TypeVar

if TYPE_CHECKING:
    from gateway.core.operation import Operation
    from gateway.features.approvals.store import ApprovalRequest
    from gateway.features.undo.store import Order

_Facts = TypeVar("_Facts")

OPERATORS = ("operator",)
OPERATORS_AND_APPROVERS = ("operator", "approver")
OPERATORS_AND_AGENTS = ("operator", "agent")
"""An agent reaches only its own runs."""
ALL_ROLES = ("operator", "approver", "agent")

OPERATION = "/v1/operations/{id}"
APPROVAL = "/v1/approvals/{operation}"
RUN = "/v1/runs/{run:path}"
GROUP = "/v1/groups/{group:path}"


@dataclass(frozen=True, eq=False)
class OperatorAction(Generic[_Facts]):
    name: str
    """The value of its button in the console."""
    path: str
    roles: tuple[str, ...] = OPERATORS
    method: str = "POST"
    body: Mapping[str, str | bool] = field(default_factory=dict)
    """The fields that tell it from another action on the same route."""
    why_forbidden: Callable[[_Facts], str | None] = lambda _: None
    """Why this person may not take it, although their role may. The API answers 403."""
    is_needless: Callable[[_Facts], bool] = lambda _: False
    """What it would bring about is so already. The API answers 200, and the console shows no button."""
    why_not_now: Callable[[_Facts], str | None] = lambda _: None
    """Why the present state does not allow it. The API answers 409."""
    frees_a_write: Callable[[_Facts], bool] = lambda _: False
    """It lets a write be sent again, so the console asks for a confirmation."""

    def is_offered(self, role: str, facts: _Facts) -> bool:
        return role in self.roles and not self.why_forbidden(facts) and self.is_possible(facts)

    def is_possible(self, facts: _Facts) -> bool:
        return not (self.is_needless(facts) or self.why_not_now(facts))


# Operations

_RESOLVABLE = ("unknown", "errored", "awaiting_input")
_RELEASABLE = ("succeeded", "errored")
_ACCEPTABLE = ("succeeded", "not_applied", "denied", "released")


@dataclass(frozen=True)
class OperationFacts:
    operation: "Operation"
    open_order: "Order | None"
    """The order to compensate the operation, unless that is done."""
    undo: "Operation | None"
    """The latest operation that was made to compensate it."""
    can_be_probed: bool = False
    effect_is_there: bool | None = None
    """What its probes found when they last could tell."""

    @property
    def undo_is_unsent(self) -> bool:
        return self.open_order is not None and self.open_order.status == "to_send"


def _wrong_state(operation: "Operation", allowed: str, verb: str) -> str:
    return f"{operation.id} is in state {operation.state}, and only one that {allowed} can be {verb}"


def _undo_in_flight(facts: OperationFacts) -> str | None:
    if facts.open_order and facts.undo and facts.undo.state == "sent":
        return f"its undo {facts.undo.id} is under way: wait for its answer"
    return None


def _is_resolved_as(state: str, operation: "Operation") -> bool:
    return operation.state == state and operation.owner is None and not operation.landed_late


def _why_not_resolve(facts: OperationFacts) -> str | None:
    if facts.operation.state in _RESOLVABLE or facts.operation.landed_late:
        return None
    return _wrong_state(facts.operation, f"is {', '.join(_RESOLVABLE)}", "resolved")


def _why_not_resolve_as_not_applied(facts: OperationFacts) -> str | None:
    contradicted_success = facts.operation.state == "succeeded" and facts.operation.checked == "contradicted"
    if contradicted_success and facts.effect_is_there:
        return f"the server reported success for {facts.operation.id}, and its probe now finds the effect"
    return None if contradicted_success else _why_not_resolve(facts)


def _why_not_release(facts: OperationFacts) -> str | None:
    if facts.operation.state not in _RELEASABLE:
        return _wrong_state(facts.operation, " or ".join(_RELEASABLE), "released")
    return _undo_in_flight(facts)


def _why_not_accept(facts: OperationFacts) -> str | None:
    if facts.open_order and facts.undo_is_unsent:
        return (
            f"the act that compensates {facts.operation.id} has not been done: "
            f"{facts.open_order.detail or 'it is under way'}"
        )
    return _why_not_accept_by_hand(facts)


def _why_not_accept_by_hand(facts: OperationFacts) -> str | None:
    operation = facts.operation
    if facts.open_order:
        return _undo_in_flight(facts)
    if operation.landed_late:
        return f"the server reported success for {operation.id} after it was settled"
    if operation.state not in _ACCEPTABLE:
        return _wrong_state(operation, f"is {', '.join(_ACCEPTABLE)}", "accepted")
    return None


def _accepting_releases(facts: OperationFacts) -> bool:
    return bool(facts.open_order and facts.open_order.kind == "reverse" and facts.operation.state == "succeeded")


CHECK = OperatorAction[OperationFacts]("check", f"{OPERATION}/check", is_needless=lambda facts: not facts.can_be_probed)
RESOLVE_APPLIED = OperatorAction[OperationFacts](
    "applied",
    f"{OPERATION}/resolve",
    body={"outcome": "applied"},
    is_needless=lambda facts: _is_resolved_as("succeeded", facts.operation),
    why_not_now=_why_not_resolve,
)
RESOLVE_NOT_APPLIED = OperatorAction[OperationFacts](
    "not_applied",
    f"{OPERATION}/resolve",
    body={"outcome": "not_applied"},
    is_needless=lambda facts: _is_resolved_as("not_applied", facts.operation),
    why_not_now=_why_not_resolve_as_not_applied,
    frees_a_write=lambda _: True,
)
RELEASE = OperatorAction[OperationFacts](
    "release",
    f"{OPERATION}/release",
    is_needless=lambda facts: facts.operation.state == "released",
    why_not_now=_why_not_release,
    frees_a_write=lambda _: True,
)
ACCEPT = OperatorAction[OperationFacts](
    "accept",
    f"{OPERATION}/accept",
    is_needless=lambda facts: bool(facts.operation.accepted_by) and not facts.open_order,
    why_not_now=_why_not_accept,
    frees_a_write=_accepting_releases,
)
# With no undo left to send, it is a plain ACCEPT.
ACCEPT_BY_HAND = OperatorAction[OperationFacts](
    "by_hand",
    f"{OPERATION}/accept",
    body={"by_hand": True},
    is_needless=lambda facts: not facts.undo_is_unsent,
    why_not_now=_why_not_accept_by_hand,
    frees_a_write=_accepting_releases,
)
DECISIONS = {
    RESOLVE_APPLIED: "resolve it as applied",
    ACCEPT: "accept it",
    ACCEPT_BY_HAND: "accept it with by_hand (--by-hand), if you have compensated it yourself",
    RESOLVE_NOT_APPLIED: "resolve it as not_applied",
    RELEASE: "release it",
}
"""What an operator can decide about an operation, and how a refusal names that."""


def ways_on(facts: OperationFacts) -> str:
    """For the refusal of one decision: all that can be done instead."""
    ways = ["approve or deny it"] if facts.operation.state == "held" else []
    ways += [words for action, words in DECISIONS.items() if action.is_possible(facts)]
    return f"You can {', or '.join(ways)}." if ways else "Nothing can be decided about it now."


# Approvals


@dataclass(frozen=True)
class ApprovalFacts:
    held: "Operation"
    request: "ApprovalRequest"
    actor: str
    now: int

    def actor_decided(self, *statuses: str) -> bool:
        return self.request.decided_by == self.actor and self.request.status in statuses


def _why_actor_may_not_decide(facts: ApprovalFacts) -> str | None:
    approvers = facts.request.terms.by
    if facts.actor == facts.held.principal:
        return "whoever asked for a call cannot decide on it"
    if approvers and facts.actor not in approvers:
        return f"only {' or '.join(approvers)} may decide on this call"
    return None


def _why_not_decidable(facts: ApprovalFacts, *open_statuses: str) -> str | None:
    is_open = facts.request.status in open_statuses
    if is_open and facts.now < facts.request.expires_at:
        return None
    status = "expired" if is_open else facts.request.status
    return f"the request for {facts.held.id} is {status}, so it can no longer be decided"


APPROVE = OperatorAction[ApprovalFacts](
    "approve",
    APPROVAL,
    OPERATORS_AND_APPROVERS,
    body={"decision": "approve"},
    why_forbidden=_why_actor_may_not_decide,
    is_needless=lambda facts: facts.actor_decided("approved", "used"),
    why_not_now=lambda facts: _why_not_decidable(facts, "waiting"),
)
DENY = OperatorAction[ApprovalFacts](
    "deny",
    APPROVAL,
    OPERATORS_AND_APPROVERS,
    body={"decision": "deny"},
    why_forbidden=_why_actor_may_not_decide,
    is_needless=lambda facts: facts.actor_decided("denied"),
    # An approval that has not been used can still be taken back.
    why_not_now=lambda facts: _why_not_decidable(facts, "waiting", "approved"),
)


# Runs


@dataclass(frozen=True)
class RunFacts:
    causes: set[str]
    """The causes of the stops on the run itself, which are those that resuming lifts."""
    undo: "Operation | None"
    """The undo that has been sent for the run, and has not been settled."""


def _why_not_resume(facts: RunFacts) -> str | None:
    undo = facts.undo
    return f"the undo {undo.id} has been sent and is {undo.state}: settle it before the run goes on" if undo else None


_RunAction = OperatorAction[RunFacts]

STOP_RUN = _RunAction("stop", f"{RUN}/stop", is_needless=lambda facts: "operator" in facts.causes)
RESUME_RUN = _RunAction(
    "resume", f"{RUN}/resume", is_needless=lambda facts: not facts.causes, why_not_now=_why_not_resume
)
# The route also resumes, so a stopped run gets its new limits with RESUME_RUN.
SET_LIMITS = _RunAction("limits", f"{RUN}/resume", is_needless=lambda facts: bool(facts.causes))
COMPENSATE = _RunAction("compensate", f"{RUN}/compensate")
SETTLE_RUN = _RunAction("settle", f"{RUN}/settlement", OPERATORS_AND_AGENTS)
CERTIFY = _RunAction("certify", f"{RUN}/certificate", OPERATORS_AND_AGENTS)
CLASSIFY_FAILURE = _RunAction("classify", f"{RUN}/failures")
DECLARE_PLAN = _RunAction("plan", RUN, OPERATORS_AND_AGENTS, "PUT")


# Groups, the write switch and the ledger. Their facts are the causes of the stops that lie on exactly that scope.

_SwitchAction = OperatorAction[set[str]]


def _why_not_resume_writes(causes: set[str]) -> str | None:
    if causes == {"ledger_in_doubt"}:
        return (
            "writes are stopped because the ledger may have forgotten some. An operator must check the upstreams "
            "for writes that it lacks, since a retry of one would be sent again, and then run `onceward ledger accept`."
        )
    return None


def _why_not_accept_ledger(causes: set[str]) -> str | None:
    return None if "ledger_in_doubt" in causes else "the ledger is not in doubt, so there is nothing to accept"


STOP_GROUP = _SwitchAction("stop", f"{GROUP}/stop", is_needless=lambda causes: "operator" in causes)
RESUME_GROUP = _SwitchAction("resume", f"{GROUP}/resume", is_needless=lambda causes: "operator" not in causes)
SETTLE_GROUP = _SwitchAction("settle", f"{GROUP}/settlement", OPERATORS_AND_AGENTS)
STOP_WRITES = _SwitchAction("stop", "/v1/writes/stop", is_needless=lambda causes: "operator" in causes)
RESUME_WRITES = _SwitchAction(
    "resume",
    "/v1/writes/resume",
    is_needless=lambda causes: "operator" not in causes,
    why_not_now=_why_not_resume_writes,
)
ACCEPT_LEDGER = _SwitchAction(
    "accept", "/v1/ledger/accept", why_not_now=_why_not_accept_ledger, frees_a_write=lambda _: True
)
ERASE = OperatorAction[None]("erase", "/v1/erasures")
ROTATE_KEY = OperatorAction[None]("rotate", "/v1/keys/rotate")
