"""Turns the values of a client's config into text for onceward.yaml, with `${NAME}` in place of each secret."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gateway.config import credentials
from gateway.config.credentials import REFERENCE, URL, ArgumentKind, holds_a_secret, looks_random, names_a_secret
from gateway.tools.clients.entries import editor_variables

_ENV_REFERENCE = re.compile(r"\$\{(?:env:)?([A-Za-z_][A-Za-z0-9_]*)(?::-([^}]*))?\}")
_SCHEME = re.compile(r"(?:(?:Bearer|Basic|Token) +)?", re.IGNORECASE)
_SET_EVERYWHERE = {"PATH", "HOME", "USER", "LANG", "SHELL", "PWD", "TMPDIR", "TZ"}


@dataclass(frozen=True)
class Variable:
    meaning: str
    """Where its value is to be found."""
    value: str | None = field(default=None, repr=False)
    """Known only while `init` runs, to ask the server for its tools."""


def literal(text: str) -> str:
    """Escapes `${`, so that the loader reads no variable in the text."""
    return text.replace("${", "$${")


class Variables:
    """The variables of one generated file. New names avoid the references in the text `taken`."""

    def __init__(self, workspace: Path, environment: Mapping[str, str], taken: str = "") -> None:
        self.found: dict[str, Variable] = {}
        self._environment = environment
        self._reserved = _SET_EVERYWHERE | {name for name, _ in _ENV_REFERENCE.findall(taken)}
        self._editor_variables = {f"${{{name}}}": value for name, value in editor_variables(workspace).items()}

    def plain(self, text: str) -> str:
        parts = self._parts(text)
        return "".join(self._reference(part, secret=False) if refers else literal(part) for part, refers in parts)

    def secret(self, text: str, names: Sequence[str], meaning: str) -> str:
        """Replaces the text by variables, except for a leading `Bearer` and the punctuation between references."""
        scheme = found[0] if (found := _SCHEME.match(text)) else ""
        parts = self._parts(text.removeprefix(scheme))
        meaning += f', without "{scheme.strip()}"' if scheme else ""
        meaning = f"a fixed part of {meaning}" if len(parts) > 1 else meaning

        def hide(part: str) -> str:
            return part if len(parts) > 1 and re.fullmatch(r"[ :/,;=@-]+", part) else self.add(names, meaning, part)

        return scheme + "".join(self._reference(part, secret=True) if refers else hide(part) for part, refers in parts)

    def setting(self, name: str, text: str, names: Sequence[str], meaning: str) -> str:
        """Converts the value of a variable or a header, which is a secret unless it is clearly a setting."""
        # A reference stands for the user's own choice, so only the text around it is judged.
        fixed = "".join(part for part, refers in self._parts(text) if not refers)
        has_fallback = ":-" in text
        if fixed and not has_fallback and credentials.is_a_setting(name, fixed):
            return self.plain(text)
        if (found := _ENV_REFERENCE.fullmatch(text)) and found[2] and credentials.is_a_setting(name, found[2]):
            return self.plain(text)
        return self.secret(text, names, meaning)

    def environment_value(self, name: str, text: str, owner: str) -> str:
        return self.setting(name, text, [name, f"{owner}_{name}"], f"the value of {name} in the env of {owner}")

    def url(self, text: str, owner: str, meaning: str) -> str:
        found = URL.fullmatch(text)
        if credentials.UNESCAPED_LOGIN.search(text) or (found is None and holds_a_secret(text)):
            return self.secret(text, [f"{owner}_URL"], meaning)
        if found is None:
            return self.plain(text)
        scheme, user, host, path, query, fragment = found.groups()

        def part(value: str, name: str, what: str, secret: bool = False) -> str:
            if secret or holds_a_secret(value):
                return self.secret(value, [f"{owner}_{name}"], f"{what} in {meaning}")
            return self.plain(value)

        def parameter(pair: str) -> str:
            name, equals, value = pair.partition("=")
            if not equals or looks_random(name):
                return part(pair, "URL_SECRET", "the query")
            secret = credentials.is_secret_parameter(name, value)
            return f"{self.plain(name)}={part(value, name, f'the parameter {name}', secret)}"

        segments = (part(segment, "URL_SECRET", f"part {n} of the path") for n, segment in enumerate(path.split("/")))
        return "".join(
            [
                scheme,
                f"{part(user, 'CREDENTIALS', 'what comes before the @', secret=True)}@" if user else "",
                part(host, "HOST", "the host") if ";" in host else self.plain(host),
                "/".join(segments),
                "" if query is None else "?" + "&".join(map(parameter, query.split("&"))),
                part(fragment or "", "URL_FRAGMENT", "the # and all after it"),
            ]
        )

    def program(self, text: str, owner: str) -> str:
        """Converts a server's program. Some clients take a whole command line there."""
        if " " in text and credentials.is_secret_alone(text):
            return self.secret(text, [f"{owner}_COMMAND"], f"the command of {owner}")
        return self.plain(text)

    def arguments(self, words: Sequence[str], owner: str, program: str = "") -> Iterator[str]:
        command = [program, *map(self._with_editor_variables, words)]
        for position, argument in enumerate(credentials.classify_arguments(command), 1):
            yield literal(argument.prefix) + self._argument_value(argument, owner, f"argument {position} of {owner}")

    def _argument_value(self, argument: credentials.CommandArgument, owner: str, place: str) -> str:
        value, name, names = argument.value, argument.name, [f"{owner}_{argument.name or 'ARGUMENT'}"]
        meaning = f"the value of {place}" if argument.prefix else place
        match argument.kind:
            case ArgumentKind.FLAG_VALUE:
                return self.secret(value, names, f"the value of {name} of {owner}")
            case ArgumentKind.ATTACHED:
                return self.secret(value, names, f"the rest of {place}")
            case ArgumentKind.UNMARKED:
                return self.secret(value, names, meaning)
            case ArgumentKind.ASSIGNED:
                return self.setting(name, value, names, f"the value of {name} in {place}")
            case ArgumentKind.URL:
                return self.url(value, owner, meaning)
            case ArgumentKind.PLAIN:
                return self.plain(value)

    def add(self, names: Sequence[str], meaning: str, value: str | None) -> str:
        """Adds a variable under the first of these names that is free, and returns a reference to it."""
        wanted = [_as_name(name) for name in names]
        for name in itertools.chain(wanted, (f"{wanted[-1]}_{number}" for number in itertools.count(2))):
            # A name that this shell gives another value would quietly send that one instead.
            clashes = value is not None and self._environment.get(name, value) != value
            if name not in self._reserved and not clashes:
                known = self.found.setdefault(name, Variable(meaning, value))
                if known.value == value and (value is not None or known.meaning == meaning):
                    break
        return f"${{{name}}}"

    def _with_editor_variables(self, text: str) -> str:
        return REFERENCE.sub(lambda found: self._editor_variables.get(found[0], found[0]), text)

    def _parts(self, text: str) -> list[tuple[str, bool]]:
        """Splits the text into pieces, each with whether it is a reference."""
        text = self._with_editor_variables(text)
        return [(part, bool(index % 2)) for index, part in enumerate(REFERENCE.split(text)) if part]

    def _reference(self, text: str, *, secret: bool) -> str:
        if (found := _ENV_REFERENCE.fullmatch(text)) is None:
            inner = text[2:-1]
            return self.add([inner.removeprefix("input:")], f"what the client fills in for {inner}", None)
        name, fallback = found.groups()
        if fallback == "" or (fallback and not (secret or names_a_secret(name) or holds_a_secret(fallback))):
            return f"${{{name}:-{fallback}}}"
        meaning = "as the client had it" + (", or the fallback in its config" if fallback else "")
        self.found.setdefault(name, Variable(meaning, self._environment.get(name) or fallback))
        return f"${{{name}}}"


def _as_name(text: str) -> str:
    name = re.sub(r"[^A-Z0-9]+", "_", text.upper()).strip("_") or "VALUE"
    return f"_{name}" if name[0].isdigit() else name
