"""An operation, its states, and the moves between them."""

from enum import StrEnum

import msgspec

from gateway.config.rules import Effect, OnUnknown


class State(StrEnum):
    HELD = "held"
    DENIED = "denied"
    SENT = "sent"
    AWAITING_INPUT = "awaiting_input"
    SUCCEEDED = "succeeded"
    ERRORED = "errored"
    UNKNOWN = "unknown"
    NOT_APPLIED = "not_applied"
    RELEASED = "released"
    SHADOWED = "shadowed"


class Verification(StrEnum):
    UNCHECKED = "unchecked"
    CONFIRMED = "confirmed"
    CONTRADICTED = "contradicted"


class ErrorKind(StrEnum):
    """What the words of a server's error say. core/errors.py tells them apart."""

    TURNED_AWAY = "turned_away"
    IN_DOUBT = "in_doubt"
    OTHER = "other"


PROBED = (State.SUCCEEDED, State.ERRORED, State.UNKNOWN)
"""The states in which a probe has something to say."""
UNSENT = (State.HELD, State.DENIED)
HOPEFUL_PROBES = 10
"""After this many probes in the background, callers are no longer told that a probe may settle the operation."""

_UNENDED = (State.SENT, State.AWAITING_INPUT, *UNSENT)
_COLLECTABLE = (State.SUCCEEDED, State.ERRORED, State.UNKNOWN)
_ANSWERS = {State.SUCCEEDED, State.ERRORED, State.AWAITING_INPUT, State.NOT_APPLIED}

MOVES: dict[State, set[State]] = {
    # An approval that is used, one that is refused, or one that expires.
    State.HELD: {State.SENT, State.DENIED, State.NOT_APPLIED},
    # An answer, a lost reply, or a task handle, which leaves it sent.
    State.SENT: {*_ANSWERS, State.UNKNOWN, State.SENT},
    # The next leg, or an operator.
    State.AWAITING_INPUT: {State.SENT, State.SUCCEEDED, State.NOT_APPLIED},
    # A late answer, a probe, an operator, or a harmless second send.
    State.UNKNOWN: {*_ANSWERS, State.SENT},
    # A probe, an operator, or a harmless second send.
    State.ERRORED: {State.SUCCEEDED, State.NOT_APPLIED, State.RELEASED, State.SENT},
    # Only an operator can say that a contradicted success had no effect.
    State.SUCCEEDED: {State.RELEASED, State.NOT_APPLIED},
    # Likewise, that a late success is true.
    State.NOT_APPLIED: {State.SUCCEEDED},
    State.DENIED: set(),
    State.SHADOWED: set(),
    State.RELEASED: set(),
}


class Operation(msgspec.Struct, frozen=True, array_like=True, kw_only=True, gc=False):
    """One intended side effect, however many calls ask for it. A row of the ledger."""

    id: str
    principal: str
    upstream: str
    """The name that its upstream had when it was made."""
    server: str
    """That upstream's id, which outlasts the name."""
    headers: str | None = None
    """Digests of the caller's headers that may bear on it."""
    tool: str
    effect: Effect
    run: str
    """The id of the run that first sent it."""
    key: str | None
    step: str | None
    content: bytes
    identity: bytes
    shape: str
    """What its rule said about identity (the effect, `ignore` and `key`), as JSON."""
    on_unknown: OnUnknown
    window: int | None
    """How long a repeat is stopped, or None for good."""
    trace_id: str | None
    span_id: str | None
    created_at: int
    rule: str = ""
    """The digest of the rule that admitted it."""
    owners: str | None = None
    """Names by role, as JSON."""
    undoes: str | None = None
    repeats: str | None = None
    """The operation that it was confirmed as a repeat of."""
    forwarded: str | None = None
    """The argument or header in which its idempotency key went to the upstream."""
    inherited_key: str | None = None
    """That key, if an earlier try at the same intent had it first."""
    inherited_since: int | None = None
    first_sent_at: int = 0
    subjects: bytes | None = None
    """A salted digest of each subject that its rule said it is about."""

    state: State
    revision: int
    """Rises with each move, and guards the next one."""
    changed_at: int
    detail: str | None = None
    """Why it is unknown or was not applied, in the gateway's words."""
    error: ErrorKind | None = None
    """The kind of the latest error that the server answered it with."""

    owner: str | None
    """The replica that made the latest attempt. None once an operator or a probe has decided in its place."""
    attempt: str
    sent_at: int
    """Like `first_sent_at`, set from the start, even for an operation that is held or shadowed."""
    fallback: State
    """The state to go back to if the latest attempt turns out to have had no effect."""
    session: bytes
    request: str
    """The JSON-RPC id of the latest attempt, as JSON."""
    expects: bytes | None = None
    """The digest of the requestState that its next leg must carry."""
    task: bytes | None = None

    probed: bool = False
    """Its rule has `verify` or `expect`."""
    gate: bool = False
    """The run's next write waits until this one's real change has been compared with the planned one."""
    checked: Verification = Verification.UNCHECKED
    accepted_by: str | None = None
    due_at: int | None = None
    """When the reconciler is next to attend to it."""
    looks: int = 0

    has_result: bool = False
    pruned: bool = False
    erased: bool = False
    """Its payloads are gone and none is stored again. Unlike a pruned one, it may be unfinished or in doubt."""
    heard: bool = False
    """A caller has had its present outcome."""
    maybe_heard: bool = False
    """A caller was waiting on a replica that lost its lease, and may have had the outcome unrecorded."""
    cancelled: bool = False
    """The user cancelled it, so no later call is its retry."""
    invited: int = 0
    """Retries that `in_progress` or `approval_required` asked for and that have not come yet."""
    waiting: bool = False
    """A caller is waiting for its outcome right now. Worked out on reading."""

    @property
    def never_twice(self) -> bool:
        return self.effect is Effect.ONCE or any(name is not None for name in (self.key, self.step, self.undoes))

    @property
    def forwarded_key(self) -> str:
        return self.inherited_key or self.id

    @property
    def key_sent_at(self) -> int:
        """When the server may first have seen the forwarded key."""
        return self.inherited_since or self.first_sent_at

    @property
    def was_turned_away(self) -> bool:
        return self.state is State.ERRORED and self.error is ErrorKind.TURNED_AWAY

    @property
    def in_doubt(self) -> bool:
        """Its reply was lost, or was an error that says no more than a lost reply does."""
        if self.state is State.ERRORED and self.error is ErrorKind.IN_DOUBT:
            return self.effect is Effect.ONCE and not (self.pruned or self.accepted_by)
        return self.state is State.UNKNOWN

    @property
    def has_business_key(self) -> bool:
        _effect, _ignore, key = msgspec.json.decode(self.shape)
        return key is not None

    @property
    def outlives_its_rule(self) -> bool:
        """Whether, while open, it must still stop retries after its rule is edited. Others are harmless to repeat."""
        return self.state not in UNSENT and (self.never_twice or self.has_business_key)

    @property
    def may_settle(self) -> bool:
        return self.due_at is not None and self.looks < HOPEFUL_PROBES

    @property
    def landed_late(self) -> bool:
        """It was settled as having had no effect, and the server has since reported success."""
        return (
            self.state is State.NOT_APPLIED and self.checked is Verification.CONTRADICTED and self.accepted_by is None
        )

    @property
    def owners_by_role(self) -> dict[str, str]:
        return msgspec.json.decode(self.owners or "{}", type=dict[str, str])

    @property
    def missed(self) -> bool:
        return not self.heard and not self.waiting

    @property
    def being_delivered(self) -> bool:
        """The operation has an outcome, and whether its caller gets that will be known in a moment."""
        return self.state is not State.SENT and self.waiting and not self.heard

    @property
    def open(self) -> bool:
        """Whether an identical call must be able to find the operation by content alone, with no shared identity."""
        if self.state in _UNENDED:
            return True
        # A restarted agent that meets the doubt takes it into its new run, so that rewording is held back there too.
        if self.in_doubt and self.never_twice:
            return True
        collectable = self.state in _COLLECTABLE
        # An undo was never an agent's call, so none is owed its answer.
        owed = not (self.heard or self.undoes or self.cancelled)
        return collectable and owed and self.effect is not Effect.IDEMPOTENT

    @property
    def protected_until(self) -> int | None:
        return None if self.window is None else self.changed_at + self.window
