"""A benchmark's episode as a trial. Its reward stands in for the end state."""

from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from msgspec import Struct

from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import JsonObject, Number
from gateway.tools.reliability.records import BadRecord, Verdict
from gateway.tools.reliability.trials import LEFT_STANDING, REPEATED, Incident, Trial, Use


class _Call(Struct, frozen=True):
    tool: str
    args: dict[str, Any] | None = None
    kind: Literal["w", "r", "n"] = "w"
    err: bool = False


class _Episode(Struct, frozen=True):
    id: str | int
    reward: Any
    calls: list[_Call] = []
    task: str | int | None = None
    variant: str | int | None = None
    group: str | None = None
    principal: str | None = None


def trial_in(line: JsonObject) -> Trial:
    """Reads a benchmark's episode as a trial. Its reward stands for the end state. Raises BadRecord."""
    try:
        episode = msgspec.convert(line, _Episode)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise BadRecord(f"this is not an episode: {error}") from None
    for index in (index for index, call in enumerate(episode.calls) if not call.tool.strip()):
        raise BadRecord(f'calls[{index}] names no tool (fill in its "tool", or remove the call)')
    verdict, (group, principal, task) = _verdict(episode.reward), _names(str(episode.id))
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
        uses=tuple(Use(None, tool, applied=any(call.tool == tool for call in made)) for tool in {call.tool for call in writes}),
        critical=tuple(Incident(call.tool, LEFT_STANDING) for call in made if verdict is Verdict.FAILED),
        unnecessary=tuple(_repeats(made)),
        went_wrong_at=next((call.tool for call in episode.calls if call.err), None),
    )


def _verdict(reward: object) -> Verdict:
    if reward is None:
        return Verdict.NO_END
    score = float(reward.text) if isinstance(reward, Number) else reward
    if not (isinstance(score, int | float) and 0 <= score <= 1):
        raise BadRecord('"reward" must be a number from 0 to 1, where only 1 is a success')
    return Verdict.SUCCEEDED if score == 1 else Verdict.FAILED


def _names(name: str) -> tuple[str | None, str | None, str | None]:
    """The group, principal and task in `GROUP/TASK/TRIAL` or `GROUP/AGENT/TASK`. A trial is a number."""
    match name.split("/"):
        case [group, *task, trial] if trial.isdigit():
            return group if task else None, None, "/".join([group, *task])
        case [group, first, *agent, task]:
            return group, "/".join([first, *agent]), f"{group}/{task}"
    return None, None, None


def _repeats(writes: list[_Call]) -> Iterator[Incident]:
    seen = set()
    for call in writes:
        if jsonvalue.has_lone_surrogate(call.args):
            continue
        if (content := (call.tool, jsonvalue.canonical(call.args or {}))) in seen:
            yield Incident(call.tool, REPEATED)
        seen.add(content)
