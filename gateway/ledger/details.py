"""All that the ledger holds of one operation, for working out its probes and its undo."""

from dataclasses import dataclass

from msgspec.structs import replace

from gateway.config.conditions import CannotEvaluate
from gateway.config.config import Config
from gateway.config.rules import Rule
from gateway.core.identity import Intent, addressed, matching_case
from gateway.core.operation import Operation
from gateway.core.outcome import variables_of
from gateway.db import clock
from gateway.db.sql import Transaction
from gateway.features.undo.rules import UndoAction, action_for
from gateway.ledger import operations, runs
from gateway.ledger.operations import Payload
from gateway.protocol.jsonvalue import Json, JsonObject


@dataclass(frozen=True, slots=True)
class OperationDetails:
    operation: Operation
    read_at: int
    intent: Intent
    has_arguments: bool
    """False if the arguments have been pruned."""
    wall_time_sent: int
    """Upstreams date their records by the wall clock, which may have been stepped away from the ledger's."""
    overcount: int
    """How much of the time since the operation last changed may be only a step of the clock."""
    response: JsonObject | None
    before: JsonObject | None
    planned: JsonObject | None
    seen: JsonObject | None
    headers: JsonObject | None

    def intent_in(self, config: Config) -> Intent | None:
        """Returns the intent, addressed to its server's current name. None if this gateway has no such upstream."""
        upstream = config.upstream_for(self.operation.server)
        return addressed(self.intent, upstream, self.headers or {}) if upstream else None

    @property
    def variables(self) -> dict[str, Json]:
        before = {"before": self.before["state"]} if self.before else {}
        dated = replace(self.operation, first_sent_at=self.wall_time_sent)
        return variables_of(self.intent, dated, self.response) | before

    def rule_in(self, config: Config) -> Rule:
        """Returns the current rule for the operation, or an empty rule if that cannot be determined."""
        intent, upstream = self.intent, config.upstream_for(self.operation.server)
        try:
            named = upstream.policy.rule_for(intent.tool) if upstream and self.has_arguments else Rule()
            return matching_case(named, intent.arguments, intent.principal, intent.run)
        except CannotEvaluate:
            return Rule()

    def undo_action_in(self, config: Config, seen: JsonObject | None = None) -> UndoAction | None:
        seen = seen or self.seen
        state = {"state": seen["state"]} if seen else {}
        return action_for(self.rule_in(config).undo, self.operation.upstream, self.variables | state)


def details_of(tx: Transaction, operation_id: str) -> OperationDetails:
    operation = operations.require(tx, operation_id)
    run, stored = runs.get(tx, operation.run), operations.all_payloads(tx, operation)
    arguments = stored.get(Payload.ARGUMENTS)
    intent = Intent(
        operation.principal,
        operation.upstream,
        operation.tool,
        arguments or {},
        run.given_name,
        operation.key,
        operation.step,
        operation.undoes,
    )
    response = stored.get(Payload.RESULT) if operation.has_result else None
    others = (stored.get(kind) for kind in (Payload.BEFORE, Payload.PLANNED, Payload.SEEN, Payload.HEADERS))
    sent, overcount = clock.wall_time(tx, operation.first_sent_at), clock.overcount_since(tx, operation.changed_at)
    return OperationDetails(operation, tx.now, intent, arguments is not None, sent, overcount, response, *others)
