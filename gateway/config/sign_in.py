"""An upstream's `sign_in`, and where sign-ins are kept."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from gateway.config import fields
from gateway.config.fields import FieldProblems, Section


class SignInSettings(Section):
    """For a server whose discovery and client registration do not give all that is needed."""

    client_id: fields.HeaderValue | None = None
    client_secret: fields.HeaderValue | None = field(default=None, repr=False)
    issuer: fields.Url | None = None
    redirect_uri: fields.Url | None = None
    scope: fields.HeaderValue | None = None
    resource: fields.Url | None = None

    @classmethod
    def combination_problems(cls, given: Collection[str]) -> FieldProblems:
        if "client_secret" in given and not ("client_id" in given and "issuer" in given):
            yield ("client_secret",), "needs client_id and issuer, so that the server cannot choose who is sent it"


def key_file_beside(token_file: Path) -> Path:
    return token_file.with_name("sign-in.key")


@dataclass(frozen=True)
class SignInStorage:
    """What a command needs in order to use the sign-ins of a gateway that may not be running."""

    ledger: str = field(repr=False)
    ledger_keys: tuple[str, ...] = field(repr=False)
    key_file: Path
    """Holds the key that encrypts them when the ledger has none."""
    lister: str
    """The principal whose sign-in is used when the gateway lists tools for itself."""
