"""Chooses each request's route, and falls back to HTTP+SSE for a server that will not take `initialize`."""

from collections.abc import Mapping

from yarl import URL

from gateway.config.config import HttpServer, Limits
from gateway.protocol.headers import SESSION
from gateway.upstreams.http.requests import AccountIn, Outgoing, Requests, Routes
from gateway.upstreams.http.sse_sessions import SESSION_PREFIX, SseSessions
from gateway.upstreams.oauth.store import SignInStore
from gateway.upstreams.transport import Response, decoded

_MAY_BE_SSE = (400, 404, 405)
_LARGEST_INITIALIZE = 1 << 20


class HttpTransport:
    def __init__(
        self,
        server: HttpServer,
        timeout: int,
        name: str = "",
        largest_answer: int = Limits().result_size,
        account_in: AccountIn = lambda _: {},
        sign_ins: SignInStore | None = None,
        secret: bytes = b"",
    ) -> None:
        self._requests = Requests(server, timeout, name, account_in, sign_ins)
        self._routes = Routes(URL(server.url).with_user(None), account_in, secret)
        self._sse = SseSessions(self._requests, largest_answer)

    async def send(
        self, principal: str, method: str, headers: Mapping[str, str], body: bytes, *, is_read: bool = False
    ) -> Response:
        """Raises NotSent or MaybeSent."""
        if headers.get(SESSION, "").startswith(SESSION_PREFIX):
            return await self._sse.send(principal, method, headers, body, is_read=is_read)
        may_begin = SESSION not in headers and len(body) < _LARGEST_INITIALIZE and b"initialize" in body
        begins = may_begin and (await decoded(body)).get("method") == "initialize"
        own_headers = dict(headers)
        route = self._routes.find(principal, own_headers, begins_session=begins)
        request = Outgoing(route, principal, method, own_headers, body)
        response = await self._requests.send(request, is_read=is_read)
        if begins and response.status in _MAY_BE_SSE:
            try:
                begun = await self._sse.begin(request)
            except BaseException:
                response.close()
                raise
            if begun:
                response.close()
                return begun
        self._routes.keep(principal, headers, route, response)
        return response

    async def aclose(self) -> None:
        await self._sse.close()
        await self._requests.close()
