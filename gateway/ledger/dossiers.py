"""All that the ledger holds of one operation, for working out its probes and its undo."""

from dataclasses import dataclass

from msgspec.structs import replace

from gateway.ledger import payloads, records, runs, steady_clock
from gateway.ledger.payloads import Payload
from gateway.ledger.sql import Transaction
from gateway.operations.consequences import variables_of
from gateway.operations.identity import Intent, addressed
from gateway.operations.remedies import Remedy, remedy_of
from gateway.operations.states import Operation
from gateway.policy.conditions import CannotEvaluate
from gateway.policy.config import Config
from gateway.policy.rules import Rule
from gateway.protocol.jsonvalue import Json, JsonObject


@dataclass(frozen=True, slots=True)
class Dossier:
    operation: Operation
    read_at: int
    intent: Intent
    whole: bool
    """False if its arguments have been pruned."""
    sent_by_the_wall_clock: int
    """Upstreams date their records by the wall clock, which may have been stepped away from the ledger's."""
    unmeasured: int
    """How much of the time since it last changed may be a step of the clock."""
    response: JsonObject | None
    before: JsonObject | None
    planned: JsonObject | None
    seen: JsonObject | None
    headers: JsonObject | None

    def intent_in(self, config: Config) -> Intent | None:
        """For calling its server, under whatever name that has today. None if this gateway does not serve it."""
        upstream = config.upstream_for(self.operation.server)
        return addressed(self.intent, upstream, self.headers or {}) if upstream else None

    @property
    def variables(self) -> dict[str, Json]:
        before = {"before": self.before["state"]} if self.before else {}
        dated = replace(self.operation, first_sent_at=self.sent_by_the_wall_clock)
        return variables_of(self.intent, dated, self.response) | before

    def rule_in(self, config: Config) -> Rule:
        """Today's rule for it. One that says nothing, if it cannot be told which that is."""
        intent, upstream = self.intent, config.upstream_for(self.operation.server)
        try:
            named = upstream.policy.rule_for(intent.tool) if upstream and self.whole else Rule()
            return named.for_call(intent.arguments, intent.principal, intent.run)
        except CannotEvaluate:
            return Rule()

    def remedy_in(self, config: Config, seen: JsonObject | None = None) -> Remedy | None:
        seen = seen or self.seen
        state = {"state": seen["state"]} if seen else {}
        return remedy_of(self.rule_in(config).undo, self.operation.upstream, self.variables | state)


def of(tx: Transaction, operation_id: str) -> Dossier:
    it = records.require(tx, operation_id)
    run, carried = runs.get(tx, it.run), payloads.all_of(tx, it)
    arguments = carried.get(Payload.ARGUMENTS)
    name = run.name if run.named else None
    intent = Intent(it.principal, it.upstream, it.tool, arguments or {}, name, it.key, it.step, it.undoes)
    response = carried.get(Payload.RESULT) if it.has_result else None
    others = (carried.get(kind) for kind in (Payload.BEFORE, Payload.PLANNED, Payload.SEEN, Payload.HEADERS))
    sent, unmeasured = steady_clock.wall_time(tx, it.first_sent_at), steady_clock.unmeasured_since(tx, it.changed_at)
    return Dossier(it, tx.now, intent, arguments is not None, sent, unmeasured, response, *others)
