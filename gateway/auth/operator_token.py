"""The operator's token, for a gateway whose configuration defines no operator."""

import os
import secrets
import tempfile
from pathlib import Path

from gateway.config.config import OPERATOR, Config, Principal, Role


def with_an_operator(config: Config) -> tuple[Principal, ...]:
    """The configured principals, plus an operator whose token is in a file if they include none. Raises OSError."""
    operators = (principal for principal in config.principals if principal.role is Role.OPERATOR)
    # An operator who comes only by Slack or single sign-on cannot run commands.
    if any(operator.token or (operator.subject and config.jwt) for operator in operators):
        return config.principals
    return (*config.principals, Principal(OPERATOR, Role.OPERATOR, secret_in(config.token_file)))


def secret_in(path: Path) -> str:
    """The secret in a file that only its owner can read, which is made if it does not exist. Raises OSError."""
    if not path.exists():
        _write_token(path)
    if not (secret := path.read_text(errors="replace").strip()):
        raise OSError(0, "the file is empty (delete it to get a new token)")
    return secret


def _write_token(path: Path) -> None:
    """The finished file is linked into place, so that gateways which start together agree on one token."""
    with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=".token-") as draft:
        print(secrets.token_urlsafe(32), file=draft, flush=True)
        os.fsync(draft.fileno())
        try:
            os.link(draft.name, path)
        except FileExistsError:
            return
