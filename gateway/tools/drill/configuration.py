"""A drill's options, and the user's configuration cut off from their real ledger, webhooks and operators."""

import fnmatch
import os
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from gateway.config import load
from gateway.config.build import Overrides
from gateway.config.config import LEDGER_KEY_VARIABLE, Config, HttpServer, Role
from gateway.config.document import Location, read_document
from gateway.config.fields import OPERATOR_TOKEN_VARIABLE, SQLITE_PREFIX, Address
from gateway.db.sqlite import Sqlite
from gateway.protocol.jsonvalue import as_object
from gateway.times import MINUTE
from gateway.tools.drill.faults import Fault

LOOPBACK = Address("127.0.0.1", 0)
_LEFT_OUT = ("listen", "ledger", "webhooks", "slack", "sso", "tls", "public_url", "allowed_hosts")


class CannotDrill(Exception):
    """The drill cannot go on. The message names the cause and the next step."""


@dataclass(frozen=True)
class DrillOptions:
    """The drill's command-line options. Durations are in seconds."""

    command: tuple[str, ...]
    faults: tuple[Fault, ...]
    seed: int
    rounds: int
    tools: tuple[str, ...]
    may_vary: tuple[str, ...]
    url_variables: dict[str, str]
    """For each environment variable, the upstream whose gateway URL it gets."""
    reset: str | None
    check: str | None
    approve: bool
    restarts: int
    ignore_status: bool
    timeout: float
    delay: float
    keep: Path | None


def matches_any(tool: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(tool, pattern) for pattern in patterns)


def safe_environment() -> dict[str, str]:
    """This process's environment, without the real gateway's operator token and ledger key."""
    private = (OPERATOR_TOKEN_VARIABLE, LEDGER_KEY_VARIABLE)
    return {name: value for name, value in os.environ.items() if name not in private}


def load_config(path: Path) -> Config:
    """Loads the user's configuration without their real ledger, webhooks and address. Raises BadConfig.

    The secrets of those parts need not be set. Operators and approvers get new tokens.
    """
    document = read_document(path, str(path), os.environ)
    values = as_object(document.data)
    replaced: list[Location] = [(name,) for name in _LEFT_OUT]
    for name in _LEFT_OUT:
        values.pop(name, None)
    for name, principal in as_object(values.get("principals")).items():
        if str(as_object(principal).get("role")).lower() in (Role.OPERATOR, Role.APPROVER):
            principal.pop("subject", None)
            principal.pop("slack", None)
            principal["token"] = secrets.token_hex(16)
            replaced += [("principals", name, field) for field in ("token", "subject", "slack")]
    document.problems = [
        problem
        for problem in document.problems
        if not any(problem.location[: len(location)] == location for location in replaced)
    ]
    own = safe_environment() | {OPERATOR_TOKEN_VARIABLE: secrets.token_hex(16)}
    overrides = Overrides(LOOPBACK, ledger_url(Path(os.devnull)))
    return load.load_document(document, path.absolute().parent, overrides, own)


def ledger_url(path: Path) -> str:
    return f"{SQLITE_PREFIX}{path}"


def behind_relay(config: Config, ledger: Path, relay_url: str) -> Config:
    """The configuration of one trial's gateway. Only the relay has the upstreams' addresses and credentials."""
    Sqlite(ledger).mark_as_scratch()
    upstreams = {
        name: replace(upstream, server=HttpServer(f"{relay_url}/{name}", {}, None, None, MINUTE))
        for name, upstream in config.upstreams.items()
    }
    return replace(config, ledger=ledger_url(ledger), upstreams=upstreams)
