"""Tells, from a run's latest calls, whether it is going round in circles.

A write that would continue a loop is not sent. A read always is, and only an answer that continues the loop is refused.
"""

import hashlib
import re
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
from gateway.text import shortened
from gateway.times import MINUTE

_COMPARED_CHARACTERS = 1_000_000
_WORDING_CHARACTERS = 10_000
_QUOTED_CHARACTERS = 2000
_DIGEST_BYTES = 16
_PATIENCE_WITH_VARIED_ERRORS = 3
_WORD_WITH_A_DIGIT = re.compile(r"\b[^\W\d]*\d\w*")
PAUSE = 5 * MINUTE
UNTRIED = b"untried"
"""Stands for the result of a call that was blocked after a streak of errors."""


class AnswerKind(StrEnum):
    ANSWER = "answer"
    EFFECT = "effect"
    """A write that was sent, and succeeded."""
    ERROR = "error"
    REFUSAL = "refusal"


_FAILURES = (AnswerKind.ERROR, AnswerKind.REFUSAL)


class CallSummary(Struct, frozen=True, gc=False):
    """One of a run's calls. With no `kind` it cannot be part of a loop."""

    at: int
    upstream: str
    tool: str
    content: bytes
    result: bytes | None = None
    """A digest of the answer. For an error, a digest of its wording follows."""
    kind: AnswerKind | None = None

    @property
    def answer_digest(self) -> bytes | None:
        return self.result and self.result[:_DIGEST_BYTES]

    @property
    def wording(self) -> bytes | None:
        """The same for errors that differ only in their numbers and ids."""
        return self.result and (self.result[_DIGEST_BYTES:] or self.result)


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
    patience: int = 1
    """How many times longer than `warn` and `block` this kind of loop may get."""

    @property
    def rounds(self) -> int:
        return self.count // self.patience

    @property
    def of_refusals(self) -> bool:
        return self.latest.kind is AnswerKind.REFUSAL

    def __str__(self) -> str:
        if self.identical:
            return f"This same call has had the same result {self.count} times"
        return f"{self.count} calls to this tool in a row have failed"


def fingerprint(*parts: Json) -> bytes:
    return hashlib.blake2b(jsonvalue.summary(parts), digest_size=_DIGEST_BYTES).digest()


_UNCONFIRMED = fingerprint(Cause.REPEAT_UNCONFIRMED.reason)


def _result_of(response: JsonObject, failed: bool) -> bytes:
    """A digest of what the model reads. Servers put timings and request ids in `_meta` and in an error's `data`."""
    result = as_object(response.get("result"))
    if response.get("error") is not None:
        return fingerprint(messages.text_of(response)[:_COMPARED_CHARACTERS])
    return fingerprint(result.get("content"), result.get("structuredContent"), failed)


def _wording_of(error: JsonObject) -> bytes:
    return fingerprint(_WORD_WITH_A_DIGIT.sub("", messages.quote(error, _WORDING_CHARACTERS)))


def find(recent: RecentCalls, call: CallSummary) -> Loop | None:
    """The longest loop in `recent` that this call continues. `recent` may end with the call itself."""
    failing = False
    for latest in reversed(recent.calls):
        if latest.tool == call.tool and latest.kind and latest.upstream == call.upstream:
            failing = latest.kind in _FAILURES
            break
    if not (failing or recent.has_like(call)):
        return None
    counted = [seen for seen in recent.calls if seen.kind]
    times = Counter((seen.content, seen.result) for seen in counted)
    latest_first = [(seen, times[seen.content, seen.result] == 1) for seen in reversed(counted)]
    loops = [*_repeats(latest_first, call), *(_errors(latest_first, call) if failing else ())]
    return max(loops, key=lambda loop: loop.rounds, default=None)


def is_news(recent: RecentCalls, call: CallSummary) -> bool:
    """Whether the call is a success unlike any recent call. Most are, and such a call is part of no loop."""
    return call.kind not in _FAILURES and not recent.has_like(call)


def _repeats(latest_first: list[tuple[CallSummary, bool]], call: CallSummary) -> list[Loop]:
    """Counts identical calls since the last progress.

    That is another result from this same call, or a new effect. For a write it is also a read whose answer has changed,
    as a page does after each click on "next".
    """
    same: list[CallSummary] = []
    later = call.at
    times = Counter(seen.content for seen, _ in latest_first)
    writes = next((seen.kind for seen, _ in latest_first if _is_answer_to(call, seen)), None) is AnswerKind.EFFECT
    for seen, new in latest_first:
        if seen.content != call.content:
            changed = seen.kind is AnswerKind.ANSWER and times[seen.content] > 1
            if new and (seen.kind is AnswerKind.EFFECT or (writes and changed)):
                break
        elif later - seen.at >= PAUSE:
            break
        else:
            later = seen.at
            same.append(seen)
    # Between two confirmed repeats comes the refusal that asks to confirm. It must not hide that their answers agree.
    confirmed = [] if call.result == _UNCONFIRMED else [seen for seen in same if seen.result != _UNCONFIRMED]
    return [Loop(_unchanged(calls), calls[0], identical=True) for calls in (same, confirmed) if calls]


def _is_answer_to(call: CallSummary, seen: CallSummary) -> bool:
    return seen.content == call.content and seen.kind not in (None, AnswerKind.REFUSAL)


def _unchanged(latest_first: list[CallSummary]) -> int:
    """How many calls in a row had the latest result. A refusal that asks to confirm quotes the first call's."""
    latest = latest_first[0].result
    count = next((count for count, seen in enumerate(latest_first) if seen.result != latest), len(latest_first))
    return count + (latest == _UNCONFIRMED)


def _errors(latest_first: list[tuple[CallSummary, bool]], call: CallSummary) -> list[Loop]:
    """Counts this tool's errors since the last progress.

    That is a success from it, another error than the same call had before, or a new success from any other tool.
    """
    streak: list[CallSummary] = []
    later_results: dict[bytes, bytes | None] = {}
    for seen, new in latest_first:
        if (seen.upstream, seen.tool) != (call.upstream, call.tool):
            if new and seen.kind not in _FAILURES:
                break
        elif seen.result == _UNCONFIRMED:
            continue
        else:
            changed = seen.result != UNTRIED and later_results.setdefault(seen.content, seen.result) != seen.result
            if changed or seen.kind not in _FAILURES or (streak[-1] if streak else call).at - seen.at >= PAUSE:
                break
            streak.append(seen)
    # Only a call that is sent can show that the server has recovered.
    tried = next((seen for seen in streak if seen.result != UNTRIED), streak[-1]) if streak else None
    if tried is None or call.at - tried.at >= PAUSE:
        return []
    was_blocked = any(seen.result == UNTRIED for seen in streak)
    alike = sum(was_blocked or seen.wording == tried.wording for seen in streak)
    # Errors that say different things are how a model finds its way, so there may be more of them.
    return [
        Loop(alike, streak[0], identical=False),
        Loop(len(streak), streak[0], identical=False, patience=_PATIENCE_WITH_VARIED_ERRORS),
    ]


def summary_of(intent: Intent, rule: Rule, now: int) -> CallSummary:
    """The call, before it has an answer."""
    content = fingerprint(intent.upstream, intent.tool, without(intent.arguments, rule.ignore))
    return CallSummary(now, intent.upstream, intent.tool, content)


def loop_to_block(rule: LoopRule, recent: RecentCalls, call: CallSummary) -> Loop | None:
    loop = find(recent, call)
    return loop if loop and loop.rounds >= rule.block else None


def answered(call: CallSummary, response: JsonObject, *, executed: bool, errored: bool = False) -> CallSummary:
    """`errored`: the policy takes the answer for a failure, even if it has no `isError`."""
    if messages.asks_for_input(response) or messages.task_in(response):
        return call
    result = _result_of(response, failed := messages.failed(response))
    if errored or failed:
        result, kind = result + _wording_of(response), AnswerKind.ERROR
    else:
        kind = AnswerKind.EFFECT if executed else AnswerKind.ANSWER
    return CallSummary(call.at, call.upstream, call.tool, call.content, result, kind)


def refused(call: CallSummary, refusal: Refusal, loop: Loop | None) -> CallSummary:
    """The summary of a refused call. A blocked call counts as one more round, so that retries never hide the loop."""
    if refusal.cause is Cause.LOOP and loop:
        result = loop.latest.result if loop.identical or loop.of_refusals else UNTRIED
        return replace(call, result=result, kind=loop.latest.kind)
    if refusal.counts_as_loop and refusal.cause.reason != Cause.ALREADY_APPLIED.reason:
        return replace(call, result=fingerprint(refusal.cause.reason), kind=AnswerKind.REFUSAL)
    return call


def refusal_after_read(rule: LoopRule, recent: RecentCalls, call: CallSummary, response: JsonObject) -> Refusal | None:
    """The refusal that takes the place of a read's answer, if that answer carries a loop past its limit."""
    call = answered(call, response, executed=False)
    earlier = [seen.result for seen in recent.calls if _is_answer_to(call, seen)]
    if call.kind is None or (earlier and earlier[-1] != call.result):
        return None
    before, after = find(recent, call), find(RecentCalls([*recent.calls, call]), call)
    if before is None or after is None or min(before.rounds, after.rounds) < rule.block:
        return None
    # The model may no longer have the answer, or may be another agent that shares the run.
    quoted = shortened(messages.quote(response, _QUOTED_CHARACTERS + 1), _QUOTED_CHARACTERS)
    return Refusal(Cause.LOOP_OF_READS, detail=f"{after}. This time the server said: {quoted}")


def loop_to_warn_of(rule: LoopRule, recent: RecentCalls, call: CallSummary) -> Loop | None:
    """The loop that an answered call is part of, once that is long enough for a warning."""
    if call.kind is None or (rule.warn > 1 and is_news(recent, call)):
        return None
    loop = find(RecentCalls([*recent.calls, call]), call)
    return loop if loop and loop.rounds >= rule.warn else None


def warning(rule: LoopRule, loop: Loop) -> str:
    return (
        f"[onceward:loop_warning] {loop}. Repeating it is unlikely to help, and after {rule.block * loop.patience} it "
        "is refused. Do something different, or stop and report what is in your way."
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

    def answer(
        self, now: int, response: JsonObject, refusal: Refusal | None, *, executed: bool, errored: bool = False
    ) -> None:
        self.call = replace(self.call, at=now)
        if refusal and refusal.cause is not Cause.LOOP_OF_READS and not self.exempt:
            self.call = refused(self.call, refusal, self.blocking)
        elif not self.exempt:
            self.call = answered(self.call, response, executed=executed, errored=errored)

    def verdict(self, recent: RecentCalls, refusal: Refusal | None) -> tuple[str | None, str | None]:
        """The word for the run's record, and the warning for the model."""
        if refusal and refusal.cause.reason == Cause.LOOP.reason:
            return "blocked", None
        if self._limits is None or (loop := loop_to_warn_of(self._limits, recent, self.call)) is None:
            return None, None
        return ("warned", warning(self._limits, loop)) if self._enforced and not self._observing else ("recorded", None)
