"""What the policy makes of an answer: `no_effect` and `released_by`."""

from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from gateway.operations.identity import Intent
from gateway.operations.outcomes import Ending, Outcome
from gateway.operations.states import Operation, State
from gateway.policy.caller_headers import CallerHeaders, Use
from gateway.policy.conditions import CannotEvaluate, prepare
from gateway.policy.rules import Policy, Rule
from gateway.protocol import answers
from gateway.protocol.jsonvalue import Json, JsonObject
from gateway.times import format_time

Complain = Callable[[CannotEvaluate], None]


def variables_of(intent: Intent, operation: Operation, response: JsonObject | None) -> dict[str, Json]:
    """What conditions see of a write that was sent. With no response, those that need one cannot be evaluated."""
    facts = {"id": operation.id, "sent_at": format_time(operation.first_sent_at), "check": str(operation.checked)}
    answer = {"result": answers.value_of(response), "text": answers.text_of(response)} if response else {}
    return intent.variables | {"operation": facts | ({"key": operation.id} if operation.forwarded else {})} | answer


def _variables(intent: Intent, operation: Operation, response: JsonObject) -> dict[str, Json]:
    return prepare(**variables_of(intent, operation, response))


def with_no_effect(intent: Intent, rule: Rule, operation: Operation, outcome: Outcome, complain: Complain) -> Outcome:
    # The error of a later leg says nothing about the legs before it.
    whole = outcome.tools_own and operation.fallback is not State.AWAITING_INPUT
    if outcome.ending is Ending.ERRORED and outcome.answer and rule.no_effect and whole:
        try:
            if rule.no_effect.holds(_variables(intent, operation, outcome.answer.body)):
                return replace(outcome, ending=Ending.NO_EFFECT, detail="its error matched the policy's no_effect")
        except CannotEvaluate as error:
            complain(error)
    return outcome


@dataclass(frozen=True, slots=True)
class Releaser:
    """A successful call, able to say which earlier operations it undid."""

    tool: str
    headers: CallerHeaders
    policy: Policy
    variables: dict[str, Json]
    complain: Complain

    def may_release(self, tool: str) -> bool:
        variants = self.policy.rule_for(tool).variants
        return any(name == self.tool for rule in variants for name, _ in rule.released_by)

    def releases(self, earlier: Operation, run: str | None, arguments: JsonObject, response: JsonObject | None) -> bool:
        if self.headers.differing(earlier.headers, Use.ACCOUNT, Use.UNKNOWN):
            return False
        try:
            rule = self.policy.rule_for(earlier.tool).for_call(arguments, earlier.principal, run)
            when = dict(rule.released_by).get(self.tool)
            seen = {"args": arguments} | ({"result": answers.value_of(response)} if response else {})
            return when is not None and when.holds(self.variables | prepare(earlier=seen))
        except CannotEvaluate as error:
            self.complain(error)
            return False


def releaser(
    intent: Intent, operation: Operation, outcome: Outcome, policy: Policy, complain: Complain
) -> Releaser | None:
    if outcome.ending is Ending.SUCCEEDED and outcome.answer and intent.tool in policy.releasing_tools:
        return Releaser(
            intent.tool, intent.headers, policy, _variables(intent, operation, outcome.answer.body), complain
        )
    return None
