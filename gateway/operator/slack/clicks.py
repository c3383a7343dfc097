"""Takes a click on a button: checks that Slack sent it, and decides as the person who clicked."""

import asyncio
from dataclasses import dataclass
from urllib.parse import parse_qsl

import msgspec
from slack_sdk.signature import SignatureVerifier
from starlette.requests import Request

from gateway.config.config import Principal
from gateway.config.team import Slack
from gateway.db.sql import Transaction
from gateway.ledger import operations, single_use
from gateway.operator import actions, resolutions
from gateway.operator.api.routing import ApiError, as_api_error, body_of
from gateway.operator.slack import client
from gateway.operator.slack.client import SlackFailed
from gateway.operator.slack.messages import LONGEST_NOTE, NOTE
from gateway.pipeline.gateway import Gateway
from gateway.protocol.jsonvalue import Json, as_object
from gateway.telemetry import logs
from gateway.text import inert
from gateway.times import HOUR, SECOND

ROUTE = "slack"
"""Its name in the log."""
# Slack shows an error unless it has its answer within 3 seconds.
ANSWER_SECONDS = 1.5
_TRIES_TO_TELL = 3
_APPROVALS = (actions.APPROVE, actions.DENY)
_ACTIONS = {it.name: it for it in (*_APPROVALS, actions.RESOLVE_APPLIED, actions.RESOLVE_NOT_APPLIED)}


class _WithId(msgspec.Struct):
    id: str


class _Pressed(msgspec.Struct):
    action_id: str
    value: str = ""


class _Payload(msgspec.Struct):
    """Slack's `block_actions`."""

    user: _WithId
    channel: _WithId
    actions: tuple[_Pressed]
    state: Json = None


@dataclass(frozen=True, slots=True)
class _Click:
    signature: str
    member: str
    channel: str
    action: str
    operation: str
    seen: str
    """The digest of the evidence, or the revision of the operation, that the message showed."""
    note: str | None


async def receive(gateway: Gateway, slack: Slack, request: Request) -> None:
    """Returns in time for Slack, even if the ledger is slow. Raises ApiError for a request that Slack did not sign."""
    body = await body_of(request)
    if not SignatureVerifier(slack.app.signing_secret).is_valid_request(body, request.headers):
        logs.warning("slack_click_refused", cause="its signature is wrong or over five minutes old")
        raise ApiError(403, "this request is not signed with slack.signing_secret, or is over five minutes old")
    if click := _click_in(body, request.headers["x-slack-signature"]):
        await asyncio.wait([gateway.spawn(_take(gateway, slack, click))], timeout=ANSWER_SECONDS)


def _click_in(body: bytes, signature: str) -> _Click | None:
    """None for whatever else Slack sends here, such as its check of the certificate."""
    try:
        payload = msgspec.json.decode(dict(parse_qsl(body.decode())).get("payload", ""), type=_Payload)
    except msgspec.DecodeError:
        return None
    (pressed,), typed = payload.actions, payload.state
    if pressed.action_id not in _ACTIONS:
        return None
    for name in ("values", NOTE, NOTE, "value"):
        typed = as_object(typed).get(name)
    note = str(typed or "").replace("\0", "").strip()[:LONGEST_NOTE] or None
    operation, _, seen = pressed.value.partition(" ")
    return _Click(signature, payload.user.id, payload.channel.id, pressed.action_id, operation, seen, note)


async def _take(gateway: Gateway, slack: Slack, click: _Click) -> None:
    try:
        # Spent even if it is refused, so that a copy cannot work later, when the person has been given a role.
        if not await gateway.ledger.write(lambda tx: single_use.spend(tx, click.signature, HOUR)):
            logs.warning("slack_click_refused", member=click.member, cause="it was received before")
            return
        await _decide(gateway, click, _person(gateway, slack, click).name)
    except Exception as error:
        problem = as_api_error(error, ROUTE)
        logs.warning("slack_click_refused", member=click.member, operation=click.operation, cause=str(problem))
        gateway.spawn(_tell(slack, click, f"That did not go through: {problem}."))


def _person(gateway: Gateway, slack: Slack, click: _Click) -> Principal:
    name = slack.people.get(click.member)
    if (person := next((it for it in gateway.config.principals if it.name == name), None)) is None:
        raise ApiError(403, f"you are no approver or operator (no principal has `slack: {click.member}`)")
    if person.role not in _ACTIONS[click.action].roles:
        raise ApiError(403, f"only an operator may resolve a write, and you are an {person.role}")
    return person


async def _decide(gateway: Gateway, click: _Click, actor: str) -> None:
    if (operation := await gateway.ledger.read(lambda tx: operations.get(tx, click.operation))) is None:
        raise ApiError(404, f"there is no operation {click.operation}")
    action = _ACTIONS[click.action]

    def decide(tx: Transaction) -> None:
        if action in _APPROVALS:
            approve = action is actions.APPROVE
            resolutions.decide_approval(tx, operation, actor, click.seen, click.note, approve=approve)
        else:
            resolutions.require_revision(tx, operation, click.seen)
            applied = action is actions.RESOLVE_APPLIED
            resolutions.resolve(tx, operation, applied=applied, actor=actor, note=click.note)

    await gateway.ledger.write(decide, [operation.content])
    if action in _APPROVALS:
        logs.info("approval_decided", operation=operation.id, decision=click.action, approver=actor)
    else:
        logs.info("resolved", operation=operation.id, outcome=click.action, operator=actor)


async def _tell(slack: Slack, click: _Click, text: str) -> None:
    """Only the person who clicked sees this."""
    for tries_left in reversed(range(_TRIES_TO_TELL)):
        try:
            await client.call(slack, "chat.postEphemeral", channel=click.channel, user=click.member, text=inert(text))
        except SlackFailed as failure:
            wait = failure.wait if tries_left else None
            logs.warning("slack_not_delivered", operation=click.operation, cause=str(failure), will_retry=bool(wait))
            if wait:
                await asyncio.sleep(wait / SECOND)
                continue
        return
