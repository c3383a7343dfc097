"""One model call's token usage, as a caller reports it."""

from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from gateway.names import checked_name
from gateway.protocol.jsonvalue import Json, Number


def _whole(value: object) -> object:
    return int(value.canonical()) if isinstance(value, Number) and value.canonical().isdigit() else value


_Count = Annotated[int, BeforeValidator(_whole), Field(strict=True, ge=0, le=10**12)]
_Name = Annotated[str, BeforeValidator(lambda value: checked_name(value, "it"))]


class Usage(BaseModel):
    """Cached tokens are part of input, and reasoning is part of output."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    id: _Name | None = None
    model: _Name | None = None
    input_tokens: _Count = 0
    output_tokens: _Count = 0
    cache_read_tokens: _Count = 0
    cache_creation_tokens: _Count = 0
    reasoning_tokens: _Count = 0

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def consistent(self) -> "Usage":
        """A part that exceeds its whole was counted beside it, as some providers do, and so is added to it."""
        cached, wholes = self.cache_read_tokens + self.cache_creation_tokens, {}
        if cached > self.input_tokens:
            wholes["input_tokens"] = self.input_tokens + cached
        if self.reasoning_tokens > self.output_tokens:
            wholes["output_tokens"] = self.output_tokens + self.reasoning_tokens
        return self.model_copy(update=wholes) if wholes else self


COUNTS = tuple(name for name in Usage.model_fields if name.endswith("_tokens"))


def parse_usage(value: Json) -> Usage:
    """Raises ValueError, naming each bad field."""
    if not isinstance(value, dict):
        raise ValueError("usage must be an object with input_tokens and output_tokens")
    if len(value) > 10 * len(Usage.model_fields):
        raise ValueError(f"usage has too many fields (its fields are {', '.join(Usage.model_fields)})")
    try:
        return Usage.model_validate({key: item for key, item in value.items() if item is not None})
    except ValidationError as error:
        raise ValueError("; ".join(_explain(str(item["loc"][0]), item["msg"]) for item in error.errors())) from None


def _explain(field: str, problem: str) -> str:
    if field not in Usage.model_fields:
        return f"usage has no field {field[:80]!r} (its fields are {', '.join(Usage.model_fields)})"
    if field.endswith("_tokens"):
        return f"usage.{field} must be a whole number from 0 to 10^12"
    return f"usage.{field}: {problem.removeprefix('Value error, ')}"
