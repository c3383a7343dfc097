"""The action that compensates one write, with its arguments worked out."""

import contextlib

import msgspec

from gateway.config.conditions import CannotEvaluate
from gateway.features.probes.rules import evaluated
from gateway.features.undo.settings import Undo, UndoKind
from gateway.protocol.jsonvalue import Json, JsonObject
from gateway.times import DAY


class UndoAction(msgspec.Struct, frozen=True):
    kind: UndoKind
    within: int = DAY
    upstream: str | None = None
    tool: str | None = None
    arguments: JsonObject | None = None
    task: str | None = None

    @classmethod
    def from_json(cls, stored: JsonObject) -> "UndoAction":
        return msgspec.convert(stored, cls)

    @property
    def as_json(self) -> JsonObject:
        return msgspec.structs.asdict(self)


def action_for(undo: Undo | None, upstream: str, variables: dict[str, Json]) -> UndoAction | None:
    """The action for a rule's `undo`. None while its arguments are not known. A lost reply has a null `result`."""
    if undo and undo.tool is None:
        return UndoAction(undo.kind, undo.within, task=undo.task)
    with contextlib.suppress(CannotEvaluate):
        if undo and None not in (arguments := evaluated(undo.args, {"result": None} | variables)).values():
            return UndoAction(undo.kind, undo.within, undo.upstream or upstream, undo.tool, arguments)
    return None


def by_hand(undo: Undo | None, tool: str) -> UndoAction:
    why = f"the arguments for {undo.tool} are not known" if undo else "the policy names no undo for it"
    return UndoAction(UndoKind.MANUAL, undo.within if undo else DAY, task=f"Undo {tool} by hand: {why}.")
