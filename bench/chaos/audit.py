"""Holds the upstream's books, the clients' answers and the ledger against each other."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from bench.chaos.clients import DONE, Answer, Told
from gateway.db.ledger import database_at

_OPERATIONS = """
    SELECT operations.id, state, arguments.data, result.data, bound.operation IS NOT NULL, checked = 'contradicted'
    FROM operations
    LEFT JOIN payloads AS arguments ON arguments.operation = operations.id AND arguments.kind = 'arguments'
    LEFT JOIN payloads AS result ON result.operation = operations.id AND result.kind = 'result'
    LEFT JOIN (SELECT DISTINCT operation FROM identities) AS bound ON bound.operation = operations.id
"""

Books = Mapping[str, Sequence[str]]


@dataclass(frozen=True, slots=True)
class Entry:
    """An operation, as the ledger has it."""

    item: str | None
    state: str
    result: str | None = None
    bound: bool = True
    """Some identity leads to it, so that a retry would find it."""
    contradicted: bool = False


@dataclass(frozen=True)
class Findings:
    """Each list names the items concerned. An item is in `duplicates` once for each effect too many."""

    duplicates: list[str]
    lost: list[str]
    missing: list[str]
    left_sent: list[str]
    unknown: list[str]
    unknown_with_effect: list[str]
    for_an_operator: list[str]
    """Unknown or contradicted in the ledger, or its caller's last answer was to wait for an operator."""
    without_effect: list[str]

    @property
    def broken(self) -> dict[str, list[str]]:
        return {
            name: items for name in ("duplicates", "lost", "missing", "left_sent") if (items := getattr(self, name))
        }


def duplicates(books: Books) -> list[str]:
    return [item for item, effects in books.items() for _ in effects[1:]]


def audit(books: Books, answers: Mapping[str, Answer], ledger: Mapping[str, Entry]) -> Findings:
    def kept(item: str, answer: Answer) -> bool:
        entry = ledger.get(answer.operation or "")
        if not (entry and entry.bound and (entry.item, entry.state) == (item, "succeeded") and item in books):
            return False
        # A probe shows that there was an effect, and gives no result.
        return answer.told is Told.APPLIED or (entry.result == answer.text and answer.text in books[item])

    def in_state(state: str) -> list[str]:
        return [entry.item or operation for operation, entry in ledger.items() if entry.state == state]

    admitted = {entry.item for entry in ledger.values() if entry.state != "not_applied"}
    doubted = [entry.item or name for name, entry in ledger.items() if entry.state == "unknown" or entry.contradicted]
    referred = [item for item, answer in answers.items() if answer.told is Told.UNKNOWN]
    return Findings(
        duplicates=duplicates(books),
        lost=[item for item, answer in answers.items() if answer.told in DONE and not kept(item, answer)],
        missing=[item for item in books if item not in admitted],
        left_sent=in_state("sent"),
        unknown=in_state("unknown"),
        unknown_with_effect=[item for item in in_state("unknown") if item in books],
        for_an_operator=list(dict.fromkeys(doubted + referred)),
        without_effect=[item for item in answers if item not in books],
    )


def read_ledger(url: str) -> dict[str, Entry]:
    """Straight from the tables, so that no gateway's view of them is taken on trust."""
    with contextlib.closing(database_at(url).connect()) as connection:
        return {
            operation: Entry(
                arguments and json.loads(arguments)["item"], state, result and _text(result), *map(bool, flags)
            )
            for operation, state, arguments, result, *flags in connection.execute(_OPERATIONS)
        }


def _text(response: bytes) -> str:
    return str(json.loads(response)["result"]["content"][0]["text"])


def has_sent(url: str) -> bool:
    with contextlib.closing(database_at(url).connect()) as connection:
        return connection.execute("SELECT 1 FROM operations WHERE state = 'sent' LIMIT 1").fetchone() is not None
