"""Changes a value in a file's text by small steps, so that comments, order and spacing stay as the user has them."""

from collections.abc import Iterator
from typing import Protocol

from gateway.protocol.jsonvalue import Json, JsonObject

Keys = tuple[str | int, ...]
"""The way from the top of a file to one of its values."""


class Editor(Protocol):
    def rename(self, keys: Keys, name: str) -> None: ...

    def replace(self, keys: Keys, value: Json) -> None: ...

    def remove(self, keys: Keys) -> None: ...

    def insert(self, keys: Keys, value: Json, after: str | int | None) -> None:
        """Adds a member or an item after the one named, or else as the first."""


def edit(editor: Editor, keys: Keys, old: Json, new: Json) -> None:
    if old == new:
        return
    if isinstance(old, dict) and isinstance(new, dict):
        _edit_object(editor, keys, old, new)
    elif isinstance(old, list) and isinstance(new, list):
        _edit_list(editor, keys, old, new)
    else:
        editor.replace(keys, new)


def _edit_object(editor: Editor, keys: Keys, old: JsonObject, new: JsonObject) -> None:
    former = dict(_renamings(old, new))
    previous = None
    for name, value in new.items():
        if name in former:
            editor.rename((*keys, former[name]), name)
        if name in former or name in old:
            edit(editor, (*keys, name), old[former.get(name, name)], value)
        else:
            editor.insert((*keys, name), value, previous)
        previous = name
    for name in old:
        if name not in new and name not in former.values():
            editor.remove((*keys, name))


def _renamings(old: JsonObject, new: JsonObject) -> Iterator[tuple[str, str]]:
    """Pairs new members with lost ones, whose place and comments they take: by equal value, and then by type."""
    lost, added = [name for name in old if name not in new], [name for name in new if name not in old]
    for likeness in (repr, type):
        for name in list(added):
            if alike := [former for former in lost if likeness(old[former]) == likeness(new[name])]:
                lost.remove(alike[0])
                added.remove(name)
                yield name, alike[0]


def _edit_list(editor: Editor, keys: Keys, old: list[Json], new: list[Json]) -> None:
    """The items that both end with are left alone, and so are those that both start with."""
    old, new, start = list(old), list(new), 0
    while old and new and old[-1] == new[-1]:
        del old[-1], new[-1]
    while start < min(len(old), len(new)) and old[start] == new[start]:
        start += 1
    for index in range(start, len(new)):
        editor.insert((*keys, index), new[index], index - 1 if index else None)
    for _ in old[start:]:
        editor.remove((*keys, len(new)))
