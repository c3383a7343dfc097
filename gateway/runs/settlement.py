"""Settles a run or a group: asks its probes, and draws up its sheet from the ledger, never from the agent's word."""

import asyncio
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial

from gateway.config.config import Config, Principal
from gateway.config.rules import Effect
from gateway.core.identity import Intent
from gateway.core.operation import PROBED, Operation, State, Verification
from gateway.db.sql import Transaction
from gateway.features.plans import store as plan_store
from gateway.features.probes import actions as probe_actions
from gateway.features.probes import store as probe_store
from gateway.features.undo.settings import UndoKind
from gateway.ledger import details, operations, queries, runs
from gateway.ledger.operations import Payload
from gateway.ledger.queries import Page
from gateway.ledger.runs import Run
from gateway.pipeline.gateway import Gateway
from gateway.protocol import jsonvalue, messages
from gateway.protocol.headers import CallerHeaders
from gateway.protocol.jsonvalue import Json, JsonObject, Number
from gateway.runs import steps
from gateway.runs.history import WITHHELD, OperationHistory, RunHistory, read_history, sees_contents
from gateway.runs.steps import RunStep, StepStatus
from gateway.telemetry.masking import Mask
from gateway.text import shortened
from gateway.times import format_time

_PROBES_AT_ONCE = 8
_RUNS_AT_ONCE = 500
_WRITES_AT_ONCE = 100
"""The histories of a group's short runs are read together, until they hold this many writes or runs."""


async def history_of(gateway: Gateway, run: Run, *, afresh: bool) -> RunHistory:
    """Reads the run's history, with `afresh` after asking its probes."""
    if afresh:
        await _probe(gateway, run, set())
    return await gateway.ledger.read(lambda tx: read_history(tx, runs.get(tx, run.id)))


async def sheet_of(gateway: Gateway, run: Run, reader: Principal, *, afresh: bool) -> JsonObject:
    return await asyncio.to_thread(draw_up_sheet, await history_of(gateway, run, afresh=afresh), gateway.config, reader)


def _has_probe(config: Config, operation: Operation) -> bool:
    upstream = config.upstream_for(operation.server)
    variants = upstream.policy.rule_for(operation.tool).variants if upstream else ()
    probed = upstream is not None and (operation.probed or any(variant.verify for variant in variants))
    return probed and operation.state in PROBED and not operation.pruned


async def _probe(gateway: Gateway, run: Run, done: set[str]) -> None:
    """`done` collects the ids of the operations that have been probed."""
    found, has_plan = await gateway.ledger.read(lambda tx: (operations.of_run(tx, run.id), runs.get(tx, run.id).plan))
    await _probe_writes(gateway, [write for write, _ in found], done)
    if has_plan:
        await _probe_end_conditions(gateway, run)


async def _probe_writes(gateway: Gateway, writes: list[Operation], done: set[str]) -> None:
    wanted = [write.id for write in writes if write.id not in done and _has_probe(gateway.config, write)]
    done.update(wanted)

    async def work(queue: Iterator[str]) -> None:
        for operation in queue:
            await probe_actions.verify(gateway, operation)

    queue = iter(wanted)
    await asyncio.gather(*(work(queue) for _ in wanted[:_PROBES_AT_ONCE]))


async def _probe_end_conditions(gateway: Gateway, run: Run) -> None:
    now, run, plan = await gateway.ledger.read(
        lambda tx: (tx.now, fresh := runs.get(tx, run.id), plan_store.of_run(tx, fresh))
    )
    found = []
    for condition in plan.end if plan else ():
        headers = await _latest_headers(gateway, run, condition.upstream or next(iter(gateway.upstreams)))
        holds, words = await probe_actions.evaluate_condition(
            gateway, run.principal, run.given_name, headers, condition
        )
        reading = {"holds": holds, "detail": words, "checked_at": format_time(now), "read_at": now}
        found.append({"tool": condition.tool, "require": condition.require} | reading)
    if found:
        await gateway.ledger.write(lambda tx: plan_store.save_end(tx, run, found), [run.lock])


async def _latest_headers(gateway: Gateway, run: Run, upstream: str) -> CallerHeaders:
    """The caller's headers for an end condition: those of the run's last write to that upstream, or else to any."""
    config = gateway.config

    def latest(tx: Transaction) -> Intent | None:
        own = config.upstreams[upstream].id if upstream in config.upstreams else None
        writes = sorted((write for write, _ in operations.of_run(tx, run.id)), key=lambda write: write.server == own)
        return details.details_of(tx, writes[-1].id).intent_in(config) if writes else None

    write = await gateway.ledger.read(latest)
    return write.headers if write else CallerHeaders()


async def group_sheet(
    gateway: Gateway, group: str, whose: dict[str, str], reader: Principal, *, afresh: bool
) -> JsonObject:
    """The totals of a group's runs. An operation that several of them share is counted once."""
    done: set[str] = set()
    summaries: list[JsonObject] = []
    operations: dict[str, Operation] = {}
    members = await _runs_in(gateway, group, whose)
    for run in members if afresh else ():
        await _probe(gateway, run, done)
    while len(summaries) < len(members):
        following = members[len(summaries) : len(summaries) + _WRITES_AT_ONCE]
        histories = await gateway.ledger.read(partial(_first_histories, among=following))
        summaries += await asyncio.to_thread(list, (_summary(it, gateway.config, reader) for it in histories))
        operations |= {write.operation.id: write.operation for it in histories for write in it.writes}
    effects = [
        operation for operation in operations.values() if operation.state is State.SUCCEEDED and not operation.undoes
    ]
    contents = Counter(effect.content for effect in effects if effect.effect is Effect.ONCE)
    return {
        "group": group,
        "settled": all(summary["settled"] for summary in summaries),
        "runs": summaries,
        "operations": dict(Counter(operation.state for operation in operations.values())),
        "effects": len(effects),
        "confirmed": sum(effect.checked == "confirmed" for effect in effects),
        "repeated": sum(count - 1 for count in contents.values()),
        "duplicates": sum(summary["duplicates"] for summary in summaries),
        "unknown": [operation.id for operation in operations.values() if operation.state is State.UNKNOWN],
    }


def _first_histories(tx: Transaction, among: list[Run]) -> list[RunHistory]:
    histories, writes = [], 0
    for run in among:
        histories.append(read_history(tx, runs.get(tx, run.id)))
        if (writes := writes + len(histories[-1].writes)) >= _WRITES_AT_ONCE:
            break
    return histories


def _summary(history: RunHistory, config: Config, reader: Principal) -> JsonObject:
    sheet = draw_up_sheet(history, config, reader)
    duplicates = sum(row["duplicates"] for row in (*sheet["steps"], *sheet["unplanned"]))
    facts = {name: sheet[name] for name in ("run", "principal", "settled", "outcome", "totals")}
    return facts | {"duplicates": duplicates, "outstanding": len(sheet["outstanding"])}


async def _runs_in(gateway: Gateway, group: str, whose: dict[str, str]) -> list[Run]:
    """Oldest first."""
    found: list[Run] = []

    async def page(after: str | None) -> list[Run]:
        return await gateway.ledger.read(
            lambda tx: queries.list_runs(tx, whose | {"group_name": group}, Page(_RUNS_AT_ONCE, after))
        )

    while more := await page(found[-1].id if found else None):
        found += more
    return found[::-1]


_LONGEST_ANSWER = 300


def draw_up_sheet(history: RunHistory, config: Config, reader: Principal) -> JsonObject:
    run_steps = steps.steps_of(history)
    # Handoffs name fields and never their values, so a reader with no token gets them too.
    handoffs = _find_handoffs(run_steps.all)
    if sees_contents(reader):
        return _sheet_json(history, run_steps, handoffs, config, reader)
    # The rows are drawn from a history with no contents, so a new field cannot leak any.
    outline = history.without_contents()
    shown = _sheet_json(outline, steps.steps_of(outline), handoffs, config, reader)
    withheld = history.plan is not None and history.plan.goal is not None
    for run_step, row in zip(run_steps.all, (*shown["steps"], *shown["unplanned"]), strict=True):
        write = run_step.decisive
        withheld |= write is not None and write.operation.has_result and Payload.RESULT in write.stored
        for part, name in ((row, "answer"), (row, "seen"), (row["planned"], "args"), (row["compensation"], "task")):
            if part and part[name] is not None:
                part[name], withheld = None, True
    return shown | (WITHHELD if withheld else {})


def _sheet_json(
    history: RunHistory,
    run_steps: steps.RunSteps,
    handoffs: dict[str, list[JsonObject]],
    config: Config,
    reader: Principal,
) -> JsonObject:
    plan, run = history.plan, history.run
    executed = [step.planned for step in run_steps.steps if step.planned and step.status is StepStatus.EXECUTED]
    built_on = {name for step in executed for name in step.after} | {name for name in handoffs if handoffs[name]}

    def row(run_step: RunStep) -> JsonObject:
        write, owners = run_step.decisive, steps.owners_of(history, run_step.decisive)
        undo = run_steps.undos.get(write.operation.id) if write else None
        return {
            "id": run_step.id,
            "status": run_step.status,
            **_planned_fields(run_step, config),
            **(_operation_fields(write, config, reader) if write else _NO_OPERATION),
            "operations": [write.operation.id for write in run_step.writes],
            "duplicates": sum(
                event.run == run.name and event.stopped_a_duplicate
                for tried in run_step.writes
                for event in tried.events
            ),
            "handed_on": handoffs.get(run_step.id, []),
            "remains": _remains(run_step, write),
            "compensation": write and compensation_of(write, undo, history.read_at),
            "checkpoint": _checkpoint(run_step, owners, handed_on=run_step.id in built_on),
            "owners": owners,
        }

    planned, unplanned = list(map(row, run_steps.steps)), list(map(row, run_steps.unplanned))
    items = steps.outstanding(history, run_steps)
    return {
        "run": run.name,
        "principal": run.principal,
        "group": run.group,
        "goal": plan and plan.goal,
        "as_of": format_time(history.read_at),
        "settled": not any(row["status"] in steps.UNSETTLED for row in (*planned, *unplanned)),
        "outcome": steps.outcome_of(history, items),
        "totals": dict.fromkeys(StepStatus, 0) | Counter(row["status"] for row in (*planned, *unplanned)),
        "steps": planned,
        "unplanned": unplanned,
        "end": steps.end_conditions(history),
        "outstanding": items,
        "choices": choices_of(history),
    }


def choices_of(history: RunHistory) -> list[JsonObject]:
    return [
        {"choice": steps.CHOICES[event.kind], "by": event.actor, "at": format_time(event.at), "reason": event.note}
        for event in history.events
        if event.kind in steps.CHOICES
    ]


def _planned_fields(run_step: RunStep, config: Config) -> JsonObject:
    step, write = run_step.planned, run_step.decisive
    tool = write.operation.tool if write else step and step.tool
    upstream = write.operation.upstream if write else step and step.upstream
    mask = Mask(config.sensitive_in(upstream or "", tool or ""), step and step.args)
    return {"upstream": upstream, "tool": tool, "planned": step and {"args": mask(step.args), "after": step.after}}


_NO_OPERATION = dict.fromkeys("operation state answer check verified seen checked_at rule drift accepted_by".split())


def _operation_fields(write: OperationHistory, config: Config, reader: Principal) -> JsonObject:
    operation, seen = write.operation, write.payload(Payload.SEEN)
    mask = write.mask(config.sensitive_in(operation.upstream, operation.tool), seen)
    shown = seen if seen and config.may_see_probe_answers(reader, operation.upstream, operation.tool) else {}
    look = max(
        (probe for probe in write.looks if probe.probe != "before"), key=lambda probe: probe.last_at, default=None
    )
    unchecked = "unconfirmed" if operation.state is State.SUCCEEDED else None
    return {
        "operation": operation.id,
        "state": operation.state,
        "answer": _answer(write, mask),
        "check": operation.checked,
        "verified": unchecked if operation.checked is Verification.UNCHECKED else operation.checked,
        "seen": look
        and {"answer": look.answer, "detail": look.detail} | {name: mask(value) for name, value in shown.items()},
        "checked_at": look and format_time(look.last_at),
        "rule": look.rule if look else operation.rule,
        "drift": probe_store.has_drifted(operation, write.looks),
        "accepted_by": operation.accepted_by,
    }


def _answer(write: OperationHistory, mask: Mask) -> str | None:
    if (response := write.payload(Payload.RESULT)) is None:
        return write.operation.detail
    text = str(mask(messages.text_of(response) or jsonvalue.encode(messages.value_of(response)).decode()))
    return shortened(text, _LONGEST_ANSWER)


def _remains(run_step: RunStep, write: OperationHistory | None) -> str:
    status = run_step.status
    if write is None or status in (StepStatus.PLANNED, StepStatus.NOT_EXECUTED):
        return "nothing"
    if status is StepStatus.COMPENSATED:
        closed_by = write.order.closed_by if write.order else write.operation.accepted_by
        return f"what {closed_by} has accepted" if closed_by else "nothing"
    return "not known" if status is StepStatus.UNKNOWN else f"the effect of {write.operation.tool}"


def compensation_of(write: OperationHistory, undo: OperationHistory | None, now: int) -> JsonObject | None:
    order, undo_action = write.order, write.payload(Payload.UNDO_ACTION) or {}
    if order is None:
        return None
    return {
        "operation": write.operation.id,
        "kind": order.kind,
        "tool": undo_action.get("tool"),
        "task": undo_action.get("task") if order.kind is UndoKind.MANUAL else None,
        "status": order.status,
        "detail": order.detail,
        "act": undo
        and {"operation": undo.operation.id, "state": undo.operation.state, "check": undo.operation.checked},
        "ordered_by": order.ordered_by,
        "ordered_at": format_time(order.ordered_at),
        "deadline": format_time(order.deadline),
        "overdue": steps.status_of(write) is StepStatus.PENDING_CANCEL and now >= order.deadline,
        "accepted_by": order.closed_by,
    }


_RESENT = {
    StepStatus.PLANNED: "the call",
    StepStatus.NOT_EXECUTED: "the call",
    StepStatus.EXECUTED: "the same call, which gets the stored answer and is not sent",
}


def _checkpoint(run_step: RunStep, owners: dict[str, str], *, handed_on: bool) -> JsonObject:
    status, write = run_step.status, run_step.decisive
    operation = write.operation if write else None
    restart = {
        StepStatus.PLANNED: "before",
        StepStatus.NOT_EXECUTED: "before",
        StepStatus.EXECUTED: "after_update",
    }.get(status)
    if operation and operation.state is State.DENIED:
        restart = None
    resend = _RESENT[status] if restart else None
    if operation and status is StepStatus.EXECUTED and not operation.never_twice and operation.window is None:
        resend = "the same call, which is harmless" if operation.effect is Effect.IDEMPOTENT else None
    fixed = operation and status in (StepStatus.EXECUTED, StepStatus.PENDING_CANCEL)
    return {
        "retry_from": "after_handoff" if restart == "after_update" and handed_on else restart,
        "fixed": f"{operation.tool}, sent at {format_time(operation.first_sent_at)}" if operation and fixed else None,
        "may_resend": resend,
        "duplicate_key": _duplicate_key(write) if write else f"step {run_step.id}",
        "undo": _undo_of(write) if write and fixed else None,
        "must_check": (owners.get("system") or "an operator") if status is StepStatus.UNKNOWN else None,
    }


def _duplicate_key(write: OperationHistory) -> str | None:
    operation = write.operation
    if operation.key is not None or operation.step is not None:
        return f"key {operation.key}" if operation.key is not None else f"step {operation.step}"
    if until := operation.protected_until:
        return f"its arguments, until {format_time(until)}"
    return "the policy's key" if operation.effect is Effect.ONCE else None


def _undo_of(write: OperationHistory) -> str:
    undo_action = write.payload(Payload.UNDO_ACTION)
    return f"{undo_action['tool'] or undo_action['task']} ({undo_action['kind']})" if undo_action else "by hand"


_NAMES_A_THING = re.compile(r"(id|ref|reference|number|key|code|token)s?\Z", re.I)
_SHORTEST_DISTINCTIVE = 6
"""Unless a field's name marks it as an id, a shorter value may be equal by chance."""
_MOST_LEAVES = 200
_MOST_HANDOFFS = 20


def _find_handoffs(run_steps: list[RunStep]) -> dict[str, list[JsonObject]]:
    """Finds values that one step's result held and a later step was given. The keys are the earlier steps' ids."""
    sent = sorted(
        ((write, run_step) for run_step in run_steps for write in run_step.writes),
        key=lambda pair: (pair[0].operation.first_sent_at, pair[0].operation.id),
    )
    given: dict[str, tuple[str, str]] = {}
    found: dict[str, list[JsonObject]] = defaultdict(list)
    for write, run_step in sent:
        arguments = dict(_distinctive_values(write.payload(Payload.ARGUMENTS)))
        for value, argument in arguments.items():
            source, field = given.get(value, (run_step.id, ""))
            handoff = {"field": field, "to": run_step.id, "as": argument}
            if source != run_step.id and len(found[source]) < _MOST_HANDOFFS and handoff not in found[source]:
                found[source].append(handoff)
        if (response := write.payload(Payload.RESULT)) and not messages.failed(response):
            # A value that the result only echoes from the arguments came from somewhere else.
            given |= {
                value: (run_step.id, field)
                for value, field in _distinctive_values(messages.value_of(response))
                if value not in arguments
            }
    return found


def _distinctive_values(value: Json) -> Iterator[tuple[str, str]]:
    pending, left = [(value, "")], _MOST_LEAVES
    while pending and (left := left - 1):
        value, place = pending.pop()
        if isinstance(value, dict):
            pending += [(item, f"{place}.{name}" if place else name) for name, item in value.items()]
        elif isinstance(value, list):
            pending += [(item, place) for item in value]
        elif _is_distinctive(value, place):
            yield str(value), place or "(the whole)"


def _is_distinctive(value: Json, place: str) -> bool:
    scalar = isinstance(value, str | int | Number) and not isinstance(value, bool) and value != ""
    return scalar and (len(str(value)) >= _SHORTEST_DISTINCTIVE or _NAMES_A_THING.search(place) is not None)
