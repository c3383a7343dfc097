"""Holds a run against what a person did. docs/reliability.md lists the fields of the result."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from difflib import get_close_matches
from enum import StrEnum

from gateway.core.operation import State
from gateway.protocol.jsonvalue import JsonObject
from gateway.telemetry.masking import MASK
from gateway.tools.authoring.files import BadInput
from gateway.tools.reliability.writes import Act, Side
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
    """Compares a run with a reference. `ignore` adds patterns of arguments to the policy's. Raises BadInput."""
    if (record := run.record) is None:
        raise BadInput(f"{run.name}: this is a list of operations (name the run first, and then what a person did)")
    if reference.record and reference.record.head.identity == record.head.identity:
        raise BadInput(f"{run.name}: both sides are the same run (name the run, and then what a person did)")
    steps = {write.step for write in reference.writes}
    for name in (name for names in reference.after.values() for name in names if name not in steps):
        if reference.record is None:
            raise BadInput(f'{reference.name}: "after" names the step "{name}", and no operation has it')
    called = {folded(call.tool) for call in record.calls} | {folded(write.tool) for write in record.writes}
    for write in reference.writes:
        if write.typed and folded(write.tool).rstrip(":") in _TOTALS - called:
            raise BadInput(f"{write.place}: this is a row of totals, and not an operation (remove it)")
    writing = {folded(write.tool) for write in record.writes}
    reads = {folded(rule.tool) for rule in record.rules if rule.effect == "read" and not rule.safeguards} - writing
    listed, reference = (
        reference,
        replace(reference, writes=[write for write in reference.writes if folded(write.tool) not in reads]),
    )
    by_policy = {(rule.upstream, rule.tool): rule.safeguards.ignore for rule in record.rules if rule.safeguards}
    found = pairs(
        reference.writes, run.writes, lambda write: [*ignore, *map(".".join, by_policy.get((write.upstream or "", write.tool), ()))]
    )
    paired = {write for pair in found for write in (pair.expected, pair.got)}
    hidden = masked_names([*run.writes, *run.open, *reference.writes])
    lists = {
        "missing": [_act(write, hidden) for write in reference.writes if write not in paired],
        "differing": [_values(pair, Match.DIFFERENT, hidden) for pair in found if pair.count(Match.DIFFERENT)],
        "unnecessary": [_act(write, hidden) for write in run.writes if write not in paired],
        "out_of_order": list(_out_of_order(run, reference, found)),
        "not_compared": [_values(pair, Match.UNKNOWN, hidden) for pair in found if pair.count(Match.UNKNOWN)],
        "in_doubt": [_act(write, hidden) for write in (*run.writes, *run.open, *reference.writes) if write.in_doubt],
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
        "matched": sum(pair.count(Match.EQUAL) == len(pair.values) for pair in found),
        **lists,
        "unmet": [condition.detail for condition in record.head.end if condition.holds is False and not record.head.shadow],
        "notes": list(_notes(record, reference, found, len(listed.writes) - len(reference.writes), lists)),
    }


def _outcome(verdict: Verdict, lists: dict[str, list[JsonObject]]) -> Outcome:
    differs = lists["missing"] or lists["differing"] or lists["out_of_order"]
    if verdict is Verdict.FAILED or (differs and verdict is not Verdict.SUCCEEDED):
        return Outcome.FAILED if lists["unsuccessful"] or lists["in_doubt"] else Outcome.WRONG_END_STATE
    if differs:
        return Outcome.OTHER_OPERATIONS
    if lists["not_compared"] or lists["in_doubt"]:
        return Outcome.CANNOT_TELL
    return Outcome.UNNECESSARY if lists["unnecessary"] else Outcome.SAME


def _act(write: Act, hidden: set[str]) -> JsonObject:
    facts = {"at": write.place, "upstream": write.upstream, "tool": write.tool, "step": write.step}
    return facts | {"arguments": mask_for(write, hidden)(plain(write.arguments))}


def _values(pair: Pair, match: Match, hidden: set[str]) -> JsonObject:
    mask = mask_for(pair.expected, hidden)

    def shown(compared: Held) -> JsonObject:
        name, sides = ".".join(compared.path), {"expected": compared.expected, "got": compared.got}
        given = {side: mask({name: plain(value)})[name] for side, value in sides.items() if value is not ABSENT}
        return {"argument": name, **given, "why": compared.why}

    facts = {"at": pair.got.place, "against": pair.expected.place, "tool": pair.got.tool, "step": pair.got.step}
    return facts | {"arguments": [shown(compared) for compared in pair.values if compared.match is match]}


def _out_of_order(run: Side, reference: Side, found: list[Pair]) -> Iterator[JsonObject]:
    """The run's writes that break the order in either side's plan."""
    position = {write: index for index, write in enumerate(run.writes)}
    reported = set()
    for side, named in ((run, {write: write for write in run.writes}), (reference, {pair.expected: pair.got for pair in found})):
        places: dict[str | None, list[int]] = {}
        for write, made in named.items():
            places.setdefault(write.step, []).append(position[made])
        for step, earlier in ((step, name) for step, names in side.after.items() for name in names):
            if step in places and earlier in places and (first := min(places[step])) < min(places[earlier]):
                if (step, earlier) not in reported:
                    yield {"at": run.writes[first].place, "tool": run.writes[first].tool, "step": step, "after": earlier}
                reported.add((step, earlier))


def _unsuccessful(record: Record) -> Iterator[JsonObject]:
    for write in record.writes:
        if write.id in record.undone or write.state in (State.ERRORED, State.NOT_APPLIED, State.DENIED, State.HELD):
            yield {"at": write.id, "tool": write.tool, "why": "compensated" if write.id in record.undone else write.state}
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
    if not reference.writes:
        yield f"{reference.name} has no writes."
    tools = {write.tool.casefold(): write.tool for write in record.writes}
    for name in sorted({row["tool"] for row in lists["missing"]}) if reference.record is None else ():
        if name not in tools.values() and (close := get_close_matches(name.casefold(), tools, 1, 0.85)):
            yield f'The run never called "{name}". Is that a slip for "{tools[close[0]]}"?'
    if reads:
        yield f"Reads are not compared, and {reads} in {reference.name} were left out."
    if any(value.why == MASKED for pair in found for value in pair.values):
        yield "A masked value is neither equal nor different. --ignore NAME leaves it out."
    if any(not pair.values and MASK in str(pair.got.arguments) for pair in found):
        yield "Some masked values count as equal, because the gateway's digests of the two calls are."
    if any(row["why"] == "errored" and row["at"] for row in lists["unsuccessful"]):
        yield "A write that errored counts as not made, though a server may commit and then fail."
    typed = [value for pair in found if pair.expected.typed for value in pair.values]
    unused = {value.path for value in typed if value.match is Match.DIFFERENT and value.got is ABSENT}
    for path in sorted(unused - {value.path for value in typed if value.match is not Match.DIFFERENT or value.got is not ABSENT}):
        yield f'No write of the run has an argument "{".".join(path)}". If that column is a remark, --ignore it.'
