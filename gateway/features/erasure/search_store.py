"""What an erasure looks for, what it has found so far, and how it reads a whole table a little at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, TypeVar

from sqlalchemy import ColumnElement, Select, bindparam, tuple_

from gateway.config.conditions import CannotEvaluate
from gateway.config.config import Config, UpstreamConfig
from gateway.core.identity import Intent, matching_case
from gateway.db.sql import Row, Statement, Transaction
from gateway.features.erasure.rules import Subject, names_in

_Found = TypeVar("_Found")

_SLICE_SECONDS = 0.01


@dataclass
class SubjectSearch:
    subject: Subject
    config: Config
    operations: set[str] = field(default_factory=set)
    """The subject's operations, those of an earlier erasure included."""
    runs: set[str] = field(default_factory=set)
    """The ids of the runs that had to do with the subject."""

    def is_about_subject(self, upstream: UpstreamConfig | None, call: Intent) -> bool | None:
        """What today's rule says of a stored call. None if it names nobody."""
        if upstream is None:
            return None
        rule = upstream.policy.rule_for(call.tool)
        if not any(variant.subject for variant in rule.variants):
            return None
        try:
            expression = matching_case(rule, call.arguments, call.principal, call.run).subject
            names = names_in(expression, call.variables) if expression else None
        except CannotEvaluate:
            return self.subject.is_surely_named_in(call.arguments) or None
        return self.subject.name in names if names else None


class Pages:
    """A query's rows in the order of `key`, whose columns end each row.

    The query must filter nothing out, or one page could take as long as the whole table.
    """

    def __init__(self, query: Select[Any], key: Sequence[ColumnElement[Any]], size: int) -> None:
        self._names = [f"after_{number}" for number in range(len(key))]
        page = query.add_columns(*(column.label(None) for column in key)).order_by(*key).limit(size)
        self._first, self._next = (
            Statement(page),
            Statement(page.where(tuple_(*key) > tuple_(*map(bindparam, self._names)))),
        )

    def look_through(
        self, tx: Transaction, after: Row | None, look: Callable[[Transaction, Row], _Found | None]
    ) -> tuple[list[_Found], Row | None]:
        """Gives what `look` found in the next rows, and the key to go on after, which is None at the end."""
        rows = tx.rows(self._next, **dict(zip(self._names, after, strict=True))) if after else tx.rows(self._first)
        found, reached, until = [], None, monotonic() + _SLICE_SECONDS
        for row in rows:
            reached = row[-len(self._names) :]
            if (one := look(tx, row)) is not None:
                found.append(one)
            if monotonic() > until:
                break
        return found, reached
