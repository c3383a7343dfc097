"""Introduces a configuration to the ledger, so that its upstreams and agents meet their earlier operations."""

from dataclasses import replace

from gateway.ledger import principals, servers
from gateway.ledger.ledger import Ledger
from gateway.policy.config import Config


async def register(ledger: Ledger, config: Config, earlier: Config | None = None) -> Config:
    """Fills in each upstream's id and each agent's former names. Raises LedgerUnavailable.

    An edit that changes nothing of these since `earlier` needs no ledger, and so is taken up during an outage too.
    """
    entries, credentials = servers.entries_of(config), principals.credentials_of(config)
    if earlier and _callers(earlier) == _callers(config) and servers.entries_of(earlier) == entries:
        ids, former_names = [upstream.id for upstream in earlier.upstreams.values()], earlier.former_names
    else:
        ids, former_names = await ledger.write(
            lambda tx: (servers.register(tx, entries), principals.register(tx, config, credentials))
        )
    upstreams = {it.name: replace(it, id=server) for it, server in zip(config.upstreams.values(), ids, strict=True)}
    return replace(config, upstreams=upstreams, former_names=former_names)


def _callers(config: Config) -> object:
    return principals.credentials_of(config), config.has_agents, config.allow_anonymous
