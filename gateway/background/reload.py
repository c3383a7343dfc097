"""Applies an edited configuration while the gateway runs. A bad edit changes nothing."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from gateway.auth.authentication import Authenticator
from gateway.auth.operator_token import with_an_operator
from gateway.config.config import Config, UpstreamConfig, is_loopback
from gateway.config.document import BadConfig, Problem, contents_of
from gateway.db.database import LedgerUnavailable
from gateway.ledger import matching, registration
from gateway.pipeline.gateway import Gateway
from gateway.telemetry import logs
from gateway.upstreams.upstream import Upstream

POLL_SECONDS = 0.4
_POLLS_BETWEEN_TRIES = 10
_NEED_A_RESTART = ("listen", "ledger", "tls")
_GO_WITH_THE_LEDGER = ("ledger_is_default", "source", "token_file")


async def watch(gateway: Gateway, load: Callable[[], Config]) -> None:
    """Polls the files' contents, since Kubernetes swaps a link and editors replace the file."""
    seen, polls = dict(gateway.config.files), 0
    while True:
        await asyncio.sleep(POLL_SECONDS)
        with logs.log_and_continue("reload_failed"):
            before, seen = seen, await asyncio.to_thread(_contents, list(gateway.config.files))
            if seen == gateway.config.files:
                gateway.refused_edit = ()
            # A file that is still changing may be half written, and yet be valid.
            if seen == gateway.config.files or seen != before:
                polls = 0
                continue
            # A refused configuration is tried again now and then, since a file that it names may have appeared.
            if (polls := polls + 1) % _POLLS_BETWEEN_TRIES != 1:
                continue
            try:
                config = await asyncio.to_thread(load)
                if all(seen.get(path, contents) == contents for path, contents in config.files.items()):
                    await _apply(gateway, config)
                    gateway.refused_edit = ()
            except BadConfig as error:
                if (problems := tuple(map(str, error.problems))) != gateway.refused_edit:
                    logs.warning("reload_refused", problems=list(problems), kept="the old policy")
                gateway.refused_edit = problems


async def apply_any_edit(gateway: Gateway, load: Callable[[], Config]) -> None:
    """Does not wait for the next poll. Raises BadConfig."""
    if _contents(list(gateway.config.files)) != gateway.config.files:
        await _apply(gateway, await asyncio.to_thread(load))


def _contents(paths: list[Path]) -> dict[Path, bytes | None]:
    return {path: contents_of(path) for path in paths}


async def _apply(gateway: Gateway, new: Config) -> None:
    """Raises BadConfig."""
    old = gateway.config
    fixed = {name: getattr(old, name) for name in _NEED_A_RESTART if getattr(old, name) != getattr(new, name)}
    new = replace(new, **fixed, **{name: getattr(old, name) for name in _GO_WITH_THE_LEDGER})
    if not (is_loopback(new.listen.host) or new.has_agents or new.allow_anonymous):
        raise BadConfig(
            [Problem("listen", None, (), f"this would open {new.listen} to anyone until the gateway restarts")]
        )
    if new.files[new.pins_file] is None and any(upstream.pins for upstream in old.upstreams.values()):
        raise BadConfig(
            [Problem(str(new.pins_file), None, (), "the pins have gone (restore them, or restart to drop them)")]
        )
    await refresh_unresolved(gateway)
    try:
        new = await registration.register(gateway.ledger, new, old)
    except LedgerUnavailable:
        cause = "a change of upstreams or agents must be recorded, and the ledger is unavailable (it is tried again)"
        raise BadConfig([Problem("the new configuration", None, (), cause)]) from None
    try:
        access = Authenticator(new, with_an_operator(new), gateway.authenticator.secret, gateway.authenticator)
        upstreams = {name: _connection_for(gateway, new, upstream) for name, upstream in new.upstreams.items()}
    except (OSError, ValueError) as error:
        raise BadConfig([Problem("the new configuration", None, (), str(error))]) from None

    retired = [upstream for upstream in gateway.upstreams.values() if upstream not in upstreams.values()]
    for name, upstream in upstreams.items():
        upstream.config = new.upstreams[name]
    gateway.config, gateway.authenticator, gateway.upstreams = new, access, upstreams
    gateway.catalogs.clear()
    if (old.principals, old.jwt, old.allow_anonymous) != (new.principals, new.jwt, new.allow_anonymous):
        # Streams never end by themselves, so close them. Callers who are still allowed open them again.
        for caller in gateway.clients - gateway.clients_in_tool_call:
            caller.dismiss()
    if retired:
        gateway.spawn(_retire(gateway, retired))
    logs.info("reloaded", policy_digest=new.digest, previous_digest=old.digest, needs_a_restart=list(fixed) or None)


def _connection_for(gateway: Gateway, new: Config, wanted: UpstreamConfig) -> Upstream:
    """Keeps the upstream in use, with its sessions and processes, unless the way to reach its server has changed."""
    present = gateway.upstreams.get(wanted.name)
    way = wanted.server, wanted.timeout, new.limits.result_size
    if present and (present.config.server, present.config.timeout, present.largest_answer) == way:
        return present
    return Upstream(wanted, new.limits.result_size, gateway.sign_ins, gateway.authenticator.secret)


async def _retire(gateway: Gateway, upstreams: list[Upstream]) -> None:
    """Closes replaced upstreams, once the calls that began on them and those calls' writes have ended."""
    try:
        calling = set(gateway.clients_in_tool_call)
        while calling := calling & gateway.clients_in_tool_call:
            await asyncio.sleep(POLL_SECONDS)
        flights = set(gateway.writes_in_flight)
        while flights := flights & gateway.writes_in_flight.keys():
            await asyncio.sleep(POLL_SECONDS)
        await gateway.sessions.close(upstreams)
    finally:
        for upstream in upstreams:
            await upstream.close()


async def refresh_unresolved(gateway: Gateway) -> None:
    with contextlib.suppress(LedgerUnavailable):
        gateway.unresolved_tools = await gateway.ledger.read(matching.unresolved_tools)


async def keep_unresolved_fresh(gateway: Gateway) -> None:
    """Rereads which tools have unresolved writes, since other replicas may still run an older policy."""
    while True:
        await asyncio.sleep(1)
        with logs.log_and_continue("refresh_failed"):
            await refresh_unresolved(gateway)
