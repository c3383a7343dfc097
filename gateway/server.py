"""Puts a gateway together, serves it, and takes it apart again."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from functools import partial
from typing import cast

import uvicorn
from starlette.types import ASGIApp

from gateway import libraries
from gateway.auth.authentication import Authenticator
from gateway.auth.operator_token import with_an_operator
from gateway.background import corruption_scan, reconciler, reload, retention, webhooks
from gateway.background import reload as background_reload
from gateway.config import locations
from gateway.config.config import LEDGER_KEY_VARIABLE, Config, Principal
from gateway.config.document import BadConfig
from gateway.config.fields import OPERATOR_TOKEN_VARIABLE, Address
from gateway.config.sign_in import key_file_beside
from gateway.db import shared_values
from gateway.db.database import BadLedger, LedgerUnavailable
from gateway.db.ledger import Ledger, database_at
from gateway.db.migrate import migrate
from gateway.fronts import connections, http, web_server
from gateway.ledger import registration
from gateway.ledger.replicas import Replica
from gateway.operator.api.monitor import Monitor
from gateway.operator.slack import hooks as slack
from gateway.pipeline.gateway import Gateway
from gateway.telemetry import export, logs
from gateway.telemetry.export import SpanExport
from gateway.times import Clock
from gateway.upstreams.oauth.store import SignInStore
from gateway.upstreams.upstream import Upstream


class CannotStart(Exception):
    """The message names the cause and the next step."""


@dataclass(frozen=True)
class Running:
    gateway: Gateway
    address: Address

    @property
    def url(self) -> str:
        return self.address.url(self.gateway.config.scheme)


def listen(address: Address) -> socket.socket:
    """Raises CannotStart."""
    try:
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        return socket.create_server((address.host, address.port), family=family, backlog=2048)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0]
        raise CannotStart(f"cannot listen on {address}: {cause} (choose another address with --listen)") from None


def prepare(config: Config) -> None:
    """Checks and migrates the ledger: once, however many workers will use it. Raises CannotStart."""
    if missing := libraries.missing():
        raise CannotStart(f"this installation lacks {', '.join(missing)} (install Onceward again)")
    try:
        # A gateway whose ledger and token are elsewhere needs no state folder. Any other fails where it needs it.
        with contextlib.suppress(OSError):
            locations.prepare(config)
        database = database_at(config.ledger)
        migrate(database, check=not corruption_scan.is_needed(database))
    except (BadLedger, BadConfig) as error:
        raise CannotStart(str(error)) from None


def operators_routes(gateway: Gateway, monitor: Monitor) -> ASGIApp:
    # The gateway that `connect` starts does without this import until an operator comes.
    from gateway.operator.api import app as api_app

    return api_app.build(gateway, monitor)


def _all_routes(gateway: Gateway, monitor: Monitor) -> ASGIApp:
    return partial(http.route, gateway, operators_routes(gateway, monitor))


@contextlib.asynccontextmanager
async def running(
    config: Config,
    listener: socket.socket | None = None,
    *,
    prepared: bool = False,
    reload: Callable[[], Config] | None = None,
    clock: Clock | None = None,
    exporting: bool = True,
    routes: Callable[[Gateway, Monitor], ASGIApp] = _all_routes,
) -> AsyncGenerator[Running]:
    """Serves until the block ends, then stops cleanly. Raises CannotStart."""
    with listener or listen(config.listen) as listener:
        if not prepared:
            await asyncio.to_thread(prepare, config)
        async with (
            _assembled(config, clock, exporting) as (gateway, monitor),
            _serving(gateway, routes(gateway, monitor), listener),
        ):
            if reload:
                gateway.spawn(background_reload.watch(gateway, reload))
            yield Running(gateway, Address(config.listen.host, listener.getsockname()[1]))


@contextlib.asynccontextmanager
async def _assembled(config: Config, clock: Clock | None, exporting: bool) -> AsyncGenerator[tuple[Gateway, Monitor]]:
    async with contextlib.AsyncExitStack() as stack:
        database = database_at(config.ledger, config.ledger_keys, clock)
        ledger = await stack.enter_async_context(contextlib.aclosing(Ledger(database)))
        replica = Replica(ledger)
        try:
            if not await ledger.write(shared_values.adopt_keys):
                raise CannotStart(f"the ledger {database.name} is encrypted, and {LEDGER_KEY_VARIABLE} lacks its key")
            config = await registration.register(ledger, config)
            await replica.start()
            stack.push_async_callback(replica.resign)
            secret = await ledger.write(lambda tx: shared_values.shared_secret(tx, "session_seal"))
        except (LedgerUnavailable, OSError) as error:
            raise CannotStart(f"cannot write to the ledger {database.name}: {error}") from None
        shutdowns: list[Callable[[], object]] = []
        stack.push_async_callback(lambda: export.close(*shutdowns))
        export.hide_credentials()
        spans = SpanExport() if exporting and export.wanted("TRACES") else None
        shutdowns += [spans.shutdown] if spans else []
        authenticator = Authenticator(config, _principals(config), secret)
        upstreams: dict[str, Upstream] = {}
        gateway = Gateway(config, ledger, replica, authenticator, spans, upstreams, ledger.now)
        ledger.set_idle_test(lambda: len(gateway.clients_in_tool_call) <= 1)
        gateway.sign_ins = sign_ins = SignInStore(ledger, config.ledger_keys, key_file_beside(config.token_file))
        await sign_ins.read_versions()
        stack.callback(gateway.call_recorder.queue_all)
        stack.push_async_callback(gateway.close_upstreams)
        for name, upstream in config.upstreams.items():
            try:
                upstreams[name] = Upstream(upstream, config.limits.result_size, sign_ins, secret)
            except (OSError, ValueError) as error:
                raise CannotStart(f"upstreams.{name}: {error}") from None
        stack.push_async_callback(gateway.cancel_background)
        monitor = Monitor(gateway, exporting=exporting)
        gateway.metrics = monitor.metrics
        shutdowns.append(monitor.provider.shutdown)
        corruption_scan.begin(gateway)
        gateway.spawn(replica.keep_alive())
        gateway.spawn(sign_ins.keep_versions_fresh())
        gateway.spawn(_keep_pruned(gateway))
        gateway.spawn(webhooks.keep_delivering(gateway))
        gateway.spawn(slack.keep_posting(gateway))
        gateway.spawn(reconciler.keep_reconciling(gateway))
        await reload.refresh_unresolved(gateway)
        gateway.spawn(reload.keep_unresolved_fresh(gateway))
        yield gateway, monitor


async def _keep_pruned(gateway: Gateway) -> None:
    """Nothing is deleted from a ledger that may yet prove corrupt."""
    await gateway.replica.ledger_scanned.wait()
    await retention.keep_pruned(gateway.ledger, lambda: gateway.config)


def _principals(config: Config) -> tuple[Principal, ...]:
    try:
        principals = with_an_operator(config)
    except OSError as error:
        raise CannotStart(
            f"cannot keep the operator's token in {config.token_file}: {error.strerror} "
            f"(or set {OPERATOR_TOKEN_VARIABLE})"
        ) from None
    if principals != config.principals:
        logs.info("operator_token", file=config.token_file)
    return principals


@contextlib.asynccontextmanager
async def _serving(gateway: Gateway, routes: ASGIApp, listener: socket.socket) -> AsyncGenerator[None]:
    gateway.listening_at = Address(gateway.config.listen.host, listener.getsockname()[1]).url(gateway.config.scheme)
    tls = gateway.config.tls

    open_connections: set[connections.Connection] = set()
    options = uvicorn.Config(
        routes,
        http=cast(type[asyncio.Protocol], partial(connections.Connection, open_connections)),
        interface="asgi3",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=3,
        ssl_certfile=tls.cert if tls else None,
        ssl_keyfile=tls.key if tls else None,
    )
    try:
        options.load()
    except OSError as error:
        raise CannotStart(
            f"cannot use the certificate and key under tls: {error.strerror} (both must be PEM, and a pair)"
        ) from None
    gateway.spawn(connections.close_stalled(open_connections))
    async with web_server.running(options, listener):
        try:
            yield
        finally:
            await gateway.drain()
