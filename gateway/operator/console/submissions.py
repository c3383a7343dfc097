"""Carries out a form once, however often a browser sends it and whichever replicas it reaches."""

import asyncio
import contextlib
import hashlib
from collections.abc import Awaitable, Callable
from typing import TypeVar

from gateway.db import shared_values
from gateway.db.database import LedgerUnavailable
from gateway.db.sql import Transaction
from gateway.operator.console.page import PageRequest, Redirect
from gateway.times import MINUTE, SECOND

_Other = TypeVar("_Other")

_PREFIX = "form/"
_DONE_FOR = 10 * MINUTE
_BUSY_FOR = 60 * SECOND
"""After this, the replica that took the form is taken to have died. The action's own guards still apply."""
_POLL_SECONDS = 0.05
_BUSY, _DONE = "busy", "done"


async def once(
    request: PageRequest, address: str, act: Callable[[PageRequest], Awaitable[Redirect | _Other]]
) -> Redirect | _Other:
    """Each rendering has a new `form_id`, so equal fields mean the same form. A repeat waits for the first."""
    name = _PREFIX + hashlib.sha256(ascii((address, sorted(request.form.items()))).encode()).hexdigest()
    ledger, locks = request.gateway.ledger, [_PREFIX.encode()]

    def take(tx: Transaction) -> str | None:
        if (found := shared_values.get_unexpired(tx, name)) is None:
            shared_values.put_expiring(tx, name, _BUSY, _BUSY_FOR)
        return found

    while (found := await ledger.write(take, locks, first=True)) == _BUSY:
        await asyncio.sleep(_POLL_SECONDS)
    if found == _DONE:
        return Redirect()
    answer = None
    try:
        answer = await act(request)
        return answer
    finally:
        # A refused form may be sent again, and so may one that only gave a file.
        lasts = _DONE_FOR if isinstance(answer, Redirect) and not answer.keeps_note else 0
        with contextlib.suppress(LedgerUnavailable):
            await ledger.write(lambda tx: shared_values.put_expiring(tx, name, _DONE, lasts), locks, first=True)
