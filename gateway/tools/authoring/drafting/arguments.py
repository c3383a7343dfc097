"""Reads what a tool's input schema says about the tool."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from gateway.protocol.jsonvalue import Json, JsonObject, as_object
from gateway.tools.authoring.drafting.vocabulary import word_set, words_of

_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
_CEL_WORDS = word_set("""
    true false null in as break const continue else for function if import let loop package namespace return var void
    while
""")


@dataclass(frozen=True)
class Argument:
    name: str
    words: tuple[str, ...]
    types: frozenset[str]
    """Empty if the schema names none."""
    choices: tuple[Json, ...]
    required: bool
    schema: JsonObject

    @property
    def is_free_text(self) -> bool:
        return not self.choices and (not self.types or "string" in self.types)

    @property
    def can_be_named(self) -> bool:
        """Whether its name is safe to write into a condition or a comment."""
        return bool(_IDENTIFIER.fullmatch(self.name))

    @property
    def is_field(self) -> bool:
        """Whether a condition can spell it `args.NAME`."""
        return self.can_be_named and self.name.isidentifier() and self.name not in _CEL_WORDS


class Arguments:
    def __init__(self, schema: JsonObject, root: JsonObject | None = None) -> None:
        self._root = root or schema
        required = schema.get("required")
        self.all = [
            _argument(name, as_object(inner), isinstance(required, list) and name in required, self._root)
            for name, inner in as_object(schema.get("properties")).items()
        ]

    def ending_in(self, words: Collection[str]) -> list[Argument]:
        """The arguments whose name's last word is one of these: `command` finds `cli_command`, not `command_id`."""
        return [argument for argument in self.all if argument.words and argument.words[-1] in words]

    def mention(self, words: Collection[str]) -> bool:
        return any(word in words for argument in self.all for word in argument.words)

    def inside(self, argument: Argument) -> "Arguments":
        return Arguments(argument.schema, self._root)


def _argument(name: str, schema: JsonObject, required: bool, root: JsonObject) -> Argument:
    variants = list(_variants(schema, root))
    types = frozenset(str(it) for variant in variants for it in _listed(variant.get("type")))
    choices = tuple(it for variant in variants for it in _listed(variant.get("enum", variant.get("const"))))
    merged = {key: value for variant in reversed(variants) for key, value in variant.items()}
    return Argument(name, tuple(words_of(name[:200])), types - {"null"}, choices, required, merged)


def _variants(schema: JsonObject, root: JsonObject) -> Iterator[JsonObject]:
    """The schema, its alternatives, and what they refer to: pydantic spells an optional enum that way."""
    for variant in (schema, *(it for key in ("anyOf", "oneOf", "allOf") for it in _listed(schema.get(key)))):
        yield as_object(variant)
        match str(as_object(variant).get("$ref")).split("/"):
            case ["#", section, name]:
                yield as_object(as_object(root.get(section)).get(name))


def _listed(value: Json) -> list[Json]:
    return value if isinstance(value, list) else [] if value is None else [value]
