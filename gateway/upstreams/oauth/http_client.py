"""The HTTP client for whichever hosts issue an upstream's tokens."""

import httpx2
from yarl import URL

from gateway.config.config import HttpServer
from gateway.upstreams import network


def new_client(server: HttpServer) -> httpx2.AsyncClient:
    """Its requests raise NotSent for a bad CA or proxy."""
    headers = {"user-agent": network.USER_AGENT}
    return httpx2.AsyncClient(transport=_Transport(server), trust_env=False, timeout=None, headers=headers)


class _Transport(httpx2.AsyncBaseTransport):
    """Chooses the proxy for each URL by the same rules as for the server's own."""

    def __init__(self, server: HttpServer) -> None:
        self._server = server
        self._used: list[httpx2.AsyncHTTPTransport] = []

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        url = network.proxy_for(self._server, URL(str(request.url)))
        trust = network.trust_for_issuers(self._server)
        proxy = httpx2.Proxy(str(url), ssl_context=trust if url.scheme == "https" else None) if url else None
        self._used.append(transport := httpx2.AsyncHTTPTransport(verify=trust, proxy=proxy))
        return await transport.handle_async_request(request)

    async def aclose(self) -> None:
        for transport in self._used:
            await transport.aclose()
