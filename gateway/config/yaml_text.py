"""Spells values as YAML that the loader reads back unchanged, and in which no character is hidden."""

import io
import re
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import Json, JsonObject
from gateway.text import escaped

_PLAIN = re.compile(r"(?!(?i:null|true|false|yes|no|on|off|y|n)\Z)[A-Za-z_/][A-Za-z0-9_./-]*")


def scalar(text: str) -> str:
    if _PLAIN.fullmatch(text):
        return text
    return '"' + escaped(text.replace("\\", "\\\\").replace('"', '\\"')) + '"'


def flow(value: Json) -> str:
    """The value on one line."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{scalar(name)}: {flow(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(flow, value))}]"
    return scalar(str(value)) if isinstance(value, str) else jsonvalue.encode(value).decode()


def mapping(entries: JsonObject, *, in_ascii: bool = False) -> str:
    writer, text = YAML(), io.StringIO()
    writer.allow_unicode, writer.width = not in_ascii, 1 << 20
    writer.dump(_quoted(entries), text)
    return "\n".join(map(escaped, text.getvalue().split("\n")))


def _quoted(value: Any) -> Any:
    """Quotes text that the YAML library would leave bare and our loader would reject, such as a name with a comma."""
    if isinstance(value, dict):
        return {
            name if _PLAIN.fullmatch(name) else DoubleQuotedScalarString(name): _quoted(item)
            for name, item in value.items()
        }
    if isinstance(value, list):
        return [_quoted(item) for item in value]
    if isinstance(value, str) and not (value.isascii() and value.replace("\n", "").isprintable()):
        return DoubleQuotedScalarString(value)
    return value
