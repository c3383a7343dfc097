"""Compares a run with what a person did. docs/reliability.md lists the fields of the result."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from difflib import get_close_matches
from enum import StrEnum

from gateway.core.operation import State
from gateway.protocol.jsonvalue import Json, JsonObject
from gateway.telemetry.masking import MASK, Mask
from gateway.tools.input_files import BadInput
from gateway.tools.reliability.arguments import ABSENT, MASKED, ComparedValue, Equality, loose_name, without_cells
from gateway.tools.reliability.pairing import ComparedWrite, Pair, Side, pair_writes
from gateway.tools.reliability.records import EndState, ParsedRecord

_WHY_END_NOT_READ = {
    EndState.SHADOW: "The run was in shadow and changed nothing",
    EndState.NO_END: "The run's plan has no `end` condition",
    EndState.UNREAD: "The run's end conditions are unread or stale (--settle reads them)",
}
_TOTALS = {"total", "totals", "subtotal", "grandtotal", "sum"}
_EXPECTED_REFUSALS = ("approval_required", "in_progress")


class CompareOutcome(StrEnum):
    SAME = "same"
    UNNECESSARY = "unnecessary_operations"
    WRONG_END_STATE = "wrong_end_state"
    FAILED = "failed"
    OTHER_OPERATIONS = "other_operations"
    CANNOT_TELL = "cannot_tell"


_SUMMARIES = {
    CompareOutcome.SAME: "The same outcome.",
    CompareOutcome.UNNECESSARY: "The right end state, with unnecessary operations.",
    CompareOutcome.WRONG_END_STATE: "A wrong end state, though every call succeeded.",
    CompareOutcome.FAILED: "A wrong end state, and not every call succeeded.",
    CompareOutcome.OTHER_OPERATIONS: "The end conditions hold, but the operations are not the same.",
    CompareOutcome.CANNOT_TELL: "Cannot tell: nothing is missing or different, but something could not be compared.",
}


def compare(run: Side, reference: Side, ignore: Sequence[str] = ()) -> JsonObject:
    """Compares a run with a reference. `ignore` adds patterns of arguments to the policy's. Raises BadInput."""
    if (record := run.record) is None:
        raise BadInput(f"{run.name}: this is a list of operations (name the run first, and then what a person did)")
    if reference.record and reference.record.head.identity == record.head.identity:
        raise BadInput(f"{run.name}: both sides are the same run (name the run, and then what a person did)")
    steps = {write.step for write in reference.writes}
    unknown = [name for names in reference.after.values() for name in names if name not in steps]
    if unknown and reference.record is None:
        raise BadInput(f'{reference.name}: "after" names the step "{unknown[0]}", and no operation has it')
    writing = {loose_name(write.tool) for write in record.writes}
    called = writing | {loose_name(call.tool) for call in record.calls}
    for write in reference.writes:
        if write.typed and loose_name(write.tool).rstrip(":") in _TOTALS - called:
            raise BadInput(f"{write.place}: this is a row of totals, and not an operation (remove it)")
    reads = {loose_name(rule.tool) for rule in record.rules if rule.effect == "read" and not rule.safeguards} - writing
    listed = len(reference.writes)
    reference = replace(reference, writes=[write for write in reference.writes if loose_name(write.tool) not in reads])
    by_policy = {(rule.upstream, rule.tool): rule.safeguards.ignore for rule in record.rules if rule.safeguards}

    def ignored(write: ComparedWrite) -> list[str]:
        return [*ignore, *map(".".join, by_policy.get((write.upstream or "", write.tool), ()))]

    found = pair_writes(reference.writes, run.writes, ignored)
    paired = {write for pair in found for write in (pair.expected, pair.got)}
    all_writes = [*run.writes, *run.open, *reference.writes]
    hidden = {loose_name(name) for write in all_writes for name, value in _fields(write.arguments) if value == MASK}
    lists = {
        "missing": [_describe_write(write, hidden) for write in reference.writes if write not in paired],
        "differing": _describe_pairs(found, Equality.DIFFERENT, hidden),
        "unnecessary": [_describe_write(write, hidden) for write in run.writes if write not in paired],
        "out_of_order": list(_out_of_order(run, reference, found)),
        "not_compared": _describe_pairs(found, Equality.UNKNOWN, hidden),
        "in_doubt": [_describe_write(write, hidden) for write in all_writes if write.in_doubt],
        "unsuccessful": list(_unsuccessful(record)),
    }
    outcome = _outcome(record.verdict, lists)
    return {
        "run": run.name,
        "against": reference.name,
        "outcome": outcome.value,
        "summary": _SUMMARIES[outcome],
        "judged_by": "operations" if record.verdict in _WHY_END_NOT_READ else "end_state",
        "shadow": record.head.shadow,
        "matched": sum(pair.count(Equality.EQUAL) == len(pair.values) for pair in found),
        **lists,
        "unmet": [] if record.head.shadow else [end.detail for end in record.head.end if end.holds is False],
        "notes": list(_notes(record, reference, found, listed - len(reference.writes), lists)),
    }


def _outcome(verdict: EndState, lists: dict[str, list[JsonObject]]) -> CompareOutcome:
    differs = lists["missing"] or lists["differing"] or lists["out_of_order"]
    if verdict is EndState.FAILED or (differs and verdict is not EndState.SUCCEEDED):
        return CompareOutcome.FAILED if lists["unsuccessful"] or lists["in_doubt"] else CompareOutcome.WRONG_END_STATE
    if differs:
        return CompareOutcome.OTHER_OPERATIONS
    if lists["not_compared"] or lists["in_doubt"]:
        return CompareOutcome.CANNOT_TELL
    return CompareOutcome.UNNECESSARY if lists["unnecessary"] else CompareOutcome.SAME


def _describe_write(write: ComparedWrite, hidden: set[str]) -> JsonObject:
    facts = {"at": write.place, "upstream": write.upstream, "tool": write.tool, "step": write.step}
    return facts | {"arguments": _mask_for(write, hidden)(without_cells(write.arguments))}


def _describe_pairs(pairs: list[Pair], match: Equality, hidden: set[str]) -> list[JsonObject]:
    """The pairs that have values which compared as `match`, each with those values."""

    def shown(compared: ComparedValue, mask: Mask) -> JsonObject:
        name, sides = ".".join(compared.path), {"expected": compared.expected, "got": compared.got}
        given = {side: mask({name: without_cells(value)})[name] for side, value in sides.items() if value is not ABSENT}
        return {"argument": name, **given, "why": compared.why}

    rows = []
    for pair in (pair for pair in pairs if pair.count(match)):
        mask = _mask_for(pair.expected, hidden)
        facts = {"at": pair.got.place, "against": pair.expected.place, "tool": pair.got.tool, "step": pair.got.step}
        rows.append(facts | {"arguments": [shown(value, mask) for value in pair.values if value.match is match]})
    return rows


def _out_of_order(run: Side, reference: Side, found: list[Pair]) -> Iterator[JsonObject]:
    """The run's writes that break the order in either side's plan."""
    position = {write: index for index, write in enumerate(run.writes)}
    reported = set()
    own, paired = {write: write for write in run.writes}, {pair.expected: pair.got for pair in found}
    for side, named in ((run, own), (reference, paired)):
        places: dict[str | None, list[int]] = {}
        for write, made in named.items():
            places.setdefault(write.step, []).append(position[made])
        for step, earlier in ((step, name) for step, names in side.after.items() for name in names):
            if step in places and earlier in places and (first := min(places[step])) < min(places[earlier]):
                if (step, earlier) not in reported:
                    early = run.writes[first]
                    yield {"at": early.place, "tool": early.tool, "step": step, "after": earlier}
                reported.add((step, earlier))


def _unsuccessful(record: ParsedRecord) -> Iterator[JsonObject]:
    for write in record.writes:
        if write.id in record.undone or write.state in (State.ERRORED, State.NOT_APPLIED, State.DENIED, State.HELD):
            why = "compensated" if write.id in record.undone else write.state
            yield {"at": write.id, "tool": write.tool, "why": why}
    for call in record.calls:
        if call.decision == "refused" and call.cause not in _EXPECTED_REFUSALS:
            yield {"at": None, "tool": call.tool, "why": f"refused ({call.cause})"}
        elif call.decision == "forwarded" and call.err:
            yield {"at": None, "tool": call.tool, "why": "errored"}


def _notes(
    record: ParsedRecord, reference: Side, found: list[Pair], reads: int, lists: dict[str, list[JsonObject]]
) -> Iterator[str]:
    if record.verdict in _WHY_END_NOT_READ:
        yield f"{_WHY_END_NOT_READ[record.verdict]}, so its end state is inferred from its writes."
        if lists["unnecessary"]:
            yield "Whether the unnecessary writes would do harm was not checked."
    if reference.record and reference.record.verdict is EndState.FAILED:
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
    used = {value.path for value in typed if value.match is not Equality.DIFFERENT or value.got is not ABSENT}
    for path in sorted({value.path for value in typed} - used):
        yield f'No write of the run has an argument "{".".join(path)}". If that column is a remark, --ignore it.'


def _mask_for(write: ComparedWrite, hidden: set[str]) -> Mask:
    """Masks in a person's file what the gateway masked in the run: those names in any spelling, and their values."""
    arguments = without_cells(write.arguments)
    spellings = {
        (spelling,)
        for name, _ in _fields(arguments)
        for part in (name, *name.split("."))
        if loose_name(part) in hidden
        for spelling in (name, part)
    }
    return Mask(spellings | {(name,) for name in hidden}, arguments)


def _fields(arguments: Json) -> Iterator[tuple[str, Json]]:
    pending = [arguments]
    while pending:
        if isinstance(value := pending.pop(), dict):
            yield from value.items()
        pending += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
