"""Tells, from a run's latest calls, whether it is going round in circles."""

import hashlib
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from gateway.config.rules import Rule
from gateway.core.decide import Action, Decision
from gateway.core.identity import Intent, without
from gateway.core.refusals import Cause, Refusal
from gateway.features.loops.settings import WINDOW, LoopRule
from gateway.protocol import jsonvalue, messages
from gateway.protocol.jsonvalue import Json, JsonObject, as_object
from gateway.times import MINUTE

_COMPARED_CHARACTERS = 1_000_000
PAUSE = 5 * MINUTE
UNTRIED = b"untried"
"""Stands for the result of a call that was blocked after a streak of errors."""


class AnswerKind(StrEnum):
    ANSWER = "answer"
    EFFECT = "effect"
    """A write that was sent, and succeeded."""
    ERROR = "error"
    REFUSAL = "refusal"


class CallSummary(Struct, frozen=True, gc=False):
    """One of a run's calls. With no `kind` it cannot be part of a loop."""

    at: int
    upstream: str
    tool: str
    content: bytes
    result: bytes | None = None
    kind: AnswerKind | None = None


class RecentCalls:
    """A run's latest calls, with their contents in a list of their own for quick searching."""

    def __init__(self, calls: Iterable[CallSummary] = ()) -> None:
        self._calls = deque(calls, WINDOW)
        self._contents = deque((call.content for call in self._calls), WINDOW)

    @property
    def calls(self) -> Sequence[CallSummary]:
        return self._calls

    def add(self, call: CallSummary) -> None:
        self._calls.append(call)
        self._contents.append(call.content)

    def has_like(self, call: CallSummary) -> bool:
        return call.content in self._contents

    def quiet_since(self, moment: int) -> bool:
        """Whether the run's last call was at that moment or earlier."""
        return bool(self._calls) and self._calls[-1].at <= moment


class Loop(Struct, frozen=True, gc=False):
    count: int
    latest: CallSummary
    identical: bool
    """True for the same call with the same result, and False for a streak of errors from one tool."""

    @property
    def of_refusals(self) -> bool:
        return self.latest.kind is AnswerKind.REFUSAL

    def __str__(self) -> str:
        if self.identical:
            return f"This same call has had the same result {self.count} times"
        return f"{self.count} calls to this tool in a row have failed"


def fingerprint(*parts: Json) -> bytes:
    return hashlib.blake2b(jsonvalue.summary(parts), digest_size=16).digest()


def result_of(response: JsonObject) -> bytes:
    """A digest of what the model reads. Servers put timings and request ids in `_meta` and in an error's `data`."""
    result = as_object(response.get("result"))
    if response.get("error") is not None:
        return fingerprint(messages.text_of(response)[:_COMPARED_CHARACTERS])
    return fingerprint(result.get("content"), result.get("structuredContent"), messages.failed(response))


def find(recent: RecentCalls, call: CallSummary) -> Loop | None:
    """The longest loop in `recent` that this call continues. `recent` may end with the call itself."""
    failing = False
    for latest in reversed(recent.calls):
        if latest.tool == call.tool and latest.kind and latest.upstream == call.upstream:
            failing = _failed(latest)
            break
    if not (failing or recent.has_like(call)):
        return None
    counted = [seen for seen in recent.calls if seen.kind]
    times = Counter((seen.content, seen.result) for seen in counted)
    latest_first = [(seen, times[seen.content, seen.result] == 1) for seen in reversed(counted)]
    loops = (_repeats(latest_first, call), _errors(latest_first, call) if failing else None)
    return max(filter(None, loops), key=lambda loop: loop.count, default=None)


def is_news(recent: RecentCalls, call: CallSummary) -> bool:
    """Whether the call is a success unlike any recent call. Most are, and such a call is part of no loop."""
    return not _failed(call) and not recent.has_like(call)


def _failed(seen: CallSummary) -> bool:
    return seen.kind in (AnswerKind.ERROR, AnswerKind.REFUSAL)


def _repeats(latest_first: list[tuple[CallSummary, bool]], call: CallSummary) -> Loop | None:
    """Counts identical calls since the last progress: a new effect, or a new result from this same call."""
    same: list[CallSummary] = []
    later = call.at
    for seen, new in latest_first:
        if seen.content != call.content:
            if new and seen.kind is AnswerKind.EFFECT:
                break
        elif later - seen.at >= PAUSE or (same and new):
            break
        else:
            later = seen.at
            if not same or seen.result == same[0].result:
                same.append(seen)
    return Loop(len(same), same[0], identical=True) if same else None


def _errors(latest_first: list[tuple[CallSummary, bool]], call: CallSummary) -> Loop | None:
    """Counts this tool's errors since the last progress: a success from it, or a new one from any other tool."""
    streak: list[CallSummary] = []
    for seen, new in latest_first:
        if (seen.upstream, seen.tool) != (call.upstream, call.tool):
            if new and not _failed(seen):
                break
        elif not _failed(seen) or (streak[-1] if streak else call).at - seen.at >= PAUSE:
            break
        else:
            streak.append(seen)
    if not streak:
        return None
    # Only a call that is sent can show that the server has recovered.
    tried = next((seen for seen in streak if seen.result != UNTRIED), streak[-1])
    return Loop(len(streak), streak[0], identical=False) if call.at - tried.at < PAUSE else None


def summary_of(intent: Intent, rule: Rule, now: int) -> CallSummary:
    """The call, before it has an answer."""
    content = fingerprint(intent.upstream, intent.tool, without(intent.arguments, rule.ignore))
    return CallSummary(now, intent.upstream, intent.tool, content)


def loop_to_block(rule: LoopRule, recent: RecentCalls, call: CallSummary) -> Loop | None:
    loop = find(recent, call)
    return loop if loop and loop.count >= rule.block else None


def answered(call: CallSummary, response: JsonObject, *, executed: bool) -> CallSummary:
    if messages.asks_for_input(response) or messages.task_in(response):
        return call
    kind = AnswerKind.ERROR if messages.failed(response) else AnswerKind.EFFECT if executed else AnswerKind.ANSWER
    return CallSummary(call.at, call.upstream, call.tool, call.content, result_of(response), kind)


def refused(call: CallSummary, refusal: Refusal, loop: Loop | None) -> CallSummary:
    """The summary of a refused call. A blocked call counts as one more round, so that retries never hide the loop."""
    if refusal.cause is Cause.LOOP and loop:
        result = loop.latest.result if loop.identical or loop.of_refusals else UNTRIED
        return replace(call, result=result, kind=loop.latest.kind)
    if refusal.counts_as_loop:
        return replace(call, result=fingerprint(refusal.cause.reason), kind=AnswerKind.REFUSAL)
    return call


def loop_to_warn_of(rule: LoopRule, recent: RecentCalls, call: CallSummary) -> Loop | None:
    """The loop that an answered call is part of, once that is long enough for a warning."""
    if call.kind is None or (rule.warn > 1 and is_news(recent, call)):
        return None
    loop = find(RecentCalls([*recent.calls, call]), call)
    return loop if loop and loop.count >= rule.warn else None


def warning(rule: LoopRule, loop: Loop) -> str:
    return (
        f"[onceward:loop_warning] {loop}. Repeating it is unlikely to help, and after {rule.block} it is refused. "
        "Do something different, or stop and report what is in your way."
    )


def loop_refusal(loop: Loop) -> Refusal:
    return Refusal(Cause.LOOP, detail=str(loop))


def repeats_refusal(loop: Loop, refusal: Refusal) -> bool:
    """Whether this is the refusal that the loop keeps getting."""
    return refusal.counts_as_loop and loop.latest.result == fingerprint(refusal.cause.reason)


def continues_loop(loop: Loop, decision: Decision) -> bool:
    """Whether the loop stops this call. It never withholds a missed outcome, or a refused call that can now go."""
    if decision.refusal:
        return repeats_refusal(loop, decision.refusal) and (decision.operation is None or decision.operation.heard)
    if decision.action is Action.REPLAY:
        return decision.repeat and loop.identical and not loop.of_refusals
    would_send = decision.action in (Action.SEND, Action.RESEND, Action.PREFLIGHT, Action.HOLD)
    return would_send and not loop.of_refusals


class LoopWatch:
    """Follows one call: whether a loop blocks it, and whether its answer makes it part of one."""

    def __init__(self, limits: LoopRule | None, intent: Intent, rule: Rule, now: int, *, observing: bool) -> None:
        self.call = summary_of(intent, rule, now)
        self.exempt = rule.poll
        """The call cannot be part of a loop."""
        self.blocking: Loop | None = None
        self._limits = limits
        self._enforced = limits is not None and (intent.run is not None or limits.unnamed_runs)
        self._observing = observing

    @property
    def may_count_later(self) -> bool:
        """Whether the run's next call must know of this one."""
        return self._enforced and self.call.kind is not None

    def look_back(self, recent: RecentCalls) -> None:
        if self._limits and self._enforced and not self.exempt:
            self.blocking = loop_to_block(self._limits, recent, self.call)

    def answer(self, now: int, response: JsonObject, refusal: Refusal | None, *, executed: bool) -> None:
        self.call = replace(self.call, at=now)
        if refusal and not self.exempt:
            self.call = refused(self.call, refusal, self.blocking)
        elif not self.exempt:
            self.call = answered(self.call, response, executed=executed)

    def verdict(self, recent: RecentCalls, refusal: Refusal | None) -> tuple[str | None, str | None]:
        """The word for the run's record, and the warning for the model."""
        if refusal and refusal.cause is Cause.LOOP:
            return "blocked", None
        if self._limits is None or (loop := loop_to_warn_of(self._limits, recent, self.call)) is None:
            return None, None
        return ("warned", warning(self._limits, loop)) if self._enforced and not self._observing else ("recorded", None)
