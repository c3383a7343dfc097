"""Tells, from a run's latest calls, whether it is going round in circles."""

import hashlib
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum

from msgspec import Struct

from gateway.protocol import answers, jsonvalue, large
from gateway.protocol.jsonvalue import Json, JsonObject, as_object
from gateway.times import MINUTE

_COMPARED_CHARACTERS = 1_000_000
WINDOW = 50
PAUSE = 5 * MINUTE
UNTRIED = b"untried"
"""The result of a call that a streak of errors stopped."""


@dataclass(frozen=True, slots=True)
class LoopRule:
    warn: int = 3
    block: int = 5
    unnamed_runs: bool = False


class Kind(StrEnum):
    ANSWER = "answer"
    EFFECT = "effect"
    """A write that was sent, and succeeded."""
    ERROR = "error"
    REFUSAL = "refusal"


class Seen(Struct, frozen=True, gc=False):
    """One of a run's calls. With no `kind` it cannot be part of a loop."""

    at: int
    upstream: str
    tool: str
    content: bytes
    result: bytes | None = None
    kind: Kind | None = None


class Recent:
    """A run's latest calls. Each call is sought in it twice, and that is quickest among their contents alone."""

    def __init__(self, calls: Iterable[Seen] = ()) -> None:
        self._calls = deque(calls, WINDOW)
        self._contents = deque((call.content for call in self._calls), WINDOW)

    @property
    def calls(self) -> Sequence[Seen]:
        return self._calls

    def add(self, call: Seen) -> None:
        self._calls.append(call)
        self._contents.append(call.content)

    def has_like(self, call: Seen) -> bool:
        return call.content in self._contents

    def quiet_since(self, moment: int) -> bool:
        """Its last call was at that moment or earlier."""
        return bool(self._calls) and self._calls[-1].at <= moment


class Loop(Struct, frozen=True, gc=False):
    count: int
    latest: Seen
    identical: bool
    """The same call with the same result. Otherwise, errors from one tool."""

    @property
    def of_refusals(self) -> bool:
        return self.latest.kind is Kind.REFUSAL

    def __str__(self) -> str:
        if self.identical:
            return f"This same call has had the same result {self.count} times"
        return f"{self.count} calls to this tool in a row have failed"


def fingerprint(*parts: Json) -> bytes:
    try:
        data = jsonvalue.summary(parts)
    except UnicodeEncodeError:
        data = b"".join(large.pieces(list(parts), digests=True))
    return hashlib.blake2b(data, digest_size=16).digest()


def result_of(response: JsonObject) -> bytes:
    """Only what the model reads: servers put timings and request ids in `_meta` and in an error's `data`."""
    result = as_object(response.get("result"))
    if response.get("error") is not None:
        return fingerprint(answers.text_of(response)[:_COMPARED_CHARACTERS])
    return fingerprint(result.get("content"), result.get("structuredContent"), answers.failed(response))


def find(recent: Recent, call: Seen) -> Loop | None:
    """The longest loop among `recent` that this call would carry on, or does if it is the last of them."""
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


def is_news(recent: Recent, call: Seen) -> bool:
    """A success that is like none of the recent calls, as most are. It is part of no loop."""
    return not _failed(call) and not recent.has_like(call)


def _failed(seen: Seen) -> bool:
    return seen.kind in (Kind.ERROR, Kind.REFUSAL)


def _repeats(latest_first: list[tuple[Seen, bool]], call: Seen) -> Loop | None:
    """Progress is a new effect, or a new result from this same call."""
    same: list[Seen] = []
    later = call.at
    for seen, new in latest_first:
        if seen.content != call.content:
            if new and seen.kind is Kind.EFFECT:
                break
        elif later - seen.at >= PAUSE or (same and new):
            break
        else:
            later = seen.at
            if not same or seen.result == same[0].result:
                same.append(seen)
    return Loop(len(same), same[0], identical=True) if same else None


def _errors(latest_first: list[tuple[Seen, bool]], call: Seen) -> Loop | None:
    """Progress is a success from this tool, or a new one from any other."""
    streak: list[Seen] = []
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
