"""An operator's access to a trial's gateway: its routes, and what its ledger says was asked for."""

import contextlib
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import aiohttp

from gateway.config.config import Config, Role
from gateway.config.rules import Rule
from gateway.core.identity import Intent
from gateway.core.operation import Operation, State
from gateway.db.database import LedgerUnavailable
from gateway.db.ledger import Ledger, database_at
from gateway.db.sql import Transaction
from gateway.ledger import details, queries
from gateway.ledger.queries import Page
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import JsonObject, as_object
from gateway.tools.drill import books, scratch
from gateway.tools.drill.classifying import Classifier
from gateway.tools.drill.options import CannotDrill

_MOST_OPERATIONS = 1_000_000
_MOVED_ON = 409
_OPEN = (State.HELD, State.SENT, State.UNKNOWN)


@dataclass(frozen=True)
class Claim:
    """An operation, with what ties it to the relay's writes."""

    operation: Operation
    run: str
    intent: Intent
    rule: Rule
    content: books.Content


class Desk:
    def __init__(
        self, config: Config, classifier: Classifier, url: str, http: aiohttp.ClientSession, ledger: Ledger
    ) -> None:
        self._classifier = classifier
        self._url = url
        self._http = http
        self._ledger = ledger
        self._tokens = {it.name: it.token for it in reversed(config.principals) if it.role is not Role.AGENT}
        self._token = next(it.token for it in config.principals if it.role is Role.OPERATOR)
        self._intents: dict[str, Intent] = {}

    async def claims(self) -> list[Claim]:
        """Oldest first. They are read from the ledger, because the routes mask arguments."""
        return await self._claims(_operations)

    async def open_claims(self) -> list[Claim]:
        """Those that await something, and all of a tool that has an unknown one, since they may explain its writes."""
        return await self._claims(_open_operations)

    async def _claims(self, select: Callable[[Transaction], list[queries.StoredOperation]]) -> list[Claim]:
        def read(tx: Transaction) -> list[queries.StoredOperation]:
            found = select(tx)
            new = (it.operation.id for it in found if it.operation.id not in self._intents)
            self._intents |= {name: details.details_of(tx, name).intent for name in new}
            return found

        try:
            return [self._claim(it) for it in reversed(await self._ledger.read(read))]
        except LedgerUnavailable as error:
            raise CannotDrill(f"cannot read the drill's ledger: {error}") from None

    def _claim(self, stored: queries.StoredOperation) -> Claim:
        it = self._intents[stored.operation.id]
        rule = self._classifier.rule_for(it.upstream, it.tool, it.arguments)
        return Claim(stored.operation, stored.run, it, rule, books.content_of(it.upstream, it.tool, it.arguments, rule))

    async def runs(self) -> list[JsonObject]:
        return (await self.listed("/v1/runs"))[::-1]

    async def sheets(self, *, afresh: bool) -> list[JsonObject]:
        method = "POST" if afresh else "GET"
        return [await self.ask(method, *about(run, "settlement")) for run in await self.runs()]

    async def calls(self) -> list[JsonObject]:
        return [call for run in await self.runs() for call in await self.listed(*about(run, "calls"))]

    async def listed(self, path: str, query: dict[str, str] | None = None) -> list[JsonObject]:
        items: list[JsonObject] = []
        query = (query or {}) | {"limit": "1000"}
        while True:
            page = await self.ask("GET", path, query)
            items += page["items"]
            if page["next"] is None:
                return items
            query["cursor"] = page["next"]

    async def ask(
        self,
        method: str,
        path: str,
        query: dict[str, str] | None = None,
        body: JsonObject | None = None,
        *,
        by: str | None = None,
    ) -> JsonObject:
        """Empty if what it is about has moved on in the meantime. Raises CannotDrill."""
        headers = {"authorization": f"Bearer {self._tokens.get(by or '', self._token)}"}
        try:
            async with self._http.request(method, self._url + path, params=query, json=body, headers=headers) as reply:
                answer = as_object(jsonvalue.decode(await reply.read(), lenient=True))
        except (aiohttp.ClientError, TimeoutError, jsonvalue.BadJson) as error:
            raise CannotDrill(f"the drill's gateway did not answer {method} {path}: {type(error).__name__}") from None
        if reply.status == _MOVED_ON and body is not None:
            return {}
        if reply.status != 200:
            raise CannotDrill(f"the drill's gateway refused {method} {path}: {answer.get('detail')}")
        return answer


def _operations(tx: Transaction, **equal: str) -> list[queries.StoredOperation]:
    return queries.list_operations(tx, equal, None, Page(_MOST_OPERATIONS))


def _open_operations(tx: Transaction) -> list[queries.StoredOperation]:
    found = {it.operation.id: it for state in _OPEN for it in _operations(tx, state=state)}
    for tool in {it.operation.tool for it in found.values() if it.operation.state is State.UNKNOWN}:
        found |= {it.operation.id: it for it in _operations(tx, tool=tool)}
    return [found[name] for name in sorted(found, reverse=True)]


def about(run: JsonObject, what: str) -> tuple[str, dict[str, str]]:
    return f"/v1/runs/{quote(run['run'], safe='')}/{what}", {"principal": run["principal"]}


@contextlib.asynccontextmanager
async def opened(config: Config, classifier: Classifier, url: str, ledger_file: Path) -> AsyncGenerator[Desk]:
    async with (
        # No connection is kept, since the gateway may be killed between two requests.
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as http,
        contextlib.aclosing(Ledger(database_at(scratch.ledger_url(ledger_file)))) as ledger,
    ):
        yield Desk(config, classifier, url, http, ledger)
