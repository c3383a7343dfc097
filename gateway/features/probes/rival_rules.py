"""Whether another write may have touched what a comparing probe reads."""

import re
from enum import IntEnum

from gateway.features.probes.state_rules import Mentions, leaves, texts_in
from gateway.protocol.jsonvalue import Json, JsonObject

_QUANTITY = re.compile(r"amount|quantity|qty|count|price|total|limit|cents", re.I)
_DESCRIBES = re.compile(
    r"note|memo|comment|text|body|content|message|subject|description|reason|currency|language|locale|unit"
)
"""Arguments whose values many records share, and which pick none of them."""
_MOST_VALUES = 500


class Overlap(IntEnum):
    ELSEWHERE = 0
    """It names another target in the same way."""
    UNRELATED = 1
    """Nothing links it to the target, and nothing rules that out."""
    RELATED = 2
    """It names something that the state names too, such as an order's payment."""
    SAME = 3


class ReadTarget:
    """What a read looks at."""

    def __init__(self, arguments: JsonObject, state: Json) -> None:
        """`arguments` are those that the read took from the write, under the names of both."""
        self._values = {_plain(name): texts for name, value in arguments.items() if (texts := set(texts_in(value)))}
        self._own, self._state = Mentions(list(arguments.values())), Mentions(state)

    def overlap(self, arguments: JsonObject | None, *, same_tool: bool) -> Overlap:
        """For another write's arguments, which are None if they cannot be read."""
        given = [
            (_plain(name), str(value).casefold()) for name, value in leaves(arguments) if not _QUANTITY.search(name)
        ]
        if not (self._values and given) or len(given) > _MOST_VALUES:
            return Overlap.SAME
        mentions = Mentions(arguments if any(map(_QUANTITY.search, self._values)) else [text for _, text in given])
        # A folder's name is part of its files' names, so either may hold the other.
        inside = {name for name, text in given if name in self._values and text in self._own}
        named = inside | {name for name, texts in self._values.items() if any(it in mentions for it in texts)}
        elsewhere = any(name in self._values and name not in named for name, _ in given)
        if elsewhere:
            # Two tools may both call their argument `id`, and mean an order by one and its payment by the other.
            ids = (text for name, text in given if name == "id" and name not in named and not same_tool)
            return Overlap.RELATED if any(text in self._state for text in ids) else Overlap.ELSEWHERE
        if named:
            return Overlap.SAME
        names = (text for name, text in given if not _DESCRIBES.fullmatch(name))
        return Overlap.RELATED if any(text in self._state for text in names) else Overlap.UNRELATED


def _plain(name: str) -> str:
    """One spelling for `order_id`, `orderId` and `order_ids`."""
    return re.sub(r"[_-]", "", name).casefold().removesuffix("s")
