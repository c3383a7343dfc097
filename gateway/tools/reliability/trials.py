"""One try at a task, reduced to the facts that a report counts."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal

from gateway.core.operation import State
from gateway.tools.reliability.records import Approval, Record, Verdict, Write
from gateway.tools.reliability.safeguards import Safeguards

CANNOT_TELL = "cannot_tell"
LEFT_STANDING = "the run failed, and no undo is known for this write"
REPEATED = "the same write had already been made"

_ONLY_MADE_UP_FOR = "the run failed, and this write can only be made up for"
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
class Use:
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
    verdict: Verdict
    calls: int
    uses: tuple[Use, ...]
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
    approvals: tuple[Approval, ...] = ()
    owners: tuple[tuple[str, str], ...] = ()
    cost: Decimal | None = None
    """None unless the whole cost is known."""
    tokens: int | None = None

    @property
    def failed(self) -> bool:
        return self.verdict is Verdict.FAILED

    @property
    def judged(self) -> bool:
        return self.verdict in (Verdict.SUCCEEDED, Verdict.FAILED)

    @property
    def observed(self) -> bool:
        return any(use.safeguards and use.safeguards.mode == "observe" for use in self.uses)

    @property
    def doubt(self) -> str | None:
        """How the trial could hide a failure from pass^k, or be a success that the agent did not earn."""
        if self.verdict is Verdict.NO_END:
            return "it has no end condition"
        if self.verdict is Verdict.SHADOW and self.really_wrote:
            return "it made real writes, and a shadowed one keeps it from being judged"
        if self.judged and not self.task:
            return "it names no task"
        if self.verdict is Verdict.SUCCEEDED and self.shares_writes:
            return "it shares a write with another run"
        if self.verdict is Verdict.SUCCEEDED and self.idle:
            return "it succeeded with none of its planned writes"
        return None


def trial_of(record: Record) -> Trial:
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
        violations=tuple(Incident(call.tool, _VIOLATIONS[call.cause]) for call in record.calls if call.cause in _VIOLATIONS),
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


def _planned(record: Record) -> list[str]:
    return [step.id for step in record.steps if step.planned]


def _uses(record: Record) -> Iterator[Use]:
    known = {(rule.upstream, rule.tool): rule.safeguards for rule in record.rules}
    by_tool: dict[tuple[str, str], list[Write]] = {}
    for write in record.writes:
        by_tool.setdefault((write.upstream, write.tool), []).append(write)
    for place, writes in by_tool.items():
        states = {write.state for write in writes}
        yield Use(*place, known.get(place), applied=State.SUCCEEDED in states, denied=State.DENIED in states)


def _critical(record: Record) -> Iterator[Incident]:
    failed = record.verdict is Verdict.FAILED
    for write in record.writes:
        if write.check == "contradicted":
            yield Incident(write.tool, "the real state contradicted its answer", write.id)
        elif failed and write.may_stand and write.state != State.ERRORED and not _is_reversible(record, write):
            yield Incident(write.tool, _ONLY_MADE_UP_FOR if write.undo else LEFT_STANDING, write.id)
        elif failed and write.state == State.RELEASED and write.undo not in (None, "reverse"):
            yield Incident(write.tool, _ONLY_MADE_UP_FOR, write.id)


def _is_reversible(record: Record, write: Write) -> bool:
    """An operation has its undo on record only once the undo's arguments are known."""
    rules = (rule.safeguards for rule in record.rules if (rule.upstream, rule.tool) == (write.upstream, write.tool))
    return write.undo == "reverse" if write.undo else any(safeguards and safeguards.reversible for safeguards in rules)


def _unnecessary(record: Record) -> Iterator[Incident]:
    unplanned = {operation for step in record.steps if step.unplanned for operation in step.operations}
    planned = {operation for step in record.steps if step.planned for operation in step.operations}
    seen: Counter[str | None] = Counter()
    for write in record.writes:
        if write.state not in (State.SUCCEEDED, State.RELEASED, State.SHADOWED):
            continue
        if write.id in unplanned:
            yield Incident(write.tool, "no step of the plan asked for it", write.id)
        elif write.content and seen[write.content] and write.effect == "once" and write.id not in planned:
            yield Incident(write.tool, REPEATED, write.id)
        seen[write.content] += write.state != State.RELEASED


def _went_wrong_at(record: Record) -> str | None:
    """The first planned step that was not done, or else the first place with a failure on record."""
    planned = _planned(record)
    undone = (step.id for step in record.steps if step.planned and step.status not in ("executed", "compensated"))
    # An end condition's failure names the probe, which is not where the run went wrong.
    places = (failure.step if failure.step in planned else failure.tool for failure in record.failures if not failure.id.startswith("end-"))
    return next(undone, None) or next(places, None)
