"""Parses YAML into nodes that know where they stand in the text, aliases included."""

import functools
from dataclasses import dataclass, field
from typing import Any

from ruamel.yaml import YAML, events

_NULLS = ("", "~", "null", "Null", "NULL")
_FRAMING = (events.StreamStartEvent, events.StreamEndEvent, events.DocumentStartEvent, events.DocumentEndEvent)


@dataclass(eq=False)
class NodeSpan:
    start: int
    """Where the node begins, with its anchor and tag."""
    end: int
    anchor: str | None = None
    scalar: str | None = None
    style: str | None = None
    """A scalar's quote or block indicator."""
    entries: list[tuple["NodeSpan", "NodeSpan"]] | None = None
    items: list["NodeSpan"] | None = None
    target: "NodeSpan | None" = None
    """The node that this one is an alias of."""
    flow: bool = False
    """Whether it is written in braces or brackets."""
    aliases: list["NodeSpan"] = field(default_factory=list)

    @property
    def is_null(self) -> bool:
        return not self.style and self.scalar in _NULLS

    @property
    def resolved(self) -> "NodeSpan":
        return self.target or self

    def own(self, name: str) -> "tuple[NodeSpan, NodeSpan] | None":
        """The key and the value of an entry that is written in this mapping itself."""
        return next((entry for entry in self.entries or () if entry[0].resolved.scalar == name), None)

    def members(self) -> dict[str, "NodeSpan"]:
        """A mapping's values by name, with those that `<<` brings in."""
        merged: dict[str, NodeSpan] = {}
        own = {}
        for key, value in self.resolved.entries or ():
            if key.scalar == "<<" and not key.style:
                for source in value.resolved.items or [value]:
                    merged = source.members() | merged
            else:
                own[str(key.resolved.scalar)] = value
        return merged | own

    def values(self) -> Any:
        """Plain values, for comparing two texts. Every scalar but null stays text."""
        node = self.resolved
        if node.entries is not None:
            return {name: value.values() for name, value in node.members().items()}
        if node.items is not None:
            return [item.values() for item in node.items]
        return None if node.is_null else node.scalar


# An edit looks at the same text several times. Nothing may change the nodes.
@functools.lru_cache(4)
def parse(text: str) -> NodeSpan:
    """The root of the text's one document. Raises YAMLError."""
    stream = (event for event in YAML(typ="safe", pure=True).parse(text) if not isinstance(event, _FRAMING))
    anchors: dict[str, NodeSpan] = {}

    def node_of(event: Any) -> NodeSpan:
        node = NodeSpan(event.start_mark.index, event.end_mark.index)
        if isinstance(event, events.AliasEvent):
            node.target = anchors[event.anchor]
            node.target.aliases.append(node)
            return node
        if event.anchor:
            node.anchor, anchors[event.anchor] = event.anchor, node
        if isinstance(event, events.ScalarEvent):
            node.scalar, node.style = event.value, event.style
            return node
        children: list[NodeSpan] = []
        while not isinstance(following := next(stream), events.CollectionEndEvent):
            children.append(node_of(following))
        if isinstance(event, events.MappingStartEvent):
            node.entries = list(zip(children[::2], children[1::2], strict=True))
            for key, value in node.entries:
                _place_omitted(text, key, value)
        else:
            node.items = children
        node.flow = bool(event.flow_style)
        # The parser ends a block where the next thing starts, which is past any comments.
        node.end = following.end_mark.index if node.flow else children[-1].end
        return node

    first = next(stream, None)
    return node_of(first) if first else NodeSpan(len(text), len(text), scalar="")


def _place_omitted(text: str, key: NodeSpan, value: NodeSpan) -> None:
    """The parser puts a value that was left out at some later token. It belongs just after the colon."""
    if value.scalar == "" and not value.style and value.start == value.end:
        rest = text[key.end :].lstrip(" \t")
        value.start = value.end = len(text) - len(rest) + 1 if rest.startswith(":") else key.end
