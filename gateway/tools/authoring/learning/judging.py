"""Says what a read has shown of a tool's successes, and whether that is enough to settle the tool's doubts."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gateway.config.fields import ArgumentPath
from gateway.features.probes.comparison_rules import Sign, Summary
from gateway.features.probes.observation_store import Sample
from gateway.features.probes.state_rules import EXISTS, WHOLE, changes_between
from gateway.protocol.jsonvalue import Json, JsonObject, as_object
from gateway.times import SECOND, format_duration
from gateway.tools.authoring.learning.absence import absence_condition
from gateway.tools.authoring.learning.results import result_setting

SHORTEST_WAIT = 15 * SECOND
"""No clean pass shows how late a commit can be. This is about the most for which a call can wait for the verdict."""
_MARGIN = 5
_MOST_FIELDS_NAMED = 4
_IN_WORDS = {EXISTS: "whether the record exists", WHOLE: "its answer"}
_LAST_CHANGE = re.compile(r"(.*\.)?(last_?)?(updated|modified|changed)(_?(at|on|time))?", re.IGNORECASE)
"""Fields that any write moves, so that they tell nothing of which one did."""
_IGNORABLE = re.compile(r"(?!args\.)[\w*-][\w* .-]*")
_ABOUT_THE_READ = re.compile(
    r"now|as_?of|(server|current|response)_?(time|timestamp)|(fetched|generated|retrieved|queried|served|read)_?at"
    r"|(request|trace|correlation)_?id",
    re.IGNORECASE,
)
"""Fields that may stand still between two quick reads, as a clock in whole seconds does."""


@dataclass(frozen=True)
class Evidence:
    summary: Summary
    samples: Sequence[Sample] = ()
    read_at: int = 0

    @property
    def shown(self) -> list[Sample]:
        return [sample for sample in self.samples if sample.observed.status == Sign.CHANGED]

    @property
    def is_overdue(self) -> bool:
        """Whether a success has gone unseen for longer than the others did. A busy gateway always has a new one."""
        waiting = (sample.observed for sample in self.samples if sample.observed.status == Sign.PENDING)
        return any(self.read_at - it.ended_at >= 2 * (self.summary.within or 0) for it in waiting if not it.crowded)


@dataclass(frozen=True)
class Judgement:
    seen: str
    objection: str | None = None
    """Why the read is not good enough."""
    settings: JsonObject | None = None
    """For a good read, the fields that `verify` has besides the call."""


def judge(
    evidence: Evidence, write: JsonObject, read: JsonObject | None, sensitive: Sequence[ArgumentPath]
) -> Judgement:
    """`write` and `read` are the two tools as their servers list them."""
    summary, seen = evidence.summary, describe(evidence.summary)
    samples = evidence.shown
    names = _volatile_fields(summary, samples)
    ignore = [tuple(name.split(".")) for name in names]
    if objection := _objection(evidence):
        return Judgement(seen, objection)
    if not (samples and all(changes_between(sample.before, sample.after, ignore) for sample in samples)):
        return Judgement(seen, "what the write changes in this read also changes by itself")
    if read is None:
        return Judgement(seen, "its server does not list this read")
    # `within` also has the time that a busy gateway took to look, so the wider margin is on what was seen to lag.
    lag = max(_MARGIN * (summary.hidden_for or 0), 2 * (summary.within or 0))
    wait = max(SHORTEST_WAIT, math.ceil(lag / SECOND) * SECOND)
    settings = {
        "compare": True,
        "absent": absence_condition(samples, read, ignore, sensitive),
        "absent_after": format_duration(wait),
        "ignore": names,
        "result": result_setting(samples, write, ignore),
    }
    return Judgement(seen, None, {name: value for name, value in settings.items() if value})


def describe(summary: Summary) -> str:
    """As in: changed `status` in 20 of 20 successes, within 0.4 s."""
    total = summary.successes + summary.pending
    successes = f"{total:,} success{'es' * (total != 1)}"
    if not summary.changed:
        return f"changed nothing in {successes}" if total else "no success seen yet"
    fields = [_IN_WORDS.get(name, f"`{name}`") for name in summary.changed]
    more = f" and {len(fields) - _MOST_FIELDS_NAMED} more" if len(fields) > _MOST_FIELDS_NAMED else ""
    within = max(math.ceil((summary.within or 0) / 100), 1) / 10
    changed = summary.successes - summary.unchanged
    return f"changed {', '.join(fields[:_MOST_FIELDS_NAMED])}{more} in {changed:,} of {successes}, within {within} s"


def _objection(evidence: Evidence) -> str | None:
    summary = evidence.summary
    if summary.unchanged:
        if not summary.changed:
            return "this read does not show the write"
        return "a success can leave this read unchanged, so an unchanged read proves nothing"
    if evidence.is_overdue:
        return "a success has not shown in this read so far (ask again in a minute, with the gateway serving)"
    if not summary.successes:
        if summary.unclear:
            return "each time, the read failed or another write touched the same target (make one call by itself)"
        return "it needs one successful call through the gateway"
    return None


def _volatile_fields(summary: Summary, samples: Sequence[Sample]) -> list[str]:
    suspected = (name for sample in samples for name in _fields_about_the_read(sample.after))
    names = [*map(".".join, summary.probe.ignore), *summary.unstable]
    names += (name for name in suspected if name not in summary.changed)
    if not all(map(_LAST_CHANGE.fullmatch, summary.changed)):
        names += filter(_LAST_CHANGE.fullmatch, summary.changed)
    return sorted({name for name in names if _IGNORABLE.fullmatch(name)})


def _fields_about_the_read(state: Json) -> Iterator[str]:
    """At the top of the answer, or one level down, as under `meta`."""
    for name, value in as_object(state).items():
        yield from [name] if _ABOUT_THE_READ.fullmatch(name) else ()
        yield from (f"{name}.{inner}" for inner in as_object(value) if _ABOUT_THE_READ.fullmatch(inner))
