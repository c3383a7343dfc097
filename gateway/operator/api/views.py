"""The JSON that the routes give. What calls carried is read only for a caller who `sees_contents`."""

from collections.abc import Sequence
from dataclasses import asdict
from decimal import Decimal

from gateway import amounts
from gateway.config.config import Config, Principal
from gateway.core.operation import Operation, State
from gateway.db.sql import Transaction
from gateway.features.approvals import store as approval_store
from gateway.features.budgets import store as budget_store
from gateway.features.budgets.settings import Budget
from gateway.features.costs import span_store
from gateway.features.plans import store as plan_store
from gateway.features.plans.settings import Plan
from gateway.features.probes import store as probe_store
from gateway.ledger import details, duplicates, runs, timelines
from gateway.ledger.queries import StoredOperation
from gateway.ledger.runs import CallRecord, Run
from gateway.ledger.timelines import OperationEvent, RunEvent
from gateway.operator import resolutions
from gateway.protocol.jsonvalue import Json, JsonObject
from gateway.runs import record
from gateway.runs.history import WITHHELD, sees_contents
from gateway.runs.status import status_of
from gateway.telemetry.masking import Mask
from gateway.times import format_duration, format_time

_OPERATION_CONTENTS = ("arguments", "result", "error", "before", "planned_change", "seen", "change")
# For a caller with no token, every other field of a plan, or of one of its steps or conditions, is null.
_OPEN_IN_A_PLAN = ("variant", "group", "owners", "steps", "allowed", "forbidden", "strict", "start", "end", "mode")
_OPEN_IN_A_PART = ("id", "tool", "upstream", "after", "require")


def operation_in_brief(tx: Transaction, stored: StoredOperation, *, approved: bool) -> JsonObject:
    operation = stored.operation
    return {
        "id": operation.id,
        "principal": operation.principal,
        "upstream": operation.upstream,
        "tool": operation.tool,
        "effect": operation.effect,
        "state": operation.state,
        "approved": approved,
        "revision": resolutions.revision_of(operation),
        "detail": operation.detail,
        "check": operation.checked,
        "accepted_by": operation.accepted_by,
        "rule": operation.rule,
        "owners": operation.owners_by_role,
        "undoes": operation.undoes,
        "repeats": operation.repeats,
        "run": stored.run,
        "key": operation.key,
        "step": operation.step,
        "trace_id": operation.trace_id,
        "created_at": format_time(operation.created_at),
        "sent_at": format_time(operation.sent_at) if _was_sent(tx, operation) else None,
        "changed_at": format_time(operation.changed_at),
    }


def _was_sent(tx: Transaction, operation: Operation) -> bool:
    # A held operation that has moved only once, and had no effect, has expired or been withdrawn.
    if operation.state is State.NOT_APPLIED and operation.revision == 1:
        return approval_store.latest(tx, operation) is None
    return operation.state not in (State.HELD, State.DENIED, State.SHADOWED)


def operation_in_full(
    tx: Transaction, operation: Operation, config: Config, reader: Principal, most_events: int | None
) -> JsonObject:
    looks, timeline = probe_store.history_of(tx, operation), timelines.of_operation(tx, operation.id, most_events)
    is_open = sees_contents(reader)
    stored = StoredOperation(operation, runs.get(tx, operation.run).name)
    return operation_in_brief(tx, stored, approved=bool(approval_store.approved_among(tx, [operation]))) | {
        **(_contents(tx, operation, config, reader) if is_open else dict.fromkeys(_OPERATION_CONTENTS)),
        "drift": probe_store.has_drifted(operation, looks),
        "duplicate_of": duplicates.twin_of(tx, operation),
        "looks": [record.probe_json(look) for look in looks],
        "approvals": [record.approval_json(request) for request in approval_store.rounds(tx, operation)],
        "duplicates": timeline.duplicates,
        "events": _events(timeline.events),
        **({"events_left_out": timeline.left_out} if most_events else {}),
        **({} if is_open or operation.pruned else WITHHELD),
    }


def _contents(tx: Transaction, operation: Operation, config: Config, reader: Principal) -> JsonObject:
    full, with_state = (
        details.details_of(tx, operation.id),
        config.may_see_probe_answers(reader, operation.upstream, operation.tool),
    )
    arguments = full.intent.arguments if full.has_arguments else None
    response = (None if operation.state in (State.SENT, State.UNKNOWN) else full.response) or {}
    undone = details.details_of(tx, operation.undoes).variables if operation.undoes else None
    before, seen = (full.before or {}, full.seen or {}) if with_state else ({}, {})
    mask = Mask(config.sensitive_in(operation.upstream, operation.tool), arguments, response, before, seen, undone)
    return {
        "arguments": mask(arguments),
        "result": mask(response.get("result")),
        "error": mask(response.get("error")),
        "before": mask(before.get("state")),
        "planned_change": mask(full.planned) if with_state else None,
        "seen": mask(seen.get("state")),
        "change": mask(seen.get("change")),
    }


def run_in_brief(tx: Transaction, run: Run, config: Config) -> JsonObject:
    spent, allowance = run.spent, config.allowance_of(run.principal)
    status, detail = status_of(tx, run, config)
    return {
        "run": run.name,
        "principal": run.principal,
        "named": run.named,
        "group": run.group,
        "shadow": run.shadow,
        "status": status,
        "detail": detail,
        "started_at": format_time(run.started_at),
        "seen_at": format_time(run.seen_at),
        "budgets": {name: _limit(name, limit) for name, limit in run.budget(allowance).given.items()},
        "usage": {
            "turns": spent.turns,
            "calls": spent.calls,
            "writes": spent.writes,
            "tokens": spent.tokens,
            "cost": amounts.as_json(spent.cost) if spent.reports > spent.unpriced else None,
            "unpriced": span_store.unpriced_models(tx, run),
            "estimated": spent.estimated,
        },
    }


def run_in_full(tx: Transaction, run: Run, config: Config, reader: Principal, most_events: int | None) -> JsonObject:
    plan = plan_store.of_run(tx, run)
    shown_plan = plan and (_masked_plan(plan, config) if sees_contents(reader) else _plan_outline(plan))
    withheld = plan and not sees_contents(reader) and shown_plan != plan.as_json
    gauges = budget_store.gauges(tx, run, config.allowance_of(run.principal))
    return run_in_brief(tx, run, config) | {
        "plan": shown_plan,
        "principal_budgets": {
            gauge.name: {
                "limit": _limit(gauge.name, gauge.limit),
                "used": _limit(gauge.name, gauge.used),
                "per": format_duration(gauge.per),
            }
            for gauge in gauges
            if gauge.per
        },
        "events": _events(timelines.of_run(tx, run.id, most_events)),
        **(WITHHELD if withheld else {}),
    }


def _events(events: Sequence[OperationEvent | RunEvent]) -> list[JsonObject]:
    return [asdict(event) | {"at": format_time(event.at)} for event in events]


def _plan_outline(plan: Plan) -> JsonObject:
    outline: JsonObject = {name: value if name in _OPEN_IN_A_PLAN else None for name, value in plan.as_json.items()}
    for part in (*outline.get("steps", ()), *outline.get("start", ()), *outline.get("end", ())):
        part.update(dict.fromkeys(part.keys() - _OPEN_IN_A_PART))
    return outline


def _masked_plan(plan: Plan, config: Config) -> JsonObject:
    shown = plan.as_json
    for part in (*shown.get("steps", ()), *shown.get("start", ()), *shown.get("end", ())):
        if "args" in part:
            part["args"] = Mask(config.sensitive_in(part.get("upstream", ""), part["tool"]), part["args"])(part["args"])
    return shown


def limits_in_words(budget: Budget) -> str:
    return ", ".join(f"{name} {_limit(name, limit)}" for name, limit in budget.given.items())


def _limit(name: str, value: int | Decimal) -> Json:
    return format_duration(int(value)) if name == "duration" else amounts.as_json(Decimal(value))


def call(number: int, entry: CallRecord, reader: Principal) -> JsonObject:
    facts = {name: getattr(entry, name) for name in entry.__struct_fields__ if name not in ("seen", "captured")}
    seen = entry.seen
    head = {"id": str(number), "at": format_time(seen.at), "upstream": seen.upstream, "tool": seen.tool}
    captured = entry.captured or {}
    return head | facts | (captured if sees_contents(reader) else dict.fromkeys(captured))
