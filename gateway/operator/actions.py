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

    def is_offered(self, role: str, facts: _Facts) -> bool:
        return role in self.roles and not (
            self.why_forbidden(facts) or self.is_needless(facts) or self.why_not_now(facts)
        )


# Operations

_RESOLVABLE = ("unknown", "errored", "awaiting_input")
_RELEASABLE = ("succeeded", "errored")
_ACCEPTABLE = ("succeeded", "not_applied", "denied", "released")
_ADVICE = {
    "held": " Approve or deny it.",
    "sent": " Wait for its answer.",
    "unknown": " Resolve it instead.",
    "errored": " Resolve it instead.",
    "succeeded": " To let the same call be sent again, release it.",
}


@dataclass(frozen=True)
class OperationFacts:
    operation: "Operation"
    open_order: "Order | None"
    """The order to compensate the operation, unless that is done."""
    undo: "Operation | None"
    """The latest operation that was made to compensate it."""
    can_be_probed: bool = False

    @property
    def undo_is_unsent(self) -> bool:
        return self.open_order is not None and self.open_order.status == "to_send"


def _wrong_state(operation: "Operation", allowed: str, verb: str) -> str:
    advice = _ADVICE.get(operation.state, "")
    return f"{operation.id} is in state {operation.state}, and only one that {allowed} can be {verb}.{advice}"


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
    return None if contradicted_success else _why_not_resolve(facts)


def _why_not_release(facts: OperationFacts) -> str | None:
    if facts.operation.state not in _RELEASABLE:
        return _wrong_state(facts.operation, " or ".join(_RELEASABLE), "released")
    return _undo_in_flight(facts)


def _why_not_accept(facts: OperationFacts) -> str | None:
    if facts.open_order and facts.undo_is_unsent:
        return (
            f"the act that compensates {facts.operation.id} has not been done: "
            f"{facts.open_order.detail or 'it is under way'} (if you have done it yourself, say by_hand, or --by-hand)"
        )
    return _why_not_accept_by_hand(facts)


def _why_not_accept_by_hand(facts: OperationFacts) -> str | None:
    operation = facts.operation
    if facts.open_order:
        return _undo_in_flight(facts)
    if operation.landed_late:
        return f"the server reported success for {operation.id} after it was settled: resolve it instead"
    if operation.state not in _ACCEPTABLE:
        return _wrong_state(operation, f"is {', '.join(_ACCEPTABLE)}", "accepted")
    return None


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
)
RELEASE = OperatorAction[OperationFacts](
    "release",
    f"{OPERATION}/release",
    is_needless=lambda facts: facts.operation.state == "released",
    why_not_now=_why_not_release,
)
ACCEPT = OperatorAction[OperationFacts](
    "accept",
    f"{OPERATION}/accept",
    is_needless=lambda facts: bool(facts.operation.accepted_by) and not facts.open_order,
    why_not_now=_why_not_accept,
)
# With no undo left to send, it is a plain ACCEPT.
ACCEPT_BY_HAND = OperatorAction[OperationFacts](
    "by_hand",
    f"{OPERATION}/accept",
    body={"by_hand": True},
    is_needless=lambda facts: not facts.undo_is_unsent,
    why_not_now=_why_not_accept_by_hand,
)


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


# Runs. Their facts are the undo that has been sent for the run and has not been settled, if there is one.


def _why_not_resume(undo: "Operation | None") -> str | None:
    return f"the undo {undo.id} has been sent and is {undo.state}: settle it before the run goes on" if undo else None


_RunAction = OperatorAction["Operation | None"]

STOP_RUN = _RunAction("stop", f"{RUN}/stop")
RESUME_RUN = _RunAction("resume", f"{RUN}/resume", why_not_now=_why_not_resume)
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
ACCEPT_LEDGER = _SwitchAction("accept", "/v1/ledger/accept", why_not_now=_why_not_accept_ledger)
ROTATE_KEY = OperatorAction[None]("rotate", "/v1/keys/rotate")
