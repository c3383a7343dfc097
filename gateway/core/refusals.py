"""Every cause for which a call is refused: its reason, when to retry, and what the model is told."""

import re
from dataclasses import dataclass
from enum import Enum

from gateway.core.operation import Operation, State
from gateway.times import format_time

_LATER, _OPERATOR, _NEVER, _CONFIRM = "later", "after_operator", "never", "confirm"

_UNAVAILABLE = "The server {upstream} is unavailable: "
_UNSENT = "This call was not sent, and it changed nothing."
# No text names a command that decides, since a model with a shell would run it. The console shows a person those.
_ASK = "A person must check {upstream}, and say {where} whether it happened."
_STOP = "Do not retry it or reword it. Tell the user that the outcome is unknown."
_CHECKING = "The gateway is checking. Do not reword the call: wait a little, then make exactly the same one."
_REPORT = "Stop now, and report what is done and what is not."
_CONFLICT = "was already used at {sent} for a different call ({id}, {state}). {detail} " + _UNSENT


class Cause(Enum):
    DENIED = ("denied", _NEVER, f"The policy does not allow {{tool}}{{detail}}. {_UNSENT} Do not try it again.")
    OFF_PLAN = ("denied", _NEVER, f"This run's plan does not allow {{tool}}{{detail}}. {_UNSENT} Do not try it again.")
    OUT_OF_TURN = ("precondition_failed", _LATER, f"It is not yet the turn of {{tool}}: {{detail}}. {_UNSENT}")
    NO_KEY = (
        "key_required",
        _NEVER,
        f"The policy needs an idempotency key or a step for {{tool}}. {_UNSENT} The application, not the model, "
        "must set `onceward/key` or `onceward/step` in `_meta`, or the Idempotency-Key header. Report this and stop.",
    )
    NO_KEY_PART = (
        "key_required",
        _NEVER,
        f"A call to {{tool}} is identified by `{{detail}}`, which is missing here. {_UNSENT} Add that argument.",
    )
    BUDGET = (
        "budget_exhausted",
        _OPERATOR,
        f"{{detail}}. {_UNSENT} {_REPORT}",
    )
    NO_AMOUNT = (
        "budget_exhausted",
        _OPERATOR,
        f"The policy limits a total over calls to {{tool}}, and cannot count this one: {{detail}}. {_UNSENT} {_REPORT}",
    )
    STOPPED = ("run_stopped", _OPERATOR, f"{{detail}} {_UNSENT} {_REPORT}")
    RUN_UNDONE = (
        "run_stopped",
        _OPERATOR,
        f"An operator has ordered this run to be undone.{{detail}} {_UNSENT} {_REPORT}",
    )
    CONTRADICTED = (
        "run_stopped",
        _OPERATOR,
        f"This run takes no more writes. {{detail}} A person must look, and decide {{where}} whether it goes on. "
        f"{_UNSENT} {_REPORT}",
    )
    PRECONDITION = ("precondition_failed", _LATER, f"{{tool}} cannot be called now: {{detail}}. {_UNSENT}")
    CHECK_PENDING = (
        "precondition_failed",
        _LATER,
        f"An earlier call to {{earlier}} ({{id}}) must be checked against its planned change first. {_UNSENT} "
        "Try again later.",
    )
    APPROVAL_REQUIRED = (
        "approval_required",
        _LATER,
        f"{{tool}} is held for a person's approval ({{id}}). {{detail}} {_UNSENT} Tell the user that it is waiting. "
        "Exactly the same call goes through, or gets its result, once a person has approved it {where} (a changed "
        "call needs a new approval).",
    )
    APPROVAL_DENIED = (
        "approval_denied",
        _NEVER,
        f"{{tool}} ({{id}}) was {{why}}. {_UNSENT} Do not try it again or work around it. Tell the user.",
    )
    LOOP = (
        "loop_detected",
        _LATER,
        f"{{detail}}, with no progress in between. {_UNSENT} Do something different, or stop and report what is in "
        "your way.",
    )
    LOOP_OF_READS = (
        "loop_detected",
        _LATER,
        "{detail}\nThe call was sent, and brought nothing new. Do something different, or stop and report what is in "
        "your way. If you are waiting for a change, wait longer before you call again: a new answer is always given.",
    )

    TOOL_CHANGED = (
        "tool_changed",
        _OPERATOR,
        f"The server has changed or withdrawn {{tool}} since it was pinned. {_UNSENT} An operator must review the "
        "change, which the console's Tools page shows. Report this, and do not work around it.",
    )

    IN_PROGRESS = (
        "in_progress",
        _LATER,
        "{tool} is still running ({id}). It has not failed. Wait a little, then make exactly the same call to get "
        "its result. That will not do it a second time.",
    )
    UPSTREAM_UNAVAILABLE = (
        "upstream_unavailable",
        _LATER,
        _UNAVAILABLE + "{detail}. This call changed nothing. It is safe to try again later.",
    )
    SIGN_IN_REQUIRED = (
        "sign_in_required",
        _OPERATOR,
        "The user must sign in to {upstream}. This call changed nothing, and trying again will not help until they "
        "have. Tell the user to {detail}",
    )
    CREDENTIAL_REFUSED = (
        "upstream_unavailable",
        _OPERATOR,
        "The server {upstream} does not accept the credential that it was sent (HTTP 401). This call changed nothing, "
        "and waiting is unlikely to help. Tell the user to replace the token or key that is set for this server.",
    )
    SIGN_IN_RENEWED = (
        "upstream_unavailable",
        _LATER,
        "The sign-in to {upstream} had just expired, and has been renewed. This call changed nothing. Make exactly the "
        "same call again now.",
    )
    NOT_APPLIED = ("upstream_unavailable", _LATER, "{tool} ({id}) had no effect: {why}. It is safe to try again.")
    LEDGER_UNAVAILABLE = (
        "ledger_unavailable",
        _LATER,
        f"The gateway cannot reach its ledger. {_UNSENT} It is safe to try again later.",
    )
    LEDGER_IN_DOUBT = (
        "ledger_unavailable",
        _OPERATOR,
        f"The gateway's ledger may have forgotten earlier writes, so none is taken. {{detail}} An operator must "
        f"check the servers, and accept the ledger. {_UNSENT} {_REPORT}",
    )
    OVERLOADED = ("overloaded", _LATER, f"The gateway {{detail}}. {_UNSENT} It is safe to try again later.")

    REPLY_LOST = (
        "outcome_unknown",
        _OPERATOR,
        f"{{tool}} was sent at {{sent}} ({{id}}), but {{why}}. It may or may not have happened, and it was not sent "
        f"again. {_STOP} {_ASK}",
    )
    REPLY_LOST_CHECKING = (
        "outcome_unknown",
        _LATER,
        f"{{tool}} was sent at {{sent}} ({{id}}), but {{why}}. It may or may not have happened, and it was not sent "
        f"again. {_CHECKING}",
    )
    REPLY_LOST_KEYED = (
        "outcome_unknown",
        _LATER,
        "{tool} was sent at {sent} ({id}), but {why}. It may or may not have happened. Make exactly the same call "
        "again: it carries the same idempotency key, so the server will not do it twice.",
    )
    REPLY_LOST_HARMLESS = (
        "outcome_unknown",
        _LATER,
        "{tool} was sent at {sent} ({id}), but {why}. It may or may not have happened. Doing it twice is harmless, "
        "so make the same call again.",
    )
    REPLY_LOST_REPEATABLE = (
        "outcome_unknown",
        _OPERATOR,
        "{tool} was sent at {sent} ({id}), but {why}. It may or may not have happened, and it was not sent again. "
        "Look at the current state first: the next identical call will be sent, and may do it a second time.",
    )
    REPLY_LOST_UNRECORDED = (
        "outcome_unknown",
        _OPERATOR,
        f"{{tool}} may or may not have happened: {{detail}}. The gateway could not record it. {_STOP}",
    )
    HELD_BACK = (
        "outcome_unknown",
        _OPERATOR,
        f"An earlier call to {{earlier}} ({{id}}, sent at {{sent}}) may or may not have happened, and this one could "
        f"repeat it or build on it. {_UNSENT} {_STOP} {_ASK}",
    )
    HELD_BACK_CHECKING = (
        "outcome_unknown",
        _LATER,
        f"An earlier call to {{earlier}} ({{id}}, sent at {{sent}}) may or may not have happened, and this one could "
        f"repeat it or build on it. {_UNSENT} {_CHECKING}",
    )
    HELD_BACK_KEYED = (
        "outcome_unknown",
        _LATER,
        f"An earlier call to {{earlier}} ({{id}}, sent at {{sent}}) may or may not have happened, and this one could "
        f"repeat it or build on it. {_UNSENT} First make exactly that earlier call again, with any key or step that it "
        "had: the server will not do it twice.",
    )
    LANDED_LATE = (
        "outcome_unknown",
        _OPERATOR,
        f"A call to {{earlier}} ({{id}}) was taken to have had no effect, and the server has since reported success. "
        f"{_UNSENT} {_STOP} {_ASK}",
    )
    TURNED_OUT_APPLIED = (
        "already_applied",
        _LATER,
        f"An earlier call to {{earlier}} ({{id}}, sent at {{sent}}), whose answer never came, did reach the server "
        f"and has {{state}}. {{detail}} {_UNSENT} Call again only if this is a different action.",
    )
    STILL_RUNNING = (
        "in_progress",
        _LATER,
        f"An earlier call to {{earlier}} ({{id}}, sent at {{sent}}), whose answer never came, is still running, and "
        f"this one could repeat it. {_UNSENT} Wait a little. Then exactly the earlier call gets its result, and any "
        "other is told how it ended.",
    )
    EFFECT_GONE = (
        "already_applied",
        _NEVER,
        f"This call was already made at {{sent}} ({{id}}), but the gateway has just checked, and its effect is not "
        f"there now. {_UNSENT} Look at the current state, and do not report it as done. A person can allow it anew "
        "{where} or it can be made under a new key or step.",
    )
    EFFECT_NOT_SEEN = (
        "outcome_unknown",
        _LATER,
        f"This call was already made at {{sent}} ({{id}}), but the gateway has just checked, and does not see its "
        f"effect. The server may only be slow to show it. {_UNSENT} {_CHECKING}",
    )
    REPEAT_UNCONFIRMED = (
        "repeat_unconfirmed",
        _CONFIRM,
        f"An identical call to {{tool}} was made at {{sent}} ({{id}}), and was answered. {_UNSENT} {{detail}}",
    )
    DECLINED = (
        "denied",
        _NEVER,
        f"The user was asked about this call, and gave no answer that lets it be sent now. {_UNSENT}",
    )
    BAD_TOKEN = ("denied", _NEVER, f"{{tool}} cannot repeat a call here: {{detail}}. {_UNSENT}")
    ALREADY_APPLIED = (
        "already_applied",
        _NEVER,
        "This was already done by {earlier} at {sent} ({id}, {state}), and it was not done again. {detail}",
    )
    SEEN_APPLIED = (
        "already_applied",
        _NEVER,
        "{earlier} did happen, once, at {sent} ({id}). The server's reply did not say so, but the gateway has checked "
        "its state. {detail} Do not do it again: carry on from here.",
    )
    RESULT_EXPIRED = (
        "result_expired",
        _NEVER,
        "This was already done at {sent} ({id}, {state}), and it was not done again. Its result is no longer stored.",
    )
    RESULT_TOO_LARGE = (
        "already_applied",
        _NEVER,
        "{tool} reached the server and has {state} ({id}), but its result was too large to keep. Do not do it again.",
    )
    RELEASED = (
        "released",
        _NEVER,
        f"This was done at {{sent}} under the same key or step ({{id}}), and was then undone or released. {_UNSENT} "
        "Doing it anew takes a new key or step, or a new run once this one has been certified.",
    )

    FENCED = (
        "denied",
        _NEVER,
        f"This run's certificate says that {{earlier}} ({{id}}, {{state}}) must not be resumed. "
        f"{_UNSENT} Doing it anew takes a new run.",
    )

    KEY_CONFLICT = (
        "key_conflict",
        _NEVER,
        f"This idempotency key {_CONFLICT} Each action needs its own key. A client that sends one fixed "
        "Idempotency-Key header with every request causes this.",
    )
    STEP_CONFLICT = (
        "key_conflict",
        _NEVER,
        f"This step {_CONFLICT} Do not reword it: the same call as before gets its result. Another action needs "
        "another step, or another run.",
    )
    BUSINESS_CONFLICT = (
        "key_conflict",
        _NEVER,
        f"The key that the policy takes from these arguments {_CONFLICT} Do not reword it. Report the difference.",
    )

    HEADER_CONFLICT = (
        "key_conflict",
        _OPERATOR,
        f"An earlier call could be this same one, but had another value in the HTTP header {{detail}}, so the gateway "
        f"cannot tell whether this is its retry. {_UNSENT} Report this. An operator must list the header under the "
        "upstream's `account_headers` if it picks an account, or under `ignore_headers` if it changes with each try.",
    )
    ENVIRONMENT_CONFLICT = (
        "key_conflict",
        _OPERATOR,
        "An earlier call could be this same one, but its server was started with other environment variables, so the "
        f"gateway cannot tell whether this is its retry. {_UNSENT} Report this. If a variable picks the account, the "
        "client's entry must name it with `--env`. If none does, an operator must list x-onceward-environment under "
        "the upstream's `ignore_headers`.",
    )
    AMBIGUOUS_HEADER = (
        "denied",
        _NEVER,
        f"The HTTP header {{detail}} looks like a credential, which the gateway does not pass on, and may also pick "
        f"the account that {{tool}} writes to. {_UNSENT} Report this. An operator must list the header under the "
        "upstream's `account_headers` to send it, or under `ignore_headers` to drop it.",
    )
    BEING_UNDONE = (
        "in_progress",
        _LATER,
        f"This was done in another run, and is being undone. {_UNSENT} Try again later.",
    )
    OTHERS_IN_PROGRESS = ("in_progress", _LATER, f"Another caller is doing this right now. {_UNSENT} Try again later.")
    OTHERS_UNKNOWN = (
        "outcome_unknown",
        _OPERATOR,
        f"Another caller tried this, and it may or may not have happened. {_UNSENT} {_STOP} An operator must check.",
    )
    OTHERS_APPLIED = ("already_applied", _NEVER, f"Another caller has already done this. {_UNSENT} Do not retry it.")

    def __init__(self, reason: str, retry: str, template: str) -> None:
        self.reason = reason
        self.retry = retry
        self.template = template


_HAND_OFFS = ("outcome_unknown", "approval_required", "approval_denied")
OPERATOR_STOPS = (Cause.STOPPED, Cause.RUN_UNDONE)
"""The refusals that an operator has ordered. They hold in every mode."""
_WITH_OPERATORS_NOTE = (Cause.CONTRADICTED, Cause.LEDGER_IN_DOUBT)
CONFLICTS = (Cause.KEY_CONFLICT, Cause.STEP_CONFLICT, Cause.BUSINESS_CONFLICT)


@dataclass(frozen=True, slots=True)
class Refusal:
    cause: Cause
    operation: Operation | None = None
    detail: str = ""
    retry_after: int | None = None
    """In seconds."""
    limit: str | None = None
    """The budget or cap that the call would pass, of which operators are told."""
    confirm: str | None = None
    """The token with which the model can have the call sent after all."""

    @property
    def retry(self) -> str:
        return _OPERATOR if self._blocked_by_error else self.cause.retry

    @property
    def needs_a_person(self) -> bool:
        errored = self.operation is not None and self.operation.state is State.ERRORED
        can_be_freed = self.cause is Cause.EFFECT_GONE or (self.cause is Cause.ALREADY_APPLIED and errored)
        return self.retry == _OPERATOR or self.cause is Cause.APPROVAL_REQUIRED or can_be_freed

    @property
    def counts_as_loop(self) -> bool:
        """False for a refusal that invites a retry, or comes from a limit that has stopped the run already."""
        halts = self.cause in (Cause.BUDGET, Cause.LEDGER_IN_DOUBT) or self.cause.reason == Cause.STOPPED.reason
        return self.retry != _LATER and not halts

    @property
    def _blocked_by_error(self) -> bool:
        return self.cause in CONFLICTS and self.operation is not None and self.operation.state is State.ERRORED

    def text(self, upstream: str, tool: str, link: str | None = None) -> str:
        """`link` is the console's page at which a person decides."""
        detail = _for_the_model(self.detail) if self.cause in _WITH_OPERATORS_NOTE else self.detail
        facts = {"upstream": upstream, "tool": tool, "detail": detail, "where": _where(link)}
        if earlier := self.operation:
            facts |= {
                "upstream": earlier.upstream,
                "earlier": earlier.tool,
                "id": earlier.id,
                "state": earlier.state,
                "sent": format_time(earlier.sent_at),
                "why": earlier.detail or "no answer came",
            }
        text = self.cause.template.format_map(facts).replace("  ", " ").strip()
        if earlier and self._blocked_by_error:
            text += f" {how_to_release(link)}"
        if earlier and earlier.owners and (self.retry == _OPERATOR or self.cause.reason in _HAND_OFFS):
            text += f" {owners_in_words(earlier.owners_by_role)}"
        return f"[onceward:{self.cause.reason}] {text}"


def unavailable_text(upstream: str, cause: str) -> str:
    """For a message of which the gateway cannot say that it changed nothing."""
    return f"[onceward:{Cause.UPSTREAM_UNAVAILABLE.reason}] {_UNAVAILABLE.format(upstream=upstream)}{cause}."


def problem_in(text: str, upstream: str) -> str:
    """What a refusal says is wrong with this server, for a person: without its tag and its advice to the model."""
    problem = re.sub(r"^\[onceward:\w+\] ", "", text).removeprefix(_UNAVAILABLE.format(upstream=upstream))
    return problem.partition(". This call changed nothing")[0]


def owners_in_words(owners: dict[str, str]) -> str:
    return f"Owners: {', '.join(f'{name} ({role})' for role, name in owners.items())}." if owners else ""


def _where(link: str | None) -> str:
    """The templates put no full stop after it, which a client would take for part of the link."""
    return f"at {link}" if link else "in the gateway's console"


def _for_the_model(note: str) -> str:
    """A stop's note without the sentences that give an operator a command. Ledgers hold such notes."""
    return " ".join(sentence for sentence in re.split(r"(?<=\.) ", note) if "`onceward " not in sentence)


def how_to_release(link: str | None) -> str:
    return (
        f"A server can make a change and then report an error. A person must check, and say {_where(link)} whether it "
        "happened. If it did not, another try is allowed."
    )
