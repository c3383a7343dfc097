"""Where the ledger is kept when the configuration does not say."""

import contextlib
import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from gateway import state
from gateway.config import addresses
from gateway.config.config import LONE_UPSTREAM, Config, UpstreamConfig
from gateway.config.document import BadConfig, Problem
from gateway.config.fields import SQLITE_PREFIX

_LEDGER = "onceward.db"
_LINKS = "ledgers"


def default_ledger(folder: Path, upstreams: Iterable[UpstreamConfig]) -> str:
    """The one in `folder`, else the one that these upstreams were first served with, else the user's own."""
    if (folder / _LEDGER).exists():
        return f"{SQLITE_PREFIX}{folder / _LEDGER}"
    for link in _links(folder, upstreams):
        with contextlib.suppress(OSError):
            return f"{SQLITE_PREFIX}{link.readlink()}"
    return f"{SQLITE_PREFIX}{state.folder() / _LEDGER}"


def prepare(config: Config) -> None:
    """Makes the state folder, and notes there which ledger the upstreams use. Raises OSError or BadConfig."""
    (state.folder() / _LINKS).mkdir(parents=True, exist_ok=True)
    state.folder().chmod(0o700)
    if not config.ledger_is_default:
        return
    ledger = Path(config.ledger.removeprefix(SQLITE_PREFIX))
    if not ledger.parent.exists():
        cause = (
            f"these upstreams were last served with the ledger {ledger}, whose folder has gone. If it has moved, serve "
            f"once from there. To start afresh and forget their writes, delete {state.folder() / _LINKS}"
        )
        raise BadConfig([Problem("ledger", None, (), cause)])
    for link in _links(config.folder, config.upstreams.values()):
        # Another project's link stays, unless its ledger has moved here.
        if ledger.parent == config.folder and not link.exists():
            link.unlink(missing_ok=True)
        with contextlib.suppress(FileExistsError):
            link.symlink_to(ledger)


def _links(folder: Path, upstreams: Iterable[UpstreamConfig]) -> list[Path]:
    """A project's own come first, so that adding an upstream does not move the project to another's ledger."""
    known = {upstream.name: addresses.address_of(upstream.server) for upstream in upstreams}
    own = [*(name for name in known if name != LONE_UPSTREAM), *known.values()]
    names = [hashlib.sha256(os.fsencode(folder.resolve() / name)).hexdigest() for name in own]
    return [state.folder() / _LINKS / name for name in (*names, *known.values())]
