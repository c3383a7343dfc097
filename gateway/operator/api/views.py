"""The JSON that the routes give."""

from collections.abc import Sequence
from dataclasses import asdict
from decimal import Decimal

from gateway import amounts
from gateway.config.config import Config
from gateway.core.operation import State
from gateway.db.sql import Transaction
from gateway.features.approvals import store as approval_store
from gateway.features.budgets import store as budget_store
from gateway.features.budgets.settings import Budget, Spent
from gateway.features.costs import span_store
from gateway.features.plans import store as plan_store
from gateway.features.plans.settings import Plan
from gateway.features.probes import store as probe_store
from gateway.ledger import details, stops, timelines
from gateway.ledger.call_log import CallRecord
from gateway.ledger.queries import StoredOperation
from gateway.ledger.runs import Run
from gateway.ledger.timelines import OperationEvent, RunEvent
from gateway.operator import resolutions
from gateway.protocol.jsonvalue import Json, JsonObject
from gateway.runs import record
from gateway.telemetry.masking import Mask
from gateway.times import format_duration, format_time


def operation(stored: StoredOperation) -> JsonObject:
    it = stored.operation
    return {
        "id": it.id,
        "principal": it.principal,
        "upstream": it.upstream,
        "tool": it.tool,
        "effect": it.effect,
        "state": it.state,
        "revision": resolutions.revision_of(it),
        "detail": it.detail,
        "check": it.checked,
        "accepted_by": it.accepted_by,
        "rule": it.rule,
        "owners": it.owners_by_role,
        "undoes": it.undoes,
        "run": stored.run,
        "key": it.key,
        "step": it.step,
        "trace_id": it.trace_id,
        "created_at": format_time(it.created_at),
        "sent_at": None if it.state in (State.HELD, State.DENIED, State.SHADOWED) else format_time(it.sent_at),
        "changed_at": format_time(it.changed_at),
    }


def operation_in_full(
    tx: Transaction, stored: StoredOperation, config: Config, *, with_state: bool, most_events: int | None
) -> JsonObject:
    it, response = stored.operation, stored.result or {}
    full, looks = details.details_of(tx, it.id), probe_store.history_of(tx, it)
    timeline = timelines.of_operation(tx, it.id, most_events)
    arguments = full.intent.arguments if full.whole else None
    undone = details.details_of(tx, it.undoes).variables if it.undoes else None
    before, seen = (full.before or {}, full.seen or {}) if with_state else ({}, {})
    mask = Mask(config.sensitive_in(it.upstream, it.tool), arguments, response, before, seen, undone)
    return operation(stored) | {
        "arguments": mask(arguments),
        "result": mask(response.get("result")),
        "error": mask(response.get("error")),
        "before": mask(before.get("state")),
        "planned_change": mask(full.planned) if with_state else None,
        "seen": mask(seen.get("state")),
        "change": mask(seen.get("change")),
        "drift": probe_store.has_drifted(it, looks),
        "looks": [record.look(look) for look in looks],
        "approvals": [record.approval(request) for request in approval_store.rounds(tx, it)],
        "duplicates": timeline.duplicates,
        "events": _events(timeline.events),
        **({"events_left_out": timeline.left_out} if most_events else {}),
    }


def run(tx: Transaction, it: Run, config: Config) -> JsonObject:
    spent, allowance, stopped = it.spent, config.allowance_of(it.principal), stops.of_run(tx, it)
    short = budget_store.shortfall(tx, it, allowance, Spent(turns=1, calls=1, writes=1))
    return {
        "run": it.name,
        "principal": it.principal,
        "named": it.named,
        "group": it.group,
        "shadow": it.shadow,
        "status": "ended" if it.has_ended(tx.now) else "stopped" if stopped else "exhausted" if short else "active",
        "detail": stopped[0].in_words if stopped else f"{short[1]}." if short else None,
        "started_at": format_time(it.started_at),
        "seen_at": format_time(it.seen_at),
        "budgets": {name: _limit(name, limit) for name, limit in it.budget(allowance).given.items()},
        "usage": {
            "turns": spent.turns,
            "calls": spent.calls,
            "writes": spent.writes,
            "tokens": spent.tokens,
            "cost": amounts.as_json(spent.cost) if spent.reports > spent.unpriced else None,
            "unpriced": span_store.unpriced_models(tx, it),
            "estimated": spent.estimated,
        },
    }


def run_in_full(tx: Transaction, it: Run, config: Config, most_events: int | None) -> JsonObject:
    gauges = budget_store.gauges(tx, it, config.allowance_of(it.principal))
    return run(tx, it, config) | {
        "plan": _plan(plan, config) if (plan := plan_store.of_run(tx, it)) else None,
        "principal_budgets": {
            gauge.name: {
                "limit": _limit(gauge.name, gauge.limit),
                "used": _limit(gauge.name, gauge.used),
                "per": format_duration(gauge.per),
            }
            for gauge in gauges
            if gauge.per
        },
        "events": _events(timelines.of_run(tx, it.id, most_events)),
    }


def _events(events: Sequence[OperationEvent | RunEvent]) -> list[JsonObject]:
    return [asdict(event) | {"at": format_time(event.at)} for event in events]


def _plan(plan: Plan, config: Config) -> JsonObject:
    shown = plan.as_json
    for part in (*shown.get("steps", ()), *shown.get("start", ()), *shown.get("end", ())):
        if "args" in part:
            part["args"] = Mask(config.sensitive_in(part.get("upstream", ""), part["tool"]), part["args"])(part["args"])
    return shown


def limits_in_words(budget: Budget) -> str:
    return ", ".join(f"{name} {_limit(name, limit)}" for name, limit in budget.given.items())


def _limit(name: str, value: int | Decimal) -> Json:
    return format_duration(int(value)) if name == "duration" else amounts.as_json(Decimal(value))


def call(number: int, entry: CallRecord) -> JsonObject:
    facts = {name: getattr(entry, name) for name in entry.__struct_fields__ if name not in ("seen", "captured")}
    seen = entry.seen
    head = {"id": str(number), "at": format_time(seen.at), "upstream": seen.upstream, "tool": seen.tool}
    return head | facts | (entry.captured or {})
