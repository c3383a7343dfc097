"""`onceward login` and `onceward logout`. They work on the ledger itself, whether or not a gateway is serving."""

import sys
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from gateway.cli.terminal import FAILED, ConfigOption, config_path, fail, visible

if TYPE_CHECKING:
    from gateway.config.config import Config, UpstreamConfig
    from gateway.upstreams.oauth.sign_in import SignIn

_T = TypeVar("_T")

_Name = Annotated[str, typer.Argument(metavar="NAME", help="The upstream.")]
_Principal = Annotated[
    str | None, typer.Option(metavar="NAME", help="The agent whose sign-in it is, if the gateway has principals.")
]
_Url = Annotated[
    str | None, typer.Option("--url", metavar="URL", help="The server's URL, if the configuration does not give it.")
]
_Ledger = Annotated[str | None, typer.Option("--ledger", metavar="URL", help="The ledger, in place of the file's.")]


class CannotSignIn(Exception):
    """The message names the cause."""


def login(
    name: _Name, principal: _Principal = None, url: _Url = None, config: ConfigOption = None, ledger: _Ledger = None
) -> None:
    """Sign in to a hosted server, in the browser."""
    upstream, principal = _chosen(name, principal, url, config, ledger)
    if cause := sign_in(upstream, principal):
        fail(f"cannot sign in to {name}: {cause}", FAILED)
    print(visible(f"Signed in to {name}{_whose(principal)}."))


def logout(
    name: _Name, principal: _Principal = None, url: _Url = None, config: ConfigOption = None, ledger: _Ledger = None
) -> None:
    """Delete a sign-in, and have the server's issuer revoke its tokens."""
    upstream, principal = _chosen(name, principal, url, config, ledger)

    async def sign_out(signed: "SignIn") -> str:
        if await signed.of(principal).get_tokens() is None:
            return f"There was no sign-in to {name}{_whose(principal)}."
        revoked = "" if await signed.of(principal).delete_tokens() else " Its issuer did not revoke the tokens."
        return f"Signed out of {name}{_whose(principal)}.{revoked}"

    try:
        print(visible(_with_sign_in(upstream, sign_out)))
    except CannotSignIn as error:
        fail(f"cannot sign out of {name}: {error}", FAILED)


def sign_in(upstream: "UpstreamConfig", principal: str = "anonymous") -> str | None:
    """Runs the flow, and prints its URL. Returns the cause if it fails."""
    from gateway.upstreams.oauth.browser import sign_in_with_browser

    def show(url: str) -> None:
        print(visible(f"Sign in to {upstream.name} in your browser. If none opens, visit this URL:"))
        print(f"\n{visible(url)}\n", flush=True)
        if sys.stdin.isatty():
            print("A browser on another machine ends at a page that does not load. Paste that page's address here.")

    try:
        return _with_sign_in(upstream, lambda signed: sign_in_with_browser(signed, principal, show), create=True)
    except CannotSignIn as error:
        return str(error)


def is_signed_in(upstream: "UpstreamConfig", principal: str = "anonymous") -> bool:
    """Whether there is a token that is not known to be spent. No server is asked."""
    try:
        return _with_sign_in(upstream, lambda signed: signed.of(principal).status()).state == "authorized"
    except CannotSignIn:
        return False


def offers_sign_in(upstream: "UpstreamConfig") -> bool:
    """Whether the server asks for a sign-in or publishes how to make one. It may list its tools without one too."""
    import asyncio

    from gateway.config.config import HttpServer
    from gateway.upstreams.oauth.sign_in import is_offered_by

    return isinstance(upstream.server, HttpServer) and asyncio.run(is_offered_by(upstream.server))


def _with_sign_in(upstream: "UpstreamConfig", work: Callable[["SignIn"], Awaitable[_T]], *, create: bool = False) -> _T:
    """Raises CannotSignIn."""
    import asyncio

    from mcp.client.oauth import OAuthError

    from gateway.config.config import HttpServer
    from gateway.db.database import BadLedger, LedgerUnavailable
    from gateway.upstreams.oauth import store
    from gateway.upstreams.oauth.sign_in import SignIn, explain
    from gateway.upstreams.transport import NotSent

    server, storage = upstream.server, upstream.sign_in_storage
    if not isinstance(server, HttpServer) or storage is None:
        raise CannotSignIn("it is not a server at a URL")
    if store.has_own_token(server):
        raise CannotSignIn("its oauth or its Authorization header gives it a token already (remove that first)")

    async def run() -> _T:
        async with store.opened(storage, create=create) as opened:
            return await work(SignIn(upstream.name, server, opened))

    try:
        return asyncio.run(run())
    except OAuthError as error:
        raise CannotSignIn(explain(error)) from None
    except (BadLedger, LedgerUnavailable, NotSent) as error:
        raise CannotSignIn(str(error)) from None
    except OSError as error:
        raise CannotSignIn(f"cannot use {error.filename or storage.key_file}: {error.strerror}") from None


def _chosen(
    name: str, principal: str | None, url: str | None, given: Path | None, ledger: str | None
) -> tuple["UpstreamConfig", str]:
    from gateway.config import fields
    from gateway.config.config import HttpServer

    path = config_path(given)
    config = _load(path, name, url, ledger)
    if url and not given and name not in config.upstreams:
        # As for `serve --upstream`, which reads no file.
        config = _load(None, name, url, ledger)
    if (upstream := config.upstreams.get(name)) is None:
        fail(f'there is no upstream "{name}" ({fields.suggestion(name, config.upstreams, "the upstreams are")})')
    server = upstream.server
    if not isinstance(server, HttpServer) and server.command:
        fail(f"{name} is a stdio server, which takes no sign-in from the gateway")
    if url:
        at_url = _load(None, name, url, ledger).upstreams[name].server
        server = replace(server, url=url) if isinstance(server, HttpServer) else at_url
    if not isinstance(server, HttpServer):
        fail(f"only the client's entry has the URL of {name} (give it with --url)")
    return replace(upstream, server=server), _principal_named(config, principal)


def _load(path: Path | None, name: str, url: str | None, ledger: str | None) -> "Config":
    """The file, or with none a configuration of only that server."""
    from gateway.config import fields, load
    from gateway.config.build import Overrides
    from gateway.config.document import BadConfig

    if path is None and url is None:
        fail("there is no onceward.yaml here: name a file with -c FILE, or the server with --url URL")
    try:
        overrides = Overrides(ledger=None if ledger is None else fields.parse_ledger(ledger))
    except ValueError as error:
        fail(f"--ledger: {error}")
    try:
        return (
            load.load_file(path, overrides)
            if path
            else load.load_values({"upstreams": {name: {"url": url}}}, overrides)
        )
    except BadConfig as error:
        fail(str(error).replace(f"command line: upstreams.{name}.url", "--url"))


def _principal_named(config: "Config", given: str | None) -> str:
    from gateway.config.config import ANONYMOUS, JWT_PREFIX, OPERATOR, Role

    anonymous = config.allow_anonymous or not config.has_agents
    names = [ANONYMOUS if anonymous else OPERATOR, *(it.name for it in config.principals if it.role is Role.AGENT)]
    chosen = ANONYMOUS if given is None else given
    if chosen not in names and not (config.jwt and chosen.startswith(JWT_PREFIX) and chosen != JWT_PREFIX):
        choices = [*names[1:], *([f"{JWT_PREFIX}SUBJECT"] if config.jwt else [])]
        choices.append(ANONYMOUS if anonymous else f"or {OPERATOR}, with which commands and the console list tools")
        problem = "each principal has its own sign-in" if given is None else f'there is no agent "{given}"'
        fail(f"{problem}: give --principal {', '.join(choices)}")
    return chosen


def _whose(principal: str) -> str:
    return "" if principal == "anonymous" else f" for {principal}"
