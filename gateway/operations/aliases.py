"""The other identities under which a call's first try may have been recorded."""

import itertools
from collections.abc import Iterator

from msgspec.structs import replace

from gateway.operations.identity import Intent
from gateway.operations.states import Operation
from gateway.policy.caller_headers import Pairs, Use

_MOST_HEADERS = 3


def of(intent: Intent) -> Iterator[Intent]:
    """Under a former name of its principal, before a header was known to pick the account, or in its own thread."""
    if intent.undoes or intent.alias or not (intent.former_names or intent.headers.values or intent.thread):
        return
    owners = ("", *(former.name for former in intent.former_names))
    runs = (intent.run, intent.thread) if intent.thread else (intent.run,)
    for owner, account, run in itertools.product(owners, _accounts(intent), runs):
        if (owner, account, run) != ("", intent.account, intent.run):
            yield replace(intent, alias=(owner or intent.principal, account, run))


def _accounts(intent: Intent) -> list[Pairs]:
    """Each set of its headers that an earlier policy may have taken for the account."""
    headers = intent.headers.used_as(Use.ACCOUNT, Use.IGNORED)
    if len(headers) > _MOST_HEADERS:
        return list(dict.fromkeys([intent.account, ()]))
    return [some for size in range(len(headers) + 1) for some in itertools.combinations(headers, size)]


def may_claim(alias: Intent, earlier: Operation) -> bool:
    """Whether an operation that was found under an alias can be this caller's."""
    until = next((former.until for former in alias.former_names if former.name == earlier.principal), None)
    in_time = until is None or earlier.created_at <= until
    return in_time and not alias.headers.differing(earlier.headers, Use.ACCOUNT)
