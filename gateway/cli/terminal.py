"""What commands share: their common options, their exit statuses, and printing that keeps text as text."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from gateway.text import escaped

FAILED = 1
WRONG_CALL = 2
USUAL_FILE = Path("onceward.yaml")

ConfigOption = Annotated[
    Path | None,
    typer.Option(
        "--config", "-c", metavar="FILE", help="The gateway's configuration. Default: onceward.yaml, or install's."
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def project_config(given: Path | None) -> Path | None:
    return given or (USUAL_FILE if USUAL_FILE.exists() else None)


def config_path(given: Path | None) -> Path | None:
    """The file given, else this folder's, else the personal one that `install` wrote."""
    from gateway.connect.gateways import personal_file

    return project_config(given) or (personal_file() if personal_file().exists() else None)


def short_path(path: Path) -> str:
    return f"~/{path.relative_to(Path.home())}" if Path.home() in path.parents else str(path)


def visible(value: object) -> str:
    """The value as escaped text, so that an agent or a server cannot drive the terminal."""
    return "-" if value is None else escaped(str(value))


def fail(text: object, status: int = WRONG_CALL) -> NoReturn:
    for line in str(text).split("\n"):
        print(visible(line), file=sys.stderr)
    raise typer.Exit(status)


def print_table(rows: Iterable[Sequence[object]], indent: str = "") -> None:
    """Prints aligned columns. They are never cut or wrapped, since an id must stay whole to be copied."""
    from rich.cells import cell_len

    cells = [[visible(value) for value in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        print(indent + "  ".join(padded).rstrip())


def print_items(items: Iterable[Mapping[str, object]], columns: Sequence[str]) -> None:
    """Prints one item on each row, under the names of the columns."""
    print_table([[name.upper() for name in columns], *([item.get(name) for name in columns] for item in items)])


def print_facts(facts: Mapping[str, object]) -> None:
    """Prints one fact on each line, leaving out the empty ones."""
    said = ((name, value) for name, value in facts.items() if value is not None and value != {} and value != [])
    print_table((name, json_text(value) if isinstance(value, dict | list) else value) for name, value in said)


def confirmed(question: str) -> bool:
    """Asks yes or no. False if there is no terminal to ask on."""
    return sys.stdin.isatty() and typer.confirm(question, err=True)


def owner_only(path: str, flags: int) -> int:
    """An `opener` for a file that may hold arguments, results or a server's set-up."""
    return os.open(path, flags, 0o600)


def save(path: Path, data: bytes, *, public: bool = False) -> None:
    """Writes a new file, and fails if the file exists."""
    try:
        with open(path, "xb", opener=None if public else owner_only) as file:
            file.write(data)
    except OSError as error:
        fail(f"cannot write {path}: {error.strerror}")


def json_text(value: object) -> str:
    """JSON with exact numbers and only printable characters."""
    import json

    from gateway.protocol import jsonvalue

    text = jsonvalue.encode(value).decode()
    return text if text.isprintable() else "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in text)
