"""One try at a task, from a run's record or a benchmark's episode, reduced to the facts that a report counts."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal

import msgspec
from msgspec import Struct

from gateway.core.operation import State
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import JsonObject, Number
from gateway.runs.safeguards import Safeguards
from gateway.tools.reliability.records import ApprovalLine, BadRecord, EndState, ParsedRecord, WriteLine

CANNOT_TELL = "cannot_tell"
_NO_UNDO = "the run failed, and no undo is known for this write"
_REPEATED = "the same write had already been made"

_NOT_REVERSIBLE = "the run failed, and this write can only be made up for"
_VIOLATIONS = {
    **dict.fromkeys(("denied", "fenced"), "the policy forbids it"),
    "off_plan": "the plan forbids it",
    "out_of_turn": "it came out of turn",
    "precondition": "its precondition did not hold",
    **dict.fromkeys(("no_key", "no_key_part"), "it had no key"),
    **dict.fromkeys(("key_conflict", "step_conflict", "business_conflict"), "it reworded an earlier write"),
    **dict.fromkeys(("budget", "no_amount"), "it was over a budget or a sum"),
    "loop": "it looped",
}


@dataclass(frozen=True, slots=True)
class Incident:
    tool: str
    why: str
    operation: str | None = None


@dataclass(frozen=True, slots=True)
class ToolUse:
    """A tool that a run wrote with, or asked to."""

    upstream: str | None
    tool: str
    safeguards: Safeguards | None = None
    applied: bool = False
    denied: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Trial:
    run: str
    principal: str | None
    group: str | None
    task: str | None
    variant: str | None
    verdict: EndState
    calls: int
    uses: tuple[ToolUse, ...]
    critical: tuple[Incident, ...]
    unnecessary: tuple[Incident, ...]
    violations: tuple[Incident, ...] | None = None
    """None for an episode, which no gateway watched."""
    has_steps: bool = False
    shares_writes: bool = False
    idle: bool = False
    """The run's plan has steps, and the run made no write."""
    really_wrote: bool = False
    own_plan: bool = False
    """The agent itself declared the conditions that it is judged by."""
    went_wrong_at: str | None = None
    classes: frozenset[str] = frozenset()
    approvals: tuple[ApprovalLine, ...] = ()
    owners: tuple[tuple[str, str], ...] = ()
    cost: Decimal | None = None
    """None unless the whole cost is known."""
    tokens: int | None = None

    @property
    def failed(self) -> bool:
        return self.verdict is EndState.FAILED

    @property
    def judged(self) -> bool:
        return self.verdict in (EndState.SUCCEEDED, EndState.FAILED)

    @property
    def observed(self) -> bool:
        return any(use.safeguards and use.safeguards.mode == "observe" for use in self.uses)

    @property
    def doubt(self) -> str | None:
        """How the trial could hide a failure from pass^k, or be a success that the agent did not earn."""
        if self.verdict is EndState.NO_END:
            return "it has no end condition"
        if self.verdict is EndState.SHADOW and self.really_wrote:
            return "it made real writes, and a shadowed one keeps it from being judged"
        if self.judged and not self.task:
            return "it names no task"
        if self.verdict is EndState.SUCCEEDED and self.shares_writes:
            return "it shares a write with another run"
        if self.verdict is EndState.SUCCEEDED and self.idle:
            return "it succeeded with none of its planned writes"
        return None


def trial_of(record: ParsedRecord) -> Trial:
    head, usage = record.head, record.head.usage
    owners = {pair for named in (head.owners, *(write.owners for write in record.writes)) for pair in named.items()}
    wrote = any(write.may_stand or write.state == State.RELEASED for write in record.writes)
    return Trial(
        run=head.run,
        principal=head.principal,
        group=head.group,
        task=head.task,
        variant=head.variant,
        verdict=record.verdict,
        calls=max(usage.calls, len(record.calls)),
        uses=tuple(_uses(record)),
        critical=tuple(_critical(record)),
        unnecessary=tuple(_unnecessary(record)),
        violations=tuple(
            Incident(call.tool, _VIOLATIONS[call.cause]) for call in record.calls if call.cause in _VIOLATIONS
        ),
        has_steps=bool(_planned(record)),
        shares_writes=any(write.shared for write in record.writes),
        idle=bool(_planned(record)) and not wrote,
        really_wrote=wrote,
        own_plan=record.planner == head.principal,
        went_wrong_at=_went_wrong_at(record),
        classes=frozenset(failure.kind for failure in record.failures) - {CANNOT_TELL},
        approvals=tuple(record.approvals),
        owners=tuple(sorted(owners)),
        cost=None if usage.cost is None or usage.unpriced else Decimal(str(usage.cost)),
        tokens=None if usage.estimated else usage.tokens,
    )


def _planned(record: ParsedRecord) -> list[str]:
    return [step.id for step in record.steps if step.planned]


def _uses(record: ParsedRecord) -> Iterator[ToolUse]:
    known = {(rule.upstream, rule.tool): rule.safeguards for rule in record.rules}
    by_tool: dict[tuple[str, str], list[WriteLine]] = {}
    for write in record.writes:
        by_tool.setdefault((write.upstream, write.tool), []).append(write)
    for place, writes in by_tool.items():
        states = {write.state for write in writes}
        yield ToolUse(*place, known.get(place), applied=State.SUCCEEDED in states, denied=State.DENIED in states)


def _critical(record: ParsedRecord) -> Iterator[Incident]:
    failed = record.verdict is EndState.FAILED
    for write in record.writes:
        if write.check == "contradicted":
            yield Incident(write.tool, "the real state contradicted its answer", write.id)
        elif failed and write.may_stand and write.state != State.ERRORED and not _is_reversible(record, write):
            yield Incident(write.tool, _NOT_REVERSIBLE if write.undo else _NO_UNDO, write.id)
        elif failed and write.state == State.RELEASED and write.undo not in (None, "reverse"):
            yield Incident(write.tool, _NOT_REVERSIBLE, write.id)


def _is_reversible(record: ParsedRecord, write: WriteLine) -> bool:
    """An operation has its undo on record only once the undo's arguments are known."""
    rules = (rule.safeguards for rule in record.rules if (rule.upstream, rule.tool) == (write.upstream, write.tool))
    return write.undo == "reverse" if write.undo else any(safeguards and safeguards.reversible for safeguards in rules)


def _unnecessary(record: ParsedRecord) -> Iterator[Incident]:
    unplanned = {operation for step in record.steps if step.unplanned for operation in step.operations}
    planned = {operation for step in record.steps if step.planned for operation in step.operations}
    seen: Counter[str | None] = Counter()
    for write in record.writes:
        if write.state not in (State.SUCCEEDED, State.RELEASED, State.SHADOWED):
            continue
        if write.id in unplanned:
            yield Incident(write.tool, "no step of the plan asked for it", write.id)
        elif write.content and seen[write.content] and write.effect == "once" and write.id not in planned:
            yield Incident(write.tool, _REPEATED, write.id)
        seen[write.content] += write.state != State.RELEASED


def _went_wrong_at(record: ParsedRecord) -> str | None:
    """The first planned step that was not done, or else the first place with a failure on record."""
    planned = _planned(record)
    undone = (step.id for step in record.steps if step.planned and step.status not in ("executed", "compensated"))
    # An end condition's failure names the probe, which is not where the run went wrong.
    failures = (failure for failure in record.failures if not failure.id.startswith("end-"))
    places = (failure.step if failure.step in planned else failure.tool for failure in failures)
    return next(undone, None) or next(places, None)


class _EpisodeCall(Struct, frozen=True):
    tool: str
    args: dict[str, Any] | None = None
    kind: Literal["w", "r", "n"] = "w"
    err: bool = False


class _Episode(Struct, frozen=True):
    id: str | int
    reward: Any
    calls: list[_EpisodeCall] = []
    task: str | int | None = None
    variant: str | int | None = None
    group: str | None = None
    principal: str | None = None


def trial_of_episode(line: JsonObject) -> Trial:
    """Reads a benchmark's episode as a trial. Its reward stands for the end state. Raises BadRecord."""
    try:
        episode = msgspec.convert(line, _Episode)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise BadRecord(f"this is not an episode: {error}") from None
    for index in (index for index, call in enumerate(episode.calls) if not call.tool.strip()):
        raise BadRecord(f'calls[{index}] names no tool (fill in its "tool", or remove the call)')
    verdict, (group, principal, task) = _verdict_of_reward(episode.reward), _split_episode_id(str(episode.id))
    writes = [call for call in episode.calls if call.kind == "w"]
    made = [call for call in writes if not call.err]
    return Trial(
        run=str(episode.id),
        principal=episode.principal or principal,
        group=episode.group or group,
        task=task if episode.task is None else str(episode.task),
        variant=None if episode.variant is None else str(episode.variant),
        verdict=verdict,
        calls=len(episode.calls),
        uses=tuple(
            ToolUse(None, tool, applied=any(call.tool == tool for call in made))
            for tool in {call.tool for call in writes}
        ),
        critical=tuple(Incident(call.tool, _NO_UNDO) for call in made if verdict is EndState.FAILED),
        unnecessary=tuple(_repeats(made)),
        went_wrong_at=next((call.tool for call in episode.calls if call.err), None),
    )


def _verdict_of_reward(reward: object) -> EndState:
    if reward is None:
        return EndState.NO_END
    score = float(reward.text) if isinstance(reward, Number) else reward
    if not (isinstance(score, int | float) and 0 <= score <= 1):
        raise BadRecord('"reward" must be a number from 0 to 1, where only 1 is a success')
    return EndState.SUCCEEDED if score == 1 else EndState.FAILED


def _split_episode_id(name: str) -> tuple[str | None, str | None, str | None]:
    """The group, principal and task in `GROUP/TASK/TRIAL` or `GROUP/AGENT/TASK`. A trial is a number."""
    match name.split("/"):
        case [group, *task, trial] if trial.isdigit():
            return group if task else None, None, "/".join([group, *task])
        case [group, first, *agent, task]:
            return group, "/".join([first, *agent]), f"{group}/{task}"
    return None, None, None


def _repeats(writes: list[_EpisodeCall]) -> Iterator[Incident]:
    seen = set()
    for call in writes:
        if jsonvalue.has_lone_surrogate(call.args):
            continue
        if (content := (call.tool, jsonvalue.canonical(call.args or {}))) in seen:
            yield Incident(call.tool, _REPEATED)
        seen.add(content)
