"""CEL conditions over JSON values."""

import contextlib
import functools
import math
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, field

import cel_expr_python.cel as cel

from gateway.config import cel_inputs, cel_macros
from gateway.config.cel_macros import EvaluationError, TooManySteps
from gateway.config.sql_reads import is_sql_read
from gateway.protocol.jsonvalue import Json, Number

# The variables that an expression can use, by when it is evaluated.
ON_CALL = ("args", "principal", "run")
ON_ANSWER = (*ON_CALL, "operation", "result", "text")
ON_RELEASE = (*ON_ANSWER, "earlier")
ON_BEFORE = (*ON_CALL, "state", "before")
ON_SENT = (*ON_ANSWER, "before")
ON_STATE = (*ON_SENT, "state")

_MOST_SMALL_INPUT_VALUES = 300
_PLAIN_PATH = re.compile(r"[a-z]+(\.[A-Za-z_][A-Za-z0-9_]*)*")
_TYPES = {"principal": cel.Type.STRING, "run": cel.Type.STRING}
_ARITHMETIC: dict[str, Callable[[float, float], float]] = {
    "_+_": operator.add,
    "_-_": operator.sub,
    "_*_": operator.mul,
    "_/_": operator.truediv,
}


class CannotEvaluate(Exception):
    """The message names the condition and quotes no value, so it is safe to log."""


def _mixed_operator(name: str, apply: Callable[[float, float], float]) -> cel.FunctionDecl:
    """CEL has no arithmetic between an int and a double, and JSON does not tell them apart."""
    orders = ([cel.Type.INT, cel.Type.DOUBLE], [cel.Type.DOUBLE, cel.Type.INT])
    overloads = [cel.Overload(f"{name}mixed{n}", cel.Type.DOUBLE, order, impl=apply) for n, order in enumerate(orders)]
    return cel.FunctionDecl(name, overloads)


@functools.cache
def _environment(variables: tuple[str, ...]) -> cel.Env:
    numbers = cel.CelExtension("mixed_numbers", [_mixed_operator(name, apply) for name, apply in _ARITHMETIC.items()])
    extensions = [numbers, cel.CelExtension("long_lists", cel_macros.chunk_functions())]
    of_any_value = cel.Overload("is_sql_read_dyn", cel.Type.BOOL, [cel.Type.DYN], impl=is_sql_read)
    extensions.append(cel.CelExtension("sql", [cel.FunctionDecl("is_sql_read", [of_any_value])]))
    return cel.NewEnv(variables={name: _TYPES.get(name, cel.Type.DYN) for name in variables}, extensions=extensions)


@dataclass(frozen=True)
class Expression:
    source: str
    _compiled: cel.Expression = field(compare=False, repr=False)
    _variables: tuple[str, ...] = field(compare=False, repr=False)
    _used: cel_inputs.UsedFields = field(compare=False, repr=False)

    @property
    def variables(self) -> set[str]:
        """The variables that it uses."""
        return set(self._used)

    def value(self, variables: dict[str, Json]) -> Json:
        """Raises CannotEvaluate."""
        inputs, converter, cause = {}, cel_inputs.Converter(), "a value is missing or cannot be used in that way"
        for name, used in self._used.items():
            # A variable that is left out fails the expression only if it is needed.
            try:
                if name in variables:
                    inputs[name] = converter.convert(variables[name], used)
            except cel_inputs.InputTooLarge:
                cause = f"`{name}` is too large ({cel_inputs.LIMIT})"
            except (ValueError, RecursionError, OverflowError):
                pass
        try:
            try:
                if converter.values > _MOST_SMALL_INPUT_VALUES:
                    return self._evaluate_large(self.source, inputs)
                return _evaluate(self._compiled, inputs)
            except TooManySteps:
                return cel_macros.evaluate_in_batches(self.source, inputs, self._evaluate_large)
        except TooManySteps:
            cause = f"it takes too many steps ({cel_macros.LIMIT})"
        except EvaluationError:
            pass
        raise CannotEvaluate(f"`{self.source}` cannot be evaluated: {cause}")

    def _evaluate_large(self, source: str, variables: dict[str, Json]) -> Json:
        declared = (*self._variables, *(name for name in variables if name not in self._variables))
        bound = {name: value for name, value in variables.items() if value is not cel_macros.UNBOUND}
        return _evaluate(_compile_for_large_input(source, declared), bound)

    def json_value(self, variables: dict[str, Json]) -> Json:
        """The value as JSON, with numbers kept exact where they are only copied. Raises CannotEvaluate."""
        # A plain path is followed outside CEL, which would round a long number.
        if _PLAIN_PATH.fullmatch(self.source):
            with contextlib.suppress(KeyError, TypeError):
                return functools.reduce(operator.getitem, self.source.split("."), variables)
        return from_cel(self.value(variables))

    def holds(self, variables: dict[str, Json]) -> bool:
        verdict = self.value(variables)
        if not isinstance(verdict, bool):
            raise CannotEvaluate(f"`{self.source}` gave neither true nor false")
        return verdict


def compile_expression(source: str, variables: tuple[str, ...], *, condition: bool = True) -> Expression:
    """Raises ValueError."""
    try:
        compiled = _environment(variables).compile(source)
    except RuntimeError as error:
        cause = re.sub(r"^.*?<input>:-?\d+:-?\d+: | \(in container ''\)", "", str(error).partition("\n")[0])
        hint = f" (it can use {', '.join(variables)})" if "undeclared" in cause else ""
        raise ValueError(f"not a valid CEL expression: {cause}{hint}") from None
    if condition and compiled.return_type() not in (cel.Type.BOOL, cel.Type.DYN):
        raise ValueError(f"a condition must give true or false, and this gives {compiled.return_type().name().lower()}")
    used = {name: fields for name, fields in cel_inputs.fields_used_by(source).items() if name in variables}
    return Expression(source, compiled, variables, used)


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


def from_cel(value: Json) -> Json:
    if isinstance(value, float):
        if not math.isfinite(value):
            raise CannotEvaluate("an expression gave a number that JSON cannot hold")
        return Number(repr(value))
    if isinstance(value, list):
        return [from_cel(item) for item in value]
    if isinstance(value, dict):
        return {str(key): from_cel(item) for key, item in value.items()}
    return value if isinstance(value, str | int | None) else str(value)
