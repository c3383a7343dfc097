"""Runs CEL's macros over long lists. The library stops an evaluation at 10,000 steps, and has no setting for that.

A macro over a variable's list is evaluated on one stretch of the list at a time, and replaced by its result.
"""

import functools
import operator
from collections.abc import Callable

from gateway.policy.cel_inputs import fields_of, tokens
from gateway.protocol.answers import MOST_VALUES
from gateway.protocol.jsonvalue import Json

LIMIT = f"a condition can go through at most {MOST_VALUES:,} items, and 10,000 inside each of them"

UNBOUND: Json = object()
"""The value of a variable that is declared and has none."""

_MACROS = ("all", "exists", "exists_one", "filter", "map")
_STRETCH = 9_000
_MOST_EVALUATIONS = 40

Evaluate = Callable[[str, dict[str, Json]], Json]
"""Raises TooManySteps or Failed."""


class TooManySteps(Exception):
    pass


class Failed(Exception):
    pass


def in_stretches(source: str, variables: dict[str, Json], evaluate: Evaluate) -> Json:
    """For an expression that has raised TooManySteps. Raises that again, or Failed."""
    variables, allowed = dict(variables), iter(range(_MOST_EVALUATIONS))

    def counted(source: str, variables: dict[str, Json]) -> Json:
        if next(allowed, None) is None:
            raise TooManySteps
        return evaluate(source, variables)

    done = position = 0
    while found := _next_macro(source, position):
        start, end, fields, macro, arguments = found
        try:
            items = functools.reduce(operator.getitem, fields, variables)
        except (KeyError, TypeError):
            items = None
        if not isinstance(items, list | dict):
            position = end
            continue
        name, done = f"onceward_macro_{done}", done + 1
        try:
            variables[name] = _apply(macro, arguments, list(items), variables, counted)
        except Failed:
            # Reading an unbound variable is an error too, which `&&` and `||` may yet overlook.
            variables[name] = UNBOUND
        source, position = source[:start] + name + source[end:], start
    return evaluate(source, variables)


def _next_macro(source: str, position: int) -> tuple[int, int, list[str], str, str] | None:
    """Where the next macro that is inside no other starts and ends, its list's path, its name, and its arguments."""
    opening, level = None, 0
    for token in tokens(source, position):
        if opening is None:
            if token["call"] and fields_of(token["path"])[-1] in _MACROS:
                opening, level = token, 1
        elif (level := level + bool(token["call"] or token[0] == "(") - (token[0] == ")")) == 0:
            *fields, macro = fields_of(opening["path"])
            of_an_expression = source[: opening.start()].rstrip().endswith(".")
            arguments = source[opening.end() : token.start()]
            return opening.start(), token.end(), [""] if of_an_expression or not fields else fields, macro, arguments
    return None


def _apply(macro: str, arguments: str, items: list[Json], variables: dict[str, Json], evaluate: Evaluate) -> Json:
    source = f"onceward_items.{'filter' if macro == 'exists_one' else macro}({arguments})"
    results, failed, start, stretch = [], False, 0, _STRETCH
    while start < len(items):
        try:
            result = evaluate(source, variables | {"onceward_items": items[start : start + stretch]})
        except TooManySteps:
            if stretch == 1:
                raise
            stretch = max(stretch // 3, 1)
            continue
        except Failed:
            failed = True
        else:
            # As in CEL, one item that decides outweighs an error at another.
            if macro in ("all", "exists") and result is (macro == "exists"):
                return result
            results.append(result)
        start += stretch
    if failed:
        raise Failed
    if macro in ("all", "exists"):
        return macro == "all"
    joined = [item for result in results for item in result]
    return len(joined) == 1 if macro == "exists_one" else joined
