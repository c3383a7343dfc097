"""Reads and edits TOML.

tomlkit drops a deleted key's comment, and puts a new key below the comment that belongs to the next table. So these
edits work on the `body` of a table, which is its keys, comments and blank lines in the order written.
"""

from collections.abc import Iterator
from typing import Any

import tomlkit
from tomlkit.items import Array, Comment, InlineTable, Item, Key, Table, Trivia

from gateway.protocol.jsonvalue import Json
from gateway.tools.clients import editing
from gateway.tools.clients.editing import Keys

_Body = list[tuple[Key | None, Item]]


def load(text: str) -> Json:
    """Raises ValueError."""
    try:
        return tomlkit.parse(text).unwrap()
    except tomlkit.exceptions.TOMLKitError as error:
        raise ValueError(str(error)) from None


def edited(text: str, keys: Keys, old: Json, new: Json) -> str:
    # A key can be added after the last line only once that line has ended.
    editor = _TomlEditor(text if text.endswith("\n") else f"{text}\n")
    editing.edit(editor, keys, old, new)
    return editor.text if text.endswith("\n") else editor.text.removesuffix("\n")


def _places(body: _Body, keys: Keys) -> Iterator[tuple[_Body, int]]:
    """Where a key is written. A table may be written in several places, as `a.b = 1` and `a.c = 2` write `a`."""
    for index, (key, item) in enumerate(body):
        if key is not None and key.key == keys[0]:
            if len(keys) == 1:
                yield body, index
            elif isinstance(item, Table | InlineTable):
                yield from _places(item.value.body, keys[1:])


def _items(body: _Body, keys: Keys) -> list[Any]:
    return [place[index][1] for place, index in _places(body, keys)]


def _on_one_line(value: Json) -> Item:
    if not isinstance(value, dict):
        item: Item = tomlkit.item(value)
        return item
    table = tomlkit.inline_table()
    table.update(value)
    return table


def _comments(item: Item) -> _Body:
    """The comments on an item and within it, each on a line of its own, and a table's blank lines."""
    comments: _Body = []
    if item.trivia.comment:
        comments.append((None, Comment(Trivia(indent=item.trivia.indent, comment=item.trivia.comment))))
    for key, inner in item.value.body if isinstance(item, Table) else ():
        comments += _comments(inner) if key else [(key, inner)]
    return comments


class _TomlEditor:
    """Each step parses the text again, since a changed `body` leaves the document's own index behind."""

    def __init__(self, text: str) -> None:
        self.text = text

    def rename(self, keys: Keys, name: str) -> None:
        document = tomlkit.parse(self.text)
        for body, index in list(_places(document.body, keys)):
            old, item = body[index]
            # A key keeps the spacing that it was parsed with, and whether it is the first part of a dotted one.
            form = "{}.part = 0" if old and old.is_dotted() else "[{}]" if isinstance(item, Table) else "{} = 0"
            body[index] = tomlkit.parse(form.format(tomlkit.key(name).as_string())).body[0][0], item
            if isinstance(item, Table):
                item.invalidate_display_name()
        self.text = document.as_string()

    def replace(self, keys: Keys, value: Json) -> None:
        document = tomlkit.parse(self.text)
        body, index = next(_places(document.body, keys))
        (key, old), new = body[index], _on_one_line(value)
        vars(new.trivia).update(vars(old.trivia))
        body[index] = key, new
        self.text = document.as_string()

    def insert(self, keys: Keys, value: Json, after: str | int | None) -> None:
        document = tomlkit.parse(self.text)
        parents = _items(document.body, keys[:-1])
        if isinstance(parents[0], Array):
            parents[0].insert(int(keys[-1]), value)
        elif isinstance(parents[0], InlineTable):
            parents[0][str(keys[-1])] = _on_one_line(value)
        else:
            # A key that came after a table's header would belong to that table.
            plain = [
                (parent.value.body, index, key, item)
                for parent in parents
                for index, (key, item) in enumerate(parent.value.body)
                if key and not isinstance(item, Table)
            ]
            anchor = next((it for it in plain if it[2].key == after), plain[-1] if plain and after else None)
            body, index = (anchor[0], anchor[1] + 1) if anchor else (parents[0].value.body, 0)
            item = _on_one_line(value)
            item.trivia.indent, item.trivia.trail = plain[0][3].trivia.indent if plain else "", "\n"
            body.insert(index, (tomlkit.key(str(keys[-1])), item))
        self.text = document.as_string()

    def remove(self, keys: Keys) -> None:
        document = tomlkit.parse(self.text)
        parent = _items(document.body, keys[:-1])[0]
        if isinstance(parent, Array | InlineTable):
            del parent[keys[-1]]  # type: ignore[arg-type]
        else:
            for body, index in reversed(list(_places(document.body, keys))):
                body[index : index + 1] = _comments(body[index][1])
        self.text = document.as_string()
