"""Tries servers through the gateway, by running the very entries that `install` would write."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gateway.config.config import UpstreamConfig
from gateway.connect import gateways
from gateway.core.refusals import problem_in
from gateway.tools.authoring import tool_listing
from gateway.tools.authoring.client_config import ServerEntry, upstream_name
from gateway.tools.authoring.surveying import SurveyedServer
from gateway.tools.authoring.tool_listing import ListingFailure, Tools
from gateway.tools.clients import wrapping
from gateway.tools.clients.entries import Entry
from gateway.tools.clients.launching import Launch, launch_of
from gateway.tools.install.client_servers import server_of, stdio_upstream
from gateway.tools.install.policy import FROM_CLIENT, PersonalPolicy, new_file_text, plain_url

Ask = Callable[[str], str | None]
"""Asks the user for the value of something that only their client has, such as `input:key`."""


@dataclass(frozen=True)
class Failure:
    cause: str
    stderr: tuple[str, ...] = ()


def connect_command(upstream: str, config: Path) -> list[str]:
    return [*gateways.program(), "connect", upstream, "-c", str(config)]


def try_entries(entries: Sequence[Entry], policy: PersonalPolicy, ask: Ask) -> list[Tools | Failure]:
    """The tools that each entry's server lists through the gateway. Nothing of the user's is changed."""
    with tempfile.TemporaryDirectory(prefix="onceward-") as scratch:
        trial = _Trial(Path(scratch), policy, ask)
        prepared = [trial.prepare(entry) for entry in entries]
        results = trial.run()
    return [results[name] if isinstance(name, str) else name for name in prepared]


class _Trial:
    """A new upstream is tried in a scratch file, with a gateway and a ledger of its own."""

    def __init__(self, scratch: Path, policy: PersonalPolicy, ask: Ask) -> None:
        self._file, self._policy, self._ask = scratch / "onceward.yaml", policy, ask
        self._answers: dict[str, str | None] = {}
        self._names: dict[object, str] = {}
        self._launches: dict[str, Launch] = {}
        self._known: dict[str, UpstreamConfig] = {}
        """Those that are tried with the user's own file, because its ledger may have their sign-in."""
        self._guessed: dict[str, list[str]] = {}

    def prepare(self, entry: Entry) -> str | Failure:
        """The name that the entry is tried under. Entries that would start the same process are tried once."""
        guessed: list[str] = []

        def unknown(reference: str) -> str:
            if reference not in self._answers:
                self._answers[reference] = self._ask(reference)
            if not self._answers[reference]:
                guessed.append(reference)
            # Most servers list their tools with any key. As a path, this one leads to nothing of the user's.
            return self._answers[reference] or str(self._file.with_name("unknown"))

        def launch(upstream: str, config: Path) -> Launch:
            return launch_of(replace(entry, fields=wrapping.wrapped(entry, connect_command(upstream, config))), unknown)

        try:
            url, alone = plain_url(entry), launch("server", self._file)
            same = (entry.name, alone.command, *alone.env.items(), None if entry.url else alone.cwd)
            if same not in self._names:
                name = self._names[same] = upstream_name(entry.name, self._launches)
                known = self._policy.upstream_at(entry.name, url) if url else None
                self._launches[name] = launch(known.name, self._policy.path) if known else launch(name, self._file)
                if known:
                    self._known[name] = replace(known, server=server_of(entry, known, unknown))
                self._guessed[name] = list(dict.fromkeys(guessed))
        except ValueError as error:
            return Failure(str(error))
        return self._names[same]

    def run(self) -> Mapping[str, Tools | Failure]:
        if not self._launches:
            return {}
        # Only a gateway that observes lists a tool with the server's own annotations, which its draft goes by.
        upstreams = [SurveyedServer(ServerEntry(name, FROM_CLIENT | {"mode": "observe"})) for name in self._launches]
        self._file.write_text(new_file_text(upstreams, self._file.parent), encoding="utf-8")
        try:
            listed = tool_listing.list_tools_of(stdio_upstream(name, launch) for name, launch in self._launches.items())
        finally:
            gateways.stop(self._file)
        return {name: self._judged(name, result) for name, result in listed.items()}

    def _judged(self, name: str, result: Tools | ListingFailure) -> Tools | Failure:
        known = self._known.get(name)
        if known and isinstance(result, dict):
            # The user's own gateway enforces, and so has rewritten the annotations.
            result = tool_listing.list_tools_of([known])[known.name]
        if isinstance(result, dict):
            return result
        cause = f"it did not work through the gateway: {problem_in(result.cause, known.name if known else name)}"
        if guessed := self._guessed[name]:
            cause += f", perhaps for lack of {' and '.join(guessed)} (run install in a terminal, and it will ask)"
        return Failure(cause, result.stderr_without(filter(None, self._answers.values())))
