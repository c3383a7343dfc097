"""What probes saw before and after a write, and what follows from that for the operation."""

from dataclasses import dataclass, field
from enum import StrEnum

from gateway.config.conditions import CannotEvaluate, Expression
from gateway.config.fields import NamedExpressions
from gateway.config.rules import Effect, Rule
from gateway.core.identity import Intent, differing_fields, value_at
from gateway.core.operation import HOPEFUL_PROBES, Operation, State, Verification
from gateway.core.refusals import Cause, Refusal
from gateway.features.probes.settings import Verify
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import Json, JsonObject, as_object
from gateway.times import DAY, HOUR, SECOND


@dataclass(frozen=True, slots=True)
class ProbeReading:
    """A probe's answer, or why there is none."""

    state: Json = None
    failure: str | None = None
    """Why there is no answer, in the gateway's words."""
    not_found: bool = False
    """The failure is the tool's error that there is no such record."""
    process: str | None = None
    """Names the MCP session of a stdio server, since each has a process, and maybe a state, of its own."""
    blocks: list[Json] | None = None
    """The result's content, if it has no structure."""


@dataclass(frozen=True)
class Baseline:
    """What a comparing read found just before a write was sent."""

    read_at: int = 0
    state: Json = None
    failure: str | None = None
    target: JsonObject = field(default_factory=dict)
    """The arguments that the read took from the write."""
    unstable: list[str] = field(default_factory=list)
    """The fields that differed between two reads at the same time."""
    process: str | None = None
    changed: bool = False
    """Some later read has differed from it, and the latest such is `after`."""
    after: Json = None


@dataclass(frozen=True, slots=True)
class Preflight:
    refusal: Refusal | None = None
    before: JsonObject = field(default_factory=dict)
    """The `before` probe's answer under `state`, where the rule has that probe."""
    planned: JsonObject = field(default_factory=dict)
    """The value that each field under `expect` is to have afterwards."""
    of: Intent | None = None
    """The call that the preflight was made for."""
    baselines: dict[str, Baseline] = field(default_factory=dict)
    """By the name of each comparing read."""

    def variables(self, intent: Intent) -> dict[str, Json]:
        return intent.variables | ({"before": self.before["state"], **self.before} if self.before else {})


NO_PREFLIGHT = Preflight()


def evaluated(formulas: NamedExpressions, variables: dict[str, Json]) -> JsonObject:
    """The value of each named expression. Raises CannotEvaluate."""
    return {name: formula.json_value(variables) for name, formula in formulas}


def unmet(detail: str) -> Preflight:
    return Preflight(Refusal(Cause.PRECONDITION, detail=detail))


def preflight_of(intent: Intent, rule: Rule, reading: ProbeReading | None) -> Preflight:
    if reading and reading.failure:
        return unmet(f"the state could not be read first, because {reading.failure}")
    before = {"state": reading.state} if reading else {}
    variables = Preflight(before=before).variables(intent)
    try:
        if rule.before and rule.before.require and not rule.before.require.holds(variables):
            return unmet(f"`{rule.before.require.source}` is false for what {rule.before.tool} gives")
        return Preflight(None, before, evaluated(rule.expect, variables))
    except CannotEvaluate as error:
        return unmet(str(error))


DOUBTS = (State.UNKNOWN, State.ERRORED)
"""The states that a probe can settle. A server can make a change and then report an error."""
_USUAL_LAG = 2 * SECOND
"""How long an upstream may take to show a planned change, where no `absent_after` says."""
_MOST_CHANGES = 200


class ProbeAnswer(StrEnum):
    APPLIED = "applied"
    ABSENT = "absent"
    ALREADY_THERE = "already_there"
    """It looked applied before the write was sent, so it proves nothing."""
    NEITHER = "neither"
    PARTLY = "partly"
    """Some items of a batch show, and others do not."""
    CHANGED = "changed"
    CANNOT_TELL = "cannot_tell"
    READ = "read"
    AS_PLANNED = "as_planned"
    UNCHANGED = "unchanged"
    NOT_AS_PLANNED = "not_as_planned"


@dataclass(frozen=True, slots=True)
class ProbeResult:
    answer: ProbeAnswer
    detail: str | None = None
    final: bool = False
    """Asking again will bring no verdict."""


@dataclass(frozen=True, slots=True)
class Finding:
    began_at: int
    """The ledger's time just before the probes were sent."""
    rule: str
    verify: ProbeResult | None = None
    expect: ProbeResult | None = None
    seen: JsonObject | None = None
    """The `state` that was read, and the real `change`."""
    lag: int = _USUAL_LAG
    """For how long after the attempt an absence means nothing."""


@dataclass(frozen=True, slots=True)
class Conclusion:
    state: State
    check: Verification
    gate: bool = False
    due_at: int | None = None
    looks: int = 0
    why: str | None = None


def judge_verify(
    verify: Verify, variables: dict[str, Json], reading: ProbeReading, *, doubt_before: bool
) -> ProbeResult:
    """Judges a `verify` probe's answer. `doubt_before`: `before` is the same tool's answer from before the write."""
    if reading.failure or verify.applied is None:
        return ProbeResult(ProbeAnswer.CANNOT_TELL, reading.failure)
    scene = variables | {"state": reading.state}
    try:
        applied, absent = verify.applied.holds(scene), verify.absent is not None and verify.absent.holds(scene)
    except CannotEvaluate as error:
        return ProbeResult(ProbeAnswer.CANNOT_TELL, str(error))
    if applied and absent:
        return ProbeResult(ProbeAnswer.CANNOT_TELL, "both `applied` and `absent` hold")
    if applied and doubt_before and _held_before(verify.applied, variables):
        return ProbeResult(ProbeAnswer.ALREADY_THERE, "`applied` held before the write was sent")
    return ProbeResult(ProbeAnswer.APPLIED if applied else ProbeAnswer.ABSENT if absent else ProbeAnswer.NEITHER)


def _held_before(applied: Expression, variables: dict[str, Json]) -> bool:
    try:
        return applied.holds(variables | {"state": variables["before"]})
    except CannotEvaluate:
        return False


def before_can_tell(rule: Rule, operation: Operation) -> bool:
    """Whether `before` can show that the effect was there already. For an idempotent tool that does not matter."""
    tools = [(it.upstream or operation.upstream, it.tool) for it in (rule.before, rule.verify) if it]
    return len(tools) == 2 and tools[0] == tools[1] and operation.effect is not Effect.IDEMPOTENT


def judge_expect(planned: JsonObject, before: JsonObject | None, reading: ProbeReading) -> ProbeResult:
    if reading.failure:
        return ProbeResult(ProbeAnswer.CANNOT_TELL, reading.failure)
    if not (wrong := _off_plan(planned, reading.state)):
        return ProbeResult(
            ProbeAnswer.ALREADY_THERE if before and not _off_plan(planned, before["state"]) else ProbeAnswer.AS_PLANNED
        )
    untouched = before is None or all(
        jsonvalue.same(_at(before["state"], name), _at(reading.state, name)) for name in wrong
    )
    return ProbeResult(
        ProbeAnswer.UNCHANGED if untouched else ProbeAnswer.NOT_AS_PLANNED, f"not as planned: {', '.join(wrong)}"
    )


def _off_plan(planned: JsonObject, state: Json) -> list[str]:
    return [name for name, value in planned.items() if not jsonvalue.same(value, _at(state, name))]


def _at(state: Json, name: str) -> Json:
    return value_at(as_object(state), tuple(name.split(".")))


def change_between(before: Json, after: Json) -> JsonObject:
    names = differing_fields(as_object(before), as_object(after))[:_MOST_CHANGES]
    return {name: {"from": _at(before, name), "to": _at(after, name)} for name in names}


def conclude(operation: Operation, finding: Finding, now: int) -> Conclusion:
    """What a finding makes of an operation that is still unchecked, and that no operator has accepted."""
    verify, expect = (look.answer if look else None for look in (finding.verify, finding.expect))
    ripe_at = operation.changed_at + finding.lag
    ripe, state = finding.began_at >= ripe_at, operation.state
    # A task that could not be followed to its end may still be working.
    if verify is ProbeAnswer.ABSENT and ripe and not (operation.task and state is State.UNKNOWN):
        if state is State.SUCCEEDED:
            return Conclusion(
                state, Verification.CONTRADICTED, why="the server reported success, and the effect is not there"
            )
        return Conclusion(State.NOT_APPLIED, Verification.UNCHECKED, why="a probe found that it had no effect")
    state = State.SUCCEEDED if verify is ProbeAnswer.APPLIED else state
    matches = expect in (None, ProbeAnswer.AS_PLANNED, ProbeAnswer.ALREADY_THERE)
    if state is State.SUCCEEDED and finding.expect:
        shown = ripe or (verify is ProbeAnswer.APPLIED and operation.state is State.SUCCEEDED)
        if expect is ProbeAnswer.NOT_AS_PLANNED or (expect is ProbeAnswer.UNCHANGED and shown):
            return Conclusion(state, Verification.CONTRADICTED, why=f"the real change is {finding.expect.detail}")
    if state is State.SUCCEEDED and matches and (verify or expect) in (ProbeAnswer.APPLIED, ProbeAnswer.AS_PLANNED):
        return Conclusion(state, Verification.CONFIRMED)
    gate = operation.gate and not (state is State.SUCCEEDED and matches)
    hopeless = (verify or expect) in (None, ProbeAnswer.ALREADY_THERE) or (
        verify is None and state is not State.SUCCEEDED
    )
    hopeless |= finding.verify is not None and finding.verify.final
    stale = state is not State.UNKNOWN and now - operation.changed_at > DAY
    if (hopeless or stale) and not (gate and state is State.SUCCEEDED):
        return Conclusion(state, Verification.UNCHECKED, gate)
    due_at = now + backoff(operation.looks)
    if not ripe and (verify is ProbeAnswer.ABSENT or ProbeAnswer.UNCHANGED in (verify, expect)):
        return Conclusion(
            state, Verification.UNCHECKED, gate, min(due_at, ripe_at), min(operation.looks, HOPEFUL_PROBES - 2)
        )
    return Conclusion(state, Verification.UNCHECKED, gate, due_at, operation.looks)


def backoff(tries: int) -> int:
    return min(SECOND // 4 << min(tries, 20), HOUR)
