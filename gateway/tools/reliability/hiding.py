"""What the gateway hides in a run is hidden in a person's file too."""

from collections.abc import Iterable, Iterator

from gateway.protocol.jsonvalue import Json
from gateway.telemetry.masking import MASK, Mask
from gateway.tools.reliability.acts import Act
from gateway.tools.reliability.cells import folded
from gateway.tools.reliability.differences import plain


def masked_names(acts: Iterable[Act]) -> set[str]:
    return {folded(name) for act in acts for name, value in _fields(act.arguments) if value == MASK}


def mask_for(act: Act, hidden: set[str]) -> Mask:
    """Hides those names however the act spells them, and their values wherever it quotes them."""
    arguments = plain(act.arguments)
    spellings = {
        (spelling,)
        for name, _ in _fields(arguments)
        for part in (name, *name.split("."))
        if folded(part) in hidden
        for spelling in (name, part)
    }
    return Mask(spellings | {(name,) for name in hidden}, arguments)


def _fields(arguments: Json) -> Iterator[tuple[str, Json]]:
    pending = [arguments]
    while pending:
        if isinstance(value := pending.pop(), dict):
            yield from value.items()
        pending += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
