"""CEL conditions over JSON values."""

import contextlib
import functools
import math
import operator
import re
from dataclasses import dataclass, field
from typing import Protocol

from gateway.config import cel_inputs, cel_macros
from gateway.config.cel_macros import EvaluationError, TooManySteps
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


class CannotEvaluate(Exception):
    """The message names the condition and quotes no value, so it is safe to log."""


class _Program(Protocol):
    """What `cel_programs` compiles. pydantic reads the annotations below, so they cannot name that module."""

    def evaluate(self, variables: dict[str, Json]) -> Json: ...

    def evaluate_large(self, source: str, variables: dict[str, Json]) -> Json: ...


@dataclass(frozen=True)
class Expression:
    source: str
    _program: _Program = field(compare=False, repr=False)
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
                    return self._program.evaluate_large(self.source, inputs)
                return self._program.evaluate(inputs)
            except TooManySteps:
                return cel_macros.evaluate_in_batches(self.source, inputs, self._program.evaluate_large)
        except TooManySteps:
            cause = f"it takes too many steps ({cel_macros.LIMIT})"
        except EvaluationError:
            pass
        raise CannotEvaluate(f"`{self.source}` cannot be evaluated: {cause}")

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
    from gateway.config.cel_programs import Program

    program = Program(source, variables, condition=condition)
    used = {name: fields for name, fields in cel_inputs.fields_used_by(source).items() if name in variables}
    return Expression(source, program, used)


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
