"""Runs CEL's macros over long lists. The library has two faults there, and no setting for either.

- It stops an evaluation after 10,000 steps. `evaluate_in_batches` runs a macro on one batch of its list at a time.
- `map` and `filter` copy their result at each step, which takes seconds for 9,000 items. `with_chunked_maps` rewrites
  them to work on short chunks.
"""

import functools
import itertools
import operator
import re
from collections.abc import Callable
from typing import NamedTuple

from gateway.config.cel_inputs import fields_of, tokens
from gateway.protocol.jsonvalue import Json
from gateway.protocol.messages import MOST_VALUES

LIMIT = f"a condition can go through at most {MOST_VALUES:,} items, and 10,000 inside each of them"
UNBOUND: Json = object()
"""The value of a variable that is declared and has none."""

_MACROS = ("all", "exists", "exists_one", "filter", "map")
_BATCH, _MOST_BATCHES, _CHUNK = 9_000, 40, 100
# Chunks pass through Python, and only JSON's types come back as they were.
_MAY_MAP_TO_OTHER_TYPES = re.compile(
    r"""\bmap\s*\(.*(\b(timestamp|duration|uint|bytes|type)\s*\(|\du\b|\bb["'])""", re.I | re.S
)

_Evaluate = Callable[[str, dict[str, Json]], Json]


class TooManySteps(Exception):
    pass


class EvaluationError(Exception):
    pass


class _Macro(NamedTuple):
    """In `args.items.all(i, i > 0)`, the target is `args.items` and the arguments are `i, i > 0`."""

    start: int
    end: int
    target: list[str]
    name: str
    name_start: int
    arguments: str


def _macros_in(source: str) -> list[_Macro]:
    """In the order in which they start."""
    unclosed, found = [], []
    for token in tokens(source):
        if token["call"] or token[0] == "(":
            unclosed.append(token)
        elif token[0] == ")" and (call := unclosed.pop())["call"]:
            *target, name = fields_of(call["path"])
            arguments = source[call.end() : token.start()]
            found.append(_Macro(call.start(), token.end(), target, name, call.end("path") - len(name), arguments))
    return sorted(macro for macro in found if macro.name in _MACROS)


def in_chunks(items: Json) -> Json:
    items = list(items)
    return [items[start : start + _CHUNK] for start in range(0, len(items), _CHUNK)]


def joined(chunks: Json) -> Json:
    return list(itertools.chain.from_iterable(chunks))


def with_chunked_maps(source: str) -> str:
    """The same expression, with each `map` and `filter` taking time in proportion to its list."""
    if _MAY_MAP_TO_OTHER_TYPES.search(source):
        return source
    macros = [macro for macro in _macros_in(source) if macro.name in ("map", "filter")]
    insertions = [(macro.name_start, "onceward_split().map(onceward_chunk, onceward_chunk.") for macro in macros]
    insertions += [(macro.end, ").onceward_join()") for macro in macros]
    for position, text in sorted(insertions, reverse=True):
        source = source[:position] + text + source[position:]
    return source


def evaluate_in_batches(source: str, variables: dict[str, Json], evaluate: _Evaluate) -> Json:
    """Replaces each outermost macro over a variable's list by its result. Raises TooManySteps or EvaluationError."""
    variables, batches, position = dict(variables), itertools.count(1), 0

    def evaluate_batch(source: str, items: list[Json]) -> Json:
        if next(batches) > _MOST_BATCHES:
            raise TooManySteps
        return evaluate(source, variables | {"onceward_items": items})

    while macro := next((macro for macro in _macros_in(source) if macro.start >= position), None):
        before, position = source[: macro.start], macro.end
        try:
            items = functools.reduce(operator.getitem, macro.target, variables)
        except (KeyError, TypeError):
            continue
        # After a dot, the target is a field of some other expression, and not a variable.
        if isinstance(items, list | dict) and not before.rstrip().endswith("."):
            name = f"onceward_macro_{len(variables)}"
            variables[name] = _run_macro(macro, list(items), evaluate_batch)
            source, position = before + name + source[macro.end :], macro.start
    return evaluate(source, variables)


def _run_macro(macro: _Macro, items: list[Json], evaluate_batch: Callable[[str, list[Json]], Json]) -> Json:
    """UNBOUND if it fails. Reading that is an error too, which `&&` and `||` can still overlook."""
    source = f"onceward_items.{'filter' if macro.name == 'exists_one' else macro.name}({macro.arguments})"
    results, start, size = [], 0, _BATCH
    while start < len(items):
        try:
            results.append(evaluate_batch(source, items[start : start + size]))
        except EvaluationError:
            results.append(UNBOUND)
        except TooManySteps:
            if size == 1:
                raise
            size = max(size // 3, 1)
            continue
        # As in CEL, one item that decides the answer outweighs an error at another.
        if macro.name in ("all", "exists") and results[-1] is (macro.name == "exists"):
            return results[-1]
        start += size
    if UNBOUND in results:
        return UNBOUND
    if macro.name in ("all", "exists"):
        return macro.name == "all"
    return len(joined(results)) == 1 if macro.name == "exists_one" else joined(results)
