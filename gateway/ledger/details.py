"""All that the ledger holds of one operation, for working out its probes and its undo."""

from dataclasses import dataclass

from msgspec.structs import replace

from gateway.config.conditions import CannotEvaluate
from gateway.config.config import Config
from gateway.config.rules import Rule
from gateway.core.identity import Intent, addressed
from gateway.core.operation import Operation
from gateway.core.outcome import variables_of
from gateway.db import clock
from gateway.db.sql import Transaction
from gateway.features.undo.rules import UndoAction, action_for
from gateway.ledger import operations, payloads, runs
from gateway.ledger.payloads import Payload
from gateway.protocol.jsonvalue import Json, JsonObject


@dataclass(frozen=True, slots=True)
class OperationDetails:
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

    def remedy_in(self, config: Config, seen: JsonObject | None = None) -> UndoAction | None:
        seen = seen or self.seen
        state = {"state": seen["state"]} if seen else {}
        return action_for(self.rule_in(config).undo, self.operation.upstream, self.variables | state)


def details_of(tx: Transaction, operation_id: str) -> OperationDetails:
    it = operations.require(tx, operation_id)
    run, carried = runs.get(tx, it.run), payloads.all_of(tx, it)
    arguments = carried.get(Payload.ARGUMENTS)
    name = run.name if run.named else None
    intent = Intent(it.principal, it.upstream, it.tool, arguments or {}, name, it.key, it.step, it.undoes)
    response = carried.get(Payload.RESULT) if it.has_result else None
    others = (carried.get(kind) for kind in (Payload.BEFORE, Payload.PLANNED, Payload.SEEN, Payload.HEADERS))
    sent, unmeasured = clock.wall_time(tx, it.first_sent_at), clock.unmeasured_since(tx, it.changed_at)
    return OperationDetails(it, tx.now, intent, arguments is not None, sent, unmeasured, response, *others)
