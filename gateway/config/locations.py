"""Where the ledger and the operator's token are kept when the configuration does not say."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from gateway import state
from gateway.config import addresses
from gateway.config.config import SQLITE_PREFIX, Config, UpstreamConfig

_LEDGER = "onceward.db"
_TOKEN = "operator.token"


def default_ledger(folder: Path, upstreams: Iterable[UpstreamConfig]) -> str:
    """The user's own, unless `folder` has a ledger or one of the upstreams was last served with a folder's."""
    if (folder / _LEDGER).exists():
        return f"{SQLITE_PREFIX}{folder / _LEDGER}"
    for upstream in upstreams:
        with contextlib.suppress(OSError):
            return f"{SQLITE_PREFIX}{_link_for(upstream).readlink()}"
    return f"{SQLITE_PREFIX}{state.folder() / _LEDGER}"


def prepare(config: Config) -> None:
    """Makes the state folder, and lets `default_ledger` find a folder's ledger from any other. Raises OSError."""
    state.folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    ledger = config.folder / _LEDGER
    if config.ledger_is_default and config.ledger == f"{SQLITE_PREFIX}{ledger}" and config.folder != state.folder():
        for link in map(_link_for, config.upstreams.values()):
            link.parent.mkdir(exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(ledger)


def _link_for(upstream: UpstreamConfig) -> Path:
    server = upstream.server
    return state.folder() / "ledgers" / (addresses.address_of(server) + addresses.credentials_of(server))


def token_file(folder: Path, ledger: str | None) -> Path:
    """Beside a SQLite ledger, but never newly in a project, where git and the agent's own tools would read it."""
    on_sqlite = ledger is not None and ledger.startswith(SQLITE_PREFIX)
    home = Path(ledger.removeprefix(SQLITE_PREFIX)).parent if ledger and on_sqlite else folder
    in_project = home.resolve().is_relative_to(folder.resolve())
    return (home if (home / _TOKEN).exists() or not in_project else state.folder()) / _TOKEN
