"""What observe and shadow mode change about a call before the ledger is asked. `store.apply` does the rest."""

import dataclasses

from msgspec.structs import replace

from gateway.config.rules import Rule
from gateway.core.identity import Call, Intent, RunContext, identify, with_intent
from gateway.core.refusals import OPERATOR_STOPS, Refusal
from gateway.protocol.headers import Use
from gateway.protocol.jsonvalue import JsonObject


def overlooks(run_context: RunContext, refusal: Refusal) -> bool:
    """Whether the call goes ahead all the same. An operator's stop is no part of the policy that is being tried out."""
    return run_context.observing and refusal.cause not in OPERATOR_STOPS


def identify_observed(
    intent: Intent, rule: Rule, params: JsonObject, named: Rule
) -> tuple[Call | None, Refusal | None]:
    """The write's identities, made without whatever would have had it refused, and that refusal."""
    rule = dataclasses.replace(rule, answer_within=None)
    if isinstance(call := identify(intent, rule, params, named=named), Call):
        return call, None
    lenient = dataclasses.replace(rule, key=None, require_key=False, forward_key=None)
    unambiguous = replace(intent.headers, values=intent.headers.used_as(Use.ACCOUNT, Use.UNKNOWN, Use.IGNORED))
    anyway = identify(replace(intent, headers=unambiguous), lenient, params, named=named)
    return anyway if isinstance(anyway, Call) else None, call


def in_shadow(call: Call) -> Call | Refusal:
    """The call, for a run whose plan puts it in shadow. An undo is really sent."""
    return call if call.intent.shadow or call.intent.undoes else with_intent(call, replace(call.intent, shadow=True))
