"""Tells which windows make the same writes, and keeps what it takes to probe and undo those writes where they ran.

Clients hand a server anything from six variables to a whole login session's. A retry after a restart has other values
in some of them, and another project has another key in one. So each variable picks the account, means nothing, or is
in doubt. A call that differs from an earlier one only in doubtful variables is neither sent nor replayed.
"""

import json
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial
from pathlib import Path

from yarl import URL

from gateway.bounded import BoundedDict
from gateway.config import addresses, credentials
from gateway.config.config import HttpServer, StdioServer
from gateway.config.document import BadConfig
from gateway.connect.entries import ConfigurationFile, RunningEntry
from gateway.pipeline.gateway import Gateway
from gateway.protocol.headers import ENVIRONMENT, PLACE
from gateway.protocol.jsonvalue import Json, as_object
from gateway.upstreams.stdio import OnBehalf, StdioTransport
from gateway.upstreams.transport import Transport
from gateway.upstreams.upstream import Upstream
from gateway.upstreams.windows import PlaceKey

_MOST_PLACES = 1024
_OF_CLIENTS = (
    "AI_AGENT ANTHROPIC_ CHROME_ CLAUDE CODEX_ COPILOT_ CURSOR_ ELECTRON_ GEMINI_ GOOGLE_GEMINI_ MCP_TIMEOUT "
    "MCP_TOOL_TIMEOUT ONCEWARD_ OPENAI_ OPENCODE OTEL_ VSCODE_"
)
_OF_TERMINALS = (
    "ALACRITTY_ COLOR GHOSTTY_ ITERM_ KITTY_ KONSOLE_ LESS LS_COLORS TERM_ TERMINAL_ TERMINATOR_ TERMINFO TILIX_ TMUX "
    "VTE_ WARP_ WEZTERM_ WINDOW WT_ ZELLIJ"
)
_OF_LOGINS = "_ DBUS_ DESKTOP_ GDM GIO_ GJS_ GNOME_ GPG_ KDE_ LC_ MEMORY_PRESSURE_ SSH_ SYSTEMD_ WAYLAND_ WSL XDG_ XPC_"
_OF_SHELLS = (
    "ATUIN_ CONDA_ DIRENV_ FNM_ GIT_ASKPASS GIT_EDITOR MCFLY_ MISE_ NPM_ NVM_ P9K_ PYTEST_ STARSHIP_ VIRTUAL_ENV"
)
_PREFIXES = tuple(f"{_OF_CLIENTS} {_OF_TERMINALS} {_OF_LOGINS} {_OF_SHELLS}".split())
_NAMES = frozenset(
    "AGENT COLUMNS DISPLAY EDITOR INVOCATION_ID JOURNAL_STREAM LANG LANGUAGE LINES LOGNAME MANAGERPID OLDPWD PAGER "
    "PATH PS1 PWD SECURITYSESSIONID SESSION_MANAGER SHELL SHLVL STY TERM TMPDIR TRACEPARENT TRACESTATE USER VISUAL "
    "XAUTHORITY".split()
)
_OF_ONE_START = re.compile(r"(^|_)(P?PID|SOCK|TTY|NONCE|TIMESTAMP|(SESSION|TRACE|SPAN|LAUNCH|RUN|THREAD|WINDOW)_?ID)$")
_NAMES_AN_ACCOUNT = re.compile(r"(^|_)(ACCOUNT|TENANT|ORG|WORKSPACE|PROJECT|MERCHANT|PROFILE|DATABASE)(_|$)")
_NAMES_A_TARGET = re.compile(
    r"(^|_|^PG)(HOST|PORT|USER(NAME)?|DB|DATABASE|SERVICE|URL|URI|ENDPOINT|REGION|CLUSTER|CONTEXT|NAMESPACE|STAGE|"
    r"ENV|ENVIRONMENT|KUBECONFIG|CONFIG(_FILE|_DIR)?|(CREDENTIALS?|TOKEN|KEY|SECRET|PASSWORD)_(FILE|PATH))$"
)
_NEVER_AN_ACCOUNT = frozenset(
    "DBUS_SESSION_BUS_ADDRESS DISPLAY GPG_TTY OLDPWD PATH SHLVL SSH_AGENT_PID SSH_AUTH_SOCK TERM TERM_SESSION_ID "
    "TMPDIR TMUX TMUX_PANE WAYLAND_DISPLAY XAUTHORITY XDG_RUNTIME_DIR XDG_SESSION_ID".split()
)
"""Entries pass these on for clients that strip them, and a new shell or login has other values."""


class _Kind(Enum):
    ACCOUNT = auto()
    IN_DOUBT = auto()
    IGNORED = auto()


def sort_variables(
    environment: Mapping[str, str], own: Collection[str], *, all_own_known: bool
) -> tuple[dict[str, str], dict[str, str]]:
    """Those that pick the account, and those in doubt. `own` are known to be meant for the server."""
    kinds = {
        name: _kind_of_own(name) if name in own else _kind_of_inherited(name, value, all_own_known=all_own_known)
        for name, value in environment.items()
    }
    account = {name: environment[name] for name, kind in kinds.items() if kind is _Kind.ACCOUNT}
    return account, {name: environment[name] for name, kind in kinds.items() if kind is _Kind.IN_DOUBT}


def _kind_of_own(name: str) -> _Kind:
    if name in _NEVER_AN_ACCOUNT:
        return _Kind.IGNORED
    return _Kind.IN_DOUBT if _OF_ONE_START.search(name.upper()) else _Kind.ACCOUNT


def _kind_of_inherited(name: str, value: str, *, all_own_known: bool) -> _Kind:
    if _means_nothing(name):
        # A model's key is the client's, and also that of a server which calls the same provider.
        return _Kind.IN_DOUBT if name.endswith("_API_KEY") else _Kind.IGNORED
    if not all_own_known:
        return _Kind.ACCOUNT if _may_pick_the_account(name, value) else _Kind.IN_DOUBT
    # A token that the user's shell exports may be this server's, and is more often some other program's.
    likely = _may_pick_the_account(name, value) or _NAMES_A_TARGET.search(name.upper())
    return _Kind.IN_DOUBT if likely else _Kind.IGNORED


def _means_nothing(name: str) -> bool:
    name = name.upper()
    return name in _NAMES or name.startswith(_PREFIXES) or _OF_ONE_START.search(name) is not None


def _may_pick_the_account(name: str, value: str) -> bool:
    url = credentials.URL.fullmatch(value)
    has_login = url and url[2] and "PROXY" not in name.upper()
    return bool(credentials.names_a_secret(name) or _NAMES_AN_ACCOUNT.search(name.upper()) or has_login)


def _digest(*parts: object) -> str:
    return addresses.slow_digest(json.dumps(parts, sort_keys=True))


@dataclass(frozen=True)
class Place:
    entry: RunningEntry
    server: HttpServer | StdioServer
    headers: dict[str, str] = field(default_factory=dict)
    """Its PLACE and ENVIRONMENT. It has neither if every client reaches the same account, as callers of `serve` do."""
    roots: Json = None

    def transport(self, upstream: Upstream, to_client: Callable[[bytes], None] | None = None) -> Transport:
        """A new one: for a window, or with no `to_client` for the gateway's own calls."""
        if isinstance(self.server, HttpServer):
            return upstream.transport_to(self.server)
        behalf = OnBehalf(self.entry.umask, to_client, None if to_client else self.roots)
        timeout = upstream.config.timeout
        return StdioTransport(
            upstream.name, self.server, upstream.largest_answer, timeout, lambda: upstream.config, behalf
        )


class Places:
    """The places that windows have been open in since this gateway started. Their secrets stay in its memory."""

    def __init__(self, gateway: Gateway, file: ConfigurationFile) -> None:
        self._gateway = gateway
        self._file = file
        self._known = BoundedDict[tuple[str, PlaceKey], Place](_MOST_PLACES)

    def place_of(self, entry: RunningEntry, roots: Json = None) -> Place:
        """Raises BadConfig."""
        server = self._file.server_for(entry)
        if isinstance(server, HttpServer):
            account = _digest(addresses.address_of(server), addresses.credentials_of(server))
            return Place(entry, server, {} if self._file.is_the_same_for_all(entry) else {PLACE: account})
        own = [*entry.own_variables, *self._file.variables_set_for(entry)]
        picking, doubtful = sort_variables(server.env, own, all_own_known=bool(entry.command or entry.own_variables))
        folder = server.cwd.resolve()
        account = _digest(str(folder), _project_apart_from(folder, roots), server.command, picking)
        return Place(entry, server, {PLACE: account, ENVIRONMENT: _digest(doubtful)}, roots)

    def remember(self, upstream: Upstream, place: Place) -> None:
        """Lets the gateway make calls of its own there."""
        if PLACE not in place.headers:
            return
        kept = upstream.config.caller_headers.of(place.headers).for_probes
        upstream.windows.latest_place = tuple(kept.items())
        self._known.put((upstream.name, (kept[PLACE], kept.get(ENVIRONMENT))), place)
        for other in self._gateway.upstreams.values():
            other.windows.open_place = partial(self._open, other)

    def _open(self, upstream: Upstream, key: PlaceKey) -> Transport | None:
        place = self._known.get((upstream.name, key)) or self._beside_the_writer(upstream.name, key)
        return place.transport(upstream) if place else None

    def _beside_the_writer(self, upstream: str, key: PlaceKey) -> Place | None:
        """For a probe or an undo on another upstream than its write's: that one as the writer's project runs it."""
        writer = next((place for (_, known), place in self._known.items() if known[0] == key[0]), None)
        if writer is None or writer.entry.upstream == upstream:
            return None
        project = writer.entry.folder
        beside = [it for (name, _), it in self._known.items() if name == upstream and it.entry.folder == project]
        if beside:
            return beside[0] if len({place.headers[PLACE] for place in beside}) == 1 else None
        try:
            return self.place_of(
                replace(writer.entry, upstream=upstream, command=[], url=None, headers={}), writer.roots
            )
        except BadConfig:
            return None


def _project_apart_from(folder: Path, roots: Json) -> str | None:
    """Editors start every project's servers in one folder, and name the project as the first root."""
    uri = as_object(roots[0]).get("uri") if roots else None
    try:
        return uri if isinstance(uri, str) and Path(URL(uri).path).resolve() != folder else None
    except (ValueError, OSError):
        return uri
