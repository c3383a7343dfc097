"""The personal configuration, as `install` adds to it: which upstream each server is, and its drafted rules."""

import functools
import os
import textwrap
from collections.abc import Callable
from pathlib import Path

from gateway import state
from gateway.config.config import Policy, UpstreamConfig
from gateway.config.document import BadConfig, read_document
from gateway.config.fields import SQLITE_PREFIX
from gateway.config.load import load_file
from gateway.config.yaml_text import scalar
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import JsonObject, as_object
from gateway.tools.authoring import initial_config
from gateway.tools.authoring.client_config import ServerEntry, upstream_name
from gateway.tools.authoring.config_saving import save_config
from gateway.tools.authoring.suggestions import rule_lines
from gateway.tools.authoring.surveying import SurveyedServer, load_presets, survey
from gateway.tools.authoring.tool_listing import Tools
from gateway.tools.authoring.variables import Variables, literal
from gateway.tools.authoring.yaml_editing import YamlFile
from gateway.tools.clients.entries import Entry, as_text
from gateway.tools.file_saving import replace_file
from gateway.tools.install.client_servers import lone_upstream
from gateway.tools.install.record import Record

FROM_CLIENT = {"from_client": True}


def upstreams_in(path: Path) -> dict[str, JsonObject]:
    """Each upstream's section as it is written. Nothing for a file that is missing or cannot be read."""
    sections = as_object(as_object(read_document(path, str(path), os.environ).data).get("upstreams"))
    return {name: as_object(section) for name, section in sections.items()}


def plain_url(entry: Entry) -> str | None:
    """The entry's URL, if it may be written in the policy: it has no secret, and nothing for the client to fill in."""
    url = entry.url
    if url is None or entry.filled_in(url, lambda _: "") != url or "${" in url:
        return None
    try:
        lone_upstream("server", url=url)
    except BadConfig:
        return None
    return url if Variables(entry.workspace, {}).url(url, "", "") == url else None


class PersonalPolicy:
    def __init__(self, path: Path, record: Record) -> None:
        """Raises BadConfig."""
        self.path = path
        self.drafted: dict[str, SurveyedServer] = {}
        """The upstreams that are to be added, and those that are to get their first rules."""
        self._record = record
        self._written = upstreams_in(path)
        self._loaded = load_file(path).upstreams if path.exists() else {}

    @functools.cached_property
    def _presets(self) -> dict[str, Policy]:
        return load_presets()

    def upstream_at(self, label: str, url: str) -> UpstreamConfig | None:
        """The upstream that the file has for this server, if any. It may have been signed in to."""
        return self._loaded.get(self._name(label, lambda _, section: section.get("url") == url))

    def add(self, entry: Entry, tools: Tools) -> str:
        """Finds or drafts the upstream for an entry's server, and gives its name."""
        if url := plain_url(entry):
            name = self._name(entry.name, lambda _, section: section.get("url") == url)
        else:
            name = self._name_for_tools(entry, tools)
        section = self._written.get(name, {})
        has_rules = section.keys() & {"policy", "default"} or section.get("tools")
        if not has_rules and (tools or name not in (*self._written, *self.drafted)):
            server = ServerEntry(name, {"url": url} if url else FROM_CLIENT)
            self.drafted[name] = survey(server, tools, self._presets)
        return name

    def _name_for_tools(self, entry: Entry, tools: Tools) -> str:
        """Servers of one name share an upstream if their tools are the same, since its rules were drafted for those."""
        earlier, digests = self._record.edit_of(entry), self._record.tools
        if earlier and self._written.get(earlier.upstream, {}).get("from_client"):
            return earlier.upstream
        digest = jsonvalue.sha256({name: as_text(eras[0].get("description")) for name, eras in tools.items()}).hex()
        name = self._name(
            entry.name, lambda name, it: bool(it.get("from_client")) and digests.get(name, digest) == digest
        )
        digests[name] = digest
        return name

    def _name(self, label: str, fits: Callable[[str, JsonObject], bool]) -> str:
        sections = {name: item.server.settings for name, item in self.drafted.items()} | self._written
        return upstream_name(label, [name for name, section in sections.items() if not fits(name, section)])

    def save(self) -> None:
        """Raises BadInput or OSError."""
        if not self.drafted:
            return
        if not self.path.exists():
            self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
            replace_file(self.path, new_file_text(list(self.drafted.values()), state.folder()).encode())
            self.path.chmod(0o600)
            return
        file = YamlFile(self.path)
        for name, item in self.drafted.items():
            if name not in self._written:
                file.add(("upstreams",), textwrap.dedent("\n".join(initial_config.upstream_lines(item))) + "\n")
                continue
            if item.preset:
                file.add(("upstreams", name), f"policy: [{scalar(item.preset)}]\n")
            file.add(("upstreams", name, "tools"), rule_lines(item.drafts))
        save_config(self.path, [file])


def new_file_text(upstreams: list[SurveyedServer], ledger_folder: Path) -> str:
    # Clients pass on few variables, so `connect` may not find the state folder by itself.
    ledger = literal(f"{SQLITE_PREFIX}{ledger_folder.absolute() / 'onceward.db'}")
    return initial_config.config_text(upstreams, {}, f"ledger: {scalar(ledger)}")
