"""Remembers the names under which each caller's earlier operations were made."""

import json

from sqlalchemy import bindparam, select

from gateway.ledger import settings
from gateway.ledger.sql import Statement, Transaction
from gateway.ledger.tables.of_operations import operations
from gateway.policy import addresses
from gateway.policy.config import ANONYMOUS, JWT_PREFIX, Config, FormerName, Role

_ANONYMOUS_UNTIL = "anonymous_until"
_ANY_OPERATION = Statement(select(operations.c.id).where(operations.c.principal == bindparam("principal")).limit(1))


def credentials_of(config: Config) -> dict[str, list[str]]:
    """For each agent, what it would still be known by if it were renamed."""
    return {
        agent.name: [
            *([addresses.slow_digest(agent.token)] if agent.token else []),
            *([JWT_PREFIX + agent.subject] if agent.subject else []),
        ]
        for agent in config.principals
        if agent.role is Role.AGENT
    }


def register(tx: Transaction, config: Config, credentials: dict[str, list[str]]) -> dict[str, tuple[FormerName, ...]]:
    """Gives each agent's former names. Those under ANONYMOUS are every agent's."""
    tx.lock([b"principals"])
    former = {ANONYMOUS: _before_tokens(tx, config)}
    for agent, its in credentials.items():
        # A name that another agent has now is that agent's.
        names = {name for credential in its for name in _names_of(tx, credential, agent)} - credentials.keys()
        former[agent] = tuple(FormerName(name) for name in sorted(names) if _has_operations(tx, name))
    return former


def _before_tokens(tx: Transaction, config: Config) -> tuple[FormerName, ...]:
    """Until the first token every caller was anonymous, so any agent may be retrying what was sent then."""
    since = settings.get(tx, _ANONYMOUS_UNTIL)
    if config.has_agents != bool(since):
        settings.put(tx, _ANONYMOUS_UNTIL, since := str(tx.now) if config.has_agents else "")
    if not (since and _has_operations(tx, ANONYMOUS)):
        return ()
    return (FormerName(ANONYMOUS, int(since) if config.allow_anonymous else None),)


def _names_of(tx: Transaction, credential: str, agent: str) -> list[str]:
    setting = f"principal/{credential}"
    names: list[str] = json.loads(settings.get(tx, setting) or "[]")
    if agent not in names:
        settings.put(tx, setting, json.dumps([*names, agent]))
    return [*names, credential] if credential.startswith(JWT_PREFIX) else names


def _has_operations(tx: Transaction, principal: str) -> bool:
    return tx.row(_ANY_OPERATION, principal=principal) is not None
