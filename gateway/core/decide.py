"""What a write gets, given what the ledger knows of earlier operations: the decision table and its guards."""

from collections.abc import Iterable, Sequence
from enum import Enum, StrEnum, auto

from msgspec import Struct
from msgspec.structs import replace

from gateway.config.caller_headers import Use
from gateway.config.rules import Effect, OnRepeat, OnUnknown
from gateway.core.call import Call, Leg
from gateway.core.identity import Identity, IdentityKind
from gateway.core.operation import Operation, State, Verification
from gateway.core.refusals import Cause, Refusal
from gateway.times import DAY

MISSED_ANSWER_WAITS = DAY


class Action(StrEnum):
    SEND = auto()
    """As a new operation, or as the held one that it names."""
    HOLD = auto()
    """Until a person approves."""
    LOOK = auto()
    """Decide again, with the state as it is just ahead of sending."""
    CHECK = auto()
    """Decide again, once the probe of an operation in doubt has been asked."""
    CHECK_LATER = auto()
    """The same, after a pause: the probe's last answer came too early to mean anything."""
    RESEND = auto()
    CONTINUE = auto()
    """Send the next leg of an operation that asked for input."""
    JOIN = auto()
    REPLAY = auto()
    REFUSE = auto()
    WAIT = auto()
    """Decide again in a moment, once it is known whether another caller got its answer."""
    REJECT_STATE = auto()
    """The requestState is not one that this caller was given for this call."""


class Cell(Enum):
    SEND = auto()
    JOIN = auto()
    JOIN_IF_MISSED = auto()
    REPLAY = auto()
    REPLAY_IF_MISSED = auto()
    RECONCILE = auto()
    SAY_SO_IF_MISSED = auto()
    RELEASED = auto()
    APPROVAL = auto()
    SHADOW = auto()


# fmt: off
TABLE = {
    #                      key, step or     inferred,        inferred,              inferred,
    #                      business key     once             repeatable             idempotent
    State.NOT_APPLIED:    (Cell.SEND,       Cell.SEND,       Cell.SEND,             Cell.SEND),
    State.HELD:           (Cell.APPROVAL,   Cell.APPROVAL,   Cell.APPROVAL,         Cell.APPROVAL),
    State.DENIED:         (Cell.APPROVAL,   Cell.APPROVAL,   Cell.APPROVAL,         Cell.APPROVAL),
    State.SENT:           (Cell.JOIN,       Cell.JOIN,       Cell.JOIN_IF_MISSED,   Cell.JOIN),
    State.AWAITING_INPUT: (Cell.REPLAY,     Cell.REPLAY,     Cell.REPLAY_IF_MISSED, Cell.SEND),
    State.SUCCEEDED:      (Cell.REPLAY,     Cell.REPLAY,     Cell.REPLAY_IF_MISSED, Cell.SEND),
    State.ERRORED:        (Cell.REPLAY,     Cell.REPLAY,     Cell.REPLAY_IF_MISSED, Cell.SEND),
    State.UNKNOWN:        (Cell.RECONCILE,  Cell.RECONCILE,  Cell.SAY_SO_IF_MISSED, Cell.SEND),
    State.RELEASED:       (Cell.RELEASED,   Cell.SEND,       Cell.SEND,             Cell.SEND),
    State.SHADOWED:       (Cell.SHADOW,     Cell.SHADOW,     Cell.SEND,             Cell.SEND),
}
# fmt: on
_SENDING = (Action.SEND, Action.RESEND, Action.CONTINUE)
_INFERRED_COLUMN = {Effect.ONCE: 1, Effect.REPEATABLE: 2, Effect.IDEMPOTENT: 3}
_ANSWERED = (State.SUCCEEDED, State.ERRORED, State.AWAITING_INPUT, State.RELEASED)
_IF_MISSED = (Cell.JOIN_IF_MISSED, Cell.REPLAY_IF_MISSED, Cell.SAY_SO_IF_MISSED)
_CONFLICT = {
    IdentityKind.KEY: Cause.KEY_CONFLICT,
    IdentityKind.STEP: Cause.STEP_CONFLICT,
    IdentityKind.BUSINESS: Cause.BUSINESS_CONFLICT,
}
_OTHERS = {
    State.SENT: Cause.OTHERS_IN_PROGRESS,
    State.AWAITING_INPUT: Cause.OTHERS_IN_PROGRESS,
    State.UNKNOWN: Cause.OTHERS_UNKNOWN,
}


class Match(Struct, frozen=True, gc=False):
    """An earlier operation, and the identity through which the call meets it, as that was bound."""

    identity: Identity
    operation: Operation
    bound_at: int = 0
    in_run: bool = False
    """The operation belongs to the caller's run."""

    @property
    def ends(self) -> int | None:
        window = self.identity.window
        return None if window is None else max(self.bound_at, self.operation.changed_at) + window


class History(Struct, frozen=True, gc=False):
    """What the ledger holds that bears on one call."""

    now: int
    arrived: int
    """When the call was first decided."""
    bound: Sequence[Match] = ()
    """By the call's own identities, its primary one first."""
    open: Sequence[Match] = ()
    """Identical content that is in flight or missed."""
    asking: Sequence[Operation] = ()
    """Identical content that awaits the leg which this call carries."""
    carried: Sequence[Match] = ()
    """Unresolved operations that an earlier policy made, and that this call repeats."""
    unheld: bool = False
    """It is known already that no operation in doubt holds it back."""
    foreign: frozenset[bytes] = frozenset()
    """The identities of an alias that are bound to another caller's operations."""


class Decision(Struct, frozen=True, gc=False):
    action: Action
    operation: Operation | None = None
    """The operation that the call is taken to be. Its identities are bound to it."""
    refusal: Refusal | None = None
    repeat: bool = False
    """The run had not missed this answer, so it is told that nothing was done again."""
    protected_until: int | None = None

    @property
    def sends(self) -> bool:
        return self.action in _SENDING

    @property
    def in_a_word(self) -> str:
        """For one that does not send."""
        if self.refusal:
            return self.refusal.cause.reason
        if self.action is Action.HOLD:
            return Cause.APPROVAL_REQUIRED.reason
        return "rejected" if self.action is Action.REJECT_STATE else "replayed"


_SEND = Decision(Action.SEND)


def refuse(cause: Cause, operation: Operation | None = None, detail: str = "") -> Decision:
    return Decision(Action.REFUSE, refusal=Refusal(cause, operation, detail))


def match(call: Call, known: History) -> Decision:
    """Applies the table to each identity. Where they disagree, the one that does not send wins."""
    if call.leg and (decision := _match_leg(call, call.leg, known)):
        return decision
    if not (earlier := (*known.bound, *known.open, *known.carried)):
        return _SEND
    decisions = [by_table(call, found, known) for found in earlier]
    stopping = (decision for decision in decisions if not decision.sends)
    resending = (decision for decision in decisions if decision.action is Action.RESEND)
    held = (decision for decision in decisions if decision.operation)
    return next(stopping, None) or next(resending, None) or next(held, _SEND)


def by_table(call: Call, found: Match, known: History) -> Decision:
    operation, kind = found.operation, found.identity.kind
    cell = TABLE[operation.state][_INFERRED_COLUMN[call.rule.effect] if kind is IdentityKind.INFERRED else 0]
    if operation.landed_late and operation.effect is not Effect.IDEMPOTENT:
        mine = operation.principal in (call.intent.principal, call.intent.owner)
        return refuse(Cause.LANDED_LATE, operation) if mine else refuse(Cause.OTHERS_UNKNOWN)
    if cell is Cell.SEND or _lapsed(found, known.now) or (cell is Cell.RELEASED and kind is IdentityKind.BUSINESS):
        return _SEND
    if cell is Cell.APPROVAL and kind is IdentityKind.BUSINESS and operation.content != call.content:
        return _SEND
    if operation.cancelled and kind is IdentityKind.INFERRED:
        return _SEND
    if operation.principal not in (call.intent.principal, call.intent.owner):
        return refuse(_OTHERS.get(operation.state, Cause.OTHERS_APPLIED))
    if conflict := _header_conflict(call, operation):
        return conflict if call.bindable or call.rule.effect is Effect.REPEATABLE else _SEND
    ours = call.business if kind is IdentityKind.BUSINESS and call.business else call.primary
    if kind in _CONFLICT and found.identity.fingerprint != ours.fingerprint:
        return refuse(_CONFLICT[kind], operation)
    if cell is Cell.APPROVAL:
        held = operation.state is State.HELD
        return Decision(Action.SEND, operation) if held else refuse(Cause.APPROVAL_DENIED, operation)
    if cell is Cell.SHADOW:
        return Decision(Action.REPLAY, operation, repeat=True)
    if operation.being_delivered:
        # It was in flight, with its own caller, when this call came: for a repeatable tool that makes two.
        return (
            _SEND if cell in _IF_MISSED and operation.changed_at > known.arrived else Decision(Action.WAIT, operation)
        )
    if cell in _IF_MISSED and not operation.missed:
        return _SEND
    if cell in (Cell.RECONCILE, Cell.SAY_SO_IF_MISSED) and may_resend(call, operation, known.now):
        return Decision(Action.RESEND, operation)
    if cell is Cell.RELEASED:
        return refuse(Cause.RELEASED, operation)
    # Identical calls of a tool that is not `once` are normal, so this may be a new one and the answer out of date.
    abandoned = not call.bindable and not operation.invited
    repeat = not (operation.missed and found.in_run) or operation.maybe_heard or abandoned
    if operation.state is State.SENT:
        return Decision(Action.JOIN, operation, repeat=repeat)
    decision = outcome_for(call, operation, known.now, repeat=repeat)
    if decision.action is Action.REPLAY and operation.state is not State.AWAITING_INPUT:
        if repeat and call.rule.on_repeat is OnRepeat.REFUSE:
            return Decision(Action.REFUSE, operation, Refusal(Cause.ALREADY_APPLIED, operation), repeat)
        if call.window:
            return replace(decision, protected_until=found.ends if operation.heard else known.now + call.window)
    return decision


def _header_conflict(call: Call, earlier: Operation) -> Decision | None:
    """The refusal names no operation, since that may be another account's."""
    names = call.intent.headers.differing(earlier.headers, Use.ACCOUNT, Use.UNKNOWN)
    return refuse(Cause.HEADER_CONFLICT, detail=", ".join(names)[:200]) if names else None


def may_resend(call: Call, operation: Operation, now: int) -> bool:
    """Whether the policy says that sending an unknown operation again is harmless."""
    key = call.rule.forward_key
    if operation.tool != call.intent.tool:
        return False
    if key and key.within and operation.forwarded == key.slot and now < operation.first_sent_at + key.within:
        return True
    return operation.effect is call.rule.effect is Effect.IDEMPOTENT


def unprotected(original: Call, matched: Decision, now: int) -> Decision | None:
    """A second send carries the first one's arguments, so it is their case of the rule that must make it harmless."""
    earlier = matched.operation if matched.action is Action.RESEND else None
    return (
        outcome_for(original, earlier, now, repeat=False)
        if earlier and not may_resend(original, earlier, now)
        else None
    )


def outcome_for(call: Call, operation: Operation, now: int, *, repeat: bool) -> Decision:
    """What a call gets from its own operation once that is no longer in flight, whether it joined or came later."""
    if operation.state is State.AWAITING_INPUT and operation.content != call.content:
        # They meet in a business key, and only the call that was asked can answer.
        return refuse(Cause.BUSINESS_CONFLICT, operation)
    if operation.state is State.UNKNOWN:
        cause = lost_reply(call, operation, now)
    elif operation.pruned:
        cause = Cause.RESULT_EXPIRED
    elif (
        not operation.has_result
        and operation.checked is not Verification.UNCHECKED
        and operation.tool == call.intent.tool
    ):
        cause = Cause.SEEN_APPLIED
    elif not operation.has_result or operation.tool != call.intent.tool:
        cause = Cause.ALREADY_APPLIED
    else:
        until = operation.protected_until if call.window else None
        return Decision(Action.REPLAY, operation, repeat=repeat, protected_until=until)
    return Decision(Action.REFUSE, operation, Refusal(cause, operation), repeat)


def without_result(operation: Operation) -> Refusal:
    """What is said of an operation that has ended, where no result is stored."""
    causes = {State.UNKNOWN: Cause.REPLY_LOST, State.NOT_APPLIED: Cause.NOT_APPLIED}
    expired = operation.pruned or operation.has_result
    return Refusal(causes.get(operation.state, Cause.RESULT_EXPIRED if expired else Cause.ALREADY_APPLIED), operation)


def lost_reply(call: Call, operation: Operation, now: int) -> Cause:
    """The advice depends on what the next identical call will get."""
    if operation.effect is call.rule.effect is Effect.IDEMPOTENT:
        return Cause.REPLY_LOST_HARMLESS
    if not call.bindable and operation.effect is not Effect.ONCE:
        return Cause.REPLY_LOST_REPEATABLE
    if may_resend(call, operation, now):
        return Cause.REPLY_LOST_KEYED
    return Cause.REPLY_LOST_CHECKING if operation.may_settle else Cause.REPLY_LOST


def _lapsed(found: Match, now: int) -> bool:
    operation, ends = found.operation, found.ends
    if ends is None or operation.state in (State.SENT, State.UNKNOWN, State.HELD):
        return False
    if operation.effect is Effect.ONCE and not operation.heard and operation.state in _ANSWERED:
        ends = max(ends, operation.changed_at + MISSED_ANSWER_WAITS)
    return now >= ends


def _match_leg(call: Call, leg: Leg, known: History) -> Decision | None:
    """None for a call that volunteers input which nothing asked for: that is an ordinary call."""
    taken = [found for found in known.bound if by_table(call, found, known).action is not Action.SEND]
    sent_before = next((found for found in taken if found.identity.kind is IdentityKind.LEG), None)
    own = {found.operation.id for found in taken if found.identity.kind is not IdentityKind.LEG}
    candidates = [asking for asking in known.asking if asking.id in own or asking.identity == call.primary.digest]
    if leg.identity and not own:
        candidates = candidates or list(known.asking)
    for asking in sorted(candidates, key=lambda operation: not operation.heard):
        # A requestState that was never answered proves that the caller saw the question.
        if asking.heard or (leg.identity and not (sent_before and sent_before.operation.id == asking.id)):
            return Decision(Action.CONTINUE, asking)
        if asking.being_delivered:
            return Decision(Action.WAIT, asking)
    if leg.identity is None:
        return None
    if sent_before is None:
        return Decision(Action.REJECT_STATE)
    return by_table(call, next((found for found in taken if found.operation.id in own), sent_before), known)


def guard(call: Call, holding: Iterable[Operation]) -> Decision | None:
    """Holds a call back while an operation that it may be repeating is unknown, or its answer has been missed."""
    unheard = None
    for operation in holding:
        holds_all = operation.on_unknown is OnUnknown.HOLD_RUN
        other_account = call.intent.headers.differing(operation.headers, Use.ACCOUNT)
        if operation.landed_late and (holds_all or not other_account):
            return refuse(Cause.LANDED_LATE, operation)
        if operation.state is State.UNKNOWN and (holds_all or not other_account):
            return refuse(Cause.HELD_BACK_CHECKING if operation.may_settle else Cause.HELD_BACK, operation)
        ended = operation.state in (State.SUCCEEDED, State.ERRORED) and not operation.heard
        if (ended or (operation.state is State.SENT and operation.missed)) and not other_account:
            unheard = unheard or operation
    if unheard is None:
        return None
    if conflict := _header_conflict(call, unheard):
        return conflict
    if unheard.state is State.SENT:
        return Decision(Action.WAIT, refusal=Refusal(Cause.STILL_RUNNING, unheard))
    return Decision(Action.WAIT, unheard) if unheard.being_delivered else refuse(Cause.TURNED_OUT_APPLIED, unheard)
