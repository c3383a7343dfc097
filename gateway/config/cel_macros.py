"""Runs CEL's macros over long lists, which the library does badly in two ways and has no settings for.

It stops an evaluation at 10,000 steps. So a macro over a variable's list is evaluated on one stretch of the list at a
time, and replaced by its result. And `map` and `filter` copy their result at each step, which takes seconds for 9,000
items. So they are rewritten to work on short pieces.
"""

import functools
import operator
import re
from collections.abc import Callable

import cel_expr_python.cel as cel

from gateway.config.cel_inputs import fields_of, tokens
from gateway.protocol.answers import MOST_VALUES
from gateway.protocol.jsonvalue import Json

LIMIT = f"a condition can go through at most {MOST_VALUES:,} items, and 10,000 inside each of them"

UNBOUND: Json = object()
"""The value of a variable that is declared and has none."""

_MACROS = ("all", "exists", "exists_one", "filter", "map")
_STRETCH = 9_000
_PIECE = 20
# Pieces pass through Python, and only JSON's types come back as they were.
_MAY_MAP_TO_OTHER_TYPES = re.compile(
    r"""\bmap\s*\(.*(\b(timestamp|duration|uint|bytes|type)\s*\(|\du\b|\bb["'])""", re.I | re.S
)
_MOST_EVALUATIONS = 40

Evaluate = Callable[[str, dict[str, Json]], Json]
"""Raises TooManySteps or Failed."""


class TooManySteps(Exception):
    pass


class Failed(Exception):
    pass


def _split(items: list[Json]) -> list[list[list[Json]]]:
    pieces = [items[start : start + _PIECE] for start in range(0, len(items), _PIECE)]
    return [pieces[start : start + _PIECE] for start in range(0, len(pieces), _PIECE)]


def _split_keys(members: dict[Json, Json]) -> list[list[list[Json]]]:
    return _split(list(members))


def _join(groups: list[list[list[Json]]]) -> list[Json]:
    return [item for pieces in groups for piece in pieces for item in piece]


def _method(name: str, *ways: tuple[cel.Type, Callable[[Json], Json]]) -> cel.FunctionDecl:
    overloads = [cel.Overload(f"{name}{n}", cel.Type.DYN, [of], True, impl) for n, (of, impl) in enumerate(ways)]
    return cel.FunctionDecl(name, overloads)


def functions() -> list[cel.FunctionDecl]:
    """Those that `in_pieces` uses."""
    a_list, a_map = cel.Type.List(cel.Type.DYN), cel.Type.Map(cel.Type.DYN, cel.Type.DYN)
    return [
        _method("onceward_split", (a_list, _split), (a_map, _split_keys)),
        _method("onceward_join", (a_list, _join)),
    ]


def in_pieces(source: str) -> str:
    """The same expression, with each `map` and `filter` taking time in proportion to its list."""
    if _MAY_MAP_TO_OTHER_TYPES.search(source):
        return source
    written, position, closers = [], 0, []
    for token in tokens(source):
        if token["call"] and (macro := fields_of(token["path"])[-1]) in ("map", "filter"):
            name_at = token.end("path") - len(macro)
            opening = "onceward_split().map(onceward_group, onceward_group.map(onceward_piece, onceward_piece."
            written += [source[position:name_at], opening]
            position = name_at
            closers.append(")).onceward_join()")
        elif token["call"] or token[0] == "(":
            closers.append("")
        elif token[0] == ")":
            written += [source[position : token.end()], closers.pop()]
            position = token.end()
    return "".join([*written, source[position:]])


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
