"""Keeps sign-ins in the ledger, encrypted, where every replica and `onceward login` can reach them."""

import asyncio
import base64
import contextlib
import os
import secrets
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import TYPE_CHECKING

from sqlalchemy import bindparam, delete, select

from gateway.auth.operator_token import secret_in
from gateway.config.addresses import slow_digest
from gateway.config.config import LEDGER_KEY_VARIABLE, HttpServer
from gateway.config.sign_in import SignInStorage
from gateway.db import shared_values
from gateway.db.database import BadLedger, LedgerUnavailable
from gateway.db.keyring import Keyring
from gateway.db.ledger import Ledger, database_at
from gateway.db.migrate import format_of, latest_format, migrate
from gateway.db.sql import Statement, Transaction
from gateway.db.tables.gateways import settings
from gateway.telemetry import logs

if TYPE_CHECKING:
    from mcp.client.oauth import StoreKey

_VALUES, _VERSIONS = "oauth/", "oauth-version/"
_NEVER = 10**19
_POLL_SECONDS = 1
# A value starts with its expiry, padded so that the times compare as text.
_DROP_EXPIRED = Statement(
    delete(settings).where(settings.c.name.like(f"{_VALUES}%"), settings.c.value < bindparam("now"))
)
_ANY = Statement(select(settings.c.name).where(settings.c.name.like(f"{_VALUES}%")).limit(1))


def account_id(upstream: str, url: str) -> str:
    """Names the sign-ins to one upstream. Another name may be another account, and another URL another server."""
    return slow_digest(f"{upstream} {url}")


def has_own_token(server: HttpServer) -> bool:
    """Such a server takes no sign-in."""
    return server.oauth is not None or "authorization" in server.headers


def has_any_sign_in(tx: Transaction) -> bool:
    """Whether any server has ever asked for one. Until then, nothing needs to load the OAuth client."""
    return tx.row(_ANY) is not None


class SignInStore:
    """The SDK's `OAuthStore`. Its atomic `compare_and_set` is what lets only one replica refresh a token."""

    def __init__(self, ledger: Ledger, ledger_keys: tuple[str, ...], key_file: Path) -> None:
        self._ledger = ledger
        self._ledger_keys = ledger_keys
        self._key_file = key_file
        self._file_key: str | None = None
        self._has_warned = False
        self.versions: dict[str, str] = {}
        """By `account_id`, a value that changes whenever a token does. An upstream with no sign-in has none."""

    async def read_versions(self) -> None:
        with contextlib.suppress(LedgerUnavailable):
            self.versions = await self._ledger.read_inline(lambda tx: shared_values.under(tx, _VERSIONS))

    async def keep_versions_fresh(self) -> None:
        """Polling here spares each request a read of the ledger."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            with logs.log_and_continue("refresh_failed"):
                await self.read_versions()

    async def get(self, key: "StoreKey", /) -> str | None:
        keys = self._keys(create=False)
        return await self._ledger.read_inline(lambda tx: self._read(tx, keys, f"{_VALUES}{key}"))

    async def compare_and_set(
        self, key: "StoreKey", expected: str | None, value: str | None, ttl: int | None, /
    ) -> bool:
        keys, name = self._keys(create=True), f"{_VALUES}{key}"
        account = key.context and account_id(key.context.account or "", key.context.server_url)

        def change(tx: Transaction) -> bool:
            tx.lock([_VALUES.encode()])
            if self._read(tx, keys, name) != expected:
                return False
            tx.run(_DROP_EXPIRED, now=f"{tx.now:020}")
            if value is None:
                shared_values.drop(tx, name)
            else:
                key_name, sealed = keys.seal(value.encode(), name)
                until = _NEVER if ttl is None else tx.now + ttl * 1000
                shared_values.put(tx, name, f"{until:020} {key_name} {base64.b64encode(sealed).decode()}")
            if key.kind == "tokens":
                shared_values.put(tx, f"{_VERSIONS}{account}", secrets.token_hex(8))
            return True

        return await self._ledger.write(change, [_VALUES.encode()])

    def _read(self, tx: Transaction, keys: Keyring, name: str) -> str | None:
        if (stored := shared_values.get(tx, name)) is None:
            return None
        until, key_name, sealed = stored.split(" ")
        if int(until) <= tx.now:
            return None
        value = keys.open(key_name, base64.b64decode(sealed), name)
        if value is None and not self._has_warned:
            self._has_warned = True
            advice = f"Give `onceward login` and every replica the same {LEDGER_KEY_VARIABLE}, or sign in again."
            logs.warning("sign_in_unreadable", cause="it is encrypted with another key", advice=advice)
        return None if value is None else value.decode()

    def _keys(self, *, create: bool) -> Keyring:
        """The file's key still opens what was stored before the ledger had one. Raises OSError."""
        if self._file_key is None and (os.path.exists(self._key_file) or (create and not self._ledger_keys)):
            self._key_file.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._file_key = secret_in(self._key_file)
        return Keyring(filter(None, [*self._ledger_keys, self._file_key]))


@contextlib.asynccontextmanager
async def opened(storage: SignInStorage, *, create: bool = False) -> AsyncGenerator[SignInStore]:
    """For a command, whether or not a gateway is running. Raises BadLedger or LedgerUnavailable."""
    if create:
        # A default ledger is in the same folder. With a ledger and a key from elsewhere, no folder is needed.
        with contextlib.suppress(OSError):
            storage.key_file.parent.mkdir(0o700, parents=True, exist_ok=True)
    database = database_at(storage.ledger, storage.ledger_keys)
    if create:
        await asyncio.to_thread(database.prepare)
    found = await asyncio.to_thread(format_of, database)
    if found is None and create:
        await asyncio.to_thread(migrate, database)
    elif found is None:
        raise BadLedger(f"there is no ledger in {database.name} yet")
    elif found != latest_format():
        raise BadLedger(f"the ledger {database.name} has an older format: run `onceward ledger migrate`")
    async with contextlib.aclosing(Ledger(database)) as ledger:
        keys_used = await ledger.read(lambda tx: shared_values.under(tx, "key/"))
        if create and keys_used and not storage.ledger_keys:
            raise BadLedger(f"the ledger {database.name} is encrypted, and {LEDGER_KEY_VARIABLE} is not set")
        store = SignInStore(ledger, storage.ledger_keys, storage.key_file)
        await store.read_versions()
        yield store
