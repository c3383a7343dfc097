"""Edits a YAML file as text, so that its comments, layout, line ends and encoding stay as they are.

Each edit is parsed again and held against the values that it should give. One that would change any other value is
refused.
"""

import contextlib
import itertools
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml.error import YAMLError

from gateway.config.yaml_text import scalar
from gateway.text import escaped
from gateway.tools.authoring.yaml_spans import NodeSpan, parse
from gateway.tools.file_saving import decode_exactly
from gateway.tools.input_files import BadInput

_BREAK = re.compile(r"\r\n|\r|\n")
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)?")
_COMMENT = re.compile(r"#[^\r\n]*")
_LITERAL = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?")
_STEP = 2


@dataclass(frozen=True)
class Replacement:
    location: tuple[str, ...]
    entry: str
    """What takes the place of the entry at `location`: a name and a value, on one line in flow style."""
    comment: str = ""


class YamlFile:
    """A file that loads, and the edits to it that `save_config` will write. `add` raises BadInput."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.original = path.read_bytes()
            self.text, self._encoding = decode_exactly(self.original)
            parse(self.text)
        except OSError as error:
            raise BadInput(f"{path}: cannot read the file: {error.strerror}") from None
        except (UnicodeDecodeError, YAMLError, KeyError):
            raise BadInput(f"{path}: this is not valid YAML (`onceward policy check` says where)") from None

    @property
    def contents(self) -> bytes:
        return self._encoding.encode(self.text)

    def value_at(self, location: Sequence[str]) -> Any:
        """As it is written: every scalar is text, and no variable is filled in."""
        node: NodeSpan | None = parse(self.text)
        for name in location:
            node = node and node.members().get(name)
        return node and node.values()

    def add(self, location: Sequence[str], entries: str) -> None:
        """Adds `entries`, which is block YAML with no indent, to the mapping at `location`. It makes missing ones."""
        expected, added = parse(self.text).values() or {}, parse(entries).values() or {}
        mapping = _mapping_in(expected, location)
        if taken := mapping.keys() & added.keys():
            raise BadInput(f"{self.path}: {'.'.join((*location, min(taken)))} is there already")
        mapping.update(added)
        if added:
            # An anchor is edited where it stands, unless that would change what its aliases mean too.
            self._apply(
                location,
                expected,
                lambda editor: editor.add(location, entries, unshare=False),
                lambda editor: editor.add(location, entries, unshare=True),
            )

    def replace(self, replacements: Sequence[Replacement]) -> dict[Replacement, str]:
        """Makes them as one edit, since each edit parses the whole file. Returns why any were refused."""
        expected = parse(self.text).values() or {}
        for one in replacements:
            mapping = _mapping_in(expected, one.location[:-1])
            mapping.pop(one.location[-1], None)
            mapping.update(parse(one.entry).values())
        try:
            self._apply(replacements[0].location, expected, lambda editor: editor.replace(replacements))
        except BadInput as error:
            if half := len(replacements) // 2:
                return self.replace(replacements[:half]) | self.replace(replacements[half:])
            return {replacements[0]: str(error)}
        return {}

    def _apply(self, location: Sequence[str], expected: Any, *attempts: Callable[["_YamlEditor"], None]) -> None:
        for attempt in attempts:
            editor = _YamlEditor(self.text)
            with contextlib.suppress(YAMLError, LookupError):
                attempt(editor)
                if parse(editor.text).values() == expected:
                    self.text = editor.text
                    return
        raise BadInput(f"{self.path}: {'.'.join(location)} cannot be edited without changing something else")


def _mapping_in(values: dict[str, Any], location: Sequence[str]) -> dict[str, Any]:
    for name in location:
        if not isinstance(values.get(name), dict):
            values[name] = {}
        values = values[name]
    return values


def _entry_at(node: NodeSpan, location: Sequence[str]) -> tuple[NodeSpan, NodeSpan]:
    """Raises LookupError."""
    for name in location[:-1]:
        node = node.members()[name].resolved
    if not (found := node.own(location[-1])):
        raise LookupError
    return found


class _YamlEditor:
    """One try at an edit. Raises LookupError or YAMLError if the text has no place for it."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._newline = found[0] if (found := _BREAK.search(text)) else "\n"
        self._is_json = False
        with contextlib.suppress(ValueError):
            self._is_json = isinstance(json.loads(text), dict)

    def add(self, location: Sequence[str], entries: str, *, unshare: bool) -> None:
        parent, key, node = None, None, parse(self.text)
        for depth in range(len(location) + 1):
            name = location[depth] if depth < len(location) else None
            if parent and key and (node.target or (unshare and node.aliases)):
                self._merge_into_new_mapping(parent, key, node)
                return self.add(location, entries, unshare=unshare)
            if name is not None and (entry := node.own(name)):
                parent, (key, node) = node, entry
                continue
            if name is not None and (inherited := node.members().get(name)) and inherited.values():
                self._alias_inherited(location[:depth], name, inherited.resolved)
                return self.add(location, entries, unshare=unshare)
            for missing in reversed(location[depth:]):
                entries = f"{scalar(missing)}:\n{self._indented(entries, _STEP, newline=chr(10))}"
            return self._append(parent, key, node, entries)
        return None

    def replace(self, replacements: Sequence[Replacement]) -> None:
        root = parse(self.text)
        places = [(_entry_at(root, one.location), one) for one in replacements]
        if len({key for (key, _), _ in places}) < len(places):
            raise LookupError("an alias shares the entry")
        # From the end of the text, so that no edit moves the place of another.
        for found, one in sorted(places, key=lambda place: -place[0][0].start):
            self._replace_entry(found, one.entry, one.comment)

    def _replace_entry(self, found: tuple[NodeSpan, NodeSpan], entry: str, comment: str) -> None:
        start, end = found[0].start, len(self.text[: found[1].end].rstrip())
        # Comments inside the old value are a person's words, and move to the end of the line.
        comments = _COMMENT.findall(self.text, found[0].end, found[1].start) + self._comments_in(found[1])
        comments += [f"# {escaped(comment)}"] if comment else []
        if comments and not self._is_json:
            line_end = end + len(self._line_at(end).rstrip("\r\n"))
            self._splice(line_end, line_end, "".join(f"  {text}" for text in comments))
        self._splice(start, end, self._flow(parse(entry))[1:-1] if self._is_json else entry)

    def _comments_in(self, node: NodeSpan) -> list[str]:
        children = [*itertools.chain(*node.entries or ()), *(node.items or ())]
        if not children:
            return []
        edges = [node.start, *(edge for child in children for edge in (child.start, child.end)), node.end]
        gaps = (self.text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
        return [*_COMMENT.findall("\n".join(gaps)), *(text for child in children for text in self._comments_in(child))]

    def _merge_into_new_mapping(self, parent: NodeSpan, key: NodeSpan, node: NodeSpan) -> None:
        """Turns `key: VALUE` into `key: {<<: VALUE}`, which means the same, and can be added to by itself."""
        if node.target and not node.values():
            self._splice(node.start, node.end, "{}")
        elif node.is_null:
            for alias in reversed(node.aliases):
                self._splice(alias.start, alias.end, "null")
        elif parent.flow:
            self._splice(node.start, node.end, f"{{<<: {self.text[node.start : node.end]} }}")
        else:
            first, *rest = _LINE.findall(self.text[node.start : node.end])
            value = first + "".join(" " * _STEP + line if line.strip() else line for line in rest)
            before, indent = self.text[: node.start].rstrip(" \t"), " " * (self._indent_at(key.start) + _STEP)
            line_break = "" if before.endswith(("\n", "\r")) else self._newline
            self._splice(len(before), node.end, f"{line_break}{indent}<<: {value}")

    def _alias_inherited(self, location: Sequence[str], name: str, inherited: NodeSpan) -> None:
        """Writes out an entry that `<<` brings in. A new entry of that name would otherwise hide all that it holds."""
        anchor = inherited.anchor
        if anchor is None:
            anchor = next(free for n in itertools.count(1) if f"&{(free := f'shared_{n}')}" not in self.text)
            if inherited.flow:
                self._splice(inherited.start, inherited.start, f"&{anchor} ")
            else:
                colon = self._colon_before(parse(self.text), inherited.start)
                self._splice(colon, colon, f" &{anchor}")
        node = parse(self.text)
        for part in location:
            node = node.members()[part]
        self._append_to_mapping(node, f"{scalar(name)}: *{anchor}\n")

    def _colon_before(self, node: NodeSpan, start: int) -> int:
        """The place just after the colon of the entry whose value begins at `start`."""
        for key, value in node.entries or ():
            if value.start == start:
                return self.text.index(":", key.end) + 1
        children = [*(value for _, value in node.entries or ()), *(node.items or ())]
        return self._colon_before([child for child in children if child.start < start][-1], start)

    def _append(self, parent: NodeSpan | None, key: NodeSpan | None, node: NodeSpan, entries: str) -> None:
        if node.entries or (node.flow and (not parent or parent.flow)):
            self._append_to_mapping(node, entries)
        elif parent and parent.flow:
            colon = "" if key and ":" in self.text[key.end : node.start] else ":"
            self._splice(node.start, node.end, f"{colon} {self._flow(parse(entries))}")
        else:
            # An empty value, in any of its spellings, becomes a block.
            kept = [f"&{node.anchor}"] * bool(node.anchor) + _COMMENT.findall(self.text[node.start : node.end])
            start = len(self.text[: node.start].rstrip(" \t")) if node.end > node.start else node.start
            self._splice(start, node.end, "".join(f" {text}" for text in kept))
            self._insert_lines(start, self._indent_at(key.start) + self._step() if key else 0, entries)

    def _append_to_mapping(self, node: NodeSpan, entries: str) -> None:
        if node.flow:
            self._append_in_braces(node, entries)
            return
        first_key = (node.entries or [])[0][0]
        lead = self.text[self._line_start(first_key.start) : first_key.start]
        indent, last = len(lead.partition("?")[0]), node
        while children := (last.entries[-1][1:] if last.entries else last.items):
            last = children[-1]
        if last.style in ("|", ">") and not self.text[: last.end].endswith(("\n", "\r")):
            # A line break after this text would become a part of it.
            start = self._line_start(first_key.start)
            self._splice(start, start, self._indented(entries, indent))
        else:
            self._insert_lines(node.end, indent, entries)

    def _insert_lines(self, after: int, indent: int, entries: str) -> None:
        """Inserts below the line that `after` is in or ends, and below the comments there that are as far indented."""
        at = after if self.text[:after].endswith(("\n", "\r")) else after + len(self._line_at(after))
        while (line := self._line_at(at)).lstrip(" ").startswith("#") and self._indent_at(at) >= indent:
            at += len(line)
        block = self._indented(entries, indent)
        is_unended = at > 0 and self.text[at - 1] not in "\r\n"
        self._splice(at, at, self._newline + block.removesuffix(self._newline) if is_unended else block)

    def _append_in_braces(self, node: NodeSpan, entries: str) -> None:
        # An alias cannot be parsed apart from its anchor.
        lines = [entries.strip()] if re.fullmatch(r"\S+: \*\w+\n", entries) else self._flow_lines(entries)
        brace, outer = node.end - 1, self._indent_at(node.start)
        last_key, last_value = node.entries[-1] if node.entries else (None, None)
        needs_comma = last_value and "," not in _COMMENT.sub("", self.text[last_value.end : brace])
        on_own_line = last_key and self._line_start(last_key.start) > node.start
        indent = self._indent_at(last_key.start) if last_key and on_own_line else outer + _STEP
        block = self._indented("\n".join(lines), indent)
        if self.text[(start := self._line_start(brace)) : brace].strip():
            self._splice(len(self.text[:brace].rstrip(" ")), brace, self._newline + block + " " * indent)
        else:
            self._splice(start, start, block)
        if last_value and needs_comma:
            self._splice(last_value.end, last_value.end, "," if last_value.end > last_value.start else " ,")

    def _flow_lines(self, entries: str) -> list[str]:
        """Each entry on a line of its own, with the comment that followed it."""
        pairs, lines = parse(entries).entries or [], []
        for number, (key, value) in enumerate(pairs, 1):
            comment = "" if self._is_json else entries[value.end :].partition("\n")[0].rstrip()
            lines.append(f"{self._flow(key, is_key=True)}: {self._flow(value)}{',' * (number < len(pairs))}{comment}")
        return lines

    def _flow(self, node: NodeSpan, *, is_key: bool = False) -> str:
        if node.entries is not None:
            pairs = (f"{self._flow(key, is_key=True)}: {self._flow(value)}" for key, value in node.entries)
            return f"{{{', '.join(pairs)}}}"
        if node.items is not None:
            return f"[{', '.join(map(self._flow, node.items))}]"
        text = "null" if node.is_null and not is_key else str(node.scalar)
        if not (node.style or is_key) and _LITERAL.fullmatch(text):
            return text
        return json.dumps(text, ensure_ascii=not text.isprintable()) if self._is_json else scalar(text)

    def _step(self) -> int:
        """How far this file indents each level."""
        blocks = (value for _, value in parse(self.text).entries or () if value.entries and not value.flow)
        return next((self._indent_at(value.entries[0][0].start) for value in blocks if value.entries), _STEP)

    def _indented(self, lines: str, indent: int, newline: str | None = None) -> str:
        padded = (" " * indent + line if line else "" for line in lines.removesuffix("\n").split("\n"))
        return "".join(line + (newline or self._newline) for line in padded)

    def _line_start(self, at: int) -> int:
        return max(self.text.rfind("\n", 0, at), self.text.rfind("\r", 0, at)) + 1

    def _line_at(self, at: int) -> str:
        """From `at` to the start of the next line."""
        return next(_LINE.finditer(self.text, at))[0]

    def _indent_at(self, at: int) -> int:
        line = self._line_at(self._line_start(at))
        return len(line) - len(line.lstrip(" "))

    def _splice(self, start: int, end: int, text: str) -> None:
        self.text = self.text[:start] + text + self.text[end:]
