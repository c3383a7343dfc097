"""Applies `since` and `until` to the parts of a run that are not read by a query of their own."""

from collections.abc import Iterable

from gateway.db.sql import Transaction
from gateway.ledger import call_log
from gateway.ledger.runs import CallRecord, Run
from gateway.protocol.jsonvalue import JsonObject
from gateway.runs import steps
from gateway.runs.history import RunHistory
from gateway.runs.record import RunRecord
from gateway.times import TimeRange, format_time, parse_time

_CALLS_AT_ONCE = 1000
_TIME_OF_LINE = {"call": "at", "event": "at", "operation": "sent_at", "approval": "asked_at"}


def calls_in(tx: Transaction, run: Run, within: TimeRange, after: int, limit: int) -> list[tuple[int, CallRecord]]:
    found: list[tuple[int, CallRecord]] = []
    while len(found) < limit and (more := call_log.entries(tx, run, after, _CALLS_AT_ONCE if within else limit)):
        found += [(number, entry) for number, entry in more if entry.seen.at in within]
        after = more[-1][0]
    return found[:limit]


def step_times(history: RunHistory) -> dict[str, int]:
    """When each step was first tried, by its id. One that never was dates from the start of its run."""
    return {
        step.id: step.writes[0].operation.created_at if step.writes else history.run.started_at
        for step in steps.steps_of(history).all
    }


def failures_in(record: RunRecord, within: TimeRange) -> list[JsonObject]:
    """A failure dates from its call or operation, or else from its step or the start of its run."""
    history, of_step = record.history, step_times(record.history)
    own = {write.operation.id: write.operation.created_at for write in history.writes}
    own |= {f"call-{number}": entry.seen.at for number, entry in record.calls}
    return [
        failure
        for failure in record.failures
        if own.get(failure["id"], of_step.get(failure["step"], history.run.started_at)) in within
    ]


def lines_in(record: RunRecord, lines: Iterable[JsonObject], within: TimeRange) -> list[JsonObject]:
    """Rules and steps have no time, and stay. The first line says that the record is only a part."""
    failures = {failure["id"] for failure in failures_in(record, within)}

    def belongs(line: JsonObject) -> bool:
        if field := _TIME_OF_LINE.get(line["type"]):
            return parse_time(line[field]) in within
        return line["type"] != "failure" or line["id"] in failures

    head, *body = filter(belongs, lines)
    bounds = {"since": within.since, "until": within.until}
    head |= {name: format_time(moment) for name, moment in bounds.items() if moment is not None}
    return [head | {"lines": len(body) + 1}, *body]
