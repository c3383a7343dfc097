"""Delivers the ledger's notices, signed as Standard Webhooks specifies, at least once and from any replica."""

import asyncio
import base64
import contextlib
import functools
import hmac
import json
import ssl
import time
from typing import TYPE_CHECKING

from gateway import __version__, libraries
from gateway.background.webhook_formats import body_of
from gateway.config.config import Config, Webhook
from gateway.db.database import LedgerUnavailable
from gateway.db.ledger import Ledger
from gateway.db.sql import Transaction
from gateway.ledger import outbox
from gateway.ledger.outbox import Notice
from gateway.links import Links
from gateway.pipeline.gateway import Gateway
from gateway.telemetry import logs
from gateway.times import HOUR, MINUTE, SECOND
from gateway.upstreams.retry_after import seconds_to_wait

if TYPE_CHECKING:
    import httpx2

POLL_SECONDS = 0.5
_TIMEOUT_SECONDS = 10
_LEASE = 3 * _TIMEOUT_SECONDS * SECOND


async def keep_delivering(gateway: Gateway) -> None:
    """Each endpoint has a task of its own, so that a slow one holds up no other."""
    busy: dict[str, asyncio.Task[None]] = {}
    async with asyncio.TaskGroup() as tasks:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            busy = {name: task for name, task in busy.items() if not task.done()}
            with logs.log_and_continue("webhooks_failed"), contextlib.suppress(LedgerUnavailable):
                for webhook in await _webhooks_due(gateway.ledger, gateway.config):
                    if webhook.id not in busy:
                        busy[webhook.id] = tasks.create_task(_deliver_all(gateway, webhook))


async def _webhooks_due(ledger: Ledger, config: Config) -> list[Webhook]:
    webhooks, subscribed = config.webhooks, outbox.subscriptions(config)
    # Another gateway on the user's ledger may have webhooks, so one with none leaves new notices for a while.
    age = MINUTE if config.ledger_is_default and not subscribed else 0
    if await ledger.read_inline(lambda tx: outbox.any_due(tx, age=age)):
        await ledger.write(lambda tx: outbox.address(tx, subscribed, age), [outbox.LOCK])
    if not webhooks:
        return []
    return await ledger.read_inline(lambda tx: [webhook for webhook in webhooks if outbox.any_due(tx, webhook.id)])


async def _deliver_all(gateway: Gateway, webhook: Webhook) -> None:
    # Most gateways have no webhook, and clients of `connect` wait for a gateway's start.
    await libraries.load("httpx2")
    import httpx2

    ledger = gateway.ledger
    with logs.log_and_continue("webhooks_failed"), contextlib.suppress(LedgerUnavailable):
        trust = ssl.create_default_context(cafile=webhook.ca) if webhook.ca else _system_trust()
        async with httpx2.AsyncClient(verify=trust, trust_env=False, timeout=None) as http:
            while due := await ledger.write(lambda tx: outbox.take(tx, webhook.id, _LEASE), [outbox.LOCK]):
                await asyncio.gather(*(_deliver(gateway, http, webhook, notice) for notice in due))


async def _deliver(gateway: Gateway, http: "httpx2.AsyncClient", webhook: Webhook, notice: Notice) -> None:
    failure, wait = await _post(http, webhook, notice, gateway.url)
    again = failure is not None and notice.has_tries_left
    if failure:
        logs.warning("webhook_not_delivered", endpoint=webhook.id, notice=notice.id, cause=failure, will_retry=again)

    def record(tx: Transaction) -> None:
        if again:
            outbox.retry_or_drop(tx, notice, wait)
        else:
            outbox.drop(tx, notice)

    gateway.ledger.write_later(record, retry=True)


async def _post(http: "httpx2.AsyncClient", webhook: Webhook, notice: Notice, origin: str) -> tuple[str | None, int]:
    """Returns the cause of a failure, in words that cannot hold the URL, and how long the endpoint asked to wait."""
    import httpx2

    facts = json.loads(notice.facts)
    url = Links(origin).about(facts, approval=notice.kind.startswith("approval."))
    body = json.dumps(body_of(webhook.format, notice.kind, notice.at, facts, url))
    now = str(int(time.time()))
    headers = {
        "content-type": "application/json",
        "user-agent": f"onceward/{__version__}",
        "webhook-id": notice.id,
        "webhook-timestamp": now,
    }
    if webhook.key:
        signature = hmac.digest(webhook.key, f"{notice.id}.{now}.{body}".encode(), "sha256")
        headers["webhook-signature"] = f"v1,{base64.b64encode(signature).decode()}"
    try:
        # A request that is built apart from the client carries none of the cookies that the client has been given.
        request = httpx2.Request("POST", webhook.url, content=body.encode(), headers=headers)
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            response = await http.send(request, stream=True)
            await response.aclose()
    except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError) as error:
        return type(error).__name__, 0
    return None if response.is_success else f"HTTP {response.status_code}", wait_asked(
        response.headers.get("retry-after")
    )


def wait_asked(retry_after: str | None) -> int:
    """What a Retry-After header asks for, up to an hour."""
    return min((seconds_to_wait(retry_after or "") or 0) * SECOND, HOUR)


@functools.cache
def _system_trust() -> ssl.SSLContext:
    return ssl.create_default_context()
