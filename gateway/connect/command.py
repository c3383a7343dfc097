"""Runs `onceward connect`. Its usual command line is read here, since importing typer would triple its start."""

import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from gateway.connect import frames, gateways
from gateway.connect.gateways import NoGateway
from gateway.connect.pump import Pump

_WRONG_CALL = 2


def run_quickly(arguments: list[str]) -> int | None:
    """Returns the exit status. None for --help, a mistake or another spelling, which cli/connect.py takes."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    given: dict[str, list[str]] = {
        option: [] for option in ("--config", "--env", "--url-from", "--bearer-from", "--header-from")
    }
    names, words = [], iter(arguments[:end])
    for word in words:
        option = "--config" if word == "-c" else word
        if option in given and (value := next(words, None)) is not None:
            given[option].append(value)
        else:
            names.append(word)
    if len(names) != 1 or names[0].startswith("-"):
        return None
    config, url_from, bearer_from = (
        [None, *given[option]][-1] for option in ("--config", "--url-from", "--bearer-from")
    )
    file = Path(config) if config else None
    return run(names[0], arguments[end + 1 :], file, given["--env"], url_from, bearer_from, given["--header-from"])


def run(
    name: str,
    command: Sequence[str],
    config: Path | None,
    env: Sequence[str],
    url_from: str | None,
    bearer_from: str | None,
    header_from: Sequence[str],
) -> int:
    """Returns the exit status."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.umask(umask := os.umask(0))
    try:
        if url_from and not os.environ.get(url_from):
            raise NoGateway(f"the variable {url_from}, which --url-from names, is not set")
        entry = {
            "upstream": name,
            "folder": _folder(),
            "umask": umask,
            "environment": dict(os.environ),
            "own_variables": env,
            "command": command,
            "url": url_from and os.environ[url_from],
            "headers": _headers(header_from, bearer_from),
        }
        Pump(_file(config), {"wants": frames.ATTACH, "client": os.getppid(), "entry": entry}).run()
    except NoGateway as error:
        print(f"onceward connect: {error}", file=sys.stderr)
        return _WRONG_CALL
    return 0


def _folder() -> str:
    try:
        return os.getcwd()
    except OSError:
        raise NoGateway("the folder that it was started in has been deleted") from None


def _headers(header_from: Sequence[str], bearer_from: str | None) -> dict[str, str]:
    """A header whose variable is unset or empty is left out."""
    pairs = [text.partition("=")[::2] for text in header_from]
    if not all(map(all, pairs)):
        raise NoGateway("--header-from takes HEADER=VARIABLE")
    headers = {header: value for header, variable in pairs if (value := os.environ.get(variable))}
    token = bearer_from and os.environ.get(bearer_from)
    return headers | ({"Authorization": f"Bearer {token}"} if token else {})


def _file(given: Path | None) -> Path:
    if given:
        return given.expanduser().absolute()
    if (here := Path(gateways.FILE_NAME)).exists():
        return here.absolute()
    if not (personal := gateways.personal_file()).exists():
        raise NoGateway(f"there is no {here} here and no {personal} (run `onceward install`, or name a file with -c)")
    return personal
