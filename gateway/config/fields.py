"""What settings are declared with: `Section`, `Choice`, shorthands, and the types of value that a field can take.

Each says how a value is read from YAML, what a wrong one is told, and how it appears in the JSON Schema.
"""

import base64
import binascii
import dataclasses
import difflib
import fnmatch
import functools
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from enum import StrEnum
from typing import Annotated, Any, Self, dataclass_transform
from urllib.parse import urlsplit

from pydantic import (
    BeforeValidator,
    Field,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    ModelWrapValidatorHandler,
    PlainValidator,
    TypeAdapter,
    ValidateAs,
    ValidationError,
    WithJsonSchema,
    model_validator,
    with_config,
)
from pydantic_core import CoreSchema, InitErrorDetails, PydanticUseDefault, core_schema

from gateway.config import conditions
from gateway.config.conditions import Expression
from gateway.protocol.jsonvalue import JsonObject
from gateway.protocol.messages import checked_name
from gateway.times import parse_duration

ArgumentPath = tuple[str, ...]
NamedExpressions = tuple[tuple[str, Expression], ...]
FieldProblems = Iterator[tuple[tuple[str, ...], str]]
"""Each problem's field, or () for the whole section, and its message."""

SQLITE_PREFIX = "sqlite:///"
OPERATOR_TOKEN_VARIABLE = "ONCEWARD_OPERATOR_TOKEN"
_PLAIN_PATH = re.compile(r"args(\.[A-Za-z_][A-Za-z0-9_]*)+")
_NULL = {"type": "null"}


@with_config(extra="ignore")  # `_validate` reports unknown fields itself, with a suggestion.
@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(dataclasses.field,))
@dataclass(frozen=True)
class Section:
    """A YAML mapping with fixed fields. Each subclass becomes a frozen dataclass.

    Its annotations are applied only when it is parsed, so constructing, copying and reading one cost nothing extra.
    """

    def __init_subclass__(cls, *, kw_only: bool = True) -> None:
        dataclass(frozen=True, kw_only=kw_only)(cls)

    @classmethod
    def parse(cls, value: Any) -> Self:
        """Raises ValidationError, with every problem at once."""
        section: Self = _adapter(cls).validate_python(value)
        return section

    @classmethod
    def field_names(cls) -> list[str]:
        """The names that the fields have in YAML."""
        return [field.metadata.get("alias", field.name) for field in dataclasses.fields(cls)]

    @classmethod
    def combination_problems(cls, given: Collection[str]) -> FieldProblems:
        """Override to refuse fields that are given together, or one without another."""
        yield from ()

    def finish(self, given: Collection[str]) -> Self:
        """Override to work out one field from another, or to raise ValueError. Runs once every field is valid."""
        return self

    @model_validator(mode="wrap")
    @classmethod
    def _validate(cls, value: Any, validate_fields: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(value, dict):
            return validate_fields(value)
        known, given = cls.field_names(), [name for name, item in value.items() if item is not None]
        unknown = [
            ((name,), f"unknown field ({suggestion(name, known, 'the fields here are')})")
            for name in value
            if name not in known
        ]
        errors = [
            InitErrorDetails(type="value_error", loc=location, input=None, ctx={"error": ValueError(text)})
            for location, text in (*unknown, *cls.combination_problems(given))
        ]
        if not errors:
            return validate_fields(value).finish(given)
        try:
            validate_fields(value)
        except ValidationError as error:
            for item in error.errors():
                errors.append(InitErrorDetails(type=item["type"], loc=item["loc"], input=None, ctx=item.get("ctx", {})))
        raise ValidationError.from_exception_data(cls.__name__, errors)


_adapter: Callable[[type], TypeAdapter[Any]] = functools.cache(TypeAdapter)


class Choice(StrEnum):
    """A field that takes one of a few words, in any letter case."""

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_plain_validator_function(cls._parse)

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: CoreSchema, handler: GetJsonSchemaHandler) -> JsonObject:
        return words_schema(*(choice.value for choice in cls))

    @classmethod
    def _parse(cls, value: object) -> Self:
        text = _text(value, f"one of {', '.join(cls)}")
        try:
            return cls(text.lower())
        except ValueError:
            raise ValueError(f'unknown value "{text}" ({suggestion(text, cls, "choose from")})') from None


@dataclass(frozen=True)
class Shorthand:
    """An annotation that lets a field be written in another way too."""

    expand: Callable[[Any], Any]
    """Turns what was written into the long form."""
    schemas: Callable[[JsonObject], list[JsonObject]]
    """Given the long form's JSON Schema, the schemas of all that may be written."""

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_before_validator_function(self.expand, handler(source))

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: GetJsonSchemaHandler) -> JsonObject:
        return {"anyOf": self.schemas(handler(schema))}


def words_schema(*words: str) -> JsonObject:
    """Editors complete from the enum. The pattern lets in any letter case, for which JSON Schema has no flag."""
    any_case = ("".join(f"[{letter}{letter.upper()}]" for letter in word) for word in words)
    return {"anyOf": [{"enum": list(words)}, _text_schema("|".join(any_case))]}


def given_schema(name: str) -> JsonObject:
    """Matches a section in which this field has a value. To the loader, a field with no value is not given."""
    return {"required": [name], "properties": {name: {"not": _NULL}}}


def _text_schema(pattern: str, least: int | None = None) -> JsonObject:
    """To an editor, a number without quotes is not text. `least` lets whole numbers in."""
    number = {} if least is None else {"type": ["string", "integer"], "minimum": least}
    return {"type": "string", "pattern": rf"^\s*({pattern})\s*$"} | number


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _default_if_empty(value: Any) -> Any:
    if value is None:
        raise PydanticUseDefault
    return value


def _not_empty(value: Any) -> Any:
    """A protection that was left blank, or indented wrongly, must not be read as switched off."""
    if value is None:
        raise ValueError("this is empty (fill it in, or remove it)")
    return value


def _without_null(schema: JsonObject) -> list[JsonObject]:
    return [option for option in schema["anyOf"] if option != _NULL]


def _switched(value: Any) -> Any:
    word = "" if isinstance(value, dict) else str(value).strip().lower()
    if word in ("false", "no", "off"):
        return None
    return {} if value is None or word in ("true", "yes", "on") else value


OneOrMany = Shorthand(as_list, lambda schema: [schema, schema["items"]])
"""For a tuple: one item may be written without a list."""
MayBeEmpty = Shorthand(_default_if_empty, lambda schema: [schema, _NULL])
"""For a field with a default: written with no value, it takes the default."""
NotEmpty = Shorthand(_not_empty, _without_null)
"""For `X | None`: the field may be left out, but not left blank."""
OrFalse = Shorthand(
    lambda value: None if _not_empty(value) is False else value,
    lambda schema: [*_without_null(schema), {"const": False}],
)
"""For `SomeSection | None`: like NotEmpty, and `false` switches the section off, as a case may need to."""
Switch = Shorthand(
    _switched, lambda schema: [schema, {"type": "boolean"}, words_schema("true", "false", "yes", "no", "on", "off")]
)
"""For `SomeSection | None` whose fields all have defaults: `true` gives those, and `false` switches it off."""


def as_pairs(mapping_type: Any, *, sort: bool = False) -> ValidateAs:
    """Reads a mapping into a tuple of pairs, which keeps a rule hashable."""
    return ValidateAs(mapping_type, lambda mapping: tuple(sorted(mapping.items()) if sort else mapping.items()))


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def url(self, scheme: str = "http") -> str:
        """How a program on this machine reaches this address."""
        return f"{scheme}://{Address({'0.0.0.0': '127.0.0.1', '::': '::1'}.get(self.host, self.host), self.port)}"


USUAL_ADDRESS = Address("127.0.0.1", 8484)


def suggestion(wrong: str, known: Iterable[str], otherwise: str) -> str:
    """Names the closest known word, or lists them all after the words `otherwise`."""
    known = list(known)
    close = difflib.get_close_matches(wrong.lower().replace("-", "_"), known, n=1)
    return f'did you mean "{close[0]}"?' if close else f"{otherwise} {', '.join(known)}"


def matches_tool(patterns: Iterable[str], upstream: str, tool: str) -> bool:
    """Each pattern is for `TOOL` or for `UPSTREAM/TOOL`."""
    return any(fnmatch.fnmatchcase(f"{upstream}/{tool}" if "/" in pattern else tool, pattern) for pattern in patterns)


def _text(value: object, wanted: str) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"expected {wanted}")
    return value.strip()


def _duration(value: object) -> int:
    text = _text(value, "a duration such as 30s")
    if re.fullmatch(r"[0-9.]+", text):
        raise ValueError(f'a duration needs a unit (did you mean "{text}s"? the units are ms, s, m, h and d)')
    return parse_duration(text.lower() if text[-1] != "M" else text)


def _count(value: object) -> int:
    text = _text(str(value) if type(value) is int else value, "a whole number")
    if not re.fullmatch(r"[0-9][0-9_]{0,17}", text):
        raise ValueError(f'"{text}" is not a whole number of 0 or more (write plain digits, as in 400000)')
    return int(text.replace("_", ""))


def _positive(value: object) -> int:
    if (count := _count(value)) == 0:
        raise ValueError("must be 1 or more")
    return count


def _amount(value: object) -> Decimal:
    text = _text(str(value) if type(value) is int else value, "a number")
    if not re.fullmatch(r"[0-9][0-9_]{0,29}(\.[0-9]{0,20})?|\.[0-9]{1,20}", text):
        raise ValueError(f'"{text}" is not a number of 0 or more (write digits and a point, with no sign, as in 2.50)')
    return Decimal(text.replace("_", ""))


def _fraction(value: object) -> float:
    if (fraction := _amount(value)) > 1:
        raise ValueError("must be from 0 to 1 (a tenth is 0.1)")
    return float(fraction)


def _period(value: object) -> int | None:
    """None stands for `run`."""
    try:
        return None if str(value).strip().lower() == "run" else _duration(value)
    except ValueError as error:
        raise ValueError(f"expected run, or a duration: {error}") from None


def _pattern(value: object) -> re.Pattern[str]:
    try:
        return re.compile(_text(value, "a regular expression"))
    except re.error as error:
        raise ValueError(f"not a regular expression: {error.msg}") from None


def _signing_key(value: object) -> bytes:
    """Standard Webhooks writes a key as whsec_ and base64. Any other text is the key itself."""
    text = _text(value, "a secret")
    try:
        key = base64.b64decode(text[6:], validate=True) if text.startswith("whsec_") else text.encode()
    except (binascii.Error, ValueError):
        raise ValueError("what follows whsec_ must be base64") from None
    if len(key) < 16:
        raise ValueError("a secret needs 16 bytes or more (make one with `echo whsec_$(openssl rand -base64 32)`)")
    return key


def _size(value: object) -> int:
    found = re.fullmatch(r"([1-9][0-9]{0,11}) ?(b|kib|mib|gib)", _text(value, "a size such as 16MiB").lower())
    if found is None:
        raise ValueError("expected a size with its unit, as in 16MiB (the units are B, KiB, MiB and GiB)")
    return int(found[1]) << 10 * ("b", "kib", "mib", "gib").index(found[2])


def _word(value: object) -> str:
    """An argument or a variable for a program. YAML reads `true` as a boolean, so it is turned back into text."""
    text = str(value).lower() if isinstance(value, bool) else value
    if not isinstance(text, str) or "\0" in text:
        raise ValueError("expected text")
    return text


def _command(value: Any) -> Any:
    if isinstance(value, str) and len(value.split()) > 1:
        raise ValueError("no shell splits this (write it as a list, as in [npx, -y, some-server])")
    return as_list(value)


def _argument(value: object) -> ArgumentPath:
    text = _text(value, "the name of an argument")
    if text.startswith("args."):
        raise ValueError(
            f'this takes the name of an argument, not an expression (did you mean "{text[5:]}"? '
            f'for an argument that is itself named args, write ".{text}")'
        )
    if "," in text:
        raise ValueError(f"this would be one argument with a comma in its name (write a list, as in [{text}])")
    return tuple(text.removeprefix(".").split("."))


def _key_part(value: object) -> ArgumentPath | Expression:
    text = _text(value, "a CEL expression such as args.order.id")
    # A plain path is followed outside CEL, which would round a long number.
    if _PLAIN_PATH.fullmatch(text):
        return tuple(text.split(".")[1:])
    return conditions.compile_expression(text, conditions.ON_CALL, condition=False)


def _expression(variables: tuple[str, ...], *, condition: bool = True) -> PlainValidator:
    wanted = "a CEL condition" if condition else 'a CEL expression in quotes, as in "args.id" or "\'some text\'"'

    def compile_source(value: object) -> Expression:
        source = str(value).lower() if isinstance(value, bool) else _text(value, wanted)
        if not condition and re.fullmatch(r"0[0-9]+|[0-9]+(-[0-9]+)+", source):
            raise ValueError(f"CEL would work this out as a number (for text, write \"'{source}'\")")
        return conditions.compile_expression(source, variables, condition=condition)

    return PlainValidator(compile_source)


def parse_address(value: object) -> Address:
    host, _, port = _text(value, "HOST:PORT").rpartition(":")
    if (
        not re.fullmatch(r"[\w.-]+|\[[0-9A-Fa-f:.]+\]", host)
        or not re.fullmatch(r"[0-9]{1,5}", port)
        or int(port) > 65535
    ):
        raise ValueError("expected HOST:PORT, as in 127.0.0.1:8484")
    return Address(host.strip("[]").lower(), int(port))


def _url(value: object) -> str:
    wanted = "an http:// or https:// URL, as in http://127.0.0.1:9000/mcp"
    text = _text(value, wanted)
    try:
        parts = urlsplit(text)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or re.search(r"[\x00-\x20\x7f]", text):
        raise ValueError(f"expected {wanted}")
    if "@" in parts.netloc:
        raise ValueError("the URL holds a user name (put credentials under headers)")
    return text


def parse_ledger(value: object) -> str:
    wanted = "sqlite:///FILE or postgresql://USER:PASSWORD@HOST/DATABASE"
    scheme, _, rest = _text(value, wanted).partition("://")
    scheme = scheme.partition("+")[0].lower()
    if scheme in ("postgresql", "postgres"):
        return f"postgresql://{rest}"
    if scheme != "sqlite" or not rest.startswith("/"):
        raise ValueError(f"expected {wanted}")
    if rest == "/" or ":memory:" in rest or "mode=memory" in rest:
        raise ValueError("the ledger must be a file, because one in memory forgets every write when the gateway stops")
    return SQLITE_PREFIX + rest[1:]


def _matching(pattern: str, wanted: str) -> Callable[[object], str]:
    def check(value: object) -> str:
        if not re.fullmatch(pattern, text := _text(value, wanted)):
            raise ValueError(f"expected {wanted}")
        return text

    return check


_DURATION = r"[0-9]+(\.[0-9]+)? ?([mM]?[sS]|[mhHdD])"
Duration = Annotated[int, PlainValidator(_duration), WithJsonSchema(_text_schema(_DURATION))]
Count = Annotated[int, PlainValidator(_count), WithJsonSchema(_text_schema("[0-9][0-9_]*", least=0))]
Positive = Annotated[int, PlainValidator(_positive), WithJsonSchema(_text_schema("[0-9][0-9_]*", least=1))]
Size = Annotated[int, PlainValidator(_size), WithJsonSchema(_text_schema("[1-9][0-9]* ?([kKmMgG][iI])?[bB]"))]
_DECIMAL = WithJsonSchema({"type": ["string", "number"], "pattern": r"^\s*[0-9_]*\.?[0-9]*\s*$", "minimum": 0})
Amount = Annotated[Decimal, PlainValidator(_amount), _DECIMAL]
Fraction = Annotated[float, PlainValidator(_fraction), _DECIMAL]
Period = Annotated[int | None, PlainValidator(_period), WithJsonSchema(_text_schema(f"[rR][uU][nN]|{_DURATION}"))]
Pattern = Annotated[re.Pattern[str], PlainValidator(_pattern), WithJsonSchema({"type": "string"})]
SigningKey = Annotated[bytes, PlainValidator(_signing_key), WithJsonSchema({"type": "string"})]
Word = Annotated[str, PlainValidator(_word)]
Command = Annotated[tuple[Word, ...], Shorthand(_command, OneOrMany.schemas), Field(min_length=1)]
VariableName = Annotated[str, PlainValidator(_matching(r"[^=\0]+", "the name of an environment variable"))]
Argument = Annotated[ArgumentPath, PlainValidator(_argument)]
Arguments = Annotated[tuple[Argument, ...], OneOrMany]
KeyPart = Annotated[ArgumentPath | Expression, PlainValidator(_key_part)]
# The first word of each name says which of the sets of variables in conditions.py the expression can use.
CallCondition = Annotated[Expression, _expression(conditions.ON_CALL)]
AnswerCondition = Annotated[Expression, _expression(conditions.ON_ANSWER)]
ReleaseCondition = Annotated[Expression, _expression(conditions.ON_RELEASE)]
BeforeCondition = Annotated[Expression, _expression(conditions.ON_BEFORE)]
StateCondition = Annotated[Expression, _expression(conditions.ON_STATE)]
CallValue = Annotated[Expression, _expression(conditions.ON_CALL, condition=False)]
BeforeValue = Annotated[Expression, _expression(conditions.ON_BEFORE, condition=False)]
ShadowValue = Annotated[Expression, _expression((*conditions.ON_BEFORE, "operation"), condition=False)]
SentValue = Annotated[Expression, _expression(conditions.ON_SENT, condition=False)]
ResultValue = Annotated[Expression, _expression((*conditions.ON_STATE, "added"), condition=False)]
StateValue = Annotated[Expression, _expression(conditions.ON_STATE, condition=False)]
Line = Annotated[str, PlainValidator(_matching(r"[^\x00-\x1f\x7f]{1,255}", "one line of up to 255 characters"))]
Listen = Annotated[Address, PlainValidator(parse_address)]
Url = Annotated[str, PlainValidator(_url)]
LedgerUrl = Annotated[str, PlainValidator(parse_ledger)]
Name = Annotated[str, PlainValidator(_matching(r"[A-Za-z0-9][\w.@-]{0,99}", "a name of letters, digits, . _ @ and -"))]
GivenName = Annotated[str, BeforeValidator(lambda value: checked_name(value, "it"))]
"""A name that an agent gives, such as that of a step, a turn or a model."""
Token = Annotated[str, PlainValidator(_matching(r"[!-~]+", "a token of visible ASCII characters, with no spaces"))]
HeaderName = Annotated[str, PlainValidator(_matching(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+", "the name of an HTTP header"))]
HeaderValue = Annotated[str, PlainValidator(_matching(r"[^\x00-\x1f\x7f]+", "text on one line"))]
Origin = Annotated[
    str, PlainValidator(_matching(r"[a-z][\w+.-]*://[^/\s]+", "an origin, as in https://app.example.com"))
]
