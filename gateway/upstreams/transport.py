"""What HTTP and stdio have in common: a request goes in, and a response of Streamable HTTP comes out."""

from collections.abc import Mapping
from typing import Protocol

from gateway.protocol.headers import RawHeaders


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
