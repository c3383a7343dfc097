"""What every part of a file has in common: it knows its fields, and names all that is wrong at once."""

from collections.abc import Collection, Iterator
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ModelWrapValidatorHandler,
    ValidationError,
    model_validator,
)
from pydantic_core import InitErrorDetails

from gateway.config import fields
from gateway.config.fields import Argument, OneOrMany

Arguments = Annotated[tuple[Argument, ...], OneOrMany]
MayBeEmpty = BeforeValidator(lambda value: {} if value is None else value)


def _switched(value: Any) -> Any:
    word = "" if isinstance(value, dict) else str(value).strip().lower()
    return {} if word in ("true", "yes", "on") or value is None else None if word in ("false", "no", "off") else value


Switch = BeforeValidator(_switched)
"""For a section that `true` gives with its defaults, and `false` leaves out."""


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, arbitrary_types_allowed=True)

    @classmethod
    def spelled_out(cls, value: Any) -> Any:
        """The mapping that a shorthand stands for."""
        return value

    @classmethod
    def problems(cls, given: Collection[str]) -> Iterator[tuple[tuple[str, ...], str]]:
        """What is wrong with these fields being given together, and where."""
        yield from ()

    @model_validator(mode="wrap")
    @classmethod
    def _only_known_fields(cls, value: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        value = cls.spelled_out(value)
        if not isinstance(value, dict):
            return handler(value)
        found = [((name,), cls._unknown(name)) for name in value if name not in cls.model_fields]
        given = [name for name, item in value.items() if item is not None]
        errors = [
            InitErrorDetails(type="value_error", loc=location, input=None, ctx={"error": ValueError(text)})
            for location, text in (*found, *cls.problems(given))
        ]
        if not errors:
            return handler(value)
        try:
            handler(value)
        except ValidationError as error:
            for item in error.errors():
                errors.append(InitErrorDetails(type=item["type"], loc=item["loc"], input=None, ctx=item.get("ctx", {})))
        raise ValidationError.from_exception_data(cls.__name__, errors)

    @classmethod
    def _unknown(cls, name: str) -> str:
        return f"unknown field ({fields.suggestion(name, cls.model_fields, 'the fields here are')})"
