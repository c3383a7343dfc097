"""A run's events in one order, as its record lists them and its certificate digests them."""

from dataclasses import asdict

from gateway.protocol.jsonvalue import JsonObject
from gateway.runs.account import Account
from gateway.times import format_time


def events_of(account: Account) -> list[JsonObject]:
    own = (asdict(event) | {"operation": member.operation.id} for member in account.members for event in member.events)
    ordered = sorted([*own, *map(asdict, account.events)], key=lambda event: event["at"])
    return [{"type": "event", **event, "at": format_time(event["at"])} for event in ordered]
