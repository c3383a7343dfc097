"""What the gateway hides in a run is hidden in a person's file too."""

from collections.abc import Iterable, Iterator

from gateway.protocol.jsonvalue import Json
from gateway.telemetry.masking import MASK, Mask
from gateway.tools.reliability.writes import Act
from gateway.tools.reliability.cells import folded
from gateway.tools.reliability.differences import plain


def masked_names(writes: Iterable[Act]) -> set[str]:
    return {folded(name) for write in writes for name, value in _fields(write.arguments) if value == MASK}


def mask_for(write: Act, hidden: set[str]) -> Mask:
    """Masks in a person's file what the gateway masked in the run: those names in any spelling, and their values."""
    arguments = plain(write.arguments)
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
