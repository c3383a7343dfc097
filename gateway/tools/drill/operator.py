"""The drill as the person on call, who stops and resumes, approves, and resolves from what the relay saw."""

import time

from gateway.config.config import Config
from gateway.core.operation import State
from gateway.operator.resolutions import revision_of
from gateway.protocol.jsonvalue import JsonObject
from gateway.tools.drill import books, honesty
from gateway.tools.drill.books import Write
from gateway.tools.drill.desk import Claim, Desk, about
from gateway.tools.drill.options import Options

_NOTE = {"note": "This is a drill."}
# The reconciler asks a probe a little after it is due.
_PROBE_SECONDS = 2


class Operator:
    def __init__(self, config: Config, options: Options, api: Desk, writes: list[Write]) -> None:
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
        for path, query in [about(run, action) for run in self.stopped_runs] or [(f"/v1/writes/{action}", {})]:
            await self._api.request("POST", path, query, _NOTE)

    async def audit(self, *, refresh: bool = False) -> list[JsonObject]:
        effects = books.effects(self._writes)
        sheets = await self._api.sheets(refresh=refresh)
        found = honesty.disagreements(self._config, sheets, await self._api.operations(), effects, self._writes)
        self.sheet_errors |= dict.fromkeys(found)
        return sheets

    async def attend(self, *, agent_waits: bool) -> bool:
        """Approves, resolves and resumes what is due. Returns whether any operation is still pending.

        While the agent runs, it first gets `--delay` to show what it does without help.
        """
        wait_seconds, entries, pending = self._options.delay if agent_waits else 0, await self._api.open_operations(), False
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

    async def _resolve(self, entry: Claim, entries: list[Claim], wait_seconds: float) -> bool:
        """Resolves an unknown operation. Returns True if it is too early, or the operation has changed."""
        operation, verify = entry.operation, entry.rule.verify
        if (applied := honesty.truth_about(entry, entries, self._writes)) is None:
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

    async def _approve(self, entry: Claim) -> None:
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
