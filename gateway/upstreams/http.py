"""An upstream at a URL: its credentials, whom it must prove to be, and the bytes of each request.

A general client would cost more than all the rest of a read, and would have to be kept from sending anything twice.
"""

import functools
import ssl
from collections.abc import Mapping
from pathlib import Path

from yarl import URL

from gateway.config.config import HttpServer
from gateway.upstreams.compression import inflated
from gateway.upstreams.failures import NotSent
from gateway.upstreams.oauth import Tokens
from gateway.upstreams.pool import Pool
from gateway.upstreams.transport import Response

_CONNECT_SECONDS = 10
_TOKEN_SECONDS = 10


class HttpTransport:
    def __init__(self, server: HttpServer, timeout: int) -> None:
        url = URL(server.url)
        self._target, self._secure, self._ca = url.raw_path_qs, url.scheme == "https", server.ca
        self._headers = {"host": url.host_port_subcomponent or "", **server.headers}
        self._pool = Pool(
            url.raw_host or "",
            url.port or 0,
            # Connecting must time out first, and by itself: only that timeout proves that nothing was sent.
            connect_seconds=min(_CONNECT_SECONDS, timeout / 2000),
            idle_seconds=server.idle_timeout / 1000,
        )
        # Getting a token and then connecting must both fit in a write's timeout.
        self._tokens = Tokens(server.oauth, min(_TOKEN_SECONDS, timeout / 4000)) if server.oauth else None

    @functools.cached_property
    def _trust(self) -> ssl.SSLContext | None:
        if not self._secure:
            return None
        return _trusting(self._ca, public_too=False) if self._ca else _public_trust()

    @functools.cached_property
    def _token_trust(self) -> ssl.SSLContext | bool:
        """A private server often takes the tokens of a public issuer."""
        return _trusting(self._ca, public_too=True) if self._ca else True

    async def send(self, principal: str, method: str, headers: Mapping[str, str], body: bytes) -> Response:
        headers = {**headers, **self._headers}
        token = await self._tokens.get(self._token_trust) if self._tokens else None
        if token:
            headers["authorization"] = token.authorization
        request = _head(method, self._target, headers, len(body)) + body
        connection = self._pool.take() or await self._pool.connect(self._trust)
        response = await connection.request(request)
        if self._tokens and token and response.status == 401:
            # Only the next request gets a new one. Whether this one may go again is for the ledger to say.
            self._tokens.drop(token)
        return inflated(response)

    async def aclose(self) -> None:
        if self._tokens:
            await self._tokens.close()
        await self._pool.aclose()


def _head(method: str, target: str, headers: dict[str, str], length: int) -> bytes:
    """Raises NotSent. Whatever the headers hold, the server finds one request, which ends where the body does."""
    headers.pop("transfer-encoding", None)
    headers.pop("content-length", None)
    if length or method == "POST":
        headers["content-length"] = str(length)
    lines = "\r\n".join(map(": ".join, headers.items()))
    if not (lines.count("\r") == lines.count("\n") == len(headers) - 1) or "\0" in lines:
        raise NotSent("a header for it holds a line break or a NUL")
    return f"{method} {target} HTTP/1.1\r\n{lines}\r\n\r\n".encode(errors="replace")


@functools.cache
def _public_trust() -> ssl.SSLContext:
    return ssl.create_default_context()


def _trusting(ca: Path, *, public_too: bool) -> ssl.SSLContext:
    """Raises NotSent, which is shown to callers and so does not give the path."""
    try:
        context = ssl.create_default_context(cafile=ca)
    except ssl.SSLError:
        raise NotSent("the file that its ca setting names holds no PEM certificate") from None
    except OSError as error:
        raise NotSent(f"the file that its ca setting names cannot be read ({error.strerror})") from None
    if public_too:
        context.load_default_certs()
    return context
