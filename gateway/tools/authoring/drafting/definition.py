"""A tool's definition as the rules of language read it, and what they conclude."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Self

from gateway.protocol.jsonvalue import JsonObject, as_object
from gateway.tools.authoring.drafting.arguments import Arguments
from gateway.tools.authoring.drafting.descriptions import Description, read_description
from gateway.tools.authoring.drafting.vocabulary import Kind, words_of

_FILLERS = ("tool", "v1", "v2", "v3")


@dataclass(frozen=True)
class Meaning:
    kind: Kind
    reason: str
    """It quotes only words of the vocabulary."""


@dataclass(frozen=True)
class Definition:
    words: list[str]
    """Those of the tool's name."""
    description: Description
    arguments: Arguments

    @classmethod
    def of(cls, tool: JsonObject) -> Self:
        words, text = words_of(tool["name"]), tool.get("description")
        return cls(
            words[:-1] if words[1:] and words[-1] in _FILLERS else words,
            read_description(text if isinstance(text, str) else ""),
            Arguments(as_object(tool.get("inputSchema"))),
        )

    def names(self, words: Collection[str]) -> bool:
        return any(word in words for word in self.words)

    def has_id_of(self, word: str) -> bool:
        """Whether an argument shows that the word is a noun, as `order_id` does."""
        return any(argument.words == (word, "id") for argument in self.arguments.all)

    def with_name(self, words: list[str]) -> Self:
        return replace(self, words=words)

    def undescribed(self) -> Self:
        return replace(self, description=read_description(""))
