"""Reads recorded calls, and the decisions that are expected of them."""

import difflib
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from gateway.config.config import ANONYMOUS
from gateway.config.fields import suggestion
from gateway.config.load import LONE_POLICY
from gateway.core.identity import Intent
from gateway.core.refusals import Cause
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import Json, JsonObject, as_object
from gateway.protocol.messages import checked_name
from gateway.tools.input_files import BadInput, read_records

SENT, STOPPED = "sent", "stopped"
FORWARDED, EXECUTED, REPLAYED = "forwarded", "executed", "replayed"

_EXPECTABLE = (SENT, STOPPED, FORWARDED, EXECUTED, REPLAYED, *sorted({cause.reason for cause in Cause}))
_LABELS = {"accidental": STOPPED, "intended": SENT}
_NOT_CALLS = ("run", "rule", "step", "operation", "approval", "event", "failure")
"""The other lines of a run's exported record."""
_FIELDS = "tool args arguments run key step principal upstream turn result hash err lost confirmed expect".split()


@dataclass(frozen=True, slots=True)
class Recorded:
    place: str
    index: int
    """The call's position in its run, from 0."""
    intent: Intent
    turn: str | None
    result: JsonObject | None
    """An MCP tool result, or None if the upstream's reply was lost."""
    expect: str | None
    confirmed: bool = False
    """The model made this call through `onceward_repeat`, after an identical one was refused."""

    @property
    def outcome(self) -> str:
        return "unknown" if self.result is None else "errored" if self.result.get("isError") else "succeeded"


def read_calls(path: Path, upstreams: Collection[str], default_upstream: str | None) -> list[Recorded]:
    """Reads a file of calls. `default_upstream` is the upstream of a call that names none. Raises BadInput."""
    calls = []
    counts: Counter[str | None] = Counter()
    for place, fields in _flattened(path):
        try:
            intent = _intent(fields, upstreams, default_upstream)
            expect = None if fields.get("expect") is None else _expectation(fields["expect"])
            turn, result, confirmed = _name(fields, "turn"), _result(fields), _flag(fields, "confirmed")
            calls.append(Recorded(place, counts[intent.run], intent, turn, result, expect, confirmed))
        except ValueError as error:
            raise BadInput(f"{place}: {error}") from None
        counts[intent.run] += 1
    if not calls:
        raise BadInput(f"{path}: there are no calls in it")
    return calls


def with_expectations(calls: list[Recorded], path: Path) -> list[Recorded]:
    """Adds a file's expectations to the calls. Raises BadInput, also for one that names no recorded call."""
    by_place = {(call.intent.run, call.index): call for call in calls}
    records = list(read_records(path))
    if not records:
        raise BadInput(f"{path}: there are no expectations in it")
    for place, record in records:
        fields = as_object(record)
        try:
            run, index = _name(fields, "run") or _name(fields, "id"), fields.get("call", fields.get("repeat"))
            if type(index) is not int:
                raise ValueError('needs "call": the position of the call in its run, from 0')
            if (call := by_place.get((run, index))) is None:
                raise ValueError(f"the recording has no call {index} in the run {run or 'that has no name'}")
            if fields.get("tool", call.intent.tool) != call.intent.tool:
                raise ValueError(f"call {index} of that run is to {call.intent.tool} (positions start at 0)")
            expect = _expectation(fields.get("expect", fields.get("label")))
            if call.expect not in (None, expect):
                raise ValueError(f'this call is already expected to be "{call.expect}" (keep one)')
        except ValueError as error:
            raise BadInput(f"{place}: {error}") from None
        by_place[run, index] = replace(call, expect=expect)
    return list(by_place.values())


def _flattened(path: Path) -> Iterator[tuple[str, JsonObject]]:
    episodes: dict[str, str] = {}
    unconfirmed: set[str] = set()
    for place, record in read_records(path):
        if not isinstance(record, dict):
            raise BadInput(f'{place}: expected a call, as in {{"tool": "pay", "args": {{}}}}')
        if record.get("type") in _NOT_CALLS or (record.get("type") == "call" and _refused_for_outside_cause(record)):
            continue
        if record.get("type") == "call" and "args" not in record and "content" in record:
            # Calls that were identical stay so, though their arguments were not captured.
            record = record | {"args": {"(not captured)": record["content"]}}
        if record.get("type") == "call" and record.get("reason") == Cause.REPEAT_UNCONFIRMED.reason:
            unconfirmed.add(str(record.get("content")))
        elif record.get("decision") == EXECUTED and (content := str(record.get("content"))) in unconfirmed:
            unconfirmed.remove(content)
            record = record | {"confirmed": True}
        if "calls" not in record:
            yield place, record
            continue
        if not isinstance(record["calls"], list):
            raise BadInput(f'{place}: "calls" must be a list')
        run = record.get("id", record.get("run", place[-200:]))
        if (first := episodes.setdefault(str(run), place)) != place:
            raise BadInput(f"{place}: the episode at {first} has the same id (each is a run, so give each its own)")
        for index, call in enumerate(record["calls"]):
            yield f"{place}: calls[{index}]", {"run": run} | as_object(call)


def _refused_for_outside_cause(call: JsonObject) -> bool:
    """Whether the call was refused because of a state, a plan, a person or an outage. A replay has none of these."""
    reasons = ("precondition_failed", "run_stopped", "approval_denied", "ledger_unavailable", "overloaded")
    return call.get("reason") in reasons or call.get("cause") in ("off_plan", "upstream_unavailable")


def _intent(fields: JsonObject, upstreams: Collection[str], default_upstream: str | None) -> Intent:
    # Recorders add their own fields. But a misspelling of ours would silently switch a check off.
    for name in fields.keys() - _FIELDS:
        if close := difflib.get_close_matches(name.strip().lower().replace("error", "err"), _FIELDS, 1, 0.8):
            raise ValueError(f'unknown field "{name}" (did you mean "{close[0]}"?)')
    tool = checked_name(fields.get("tool"), '"tool"')
    arguments = fields.get("args", fields.get("arguments"))
    if not isinstance(arguments, dict | None) or jsonvalue.has_lone_surrogate(arguments):
        raise ValueError('"args" must be an object, with no lone surrogate in it')
    upstream = LONE_POLICY if list(upstreams) == [LONE_POLICY] else _name(fields, "upstream") or default_upstream
    if upstream is None or upstream not in upstreams:
        raise ValueError(f'name one of the upstreams, with "upstream" or --upstream: {", ".join(upstreams)}')
    run, key, step = (_name(fields, name) for name in ("run", "key", "step"))
    return Intent(_name(fields, "principal") or ANONYMOUS, upstream, tool, arguments or {}, run, key, step)


def _name(fields: JsonObject, name: str) -> str | None:
    return None if fields.get(name) is None else checked_name(fields[name], f'"{name}"')


def _flag(fields: JsonObject, name: str) -> bool:
    if not isinstance(fields.get(name), bool | None):
        raise ValueError(f'"{name}" must be true or false')
    return bool(fields.get(name))


def _result(fields: JsonObject) -> JsonObject | None:
    result = fields.get("result", fields.get("hash"))
    if not isinstance(as_object(result).get("content"), list):
        text = result if isinstance(result, str) else jsonvalue.encode(result).decode()
        result = {"content": [] if result is None else [{"type": "text", "text": text}]}
    return None if _flag(fields, "lost") else as_object(result) | ({"isError": True} if _flag(fields, "err") else {})


def _expectation(value: Json) -> str:
    word = str(value).strip().lower()
    if (word := _LABELS.get(word, word)) not in _EXPECTABLE:
        raise ValueError(f'"expect" cannot be "{value}" ({suggestion(word, _EXPECTABLE, "choose from")})')
    return word
