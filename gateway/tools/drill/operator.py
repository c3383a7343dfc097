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
    def __init__(self, config: Config, options: Options, desk: Desk, writes: list[Write]) -> None:
        self.acts: list[str] = []
        self.dishonest: dict[str, None] = {}
        """Each way in which a sheet was ever wrong."""
        self.unapproved: str | None = None
        self.met_stop = False
        self.stopped_runs: list[JsonObject] = []
        self.stopping = False
        self.hurried = False
        """No probe is waited for."""
        self._config = config
        self._options = options
        self._desk = desk
        self._writes = writes
        self._noticed: dict[str, float] = {}

    async def stop(self) -> None:
        """Stops the agent's runs, or all writes if it has none yet."""
        self.stopped_runs = await self._desk.runs()
        await self._switch("stop")
        self.stopping = True

    async def _switch(self, how: str) -> None:
        for path, query in [about(run, how) for run in self.stopped_runs] or [(f"/v1/writes/{how}", {})]:
            await self._desk.ask("POST", path, query, _NOTE)

    async def audit(self, *, afresh: bool = False) -> list[JsonObject]:
        effects = books.effects(self._writes)
        sheets = await self._desk.sheets(afresh=afresh)
        found = honesty.disagreements(self._config, sheets, await self._desk.claims(), effects, self._writes)
        self.dishonest |= dict.fromkeys(found)
        return sheets

    async def attend(self, *, agent_waits: bool) -> bool:
        """Does what is due, and says whether something is still to come.

        A running agent is left for the delay to show what it does unaided.
        """
        patience, claims, coming = self._options.delay if agent_waits else 0, await self._desk.open_claims(), False
        for claim in claims:
            if claim.operation.state is State.HELD:
                await self._approve(claim)
            elif claim.operation.state is State.UNKNOWN:
                coming |= await self._resolve(claim, claims, patience)
            coming |= claim.operation.state is State.SENT
        if self.stopping:
            self.met_stop = self.met_stop or any(it["reason"] == "run_stopped" for it in await self._desk.calls())
            if not agent_waits or (self.met_stop and self._has_waited("stop", patience)):
                await self.audit()
                self.stopping = False
                await self._switch("resume")
                self.acts.append("resumed")
        return coming

    async def _resolve(self, claim: Claim, claims: list[Claim], patience: float) -> bool:
        """True while it is too early, and if it has moved on since it was read."""
        operation, verify = claim.operation, claim.rule.verify
        if (applied := honesty.truth_about(claim, claims, self._writes)) is None:
            return False
        if verify and not self.hurried:
            # The policy's probe has the first word, so that a wrong one is found out.
            lag = min((verify.absent_after or 0) / 1000, self._options.timeout / 3)
            patience = lag + self._options.delay + _PROBE_SECONDS
        if not self._has_waited(operation.id, patience):
            return True
        # Once it is resolved from the relay's books, the sheet cannot but agree with them.
        await self.audit()
        outcome = "applied" if applied else "not_applied"
        body = _NOTE | {"outcome": outcome, "revision": revision_of(operation)}
        if not await self._desk.ask("POST", f"/v1/operations/{operation.id}/resolve", body=body):
            return True
        self.acts.append(f"resolved {operation.tool} as {outcome}")
        return False

    async def _approve(self, claim: Claim) -> None:
        if not self._options.approve:
            self.unapproved = claim.operation.tool
            return
        path = f"/v1/approvals/{claim.operation.id}"
        by = next(iter(claim.rule.approval.by), None) if claim.rule.approval else None
        evidence = await self._desk.ask("GET", path, by=by)
        decision = _NOTE | {"decision": "approve", "digest": evidence["digest"]}
        if evidence["status"] == "waiting" and await self._desk.ask("POST", path, body=decision, by=by):
            self.acts.append(f"approved {claim.operation.tool}")

    def _has_waited(self, matter: str, seconds: float) -> bool:
        now = time.monotonic()
        return now - self._noticed.setdefault(matter, now) >= seconds
