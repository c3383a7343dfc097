"""Ends a command with a clear message when a file that it was given cannot be used."""

import contextlib
from collections.abc import Generator

from gateway.cli.terminal import fail


@contextlib.contextmanager
def exit_on_bad_input() -> Generator[None]:
    from gateway.config.document import BadConfig
    from gateway.connect.gateways import NoGateway
    from gateway.tools.input_files import BadInput

    try:
        yield
    except (BadConfig, BadInput, NoGateway) as error:
        fail(error)
