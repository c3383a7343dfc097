"""Keeps Slack's messages in step with the ledger, from any replica.

A notice in the outbox names an operation to look at. What is posted is how that operation stands now, so notices may
come late, twice or out of order. Changes that make no notice, such as an expiry, are found by a sweep.
"""

import time
from dataclasses import dataclass

import msgspec

from gateway.config.config import Config
from gateway.config.team import Slack
from gateway.db.sql import Transaction
from gateway.ledger import outbox
from gateway.ledger.outbox import SLACK, Notice
from gateway.links import Links
from gateway.operator.slack import client, messages, store
from gateway.operator.slack.client import SlackFailed
from gateway.operator.slack.store import Posted
from gateway.pipeline.gateway import Gateway
from gateway.protocol.jsonvalue import JsonObject
from gateway.telemetry import logs
from gateway.times import SECOND

SWEEP_SECONDS = 3
_SWEPT_AT_ONCE = 200
_LEASE = 3 * client.TIMEOUT_SECONDS * SECOND
_GONE = ("message_not_found", "channel_not_found", "cant_update_message", "edit_window_closed", "is_inactive")


@dataclass(frozen=True, slots=True)
class _Change:
    message: Posted
    """As it will be. One that is yet to be posted has no `ts`."""
    content: JsonObject
    is_final: bool


class Poster:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._swept_at = time.monotonic()
        self._swept_up_to = 0

    async def catch_up(self) -> None:
        """Raises LedgerUnavailable."""
        gateway, ledger = self._gateway, self._gateway.ledger
        if gateway.config.slack and time.monotonic() - self._swept_at >= SWEEP_SECONDS:
            self._swept_at = time.monotonic()
            await self._sweep()
        while (
            (slack := gateway.config.slack)
            and not gateway.stopping
            and await ledger.read_inline(lambda tx: outbox.any_due(tx, SLACK) and not store.busy_for(tx))
            and (notice := await ledger.write(_take_turn, [store.TURN_LOCK, outbox.LOCK]))
        ):
            await self._act_on(slack, notice)

    async def _sweep(self) -> None:
        ledger, first = self._gateway.ledger, self._swept_up_to

        def outdated(tx: Transaction) -> tuple[set[str], int]:
            some = store.messages(tx)[first : first + _SWEPT_AT_ONCE]
            return {posted.operation for posted in some if _is_outdated(tx, posted)}, len(some)

        found, looked_at = await ledger.read(outdated)
        self._swept_up_to = first + looked_at if looked_at == _SWEPT_AT_ONCE else 0
        if found:
            await ledger.write(lambda tx: outbox.remind(tx, SLACK, found), [outbox.LOCK])

    async def _act_on(self, slack: Slack, notice: Notice) -> None:
        """Makes one call to Slack, and ends the turn. The notice stays due until its operation needs no more."""
        gateway, operation = self._gateway, msgspec.json.decode(notice.facts)["operation"]
        change, sent, failure = None, None, None
        try:
            change = await gateway.ledger.read(lambda tx: _next_change(tx, gateway.config, gateway.url, operation))
            sent = await _send(slack, change) if change else None
        except SlackFailed as error:
            failure = error
        except Exception as error:
            # One operation that cannot be shown must not hold up the others.
            logs.fault("slack_failed", error, operation=operation)
            failure = SlackFailed(type(error).__name__)
        wait = failure and failure.wait
        is_gone = bool(change and change.message.ts and str(failure) in _GONE)
        if failure:
            again = not is_gone and bool(wait or notice.has_tries_left)
            logs.warning("slack_not_delivered", operation=operation, cause=str(failure), will_retry=again)

        def record(tx: Transaction) -> None:
            store.set_busy(tx, wait or 0)
            if change and (is_gone or (sent and change.is_final)):
                store.forget(tx, change.message)
            elif sent:
                store.keep(tx, sent)
            elif not failure:
                outbox.drop(tx, notice)
            elif not wait:
                outbox.retry_or_drop(tx, notice)

        await gateway.ledger.write_with_retry(record, [store.TURN_LOCK])


def _take_turn(tx: Transaction) -> Notice | None:
    tx.lock([store.TURN_LOCK, outbox.LOCK])
    due = outbox.due(tx, SLACK, 1)
    return due[0] if due and store.take_turn(tx, _LEASE) else None


def _is_outdated(tx: Transaction, posted: Posted) -> bool:
    standing = messages.standings(tx, posted.operation).get(posted.round)
    return standing is None or standing.version != posted.version


def _next_change(tx: Transaction, config: Config, origin: str, operation: str) -> _Change | None:
    standings = messages.standings(tx, operation)
    known = {posted.round: posted for posted in store.messages(tx, operation)}
    if lost := [posted for number, posted in known.items() if number not in standings]:
        return _Change(lost[0], {"text": "This operation is no longer in the ledger.", "blocks": []}, is_final=True)
    for number, standing in standings.items():
        posted = known.get(number)
        # Another gateway's operation may be on a shared ledger, and this one does not know what to mask in it.
        is_new = not posted and standing.needs_a_person and config.upstream_for(standing.operation.server)
        if is_new or (posted and posted.version != standing.version):
            message = Posted(
                operation, number, *((posted.channel, posted.ts) if posted else ("", "")), standing.version
            )
            return _Change(message, messages.content_of(tx, config, Links(origin), standing), standing.is_final)
    return None


async def _send(slack: Slack, change: _Change) -> Posted:
    """Raises SlackFailed."""
    message = change.message
    if message.ts:
        await client.call(slack, "chat.update", channel=message.channel, ts=message.ts, **change.content)
        return message
    quiet = {"unfurl_links": False, "unfurl_media": False}
    answer = await client.call(slack, "chat.postMessage", channel=slack.app.channel, **quiet, **change.content)
    # The setting may be a channel's name, and an update takes only its id.
    return msgspec.structs.replace(message, channel=str(answer["channel"]), ts=str(answer["ts"]))
