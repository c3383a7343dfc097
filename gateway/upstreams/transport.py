"""What HTTP and stdio have in common: a request, a response, and failures whose text is safe to show."""

from collections.abc import Mapping
from typing import Protocol

from gateway.protocol.excerpts import Excerpt
from gateway.protocol.headers import RawHeaders


class UpstreamFailure(Exception):
    pass


class NotSent(UpstreamFailure):
    """No byte of the request left the gateway."""


class MaybeSent(UpstreamFailure):
    """The upstream may have received the request, and acted on it."""


class SessionGone(NotSent):
    """The upstream turned a request of the gateway's own away, because it does not know the caller's MCP session."""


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
    async def send(self, principal: str, method: str, headers: Mapping[str, str], body: bytes) -> Response:
        """Raises NotSent or MaybeSent."""

    async def aclose(self) -> None: ...
