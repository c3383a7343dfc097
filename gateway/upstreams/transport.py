"""What HTTP and stdio have in common: a request, a response, and failures whose text is safe to show."""

import sys
from collections.abc import Mapping
from typing import Protocol

from gateway import slices
from gateway.protocol import jsonvalue
from gateway.protocol.excerpts import Excerpt
from gateway.protocol.headers import RawHeaders
from gateway.protocol.jsonvalue import JsonObject, as_object
from gateway.protocol.scanning import Scan


class UpstreamFailure(Exception):
    pass


class NotSent(UpstreamFailure):
    """No byte of the request left the gateway, or the upstream has proved that it turned the request away."""


class MaybeSent(UpstreamFailure):
    """The upstream may have received the request, and acted on it."""


class SessionGone(NotSent):
    """The upstream turned a request of the gateway's own away, because it does not know the caller's MCP session."""


SIGN_IN_NEEDED = "it wants the user to sign in"
SIGN_IN_RENEWED = "it turned the access token away, and there is a new one now"


class SignInRequired(NotSent):
    """The upstream turns the principal's requests away until a person signs in."""

    def __init__(self) -> None:
        super().__init__(SIGN_IN_NEEDED)


class TooLarge(MaybeSent):
    """The upstream's answer is past the limit."""

    def __init__(self, excerpt: Excerpt, *, matched: bool = False) -> None:
        super().__init__("the server's answer was larger than the gateway's limit, limits.result_size")
        self.excerpt = excerpt
        self.matched = matched
        """The transport has matched it to its request already."""


class Response(Protocol):
    status: int
    headers: RawHeaders
    """Their names are in lower case."""

    async def chunk(self) -> bytes:
        """The next part of the body, and nothing at its end. Raises MaybeSent."""

    def close(self) -> None:
        """Gives up whatever has not been read."""


class Transport(Protocol):
    async def send(
        self, principal: str, method: str, headers: Mapping[str, str], body: bytes, *, is_read: bool = False
    ) -> Response:
        """Raises NotSent or MaybeSent. A read may be sent again, after a redirect or with a new token."""

    async def aclose(self) -> None: ...


async def decoded(body: bytes) -> JsonObject:
    """The message in a request's body, if it has one. A large one is read in slices."""
    if jsonvalue.needs_scan(body):
        return as_object(await slices.run(Scan(body, sys.maxsize).value()))
    return as_object(jsonvalue.decode(body)) if body else {}
