"""Gets and caches an upstream's access token, by OAuth's client credentials grant."""

import asyncio
import base64
import contextlib
import re
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from urllib.parse import quote_plus

import httpx2

from gateway.config.config import ClientCredentials, HttpServer
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import BadJson, JsonObject, as_object
from gateway.upstreams.oauth.http_client import new_client
from gateway.upstreams.transport import NotSent

_LARGEST_ANSWER = 256 * 1024
_DEFAULT_LIFETIME_SECONDS = 300
_RENEW_EARLY_SECONDS = 30
_FITS_A_HEADER = re.compile(r"[!-~]+")
# Only these error codes are shown. Any other text from the endpoint could quote the secret.
_STANDARD_ERRORS = tuple(
    "invalid_request invalid_client invalid_grant unauthorized_client unsupported_grant_type invalid_scope "
    "invalid_target".split()
)


@dataclass(frozen=True, slots=True)
class Token:
    authorization: str = field(repr=False)
    fresh_until: float


class Tokens:
    def __init__(
        self,
        credentials: ClientCredentials,
        server: HttpServer,
        seconds: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._server = server
        self._credentials = credentials
        self._seconds = seconds
        self._clock = clock
        self._token: Token | None = None
        self._fetch: asyncio.Task[Token | NotSent] | None = None
        self._secret_in_form = False

    async def get(self) -> Token:
        """Raises NotSent. Calls that need a token at the same time share one fetch, and its failure."""
        if self._token and self._clock() < self._token.fresh_until:
            return self._token
        if self._fetch is None or self._fetch.done():
            self._fetch = asyncio.create_task(self._renew())
        fetch = self._fetch
        # Unlike a plain await, this neither cancels the fetch with its caller, nor the caller with the fetch.
        await asyncio.wait([fetch])
        outcome = NotSent("the gateway is closing its connections") if fetch.cancelled() else fetch.result()
        if isinstance(outcome, NotSent):
            raise NotSent(f"the gateway could not get an OAuth token for it, because {outcome}")
        return outcome

    def drop(self, refused: Token) -> None:
        # A slow call may be refused after its token has already been replaced.
        if self._token is refused:
            self._token = None

    async def close(self) -> None:
        if self._fetch:
            self._fetch.cancel()
            await asyncio.wait([self._fetch])

    async def _renew(self) -> Token | NotSent:
        """Returns a failure instead of raising it, since no caller may be left. It omits httpx's error, and the URL."""
        requested_at = self._clock()
        try:
            async with asyncio.timeout(self._seconds):
                self._token = _parse_token(await self._request_grant(), requested_at)
        except NotSent as error:
            return error
        except TimeoutError:
            return NotSent("the token endpoint did not answer in time")
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError) as error:
            if isinstance(error, httpx2.ConnectError) and _caused_by_tls(error):
                return NotSent("no TLS connection could be made to the token endpoint")
            return NotSent("the connection to the token endpoint failed")
        return self._token

    async def _request_grant(self) -> JsonObject:
        """RFC 6749 has every server take the secret as HTTP Basic, yet some take it only in the form."""
        status, answer = await self._post(self._secret_in_form)
        if status == 401 or (status == 400 and answer.get("error") in ("invalid_client", "invalid_request")):
            other_status, other_answer = await self._post(not self._secret_in_form)
            if other_status == 200:
                self._secret_in_form = not self._secret_in_form
                return other_answer
        if status != 200:
            code = f" ({answer['error']})" if answer.get("error") in _STANDARD_ERRORS else ""
            raise NotSent(f"the token endpoint answered HTTP {status}{code}")
        return answer

    async def _post(self, secret_in_form: bool) -> tuple[int, JsonObject]:
        client = self._credentials
        form: dict[str, str | None] = {"grant_type": "client_credentials", "scope": client.scope}
        form |= {"resource": client.resource, "audience": client.audience}
        headers = {"accept": "application/json", "content-type": "application/x-www-form-urlencoded"}
        if secret_in_form:
            form |= {"client_id": client.client_id, "client_secret": client.client_secret}
        else:
            pair = f"{quote_plus(client.client_id)}:{quote_plus(client.client_secret)}"
            headers["authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
        form = {name: value for name, value in form.items() if value}
        async with (
            new_client(self._server) as http,
            http.stream("POST", client.token_url, data=form, headers=headers) as response,
        ):
            return response.status_code, await _read_json_object(response)


def _caused_by_tls(error: BaseException | None) -> bool:
    return error is not None and (
        isinstance(error, ssl.SSLError) or _caused_by_tls(error.__cause__ or error.__context__)
    )


async def _read_json_object(response: httpx2.Response) -> JsonObject:
    """Empty if the body is too large, or is not a JSON object."""
    body = b""
    async for chunk in response.aiter_bytes():
        if len(body := body + chunk) > _LARGEST_ANSWER:
            return {}
    with contextlib.suppress(BadJson):
        return as_object(jsonvalue.decode(body, lenient=True))
    return {}


def _parse_token(answer: JsonObject, requested_at: float) -> Token:
    token, kind = answer.get("access_token"), answer.get("token_type") or "bearer"
    if not (isinstance(token, str) and _FITS_A_HEADER.fullmatch(token) and str(kind).lower() == "bearer"):
        raise NotSent("the token endpoint's answer held no bearer token")
    try:
        # Some servers give the number as a string.
        life = float(str(answer.get("expires_in")))
    except ValueError:
        life = _DEFAULT_LIFETIME_SECONDS
    return Token(f"Bearer {token}", requested_at + life - min(_RENEW_EARLY_SECONDS, life / 2))
