"""The SQL conditions for a range of time."""

from typing import Any

from sqlalchemy import ColumnElement

from gateway.db.tables.operations import operations
from gateway.times import DAY, TimeRange, start_of_ids


def conditions_on(moment: ColumnElement[Any], within: TimeRange) -> list[ColumnElement[bool]]:
    since, until = within.since, within.until
    return [*([] if since is None else [moment >= since]), *([] if until is None else [moment < until])]


def of_operations(within: TimeRange) -> list[ColumnElement[bool]]:
    """Ids sort by age, so their index bounds the search. Early ids are by the wall clock, hence the day's slack."""
    found = conditions_on(operations.c.created_at, within)
    if within.since is not None:
        found.append(operations.c.id >= start_of_ids("op", max(within.since - DAY, 0)))
    if within.until is not None:
        found.append(operations.c.id < start_of_ids("op", within.until + DAY))
    return found
