"""Each principal's sign-in to one upstream, by the official SDK's OAuth client.

The SDK is only asked for tokens. As an HTTP client's `auth` it would send a write again after a 401.
"""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, NamedTuple, TypeVar

import httpx2
from mcp.client.oauth import (
    AuthContext,
    AuthorizationRequiredError,
    Challenge,
    Discovery,
    OAuthApp,
    OAuthError,
    OAuthSteps,
    OAuthUnavailableError,
    PendingAuthorization,
    PreRegistrationRequiredError,
    RegisteredClient,
    ServerSettings,
    StepContext,
    StoreKey,
    Tokens,
    UserAuth,
)

from gateway.config.config import HttpServer
from gateway.config.sign_in import SignInSettings
from gateway.db.database import LedgerUnavailable
from gateway.upstreams.oauth.http_client import new_client
from gateway.upstreams.oauth.store import SignInStore, account_id
from gateway.upstreams.transport import NotSent, SignInRequired

_T = TypeVar("_T")

_MOST_KEPT = 10_000
_CHALLENGE_SECONDS = 24 * 60 * 60
_CLOSE_SECONDS = 10


class _Kept(NamedTuple):
    tokens: Tokens | None
    version: str | None


class _Steps(OAuthSteps):
    def __init__(self, settings: SignInSettings) -> None:
        self._settings = settings
        self.show_url: Callable[[str], object] | None = None

    async def get_client(self, ctx: StepContext, discovery: Discovery, scopes: Sequence[str], /) -> RegisteredClient:
        """A client id with no secret needs no `issuer`, since nothing is lost by showing it to another."""
        if self._settings.client_id and not self._settings.issuer:
            return RegisteredClient(issuer=discovery.authorization_server.issuer, client_id=self._settings.client_id)
        return await super().get_client(ctx, discovery, scopes)

    async def start_authorization(self, *steps: Any, **params: str | None) -> PendingAuthorization:
        pending = await super().start_authorization(*steps, **params)
        if self.show_url:
            self.show_url(pending.url)
        return pending


def _server_settings(given: SignInSettings) -> ServerSettings:
    client = None
    if given.client_id and given.issuer:
        client = RegisteredClient(issuer=given.issuer, client_id=given.client_id, client_secret=given.client_secret)
    try:
        return ServerSettings(
            client=client,
            issuer=given.issuer,
            resource=given.resource,
            scopes=given.scope.split() if given.scope else None,
            redirect_uri=given.redirect_uri,
            allow_fixed_redirect_uri=given.redirect_uri is not None,
        )
    except ValueError as error:
        raise OAuthError(f"Its sign_in is not valid: {error}") from None


class SignIn:
    def __init__(self, name: str, server: HttpServer, store: SignInStore, seconds: float = 30) -> None:
        """`seconds` is how long a request waits for a token."""
        self.steps = _Steps(server.sign_in)
        self._name = name
        self._server = server
        self._store = store
        self._seconds = seconds
        self._account_id = account_id(name, server.url)
        self._kept: dict[str, _Kept] = {}
        self._accepted: dict[str, str] = {}
        self._forcing = asyncio.Lock()
        self._tasks: set[asyncio.Task[Any]] = set()

    @functools.cached_property
    def app(self) -> OAuthApp:
        """Raises OAuthError."""
        return OAuthApp(
            "Onceward",
            store=self._store,
            server_settings={self._server.url: _server_settings(self._server.sign_in)},
            steps=self.steps,
            http_client_factory=functools.partial(new_client, self._server),
        )

    def of(self, principal: str) -> UserAuth:
        """Raises OAuthError."""
        return self.app.auth(self._server.url, user_id=principal, account=self._name)

    async def token(self, principal: str, *, from_ledger: bool) -> str | None:
        """None if the principal has not signed in. Raises NotSent.

        Without `from_ledger`, it may be the token from before a sign-in of the last second.
        """
        kept = self._kept.get(principal)
        if (
            kept
            and not from_ledger
            and kept.version == self._version
            and not (kept.tokens and kept.tokens.expires_soon)
        ):
            return _access_token(kept.tokens)
        try:
            return _access_token(await self._run(self._load(principal)))
        except SignInRequired:
            raise
        except NotSent:
            # The ledger or the issuer is down, or slow.
            if kept and not (kept.tokens and kept.tokens.expired):
                return _access_token(kept.tokens)
            raise

    async def replace(self, principal: str, refused: str | None, status: int, www_authenticate: str) -> str:
        """A token in place of one that the server turned away, refreshed unless another replica has. Raises NotSent."""
        response = httpx2.Response(status, headers={b"www-authenticate": www_authenticate.encode()})
        return await self._run(self._replace(principal, refused, Challenge.from_response(response, self._server.url)))

    def note_accepted(self, principal: str, token: str) -> None:
        self._accepted[principal] = token

    async def has_token_since(self, principal: str, moment: float) -> bool:
        with contextlib.suppress(OAuthError):
            tokens = await self.of(principal).get_tokens()
            return tokens is not None and tokens.issued_at >= moment
        return False

    async def last_challenge(self, principal: str) -> Challenge | None:
        """What the server last asked of this principal. Only that names the scopes that one of its tools needs."""
        stored = await self._store.get(self._challenge_key(principal))
        return Challenge.model_validate_json(stored) if stored else None

    async def close(self) -> None:
        """Lets a refresh end: its new token would be lost, and the old one may be spent."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_CLOSE_SECONDS)
        for task in self._tasks:
            task.cancel()

    @property
    def _version(self) -> str | None:
        return self._store.versions.get(self._account_id)

    async def _load(self, principal: str) -> Tokens | None:
        auth, version = self.of(principal), self._version
        tokens = await auth.get_tokens()
        if tokens and tokens.expires_soon:
            await auth.get_access_token()
            tokens = await auth.get_tokens()
        if len(self._kept) >= _MOST_KEPT:
            self._kept.clear()
            self._accepted.clear()
        self._kept[principal] = _Kept(tokens, version)
        return tokens

    async def _replace(self, principal: str, refused: str | None, challenge: Challenge | None) -> str:
        try:
            return await self._renewed(self.of(principal), refused, challenge)
        except OAuthError:
            if challenge:
                await self._keep_challenge(principal, challenge)
            raise
        finally:
            self._kept.pop(principal, None)

    async def _renewed(self, auth: UserAuth, refused: str | None, challenge: Challenge | None) -> str:
        try:
            return await auth.get_access_token(rejected_token=refused, challenge=challenge)
        except AuthorizationRequiredError as error:
            # After a few refusals in a minute the SDK takes new tokens for useless. One that has worked was not.
            if error.reason != "token_rejected" or self._accepted.get(auth.user_id, "") != refused:
                raise
        async with self._forcing:
            stored = await auth.get_tokens()
            return (stored if stored and stored.access_token != refused else await auth.refresh()).access_token

    async def _keep_challenge(self, principal: str, challenge: Challenge) -> None:
        key, value = self._challenge_key(principal), challenge.model_dump_json()
        with contextlib.suppress(LedgerUnavailable, OSError):
            if (stored := await self._store.get(key)) != value:
                await self._store.compare_and_set(key, stored, value, _CHALLENGE_SECONDS)

    def _challenge_key(self, principal: str) -> StoreKey:
        context = AuthContext(server_url=self._server.url, user_id=principal, account=self._name)
        return StoreKey(kind="challenge", context=context)

    async def _run(self, work: Coroutine[Any, Any, _T]) -> _T:
        """In a task that no caller's leaving or timeout cancels, for the same reason as in `close`."""
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._ended)
        await asyncio.wait([task], timeout=self._seconds)
        if not task.done() or task.cancelled():
            raise NotSent("its sign-in could not be renewed in time")
        try:
            return task.result()
        except OAuthUnavailableError as error:
            raise NotSent(f"its sign-in could not be read or renewed ({explain(error)})") from None
        except OAuthError as error:
            raise (error.__cause__ if isinstance(error.__cause__, NotSent) else SignInRequired) from None

    def _ended(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()


async def is_offered_by(server: HttpServer) -> bool:
    context = StepContext(server_url=server.url, http_client_factory=functools.partial(new_client, server))
    try:
        await OAuthSteps().discover(context)
    except (OAuthError, NotSent):
        return False
    return True


def _access_token(tokens: Tokens | None) -> str | None:
    return tokens.access_token if tokens else None


_IN_OUR_TERMS = {
    "insecure_server_url": "a token is sent only over https, or to this machine",
    "resource_mismatch": "its metadata names another resource (if that one is right, give it as sign_in.resource)",
    "issuer_not_listed": "the server does not list the issuer that sign_in names",
    "access_denied": "access was denied in the browser",
}


def explain(error: Exception) -> str:
    """The cause for a person, without the SDK's advice on its own Python arguments. It holds no secret."""
    reason = error.reason if isinstance(error, OAuthError) else ""
    if isinstance(error.__cause__, NotSent | LedgerUnavailable):
        return str(error.__cause__)
    if isinstance(error.__cause__, OSError) and reason == "store_failed":
        return f"the file sign-in.key cannot be used: {error.__cause__.strerror}"
    if isinstance(error, PreRegistrationRequiredError):
        return (
            f"{error.issuer} does not register clients by itself. Register one there, and give its client_id and "
            "redirect_uri, with its client_secret and issuer if it has a secret, under the upstream's sign_in"
        )
    return _IN_OUR_TERMS.get(reason) or str(error)
