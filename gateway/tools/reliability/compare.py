"""Holds a run against what a person did. docs/reliability.md lists the fields of the result."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from difflib import get_close_matches
from enum import StrEnum

from gateway.core.operation import State
from gateway.protocol.jsonvalue import JsonObject
from gateway.telemetry.masking import MASK
from gateway.tools.authoring.files import BadInput
from gateway.tools.reliability.acts import Act, Side
from gateway.tools.reliability.cells import folded
from gateway.tools.reliability.differences import ABSENT, MASKED, Held, Match, plain
from gateway.tools.reliability.hiding import mask_for, masked_names
from gateway.tools.reliability.pairing import Pair, pairs
from gateway.tools.reliability.records import Record, Verdict


class Outcome(StrEnum):
    SAME = "same"
    UNNECESSARY = "unnecessary_operations"
    WRONG_END_STATE = "wrong_end_state"
    FAILED = "failed"
    OTHER_OPERATIONS = "other_operations"
    CANNOT_TELL = "cannot_tell"


_IN_WORDS = {
    Outcome.SAME: "The same outcome.",
    Outcome.UNNECESSARY: "The right end state, with unnecessary operations.",
    Outcome.WRONG_END_STATE: "A wrong end state, though every call succeeded.",
    Outcome.FAILED: "A wrong end state, and not every call succeeded.",
    Outcome.OTHER_OPERATIONS: "The end conditions hold, but the operations are not the same.",
    Outcome.CANNOT_TELL: "Cannot tell: nothing is missing or different, but something could not be compared.",
}
_NOT_READ = {
    Verdict.SHADOW: "The run was in shadow and changed nothing",
    Verdict.NO_END: "The run's plan has no `end` condition",
    Verdict.UNREAD: "The run's end conditions are unread or stale (--settle reads them)",
}
_TOTALS = {"total", "totals", "subtotal", "grandtotal", "sum"}
_INVITED = ("approval_required", "in_progress")


def compare(run: Side, reference: Side, ignore: Sequence[str] = ()) -> JsonObject:
    """`ignore` has patterns of arguments that do not count, besides the policy's. Raises BadInput."""
    if (record := run.record) is None:
        raise BadInput(f"{run.name}: this is a list of operations (name the run first, and then what a person did)")
    if reference.record and reference.record.head.identity == record.head.identity:
        raise BadInput(f"{run.name}: both sides are the same run (name the run, and then what a person did)")
    steps = {it.step for it in reference.acts}
    for name in (name for names in reference.after.values() for name in names if name not in steps):
        if reference.record is None:
            raise BadInput(f'{reference.name}: "after" names the step "{name}", and no operation has it')
    called = {folded(it.tool) for it in record.calls} | {folded(it.tool) for it in record.writes}
    for it in (it for it in reference.acts if it.typed and folded(it.tool).rstrip(":") in _TOTALS - called):
        raise BadInput(f"{it.place}: this is a row of totals, and not an operation (remove it)")
    writing = {folded(it.tool) for it in record.writes}
    reads = {folded(it.tool) for it in record.rules if it.effect == "read" and not it.safeguards} - writing
    listed, reference = (
        reference,
        replace(reference, acts=[it for it in reference.acts if folded(it.tool) not in reads]),
    )
    by_policy = {(it.upstream, it.tool): it.safeguards.ignore for it in record.rules if it.safeguards}
    found = pairs(
        reference.acts, run.acts, lambda it: [*ignore, *map(".".join, by_policy.get((it.upstream or "", it.tool), ()))]
    )
    paired = {act for it in found for act in (it.expected, it.got)}
    hidden = masked_names([*run.acts, *run.open, *reference.acts])
    lists = {
        "missing": [_act(it, hidden) for it in reference.acts if it not in paired],
        "differing": [_values(it, Match.DIFFERENT, hidden) for it in found if it.count(Match.DIFFERENT)],
        "unnecessary": [_act(it, hidden) for it in run.acts if it not in paired],
        "out_of_order": list(_out_of_order(run, reference, found)),
        "not_compared": [_values(it, Match.UNKNOWN, hidden) for it in found if it.count(Match.UNKNOWN)],
        "in_doubt": [_act(it, hidden) for it in (*run.acts, *run.open, *reference.acts) if it.in_doubt],
        "unsuccessful": list(_unsuccessful(record)),
    }
    outcome = _outcome(record.verdict, lists)
    return {
        "run": run.name,
        "against": reference.name,
        "outcome": outcome.value,
        "summary": _IN_WORDS[outcome],
        "judged_by": "operations" if record.verdict in _NOT_READ else "end_state",
        "shadow": record.head.shadow,
        "matched": sum(it.count(Match.EQUAL) == len(it.values) for it in found),
        **lists,
        "unmet": [it.detail for it in record.head.end if it.holds is False and not record.head.shadow],
        "notes": list(_notes(record, reference, found, len(listed.acts) - len(reference.acts), lists)),
    }


def _outcome(verdict: Verdict, lists: dict[str, list[JsonObject]]) -> Outcome:
    apart = lists["missing"] or lists["differing"] or lists["out_of_order"]
    if verdict is Verdict.FAILED or (apart and verdict is not Verdict.SUCCEEDED):
        return Outcome.FAILED if lists["unsuccessful"] or lists["in_doubt"] else Outcome.WRONG_END_STATE
    if apart:
        return Outcome.OTHER_OPERATIONS
    if lists["not_compared"] or lists["in_doubt"]:
        return Outcome.CANNOT_TELL
    return Outcome.UNNECESSARY if lists["unnecessary"] else Outcome.SAME


def _act(act: Act, hidden: set[str]) -> JsonObject:
    facts = {"at": act.place, "upstream": act.upstream, "tool": act.tool, "step": act.step}
    return facts | {"arguments": mask_for(act, hidden)(plain(act.arguments))}


def _values(pair: Pair, match: Match, hidden: set[str]) -> JsonObject:
    mask = mask_for(pair.expected, hidden)

    def shown(it: Held) -> JsonObject:
        name, sides = ".".join(it.path), {"expected": it.expected, "got": it.got}
        given = {side: mask({name: plain(value)})[name] for side, value in sides.items() if value is not ABSENT}
        return {"argument": name, **given, "why": it.why}

    facts = {"at": pair.got.place, "against": pair.expected.place, "tool": pair.got.tool, "step": pair.got.step}
    return facts | {"arguments": [shown(it) for it in pair.values if it.match is match]}


def _out_of_order(run: Side, reference: Side, found: list[Pair]) -> Iterator[JsonObject]:
    """Each side's plan is held against the order in which the run made the writes."""
    position = {act: index for index, act in enumerate(run.acts)}
    said = set()
    for side, named in ((run, {it: it for it in run.acts}), (reference, {it.expected: it.got for it in found})):
        places: dict[str | None, list[int]] = {}
        for act, made in named.items():
            places.setdefault(act.step, []).append(position[made])
        for step, earlier in ((step, it) for step, names in side.after.items() for it in names):
            if step in places and earlier in places and (first := min(places[step])) < min(places[earlier]):
                if (step, earlier) not in said:
                    yield {"at": run.acts[first].place, "tool": run.acts[first].tool, "step": step, "after": earlier}
                said.add((step, earlier))


def _unsuccessful(record: Record) -> Iterator[JsonObject]:
    for it in record.writes:
        if it.id in record.undone or it.state in (State.ERRORED, State.NOT_APPLIED, State.DENIED, State.HELD):
            yield {"at": it.id, "tool": it.tool, "why": "compensated" if it.id in record.undone else it.state}
    for call in record.calls:
        if call.decision == "refused" and call.cause not in _INVITED:
            yield {"at": None, "tool": call.tool, "why": f"refused ({call.cause})"}
        elif call.decision == "forwarded" and call.err:
            yield {"at": None, "tool": call.tool, "why": "errored"}


def _notes(
    record: Record, reference: Side, found: list[Pair], reads: int, lists: dict[str, list[JsonObject]]
) -> Iterator[str]:
    if record.verdict in _NOT_READ:
        yield f"{_NOT_READ[record.verdict]}, so its end state is inferred from its writes."
        if lists["unnecessary"]:
            yield "Whether the unnecessary writes would do harm was not checked."
    if reference.record and reference.record.verdict is Verdict.FAILED:
        yield f"The end conditions of {reference.name} itself do not hold."
    if not reference.acts:
        yield f"{reference.name} has no writes."
    tools = {it.tool.casefold(): it.tool for it in record.writes}
    for name in sorted({it["tool"] for it in lists["missing"]}) if reference.record is None else ():
        if name not in tools.values() and (close := get_close_matches(name.casefold(), tools, 1, 0.85)):
            yield f'The run never called "{name}". Is that a slip for "{tools[close[0]]}"?'
    if reads:
        yield f"Reads are not compared, and {reads} in {reference.name} were left out."
    if any(it.why == MASKED for pair in found for it in pair.values):
        yield "A masked value is neither equal nor different. --ignore NAME leaves it out."
    if any(not it.values and MASK in str(it.got.arguments) for it in found):
        yield "Some masked values count as equal, because the gateway's digests of the two calls are."
    if any(it["why"] == "errored" and it["at"] for it in lists["unsuccessful"]):
        yield "A write that errored counts as not made, though a server may commit and then fail."
    typed = [it for pair in found if pair.expected.typed for it in pair.values]
    unused = {it.path for it in typed if it.match is Match.DIFFERENT and it.got is ABSENT}
    for path in sorted(unused - {it.path for it in typed if it.match is not Match.DIFFERENT or it.got is not ABSENT}):
        yield f'No write of the run has an argument "{".".join(path)}". If that column is a remark, --ignore it.'
