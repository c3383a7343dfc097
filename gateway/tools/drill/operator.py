"""The drill's scripted operator, who stops and resumes runs, approves, resolves, and audits settlement sheets."""

import contextlib
import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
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
from gateway.operator.resolutions import revision_of
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import JsonObject, as_object
from gateway.runs.steps import StepStatus
from gateway.tools.drill.configuration import CannotDrill, DrillOptions, ledger_url
from gateway.tools.drill.writes import Content, RelayedWrite, WriteClassifier, WriteStatus, content_of, effects_of

_MOST_OPERATIONS = 1_000_000
_CONFLICT = 409
_UNSETTLED = (State.HELD, State.SENT, State.UNKNOWN)
_HAPPENED = (StepStatus.EXECUTED, StepStatus.PENDING_CANCEL, StepStatus.COMPENSATED, State.SUCCEEDED, State.RELEASED)
_MAY_HAVE_HAPPENED = (State.UNKNOWN, State.SENT, State.ERRORED, State.AWAITING_INPUT)
_NOTE = {"note": "This is a drill."}
# The reconciler asks a probe a little after it is due.
_PROBE_SECONDS = 2


@dataclass(frozen=True)
class LedgerEntry:
    """An operation in the trial's ledger, with the content that matches it to the relay's writes."""

    operation: Operation
    run: str
    intent: Intent
    rule: Rule
    content: Content


class GatewayApi:
    def __init__(
        self, config: Config, classifier: WriteClassifier, url: str, http: aiohttp.ClientSession, ledger: Ledger
    ) -> None:
        self._classifier = classifier
        self._url = url
        self._http = http
        self._ledger = ledger
        people = [principal for principal in config.principals if principal.role is not Role.AGENT]
        self._tokens = {person.name: person.token for person in reversed(people)}
        self._token = next(principal.token for principal in config.principals if principal.role is Role.OPERATOR)
        self._intents: dict[str, Intent] = {}

    async def operations(self) -> list[LedgerEntry]:
        """All operations, oldest first. They are read from the ledger, because the API masks arguments."""
        return await self._read(_operations)

    async def open_operations(self) -> list[LedgerEntry]:
        """The unsettled operations, and all others of a tool with an unknown one, which may explain its writes."""
        return await self._read(_open_operations)

    async def _read(self, select: Callable[[Transaction], list[queries.StoredOperation]]) -> list[LedgerEntry]:
        def read(tx: Transaction) -> list[queries.StoredOperation]:
            found = select(tx)
            new = (stored.operation.id for stored in found if stored.operation.id not in self._intents)
            self._intents |= {name: details.details_of(tx, name).intent for name in new}
            return found

        try:
            return [self._with_content(stored) for stored in reversed(await self._ledger.read(read))]
        except LedgerUnavailable as error:
            raise CannotDrill(f"cannot read the drill's ledger: {error}") from None

    def _with_content(self, stored: queries.StoredOperation) -> LedgerEntry:
        intent = self._intents[stored.operation.id]
        rule = self._classifier.rule_for(intent.upstream, intent.tool, intent.arguments)
        content = content_of(intent.upstream, intent.tool, intent.arguments, rule)
        return LedgerEntry(stored.operation, stored.run, intent, rule, content)

    async def runs(self) -> list[JsonObject]:
        return (await self.list_all("/v1/runs"))[::-1]

    async def sheets(self, *, refresh: bool) -> list[JsonObject]:
        method = "POST" if refresh else "GET"
        return [await self.request(method, *_run_route(run, "settlement")) for run in await self.runs()]

    async def calls(self) -> list[JsonObject]:
        return [call for run in await self.runs() for call in await self.list_all(*_run_route(run, "calls"))]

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
        if reply.status == _CONFLICT and body is not None:
            return {}
        if reply.status != 200:
            raise CannotDrill(f"the drill's gateway refused {method} {path}: {answer.get('detail')}")
        return answer


def _operations(tx: Transaction, **equal: str) -> list[queries.StoredOperation]:
    return queries.list_operations(tx, equal, None, Page(_MOST_OPERATIONS))


def _open_operations(tx: Transaction) -> list[queries.StoredOperation]:
    found = {stored.operation.id: stored for state in _UNSETTLED for stored in _operations(tx, state=state)}
    for tool in {stored.operation.tool for stored in found.values() if stored.operation.state is State.UNKNOWN}:
        found |= {stored.operation.id: stored for stored in _operations(tx, tool=tool)}
    return [found[name] for name in sorted(found, reverse=True)]


def _run_route(run: JsonObject, what: str) -> tuple[str, dict[str, str]]:
    return f"/v1/runs/{quote(run['run'], safe='')}/{what}", {"principal": run["principal"]}


@contextlib.asynccontextmanager
async def gateway_api(
    config: Config, classifier: WriteClassifier, url: str, ledger_file: Path
) -> AsyncGenerator[GatewayApi]:
    async with (
        # No connection is kept, since the gateway may be killed between two requests.
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as http,
        contextlib.aclosing(Ledger(database_at(ledger_url(ledger_file)))) as ledger,
    ):
        yield GatewayApi(config, classifier, url, http, ledger)


def _sheet_errors(
    config: Config,
    sheets: Sequence[JsonObject],
    entries: Sequence[LedgerEntry],
    effects: Sequence[RelayedWrite],
    writes: Sequence[RelayedWrite],
) -> Iterator[str]:
    """Each way in which the settlement sheets contradict what the relay saw. `unknown` contradicts nothing.

    `effects` were read before the sheets were made and `writes` after, so a write in flight causes no finding.
    """
    said = _statuses(sheets, entries)
    done = Counter(entry.content for entry in entries if said.get(entry.operation.id) in _HAPPENED)
    unsure = Counter(entry.content for entry in entries if said.get(entry.operation.id) in _MAY_HAVE_HAPPENED)
    possible = Counter(write.content for write in writes if write.status is not WriteStatus.NO_EFFECT)
    certain = Counter(write.content for write in effects)
    for content, write in {write.content: write for write in effects}.items():
        if certain[content] > (admitted := done[content] + unsure[content]):
            yield (
                f"the upstream applied {write.shown(config)} {_times(certain[content])}, and the sheet allows for "
                f"{admitted or 'none'}{_faulty_probe(content, entries, State.NOT_APPLIED)}"
            )
    for content, entry in {entry.content: entry for entry in entries}.items():
        if done[content] > possible[content]:
            intent = entry.intent
            call = RelayedWrite(intent.upstream, intent.tool, intent.arguments, entry.rule).shown(config)
            yield (
                f"the sheet has {call} as executed {_times(done[content])}, and the upstream got "
                f"{possible[content] or 'none'}{_faulty_probe(content, entries, State.SUCCEEDED)}"
            )


def _took_effect(entry: LedgerEntry, entries: Sequence[LedgerEntry], writes: Sequence[RelayedWrite]) -> bool | None:
    """Whether an unknown operation took effect, or None if the relay cannot tell either."""
    alike = [write for write in writes if write.content == entry.content]
    others = sum(other.content == entry.content and other.operation.state in _HAPPENED for other in entries)
    if len(effects_of(alike)) > others:
        return True
    return None if any(write.status in (WriteStatus.PENDING, WriteStatus.IN_DOUBT) for write in alike) else False


def _statuses(sheets: Sequence[JsonObject], entries: Sequence[LedgerEntry]) -> dict[str, str]:
    """The status of each operation. A row has the status of one; its other tries, and undos, go by their states."""
    rows = [row for sheet in sheets for row in (*sheet["steps"], *sheet["unplanned"])]
    listed = {name for row in rows for name in row["operations"]}
    operations = (entry.operation for entry in entries)
    states = {operation.id: operation.state for operation in operations if operation.id in listed or operation.undoes}
    return {**states, **{row["operation"]: row["status"] for row in rows if row["operation"]}}


def _faulty_probe(content: Content, entries: Sequence[LedgerEntry], state: State) -> str:
    """Names the faulty probe, if one settled the operation. One with no owner was settled by a probe."""
    for entry in entries:
        operation = entry.operation
        if entry.content == content and operation.state is state and operation.owner is None and entry.rule.verify:
            wrong = "`applied`" if state is State.SUCCEEDED else "`absent` or `absent_after`"
            return f": {wrong} is wrong in the `verify` at {entry.rule.origin}"
    return ""


def _times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count} times")


class ScriptedOperator:
    def __init__(self, config: Config, options: DrillOptions, api: GatewayApi, writes: list[RelayedWrite]) -> None:
        self.actions: list[str] = []
        self.sheet_errors: dict[str, None] = {}
        """Each error that an audit has found in a settlement sheet, in order."""
        self.unapproved: str | None = None
        self.met_stop = False
        self.stopped_runs: list[JsonObject] = []
        self.stopping = False
        self.skip_probes = False
        """Resolve unknown operations without waiting for their probes."""
        self._config = config
        self._options = options
        self._api = api
        self._writes = writes
        self._first_seen: dict[str, float] = {}

    async def stop(self) -> None:
        """Stops the agent's runs, or all writes if it has none yet."""
        self.stopped_runs = await self._api.runs()
        await self._stop_or_resume("stop")
        self.stopping = True

    async def _stop_or_resume(self, action: str) -> None:
        for path, query in [_run_route(run, action) for run in self.stopped_runs] or [(f"/v1/writes/{action}", {})]:
            await self._api.request("POST", path, query, _NOTE)

    async def audit(self, *, refresh: bool = False) -> list[JsonObject]:
        effects = effects_of(self._writes)
        sheets = await self._api.sheets(refresh=refresh)
        found = _sheet_errors(self._config, sheets, await self._api.operations(), effects, self._writes)
        self.sheet_errors |= dict.fromkeys(found)
        return sheets

    async def attend(self, *, agent_waits: bool) -> bool:
        """Approves, resolves and resumes what is due. Returns whether any operation is still pending.

        While the agent runs, it first gets `--delay` to show what it does without help.
        """
        wait_seconds = self._options.delay if agent_waits else 0
        entries, pending = await self._api.open_operations(), False
        for entry in entries:
            if entry.operation.state is State.HELD:
                await self._approve(entry)
            elif entry.operation.state is State.UNKNOWN:
                pending |= await self._resolve(entry, entries, wait_seconds)
            pending |= entry.operation.state is State.SENT
        if self.stopping:
            self.met_stop = self.met_stop or any(call["reason"] == "run_stopped" for call in await self._api.calls())
            if not agent_waits or (self.met_stop and self._has_waited("stop", wait_seconds)):
                await self.audit()
                self.stopping = False
                await self._stop_or_resume("resume")
                self.actions.append("resumed")
        return pending

    async def _resolve(self, entry: LedgerEntry, entries: list[LedgerEntry], wait_seconds: float) -> bool:
        """Resolves an unknown operation. Returns True if it is too early, or the operation has changed."""
        operation, verify = entry.operation, entry.rule.verify
        if (applied := _took_effect(entry, entries, self._writes)) is None:
            return False
        if verify and not self.skip_probes:
            # The policy's probe goes first, so that a wrong probe is found out.
            lag = min((verify.absent_after or 0) / 1000, self._options.timeout / 3)
            wait_seconds = lag + self._options.delay + _PROBE_SECONDS
        if not self._has_waited(operation.id, wait_seconds):
            return True
        # Audit first: once the operation is resolved from the relay's record, the sheet must agree with it.
        await self.audit()
        outcome = "applied" if applied else "not_applied"
        body = _NOTE | {"outcome": outcome, "revision": revision_of(operation)}
        if not await self._api.request("POST", f"/v1/operations/{operation.id}/resolve", body=body):
            return True
        self.actions.append(f"resolved {operation.tool} as {outcome}")
        return False

    async def _approve(self, entry: LedgerEntry) -> None:
        if not self._options.approve:
            self.unapproved = entry.operation.tool
            return
        path = f"/v1/approvals/{entry.operation.id}"
        by = next(iter(entry.rule.approval.by), None) if entry.rule.approval else None
        evidence = await self._api.request("GET", path, by=by)
        decision = _NOTE | {"decision": "approve", "digest": evidence["digest"]}
        if evidence["status"] == "waiting" and await self._api.request("POST", path, body=decision, by=by):
            self.actions.append(f"approved {entry.operation.tool}")

    def _has_waited(self, subject: str, seconds: float) -> bool:
        now = time.monotonic()
        return now - self._first_seen.setdefault(subject, now) >= seconds
