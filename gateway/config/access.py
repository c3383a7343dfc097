"""Reads how an operator reaches a gateway. It loads no other section, since an operator lacks their secrets."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from gateway import state
from gateway.config import fields
from gateway.config.document import BadConfig, Document, read_document
from gateway.config.fields import SQLITE_PREFIX
from gateway.protocol.jsonvalue import as_object

_T = TypeVar("_T")
_TOKEN = "operator.token"


@dataclass(frozen=True)
class Access:
    url: str
    cert: Path | None
    token: str | None
    """That of the first operator whose token can be read here."""
    token_file: Path


def read_access(path: Path | None, environment: Mapping[str, str] = os.environ) -> Access:
    """Raises BadConfig."""
    document, folder = read_for_fields(("listen", "ledger"), path, environment)
    listen = _parsed(document, "listen", fields.parse_address) or fields.USUAL_ADDRESS
    ledger = absolute_ledger(_parsed(document, "ledger", fields.parse_ledger), folder)
    if document.problems:
        raise BadConfig(document.problems)
    values = as_object(document.data)
    cert = as_object(values.get("tls")).get("cert")
    tokens = (
        str(principal["token"]).strip()
        for name, principal in as_object(values.get("principals")).items()
        if str(as_object(principal).get("role")).lower() == "operator"
        and principal.get("token")
        and ("principals", name, "token") not in document.unset
    )
    trusted = folder / os.path.expanduser(cert) if isinstance(cert, str) else None
    return Access(listen.url("https" if trusted else "http"), trusted, next(tokens, None), token_file(folder, ledger))


def read_for_fields(names: tuple[str, ...], path: Path | None, environment: Mapping[str, str]) -> tuple[Document, Path]:
    """The file and its folder. What is wrong under other top-level fields than these is not reported."""
    document = read_document(path, str(path), environment) if path else Document("defaults", {})
    document.problems = [item for item in document.problems if not item.location or item.location[0] in names]
    return document, path.absolute().parent if path else Path.cwd()


def _parsed(document: Document, name: str, parse: Callable[[object], _T]) -> _T | None:
    if (value := as_object(document.data).get(name)) is None or (name,) in document.unset:
        return None
    try:
        return parse(value)
    except ValueError as error:
        document.complain((name,), str(error))
        return None


def absolute_ledger(ledger: str | None, folder: Path) -> str | None:
    if ledger is None or not ledger.startswith(SQLITE_PREFIX):
        return ledger
    return SQLITE_PREFIX + str(folder / Path(ledger.removeprefix(SQLITE_PREFIX)).expanduser())


def token_file(folder: Path, ledger: str | None) -> Path:
    """Beside a SQLite ledger, but never newly in a project, where git and the agent's own tools would read it."""
    on_sqlite = ledger is not None and ledger.startswith(SQLITE_PREFIX)
    home = Path(ledger.removeprefix(SQLITE_PREFIX)).parent if ledger and on_sqlite else folder
    in_project = home.resolve().is_relative_to(folder.resolve())
    return (home if (home / _TOKEN).exists() or not in_project else state.folder()) / _TOKEN
