"""Compares a run with what a person did. docs/reliability.md lists the fields of the result."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from difflib import get_close_matches
from enum import StrEnum

from gateway.core.operation import State
from gateway.protocol.jsonvalue import Json, JsonObject
from gateway.telemetry.masking import MASK, Mask
from gateway.tools.authoring.files import BadInput
from gateway.tools.reliability.arguments import ABSENT, MASKED, ComparedValue, Equality, normalized_name, without_cells
from gateway.tools.reliability.pairing import ComparedWrite, Pair, Side, pair_writes
from gateway.tools.reliability.records import Record, Verdict


class ComparisonResult(StrEnum):
    SAME = "same"
    UNNECESSARY = "unnecessary_operations"
    WRONG_END_STATE = "wrong_end_state"
    FAILED = "failed"
    OTHER_OPERATIONS = "other_operations"
    CANNOT_TELL = "cannot_tell"


_SUMMARIES = {
    ComparisonResult.SAME: "The same outcome.",
    ComparisonResult.UNNECESSARY: "The right end state, with unnecessary operations.",
    ComparisonResult.WRONG_END_STATE: "A wrong end state, though every call succeeded.",
    ComparisonResult.FAILED: "A wrong end state, and not every call succeeded.",
    ComparisonResult.OTHER_OPERATIONS: "The end conditions hold, but the operations are not the same.",
    ComparisonResult.CANNOT_TELL: "Cannot tell: nothing is missing or different, but something could not be compared.",
}
_WHY_END_NOT_READ = {
    Verdict.SHADOW: "The run was in shadow and changed nothing",
    Verdict.NO_END: "The run's plan has no `end` condition",
    Verdict.UNREAD: "The run's end conditions are unread or stale (--settle reads them)",
}
_TOTALS = {"total", "totals", "subtotal", "grandtotal", "sum"}
_EXPECTED_REFUSALS = ("approval_required", "in_progress")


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
    called = {normalized_name(call.tool) for call in record.calls} | {
        normalized_name(write.tool) for write in record.writes
    }
    for write in reference.writes:
        if write.typed and normalized_name(write.tool).rstrip(":") in _TOTALS - called:
            raise BadInput(f"{write.place}: this is a row of totals, and not an operation (remove it)")
    writing = {normalized_name(write.tool) for write in record.writes}
    reads = {
        normalized_name(rule.tool) for rule in record.rules if rule.effect == "read" and not rule.safeguards
    } - writing
    listed, reference = (
        reference,
        replace(reference, writes=[write for write in reference.writes if normalized_name(write.tool) not in reads]),
    )
    by_policy = {(rule.upstream, rule.tool): rule.safeguards.ignore for rule in record.rules if rule.safeguards}
    found = pair_writes(
        reference.writes,
        run.writes,
        lambda write: [*ignore, *map(".".join, by_policy.get((write.upstream or "", write.tool), ()))],
    )
    paired = {write for pair in found for write in (pair.expected, pair.got)}
    hidden = _masked_names([*run.writes, *run.open, *reference.writes])
    lists = {
        "missing": [_describe_write(write, hidden) for write in reference.writes if write not in paired],
        "differing": [
            _describe_values(pair, Equality.DIFFERENT, hidden) for pair in found if pair.count(Equality.DIFFERENT)
        ],
        "unnecessary": [_describe_write(write, hidden) for write in run.writes if write not in paired],
        "out_of_order": list(_out_of_order(run, reference, found)),
        "not_compared": [
            _describe_values(pair, Equality.UNKNOWN, hidden) for pair in found if pair.count(Equality.UNKNOWN)
        ],
        "in_doubt": [
            _describe_write(write, hidden) for write in (*run.writes, *run.open, *reference.writes) if write.in_doubt
        ],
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
        "unmet": [
            condition.detail for condition in record.head.end if condition.holds is False and not record.head.shadow
        ],
        "notes": list(_notes(record, reference, found, len(listed.writes) - len(reference.writes), lists)),
    }


def _outcome(verdict: Verdict, lists: dict[str, list[JsonObject]]) -> ComparisonResult:
    differs = lists["missing"] or lists["differing"] or lists["out_of_order"]
    if verdict is Verdict.FAILED or (differs and verdict is not Verdict.SUCCEEDED):
        return (
            ComparisonResult.FAILED if lists["unsuccessful"] or lists["in_doubt"] else ComparisonResult.WRONG_END_STATE
        )
    if differs:
        return ComparisonResult.OTHER_OPERATIONS
    if lists["not_compared"] or lists["in_doubt"]:
        return ComparisonResult.CANNOT_TELL
    return ComparisonResult.UNNECESSARY if lists["unnecessary"] else ComparisonResult.SAME


def _describe_write(write: ComparedWrite, hidden: set[str]) -> JsonObject:
    facts = {"at": write.place, "upstream": write.upstream, "tool": write.tool, "step": write.step}
    return facts | {"arguments": _mask_for(write, hidden)(without_cells(write.arguments))}


def _describe_values(pair: Pair, match: Equality, hidden: set[str]) -> JsonObject:
    mask = _mask_for(pair.expected, hidden)

    def shown(compared: ComparedValue) -> JsonObject:
        name, sides = ".".join(compared.path), {"expected": compared.expected, "got": compared.got}
        given = {side: mask({name: without_cells(value)})[name] for side, value in sides.items() if value is not ABSENT}
        return {"argument": name, **given, "why": compared.why}

    facts = {"at": pair.got.place, "against": pair.expected.place, "tool": pair.got.tool, "step": pair.got.step}
    return facts | {"arguments": [shown(compared) for compared in pair.values if compared.match is match]}


def _out_of_order(run: Side, reference: Side, found: list[Pair]) -> Iterator[JsonObject]:
    """The run's writes that break the order in either side's plan."""
    position = {write: index for index, write in enumerate(run.writes)}
    reported = set()
    for side, named in (
        (run, {write: write for write in run.writes}),
        (reference, {pair.expected: pair.got for pair in found}),
    ):
        places: dict[str | None, list[int]] = {}
        for write, made in named.items():
            places.setdefault(write.step, []).append(position[made])
        for step, earlier in ((step, name) for step, names in side.after.items() for name in names):
            if step in places and earlier in places and (first := min(places[step])) < min(places[earlier]):
                if (step, earlier) not in reported:
                    yield {
                        "at": run.writes[first].place,
                        "tool": run.writes[first].tool,
                        "step": step,
                        "after": earlier,
                    }
                reported.add((step, earlier))


def _unsuccessful(record: Record) -> Iterator[JsonObject]:
    for write in record.writes:
        if write.id in record.undone or write.state in (State.ERRORED, State.NOT_APPLIED, State.DENIED, State.HELD):
            yield {
                "at": write.id,
                "tool": write.tool,
                "why": "compensated" if write.id in record.undone else write.state,
            }
    for call in record.calls:
        if call.decision == "refused" and call.cause not in _EXPECTED_REFUSALS:
            yield {"at": None, "tool": call.tool, "why": f"refused ({call.cause})"}
        elif call.decision == "forwarded" and call.err:
            yield {"at": None, "tool": call.tool, "why": "errored"}


def _notes(
    record: Record, reference: Side, found: list[Pair], reads: int, lists: dict[str, list[JsonObject]]
) -> Iterator[str]:
    if record.verdict in _WHY_END_NOT_READ:
        yield f"{_WHY_END_NOT_READ[record.verdict]}, so its end state is inferred from its writes."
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
    unused = {value.path for value in typed if value.match is Equality.DIFFERENT and value.got is ABSENT}
    for path in sorted(
        unused - {value.path for value in typed if value.match is not Equality.DIFFERENT or value.got is not ABSENT}
    ):
        yield f'No write of the run has an argument "{".".join(path)}". If that column is a remark, --ignore it.'


def _masked_names(writes: Iterable[ComparedWrite]) -> set[str]:
    return {normalized_name(name) for write in writes for name, value in _fields(write.arguments) if value == MASK}


def _mask_for(write: ComparedWrite, hidden: set[str]) -> Mask:
    """Masks in a person's file what the gateway masked in the run: those names in any spelling, and their values."""
    arguments = without_cells(write.arguments)
    spellings = {
        (spelling,)
        for name, _ in _fields(arguments)
        for part in (name, *name.split("."))
        if normalized_name(part) in hidden
        for spelling in (name, part)
    }
    return Mask(spellings | {(name,) for name in hidden}, arguments)


def _fields(arguments: Json) -> Iterator[tuple[str, Json]]:
    pending = [arguments]
    while pending:
        if isinstance(value := pending.pop(), dict):
            yield from value.items()
        pending += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
