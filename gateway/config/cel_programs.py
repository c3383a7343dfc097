"""Compiles and runs CEL. Only a policy that has an expression loads this module, and with it the CEL library."""

import functools
import operator
import re
from collections.abc import Callable

import cel_expr_python.cel as cel

from gateway.config import cel_macros
from gateway.config.cel_macros import EvaluationError, TooManySteps
from gateway.config.sql_reads import is_sql_read
from gateway.protocol.jsonvalue import Json

_TYPES = {"principal": cel.Type.STRING, "run": cel.Type.STRING}
_ARITHMETIC: dict[str, Callable[[float, float], float]] = {
    "_+_": operator.add,
    "_-_": operator.sub,
    "_*_": operator.mul,
    "_/_": operator.truediv,
}


def _mixed_operator(name: str, apply: Callable[[float, float], float]) -> cel.FunctionDecl:
    """CEL has no arithmetic between an int and a double, and JSON does not tell them apart."""
    orders = ([cel.Type.INT, cel.Type.DOUBLE], [cel.Type.DOUBLE, cel.Type.INT])
    overloads = [cel.Overload(f"{name}mixed{n}", cel.Type.DOUBLE, order, impl=apply) for n, order in enumerate(orders)]
    return cel.FunctionDecl(name, overloads)


@functools.cache
def _environment(variables: tuple[str, ...]) -> cel.Env:
    numbers = cel.CelExtension("mixed_numbers", [_mixed_operator(name, apply) for name, apply in _ARITHMETIC.items()])
    extensions = [numbers, cel.CelExtension("long_lists", _chunk_functions())]
    of_any_value = cel.Overload("is_sql_read_dyn", cel.Type.BOOL, [cel.Type.DYN], impl=is_sql_read)
    extensions.append(cel.CelExtension("sql", [cel.FunctionDecl("is_sql_read", [of_any_value])]))
    return cel.NewEnv(variables={name: _TYPES.get(name, cel.Type.DYN) for name in variables}, extensions=extensions)


def _chunk_functions() -> list[cel.FunctionDecl]:
    """The methods that `with_chunked_maps` writes into an expression."""
    dyn = cel.Type.DYN
    split = [cel.Overload("split_list", dyn, [cel.Type.List(dyn)], True, cel_macros.in_chunks)]
    split += [cel.Overload("split_keys", dyn, [cel.Type.Map(dyn, dyn)], True, cel_macros.in_chunks)]
    join = [cel.Overload("join_lists", dyn, [cel.Type.List(dyn)], True, cel_macros.joined)]
    return [cel.FunctionDecl("onceward_split", split), cel.FunctionDecl("onceward_join", join)]


class Program:
    def __init__(self, source: str, variables: tuple[str, ...], *, condition: bool) -> None:
        """Raises ValueError."""
        self._variables = variables
        try:
            self._compiled = _environment(variables).compile(source)
        except RuntimeError as error:
            cause = re.sub(r"^.*?<input>:-?\d+:-?\d+: | \(in container ''\)", "", str(error).partition("\n")[0])
            hint = f" (it can use {', '.join(variables)})" if "undeclared" in cause else ""
            raise ValueError(f"not a valid CEL expression: {cause}{hint}") from None
        if condition and (gives := self._compiled.return_type()) not in (cel.Type.BOOL, cel.Type.DYN):
            raise ValueError(f"a condition must give true or false, and this gives {gives.name().lower()}")

    def evaluate(self, variables: dict[str, Json]) -> Json:
        """Raises TooManySteps or EvaluationError."""
        return _evaluate(self._compiled, variables)

    def evaluate_large(self, source: str, variables: dict[str, Json]) -> Json:
        """Like `evaluate`, with `map` and `filter` in chunks. `source` is this program's, or a part of it."""
        declared = (*self._variables, *(name for name in variables if name not in self._variables))
        bound = {name: value for name, value in variables.items() if value is not cel_macros.UNBOUND}
        return _evaluate(_compile_for_large_input(source, declared), bound)


def _evaluate(compiled: cel.Expression, variables: dict[str, Json]) -> Json:
    try:
        result = compiled.eval(data=variables)
        if result.type() != cel.Type.ERROR:
            return result.plain_value()
    except (RuntimeError, ValueError, TypeError) as error:
        if "Iteration budget exceeded" in str(error):
            raise TooManySteps from None
    raise EvaluationError


@functools.lru_cache(256)
def _compile_for_large_input(source: str, variables: tuple[str, ...]) -> cel.Expression:
    return _environment(variables).compile(cel_macros.with_chunked_maps(source))
