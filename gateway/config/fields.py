"""The kinds of value that YAML fields take, each with the message that a wrong one gets."""

import base64
import binascii
import difflib
import re
from collections.abc import Callable, Iterable
from decimal import Decimal
from enum import StrEnum
from typing import Annotated, Any, TypeVar
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, PlainValidator, WithJsonSchema

from gateway.config import conditions
from gateway.config.conditions import Expression
from gateway.config.config import SQLITE_PREFIX, Address
from gateway.config.rules import ArgumentPath, Mode
from gateway.times import parse_duration

_Choice = TypeVar("_Choice", bound=StrEnum)
_PLAIN_PATH = re.compile(r"args(\.[A-Za-z_][A-Za-z0-9_]*)+")


def suggestion(wrong: str, known: Iterable[str], otherwise: str) -> str:
    known = list(known)
    close = difflib.get_close_matches(wrong.lower().replace("-", "_"), known, n=1)
    return f'did you mean "{close[0]}"?' if close else f"{otherwise} {', '.join(known)}"


def _text(value: object, wanted: str) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"expected {wanted}")
    return value.strip()


def one_of(choices: type[_Choice]) -> PlainValidator:
    def choose(value: object) -> _Choice:
        text = _text(value, f"one of {', '.join(choices)}")
        try:
            return choices(text.lower())
        except ValueError:
            raise ValueError(f'unknown value "{text}" ({suggestion(text, choices, "choose from")})') from None

    return PlainValidator(choose)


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


def _share(value: object) -> float:
    if (share := _amount(value)) > 1:
        raise ValueError("must be from 0 to 1 (a tenth is 0.1)")
    return float(share)


def _period(value: object) -> int | None:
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
    """Any text that a program can be given. YAML reads `true` as a boolean, and here it is a word."""
    text = str(value).lower() if isinstance(value, bool) else value
    if not isinstance(text, str) or "\0" in text:
        raise ValueError("expected text")
    return text


def _command(value: Any) -> Any:
    if isinstance(value, str) and len(value.split()) > 1:
        raise ValueError("no shell splits this (write it as a list, as in [npx, -y, some-server])")
    return _listed(value)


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


def _condition(variables: tuple[str, ...], *, condition: bool = True) -> PlainValidator:
    wanted = "a CEL condition" if condition else 'a CEL expression in quotes, as in "args.id" or "\'some text\'"'

    def compile_it(value: object) -> Expression:
        source = str(value).lower() if isinstance(value, bool) else _text(value, wanted)
        if not condition and re.fullmatch(r"0[0-9]+|[0-9]+(-[0-9]+)+", source):
            raise ValueError(f"CEL would work this out as a number (for text, write \"'{source}'\")")
        return conditions.compile_expression(source, variables, condition=condition)

    return PlainValidator(compile_it)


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


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _written(pattern: str, least: int | None = None) -> WithJsonSchema:
    """For editors. To them a number without quotes is no text, so `least` lets whole numbers in."""
    number = {} if least is None else {"type": ["string", "integer"], "minimum": least}
    return WithJsonSchema({"type": "string", "pattern": rf"^\s*({pattern})\s*$"} | number)


OneOrMany = BeforeValidator(_listed)
Duration = Annotated[int, PlainValidator(_duration), _written(r"[0-9]+(\.[0-9]+)? ?([mM]?[sS]|[mhHdD])")]
Count = Annotated[int, PlainValidator(_count), _written("[0-9][0-9_]*", least=0)]
Positive = Annotated[int, PlainValidator(_positive), _written("[0-9][0-9_]*", least=1)]
Size = Annotated[int, PlainValidator(_size), _written("[1-9][0-9]* ?([kKmMgG][iI])?[bB]")]
_DECIMAL = WithJsonSchema({"type": ["string", "number"], "pattern": r"^\s*[0-9_]*\.?[0-9]*\s*$", "minimum": 0})
Amount = Annotated[Decimal, PlainValidator(_amount), _DECIMAL]
Share = Annotated[float, PlainValidator(_share), _DECIMAL]
Period = Annotated[
    int | None, PlainValidator(_period), _written(r"[rR][uU][nN]|[0-9]+(\.[0-9]+)? ?([mM]?[sS]|[mhHdD])")
]
Pattern = Annotated[re.Pattern[str], PlainValidator(_pattern), WithJsonSchema({"type": "string"})]
SigningKey = Annotated[bytes, PlainValidator(_signing_key), WithJsonSchema({"type": "string"})]
Word = Annotated[str, PlainValidator(_word)]
Command = Annotated[tuple[Word, ...], BeforeValidator(_command), Field(min_length=1)]
ModeName = Annotated[Mode, one_of(Mode)]
VariableName = Annotated[str, PlainValidator(_matching(r"[^=\0]+", "the name of an environment variable"))]
Argument = Annotated[ArgumentPath, PlainValidator(_argument)]
KeyPart = Annotated[ArgumentPath | Expression, PlainValidator(_key_part)]
CallCondition = Annotated[Expression, _condition(conditions.ON_CALL)]
AnswerCondition = Annotated[Expression, _condition(conditions.ON_ANSWER)]
ReleaseCondition = Annotated[Expression, _condition(conditions.ON_RELEASE)]
BeforeCondition = Annotated[Expression, _condition(conditions.ON_BEFORE)]
StateCondition = Annotated[Expression, _condition(conditions.ON_STATE)]
CallValue = Annotated[Expression, _condition(conditions.ON_CALL, condition=False)]
BeforeValue = Annotated[Expression, _condition(conditions.ON_BEFORE, condition=False)]
ShadowValue = Annotated[Expression, _condition((*conditions.ON_BEFORE, "operation"), condition=False)]
SentValue = Annotated[Expression, _condition(conditions.ON_SENT, condition=False)]
StateValue = Annotated[Expression, _condition(conditions.ON_STATE, condition=False)]
Line = Annotated[str, PlainValidator(_matching(r"[^\x00-\x1f\x7f]{1,255}", "one line of up to 255 characters"))]
Listen = Annotated[Address, PlainValidator(parse_address)]
Url = Annotated[str, PlainValidator(_url)]
LedgerUrl = Annotated[str, PlainValidator(parse_ledger)]
Name = Annotated[str, PlainValidator(_matching(r"[A-Za-z0-9][\w.@-]{0,99}", "a name of letters, digits, . _ @ and -"))]
Token = Annotated[str, PlainValidator(_matching(r"[!-~]+", "a token of visible ASCII characters, with no spaces"))]
HeaderName = Annotated[str, PlainValidator(_matching(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+", "the name of an HTTP header"))]
HeaderValue = Annotated[str, PlainValidator(_matching(r"[^\x00-\x1f\x7f]+", "text on one line"))]
Origin = Annotated[
    str, PlainValidator(_matching(r"[a-z][\w+.-]*://[^/\s]+", "an origin, as in https://app.example.com"))
]
