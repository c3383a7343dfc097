"""What a write gets, given what the ledger knows of earlier operations.

Invariants. After each come the rules that tests/simulator/sabotage.py breaks on purpose, to show that it is tested.

1. Never twice. An operation that may have reached the upstream is not sent again under the same identity, unless it is
   known to have had no effect, the policy says that a second send is harmless, or a repeat is confirmed. `TABLE`,
   `may_resend`, `may_confirm` and `guard` here.
   (unknown-is-sent-again, released-key-is-sent-again, missed-is-not-collected, unknown-holds-nothing-back,
   resend-ignores-within, resend-has-a-fresh-key, pruning-leaves-no-tombstone, error-is-sent-again,
   error-holds-nothing-back, key-changes-after-absent, any-error-can-be-confirmed, token-works-twice,
   token-works-for-anyone)
2. Never silently zero. A call is given another's answer only if it is the same call. `_objection` here.
   (key-ignores-content)
3. Written before sent. The claim commits before the write leaves, under a lease that still holds, and the outcome
   commits before a client hears it. pipeline/claim.py and send.py. (lease-is-not-checked, answer-before-commit)
4. Only proof frees a write. An error, a crash or a silent probe is a doubt. core/outcome.py, pipeline/rejections.py and
   features/probes/rules.py. (error-means-not-applied, recovery-says-not-applied, absent-is-trusted-at-once,
   stale-probe-is-trusted, failed-probe-means-absent, compare-ignores-other-writes, compare-ignores-a-lagging-write)
5. An outcome stands. Each move is guarded by the operation's revision, so a late answer overwrites no decision.
   ledger/operations.py and outcomes.py. (stale-owner-overwrites)
6. A write that the table sends must still pass the checks. pipeline/checks.py. (budget-is-not-checked,
   approval-is-not-awaited)
7. Everything ends. No claim, waiter or open question stays for good. (doubtful-claim-is-kept, waiter-never-leaves,
   nothing-is-reconciled)
"""

from collections.abc import Iterable, Sequence
from enum import Enum, StrEnum, auto

from msgspec import Struct
from msgspec.structs import replace

from gateway.config.rules import Effect, OnRepeat, OnUnknown
from gateway.core.identity import Call, Identity, IdentityKind, Leg
from gateway.core.operation import Operation, State, Verification
from gateway.core.refusals import Cause, Refusal
from gateway.protocol.headers import ENVIRONMENT, Use
from gateway.times import DAY, MINUTE

MISSED_ANSWER_WAITS = DAY


class Action(StrEnum):
    SEND = auto()
    """Send the call as a new operation, or as the held operation that the decision names."""
    HOLD = auto()
    """Hold the call until a person approves it."""
    SHADOW = auto()
    """Record it, and send nothing."""
    PREFLIGHT = auto()
    """Decide again, with the upstream's state as it is just ahead of sending."""
    PROBE = auto()
    """Decide again, once the probe of an earlier operation has been asked."""
    PROBE_LATER = auto()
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
    """What the table says. A cell that ends in IF_MISSED means SEND where a caller has had the answer."""

    SEND = auto()
    JOIN = auto()
    JOIN_IF_MISSED = auto()
    REPLAY = auto()
    REPLAY_IF_MISSED = auto()
    RECONCILE = auto()
    """Send again if that is harmless, and otherwise give the error, or say that the outcome is unknown."""
    RECONCILE_IF_MISSED = auto()
    RELEASED = auto()
    APPROVAL = auto()
    SHADOW = auto()


# fmt: off
TABLE = {
    #                      key, step or     inferred,        inferred,                 inferred,
    #                      business key     once             repeatable                idempotent
    State.NOT_APPLIED:    (Cell.SEND,       Cell.SEND,       Cell.SEND,                Cell.SEND),
    State.HELD:           (Cell.APPROVAL,   Cell.APPROVAL,   Cell.APPROVAL,            Cell.APPROVAL),
    State.DENIED:         (Cell.APPROVAL,   Cell.APPROVAL,   Cell.APPROVAL,            Cell.APPROVAL),
    State.SENT:           (Cell.JOIN,       Cell.JOIN,       Cell.JOIN_IF_MISSED,      Cell.JOIN),
    State.AWAITING_INPUT: (Cell.REPLAY,     Cell.REPLAY,     Cell.REPLAY_IF_MISSED,    Cell.SEND),
    State.SUCCEEDED:      (Cell.REPLAY,     Cell.REPLAY,     Cell.REPLAY_IF_MISSED,    Cell.SEND),
    State.ERRORED:        (Cell.RECONCILE,  Cell.RECONCILE,  Cell.RECONCILE_IF_MISSED, Cell.SEND),
    State.UNKNOWN:        (Cell.RECONCILE,  Cell.RECONCILE,  Cell.RECONCILE_IF_MISSED, Cell.SEND),
    State.RELEASED:       (Cell.RELEASED,   Cell.SEND,       Cell.SEND,                Cell.SEND),
    State.SHADOWED:       (Cell.SHADOW,     Cell.SHADOW,     Cell.SEND,                Cell.SEND),
}
# fmt: on
_SENDING = (Action.SEND, Action.RESEND, Action.CONTINUE)
_INFERRED_COLUMN = {Effect.ONCE: 1, Effect.REPEATABLE: 2, Effect.IDEMPOTENT: 3}
_ANSWERED = (State.SUCCEEDED, State.ERRORED, State.AWAITING_INPUT, State.RELEASED)
_IF_MISSED = (Cell.JOIN_IF_MISSED, Cell.REPLAY_IF_MISSED, Cell.RECONCILE_IF_MISSED)
_PROMPT_RETRY = MINUTE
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
    """An earlier operation, and the identity under which the call found it."""

    identity: Identity
    operation: Operation
    bound_at: int = 0
    in_run: bool = False
    """The operation belongs to the caller's run."""
    overtaken: bool = False
    """That run has made a later write. Looked up only for a missed answer under `on_repeat: confirm`."""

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
    """The operations that the call's own identities are bound to, the primary identity's first."""
    open: Sequence[Match] = ()
    """Operations with identical content that are in flight, or whose answer was missed."""
    asking: Sequence[Operation] = ()
    """Operations with identical content that await the leg which this call carries."""
    carried: Sequence[Match] = ()
    """Unresolved operations that an earlier policy made, and that this call repeats."""
    foreign: frozenset[bytes] = frozenset()
    """The identities of an alias that are bound to another caller's operations."""


class Decision(Struct, frozen=True, gc=False):
    action: Action
    operation: Operation | None = None
    """The operation that the call is taken to be. Its identities are bound to it."""
    refusal: Refusal | None = None
    repeat: bool = False
    """The caller may have had this answer before, and is told that nothing was done again."""
    protected_until: int | None = None
    by_call_id: bool = False
    """It is a transport's retry of the very call that made the operation."""

    @property
    def sends(self) -> bool:
        return self.action in _SENDING

    @property
    def is_on_its_way(self) -> bool:
        """Whether the call is sent, or is only waiting for something before it can be."""
        return self.sends or self.action in (Action.PREFLIGHT, Action.HOLD, Action.WAIT, Action.SHADOW)

    @property
    def own(self) -> Operation:
        """`operation`, for a decision that is known to have one."""
        assert self.operation is not None
        return self.operation

    @property
    def subject(self) -> Operation | None:
        """The operation that the call is, or else the one that stands in its way."""
        return self.operation or (self.refusal.operation if self.refusal else None)

    @property
    def tells_outcome(self) -> bool:
        """Whether the caller learns how the subject ended, which then counts as heard."""
        if self.operation:
            return self.operation.state not in (State.HELD, State.SHADOWED)
        return self.refusal is not None and self.refusal.cause is Cause.TURNED_OUT_APPLIED

    @property
    def summary(self) -> str:
        """The receipt's word for a decision that does not send."""
        if self.refusal:
            return self.refusal.cause.reason
        if self.action is Action.HOLD:
            return Cause.APPROVAL_REQUIRED.reason
        return "rejected" if self.action is Action.REJECT_STATE else "replayed"


_SEND = Decision(Action.SEND)


def refuse(cause: Cause, operation: Operation | None = None, detail: str = "") -> Decision:
    return Decision(Action.REFUSE, refusal=Refusal(cause, operation, detail))


def match(call: Call, history: History) -> Decision:
    """Applies the table to each identity. Where they disagree, the one that does not send wins."""
    if call.leg and (decision := _match_leg(call, call.leg, history)):
        return decision
    if not (earlier := (*history.bound, *history.open, *history.carried)):
        return _SEND
    decisions = [by_table(call, found, history) for found in earlier]
    stopping = (decision for decision in decisions if not decision.sends)
    resending = (decision for decision in decisions if decision.action is Action.RESEND)
    held = (decision for decision in decisions if decision.operation)
    return next(stopping, None) or next(resending, None) or next(held, _SEND)


def by_table(call: Call, found: Match, history: History) -> Decision:
    """What one earlier operation means for the call."""
    earlier, now = found.operation, history.now
    effect = Effect.ONCE if call.rule.stops_repeats else call.rule.effect
    column = _INFERRED_COLUMN[effect] if found.identity.kind is IdentityKind.INFERRED else 0
    cell = TABLE[earlier.state][column]
    if earlier.landed_late and earlier.effect is not Effect.IDEMPOTENT:
        return refuse(Cause.LANDED_LATE, earlier) if _is_callers(call, earlier) else refuse(Cause.OTHERS_UNKNOWN)
    if cell is Cell.SEND or _is_new_work(call, found, cell, history):
        return _SEND
    if objection := _objection(call, found):
        return objection
    match cell:
        case Cell.APPROVAL:
            held = earlier.state is State.HELD
            return Decision(Action.SEND, earlier) if held else refuse(Cause.APPROVAL_DENIED, earlier)
        case Cell.SHADOW:
            return Decision(Action.REPLAY, earlier, repeat=True)
        case _ if earlier.being_delivered:
            return Decision(Action.WAIT, earlier)
        case Cell.RELEASED:
            return refuse(Cause.RELEASED, earlier)
        case Cell.JOIN | Cell.JOIN_IF_MISSED:
            return Decision(Action.JOIN, earlier, repeat=_is_repeat(call, found, now))
        case Cell.RECONCILE | Cell.RECONCILE_IF_MISSED if may_resend(call, earlier, now):
            return Decision(Action.RESEND, earlier)
        case _:
            return _stored_outcome(call, found, now)


def _is_new_work(call: Call, found: Match, cell: Cell, history: History) -> bool:
    """Whether the call is not the earlier operation after all, though they share an identity."""
    earlier, kind = found.operation, found.identity.kind
    if _lapsed(found, history.now) or (earlier.cancelled and kind is IdentityKind.INFERRED):
        return True
    if call.intent.repeats and kind not in (IdentityKind.TOKEN, IdentityKind.CALL_ID) and _is_confirmed(call, earlier):
        return True
    if kind is IdentityKind.BUSINESS:
        return cell is Cell.RELEASED or (cell is Cell.APPROVAL and earlier.content != call.content)
    if cell in _IF_MISSED and earlier.being_delivered:
        # It was in flight, with its own caller, when this call came: for a repeatable tool that makes two.
        return earlier.changed_at > history.arrived
    if cell in _IF_MISSED:
        return not earlier.missed
    harmless = call.rule.effect is Effect.IDEMPOTENT and not call.exclusive_identities
    return harmless and _header_conflict(call, earlier) is not None


def may_confirm(call: Call, earlier: Operation) -> bool:
    """Whether a model that has been shown the operation's answer may have the call sent again."""
    answered = earlier.state in (State.SUCCEEDED, State.ERRORED) and earlier.heard and earlier.has_result
    if not answered or earlier.tool != call.intent.tool or earlier.checked is Verification.CONTRADICTED:
        return False
    # A key or a step is the application's word that this is one action, and no model overrules that.
    asks = call.rule.on_repeat is OnRepeat.CONFIRM and call.inferred
    return asks or (earlier.was_turned_away and call.rule.on_repeat is not OnRepeat.REFUSE)


def _is_confirmed(call: Call, earlier: Operation) -> bool:
    """A token covers its own operation, and older ones of the same content, which another run may still point to."""
    repeats = call.intent.repeats or ""
    covered = earlier.id == repeats or (earlier.id < repeats and earlier.content == call.content)
    by_person = call.intent.confirmed_by is not None and earlier.state is State.SUCCEEDED and earlier.heard
    return covered and (by_person or may_confirm(call, earlier))


def _objection(call: Call, found: Match) -> Decision | None:
    """Why the call can neither be sent nor have the earlier operation's answer."""
    earlier, kind = found.operation, found.identity.kind
    if not _is_callers(call, earlier):
        return refuse(_OTHERS.get(earlier.state, Cause.OTHERS_APPLIED))
    ours = call.business if kind is IdentityKind.BUSINESS and call.business else call.primary
    differs = kind in _CONFLICT and found.identity.fingerprint != ours.fingerprint
    return _header_conflict(call, earlier) or (refuse(_CONFLICT[kind], earlier) if differs else None)


def _is_callers(call: Call, earlier: Operation) -> bool:
    return earlier.principal in (call.intent.principal, call.intent.owner)


def _is_repeat(call: Call, found: Match, now: int) -> bool:
    """False only for a call that is known to be the retry of a missed answer, and so needs no note."""
    earlier = found.operation
    if found.identity.kind is IdentityKind.CALL_ID:
        return earlier.heard or earlier.maybe_heard
    asked_back = earlier.invited and (earlier.state is State.SENT or now < earlier.changed_at + _PROMPT_RETRY)
    # Identical calls of a tool that is not `once` are normal, so this may be a new one and the answer out of date.
    may_be_new = not call.exclusive_identities and not asked_back
    if call.inferred and call.rule.on_repeat is OnRepeat.CONFIRM and not asked_back:
        # The tool may be a read, and a model's own tools can change what it reads unseen.
        late = earlier.state is not State.SENT and now >= earlier.changed_at + _PROMPT_RETRY
        may_be_new = late or found.overtaken or call.intent.call_id is not None
    return may_be_new or earlier.maybe_heard or not (earlier.missed and found.in_run)


def _stored_outcome(call: Call, found: Match, now: int) -> Decision:
    earlier, repeat = found.operation, _is_repeat(call, found, now)
    decision = outcome_for(call, earlier, now, repeat=repeat)
    if decision.action is not Action.REPLAY or earlier.state is State.AWAITING_INPUT:
        return decision
    if found.identity.kind is IdentityKind.CALL_ID:
        return replace(decision, by_call_id=True)
    if call.inferred and may_confirm(call, earlier):
        return Decision(Action.REFUSE, earlier, Refusal(Cause.REPEAT_UNCONFIRMED, earlier), repeat)
    if repeat and call.rule.on_repeat is OnRepeat.REFUSE:
        return Decision(Action.REFUSE, earlier, Refusal(Cause.ALREADY_APPLIED, earlier), repeat)
    # A missed answer's window begins when it is first heard.
    return (
        replace(decision, protected_until=found.ends if earlier.heard else now + call.window)
        if call.window
        else decision
    )


def _header_conflict(call: Call, earlier: Operation) -> Decision | None:
    """The refusal names no operation, since that may be another account's."""
    names = call.intent.headers.differing(earlier.headers, Use.ACCOUNT, Use.UNKNOWN)
    if names == [ENVIRONMENT]:
        return refuse(Cause.ENVIRONMENT_CONFLICT)
    return refuse(Cause.HEADER_CONFLICT, detail=", ".join(names)[:200]) if names else None


def may_resend(call: Call, operation: Operation, now: int) -> bool:
    """Whether the policy says that sending an unknown or errored operation again is harmless."""
    key = call.rule.forward_key
    judged = operation.state is State.ERRORED and (operation.pruned or operation.accepted_by)
    if operation.tool != call.intent.tool or judged or operation.erased:
        return False
    if key and key.within and operation.forwarded == key.slot and now < operation.key_sent_at + key.within:
        return True
    return operation.effect is call.rule.effect is Effect.IDEMPOTENT


def resend_objection(original: Call, matched: Decision, now: int) -> Decision | None:
    """Refuses a resend that the first send's arguments, which are what would go out, do not make harmless."""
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
    elif operation.pruned or operation.erased:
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
    """The refusal for an operation that has ended with no stored result."""
    causes = {State.UNKNOWN: Cause.REPLY_LOST, State.NOT_APPLIED: Cause.NOT_APPLIED}
    expired = operation.pruned or operation.erased or operation.has_result
    return Refusal(causes.get(operation.state, Cause.RESULT_EXPIRED if expired else Cause.ALREADY_APPLIED), operation)


def lost_reply(call: Call, operation: Operation, now: int) -> Cause:
    """The cause to give for an unknown operation. Its advice depends on what the next identical call will get."""
    if operation.effect is call.rule.effect is Effect.IDEMPOTENT and not operation.erased:
        return Cause.REPLY_LOST_HARMLESS
    if not call.exclusive_identities and operation.effect is not Effect.ONCE:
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


def _match_leg(call: Call, leg: Leg, history: History) -> Decision | None:
    """Decides a further leg. None if nothing asked for its input, which makes it an ordinary call."""
    taken = [found for found in history.bound if by_table(call, found, history).action is not Action.SEND]
    sent_before = next((found for found in taken if found.identity.kind is IdentityKind.LEG), None)
    own = {found.operation.id for found in taken if found.identity.kind is not IdentityKind.LEG}
    candidates = [asking for asking in history.asking if asking.id in own or asking.identity == call.primary.digest]
    if leg.identity and not own:
        candidates = candidates or list(history.asking)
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
    return by_table(call, next((found for found in taken if found.operation.id in own), sent_before), history)


def guard(call: Call, holding: Iterable[Operation], now: int) -> Decision | None:
    """Holds a call back while an operation that it may be repeating is in doubt, or its answer has been missed."""
    unheard = None
    for operation in holding:
        holds_all = operation.on_unknown is OnUnknown.HOLD_RUN
        other_account = call.intent.headers.differing(operation.headers, Use.ACCOUNT)
        if operation.landed_late and (holds_all or not other_account):
            return refuse(Cause.LANDED_LATE, operation)
        if operation.in_doubt and (holds_all or not other_account) and (cause := _held_back_by(call, operation, now)):
            return refuse(cause, operation)
        ended = operation.state in (State.SUCCEEDED, State.ERRORED) and not operation.heard
        if (ended or (operation.state is State.SENT and operation.missed)) and not other_account:
            unheard = unheard or operation
    if unheard is None:
        return None
    # A caller that may be another account must neither be told the missed answer, nor use it up.
    if conflict := _header_conflict(call, unheard):
        return conflict
    if unheard.state is State.SENT:
        return Decision(Action.WAIT, refusal=Refusal(Cause.STILL_RUNNING, unheard))
    return Decision(Action.WAIT, unheard) if unheard.being_delivered else refuse(Cause.TURNED_OUT_APPLIED, unheard)


def _held_back_by(call: Call, doubt: Operation, now: int) -> Cause | None:
    if doubt.may_settle:
        return Cause.HELD_BACK_CHECKING
    if may_resend(call, doubt, now):
        return Cause.HELD_BACK_KEYED
    # An error that nothing can settle is in nobody's inbox, so it holds only its own content, and not for good.
    # Where a probe has looked and could not tell, as with half a batch, a reworded retry is held too.
    lasts = (doubt.probed or doubt.content == call.content) and now < doubt.changed_at + (doubt.window or DAY)
    return Cause.HELD_BACK if doubt.state is State.UNKNOWN or lasts else None
