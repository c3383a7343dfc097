"""Reads a YAML file into plain values, remembering the line of each, and collects what is wrong with it."""

import functools
import json
import operator
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from gateway.protocol import jsonvalue

Location = tuple[str | int, ...]

_VARIABLE = re.compile(r"\$\$\{|\$\{(?P<name>[A-Za-z_][A-Za-z0-9_]*)(?::-(?P<fallback>[^}]*))?\}|\$\{")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_TAG = "tag:yaml.org,2002:"
_CURLY_QUOTES = tuple("\u2018\u2019\u201a\u201c\u201d\u201e")
_INVISIBLE = re.compile("[\xa0\xad\u2000-\u200f\u202a-\u202f\u2060\u3000\ufeff]")
_NON_BREAKING_SPACE = re.compile("^ *-?\xa0|:\xa0")
_MOST_VALUES = 200_000
_NON_BREAKING_ADVICE = "this line holds a non-breaking space, as text from a web page may (type an ordinary one)"
_CURLY_ADVICE = "YAML takes a curly quote for part of the text (type straight quotes around it)"


@dataclass(frozen=True)
class Problem:
    file: str
    line: int | None
    location: Location
    text: str

    def __str__(self) -> str:
        path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in self.location).removeprefix(".")
        place = self.file if self.line is None else f"{self.file}:{self.line}"
        return ": ".join(part for part in (place, path, self.text) if part)


class BadConfig(Exception):
    def __init__(self, problems: list[Problem]) -> None:
        self.problems = sorted(dict.fromkeys(problems), key=lambda problem: (problem.file, problem.line or 0))
        super().__init__("\n".join(map(str, self.problems)))


@dataclass
class Document:
    name: str
    data: Any = None
    path: Path | None = None
    contents: bytes | None = None
    readable: bool = True
    lines: dict[Location, int] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    unset: set[Location] = field(default_factory=set)
    """The locations of values that name a variable which is not set."""
    typed_under: str | None = None
    """Under a field of this name, a number that is not in quotes is read as one."""

    def value_at(self, location: Location) -> Any:
        return functools.reduce(operator.getitem, location, self.data)

    def line_of(self, location: Location) -> int | None:
        """The line of this value, or of the nearest value around it that the file has."""
        enclosing = (location[:length] for length in range(len(location), -1, -1))
        return next((self.lines[place] for place in enclosing if place in self.lines), None)

    def complain(self, location: Location, text: str, line: int | None = None) -> None:
        self.problems.append(Problem(self.name, line or self.line_of(location), location, text))

    def existing_path(self, folder: Path, given: str, location: Location) -> Path:
        """Resolves a path that the document gives, and reports it if nothing is there."""
        path = folder / os.path.expanduser(given)
        if not os.path.exists(path):
            self.complain(location, f"{path} does not exist (a relative path starts at this file's folder)")
        return path

    def with_variables(self, value: Any, location: Location, environment: Mapping[str, str]) -> Any:
        """A copy of the value at `location` with each `${NAME}` filled in."""
        if isinstance(value, dict):
            return {key: self.with_variables(item, (*location, key), environment) for key, item in value.items()}
        if isinstance(value, list):
            return [self.with_variables(item, (*location, n), environment) for n, item in enumerate(value)]
        if isinstance(value, str):
            return _VARIABLE.sub(lambda found: self._substitute(found, location, environment), value)
        return value

    def _substitute(self, found: re.Match[str], location: Location, environment: Mapping[str, str]) -> str:
        name, fallback = found["name"], found["fallback"]
        if found[0] == "$${":
            return "${"
        if name is None:
            self.complain(location, "write a variable as ${NAME} or ${NAME:-fallback}, or a plain ${ as $${")
        elif fallback is not None:
            return environment.get(name) or fallback
        elif name in environment:
            return environment[name]
        else:
            self.complain(location, f"the variable {name} is not set (set it, or write ${{{name}:-fallback}})")
        self.unset.add(location)
        return found[0]

    def mark_unreadable(self, text: str, line: int | None = None) -> None:
        self.readable = False
        self.problems.append(Problem(self.name, line, (), text))


def read_document(
    path: Path, name: str, environment: Mapping[str, str] | None, *, typed_under: str | None = None
) -> Document:
    """With no `environment`, `${NAME}` is text like any other."""
    document = Document(name, path=path.absolute(), typed_under=typed_under)
    try:
        raw = document.contents = path.read_bytes()
        text = decode_text(raw)
    except OSError as error:
        document.mark_unreadable(f"cannot read the file: {error.strerror}")
    except UnicodeDecodeError as error:
        document.mark_unreadable(
            "this line is not UTF-8 (save the file as UTF-8)", raw.count(b"\n", 0, error.start) + 1
        )
    else:
        _parse(document, text, environment)
    return document


def contents_of(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except OSError:
        return None


def decode_text(raw: bytes) -> str:
    """Decodes UTF-8, UTF-16 or UTF-32, with or without a BOM. Raises UnicodeDecodeError."""
    return raw.decode(json.detect_encoding(raw)).lstrip("\ufeff")


def _parse(document: Document, text: str, environment: Mapping[str, str] | None) -> None:
    try:
        root = YAML(typ="safe", pure=True).compose(text)
        document.lines[()] = 1
        document.data = {} if root is None else _NodeReader(document, environment).convert(root, ())
    except MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        lines = text.split("\n")[:line]
        # The parser takes such a space for part of a word, and stumbles only further on.
        if pasted := next((n for n, content in enumerate(lines, 1) if _NON_BREAKING_SPACE.search(content)), None):
            document.mark_unreadable(_NON_BREAKING_ADVICE, pasted)
        else:
            document.mark_unreadable(_explain_syntax(error, lines[-1]), line)
    except YAMLError as error:
        line = text.count("\n", 0, getattr(error, "position", 0)) + 1
        document.mark_unreadable("not valid YAML: this line holds a control character", line)
    except (RecursionError, OverflowError):
        document.mark_unreadable("an anchor contains itself, or expands to too many values", 1)


def _explain_syntax(error: MarkedYAMLError, line: str) -> str:
    # The library's own text quotes the line, and the line may hold a secret.
    if "\t" in line and "'\\t'" in str(error.problem):
        return "a tab character is not allowed here (indent with spaces)"
    if "\xa0" in line:
        return _NON_BREAKING_ADVICE
    if line.lstrip().startswith("```"):
        return "this line is a Markdown fence (delete it)"
    if "single document" in str(error.context):
        return "a second YAML document starts here (delete the ---, and give each field once)"
    if "alias" in f"{error.context} {error.problem}":
        return 'a value that starts with * is a YAML alias (put a pattern in quotes, as in "*_item")'
    opened = error.context_mark and error.context_mark.line != error.problem_mark.line
    context = f" ({error.context} that starts on line {error.context_mark.line + 1})" if opened else ""
    hint = '; inside { } or [ ], put "${NAME}" in quotes' if "${" in line else ""
    return f"not valid YAML: {error.problem}{context}{hint}"


def _text_of(node: Node) -> str:
    """JSON spells a character past U+FFFF as two escapes, which the YAML parser leaves apart."""
    return str(node.value).encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")


def _why_misleading(key: ScalarNode, value: Node) -> str | None:
    """Why a key is not the name that it looks like. A rule under it would match no tool, and protect nothing."""
    if key.style:
        return None
    if key.value.startswith(_CURLY_QUOTES):
        return _CURLY_ADVICE
    if unseen := _INVISIBLE.search(key.value):
        return f"a name on this line holds U+{ord(unseen[0]):04X}, which does not show (type the line anew)"
    if ":" in key.value and value.tag == f"{_TAG}null" and not value.value:
        return "a colon on this line has no space after it (write name: value)"
    if "," in key.value:
        return "this would be one name with a comma in it (give each name its own entry, or put this one in quotes)"
    return None


class _NodeReader:
    """Turns YAML nodes into plain values. Keys stay as typed, so a tool named `on` or `404` keeps its name."""

    def __init__(self, document: Document, environment: Mapping[str, str] | None) -> None:
        self._document = document
        self._environment = environment
        self._values = 0

    def convert(self, node: Node, location: Location) -> Any:
        self._values += 1
        if self._values > _MOST_VALUES:
            raise OverflowError
        if not str(node.tag).startswith(_TAG):
            self._document.complain(location, "a value that starts with ! is a YAML tag (put it in quotes)")
        if isinstance(node, MappingNode):
            return self._mapping(node, location)
        if isinstance(node, SequenceNode):
            self._document.lines.update({(*location, n): item.start_mark.line + 1 for n, item in enumerate(node.value)})
            return [self.convert(item, (*location, n)) for n, item in enumerate(node.value)]
        return self._scalar(node, location)

    def _mapping(self, node: MappingNode, location: Location) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        values: dict[str, Any] = {}
        for key, value in sorted(node.value, key=lambda pair: pair[0].tag != f"{_TAG}merge"):
            line = key.start_mark.line + 1
            if not isinstance(key, ScalarNode):
                self._document.complain(location, "a key must be plain text (put it in quotes)", line)
            elif key.tag == f"{_TAG}merge":
                for source in value.value if isinstance(value, SequenceNode) else [value]:
                    if isinstance(source, MappingNode):
                        merged = self.convert(source, location) | merged
                    else:
                        self._document.complain(location, "<< takes a mapping, or a list of them", line)
            elif why := _why_misleading(key, value):
                self._document.complain(location, why, line)
            elif (name := _text_of(key)) in values:
                first = self._document.lines[(*location, name)]
                self._document.complain((*location, name), f"duplicate key (it is also on line {first})", line)
            else:
                self._document.lines[(*location, name)] = line
                values[name] = self.convert(value, (*location, name))
        return merged | values

    def _scalar(self, node: Node, location: Location) -> Any:
        """Numbers stay text too: the field's own type says how to read them."""
        if node.tag == f"{_TAG}null":
            return None
        if node.tag == f"{_TAG}bool":
            return str(node.value).lower() in ("true", "yes", "on", "y")
        unquoted = not getattr(node, "style", None)
        if unquoted and node.value.startswith(_CURLY_QUOTES):
            self._document.complain(location, _CURLY_ADVICE)
        text = _text_of(node)
        if self._environment is not None:
            text = self._document.with_variables(text, location, self._environment)
        typed = unquoted and self._document.typed_under in location
        return jsonvalue.decode(text.encode()) if typed and _NUMBER.fullmatch(text) else text
