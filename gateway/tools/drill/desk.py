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
    """An operation in the trial's ledger, with the content that matches it to the relay's writes."""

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
        self._tokens = {principal.name: principal.token for principal in reversed(config.principals) if principal.role is not Role.AGENT}
        self._token = next(principal.token for principal in config.principals if principal.role is Role.OPERATOR)
        self._intents: dict[str, Intent] = {}

    async def operations(self) -> list[Claim]:
        """All operations, oldest first. They are read from the ledger, because the API masks arguments."""
        return await self._read(_operations)

    async def open_operations(self) -> list[Claim]:
        """The unsettled operations, and all others of a tool with an unknown one, which may explain its writes."""
        return await self._read(_open_operations)

    async def _read(self, select: Callable[[Transaction], list[queries.StoredOperation]]) -> list[Claim]:
        def read(tx: Transaction) -> list[queries.StoredOperation]:
            found = select(tx)
            new = (stored.operation.id for stored in found if stored.operation.id not in self._intents)
            self._intents |= {name: details.details_of(tx, name).intent for name in new}
            return found

        try:
            return [self._with_content(stored) for stored in reversed(await self._ledger.read(read))]
        except LedgerUnavailable as error:
            raise CannotDrill(f"cannot read the drill's ledger: {error}") from None

    def _with_content(self, stored: queries.StoredOperation) -> Claim:
        intent = self._intents[stored.operation.id]
        rule = self._classifier.rule_for(intent.upstream, intent.tool, intent.arguments)
        content = books.content_of(intent.upstream, intent.tool, intent.arguments, rule)
        return Claim(stored.operation, stored.run, intent, rule, content)

    async def runs(self) -> list[JsonObject]:
        return (await self.list_all("/v1/runs"))[::-1]

    async def sheets(self, *, refresh: bool) -> list[JsonObject]:
        method = "POST" if refresh else "GET"
        return [await self.request(method, *about(run, "settlement")) for run in await self.runs()]

    async def calls(self) -> list[JsonObject]:
        return [call for run in await self.runs() for call in await self.list_all(*about(run, "calls"))]

    async def list_all(self, path: str, query: dict[str, str] | None = None) -> list[JsonObject]:
        items: list[JsonObject] = []
        query = (query or {}) | {"limit": "1000"}
        while True:
            page = await self.request("GET", path, query)
            items += page["items"]
            if page["next"] is None:
                return items
            query["cursor"] = page["next"]

    async def request(
        self,
        method: str,
        path: str,
        query: dict[str, str] | None = None,
        body: JsonObject | None = None,
        *,
        by: str | None = None,
    ) -> JsonObject:
        """Sends an API request. Returns {} if an action's target has changed meanwhile. Raises CannotDrill."""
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
    found = {stored.operation.id: stored for state in _OPEN for stored in _operations(tx, state=state)}
    for tool in {stored.operation.tool for stored in found.values() if stored.operation.state is State.UNKNOWN}:
        found |= {stored.operation.id: stored for stored in _operations(tx, tool=tool)}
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
