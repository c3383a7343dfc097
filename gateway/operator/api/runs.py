"""The routes of runs: their plans, stops, settlement, compensation and certificates, and of groups of runs."""

import asyncio
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, Field, StrictBool
from starlette.responses import Response

from gateway import libraries
from gateway.config.config import ANONYMOUS, Config, Principal, Role
from gateway.config.rules import Effect
from gateway.core.identity import RunContext, as_named
from gateway.db.sql import Transaction
from gateway.db.tables.runs import runs as runs_table
from gateway.features.budgets.settings import UNLIMITED, RunBudgetSection
from gateway.features.plans import store as plan_store
from gateway.features.plans.settings import Condition, Plan, Step
from gateway.features.undo.store import CompensationScope
from gateway.ledger import queries, runs, stops
from gateway.ledger.queries import Page
from gateway.ledger.runs import Run
from gateway.ledger.time_ranges import conditions_on
from gateway.operator import actions, resolutions
from gateway.operator.actions import ALL_ROLES, GROUP, RUN
from gateway.operator.api import time_ranges, views
from gateway.operator.api.models import sheets
from gateway.operator.api.models.records import RecordLine
from gateway.operator.api.models.runs import CallList, FailureList, GroupSwitch, RunInFull, RunList
from gateway.operator.api.routing import JSON_LINES, PAGING, TIMES, ApiError, ApiRequest, NoteBody, Route, check_answer
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import JsonObject, Number
from gateway.runs import compensation, failures, record, settlement
from gateway.runs.failures import Class
from gateway.runs.history import WITHHELD, sees_contents
from gateway.runs.limits import change_limits, clear_limit_notice
from gateway.telemetry import logs

_T = TypeVar("_T")
_Part = TypeVar("_Part", Step, Condition)

_WHOSE = ("principal",)
_MOST_NAMED = 10


def _as_in_yaml(limits: Any) -> Any:
    if not isinstance(limits, dict):
        return limits
    return {name: limit.text if isinstance(limit, Number) else limit for name, limit in limits.items()}


class ResumeBody(NoteBody, title="Resumption"):
    budget: Annotated[RunBudgetSection | None, BeforeValidator(_as_in_yaml)] = None
    remove_limits: tuple[Literal["turns", "calls", "writes", "tokens", "cost", "duration"], ...] = Field(
        (), description="Limits that were set for this run. The policy's then apply again."
    )


def find_run(tx: Transaction, request: ApiRequest, name: str) -> Run | None:
    found = queries.list_runs(tx, {"name": name} | request.whose, Page(_MOST_NAMED))
    if len(found) > 1:
        owners = ", ".join(sorted(run.principal for run in found))
        raise ApiError(
            409, f"several principals have a run of this name: add ?principal= (or --principal) with one of {owners}"
        )
    return found[0] if found else None


async def read_run(request: ApiRequest, question: Callable[[Transaction, Run], _T]) -> _T:
    """Runs `question` on the run that the path names, once the run's calls so far are on record."""

    def query(tx: Transaction) -> _T:
        if (run := find_run(tx, request, request.path("run"))) is None:
            raise ApiError(404, f"there is no run {request.path('run')}")
        return question(tx, run)

    await request.gateway.call_recorder.flush()
    return await request.gateway.ledger.read(query)


async def run_in_path(request: ApiRequest) -> Run:
    return await read_run(request, lambda _, run: run)


async def owner_of(request: ApiRequest, name: str) -> str:
    """The principal whose run is meant. The run may not exist yet."""
    if whose := request.whose:
        return whose["principal"]
    run = await request.gateway.ledger.read(lambda tx: find_run(tx, request, name))
    if run is None and request.gateway.config.has_agents:
        raise ApiError(400, "this run is new: add ?principal= (or --principal) to say whose it is")
    return run.principal if run else ANONYMOUS


async def list_runs(request: ApiRequest) -> JsonObject:
    """Runs, newest first."""
    equal = request.whose | ({"group_name": request.query["group"]} if "group" in request.query else {})
    equal |= {"name": request.query["run"]} if "run" in request.query else {}
    page, config = request.page, request.gateway.config
    filters = queries.equal_filters(runs_table, equal) + conditions_on(runs_table.c.started_at, request.time_range)
    await request.gateway.call_recorder.flush()
    return await request.gateway.ledger.read(
        lambda tx: request.listed(
            queries.RUNS.page(tx, filters, page), lambda run: views.run_in_brief(tx, run, config), lambda run: run.id
        )
    )


async def show_run(request: ApiRequest) -> JsonObject:
    """A run's status, budgets, usage and events."""
    config, reader = request.gateway.config, request.principal
    return await read_run(request, lambda tx, run: views.run_in_full(tx, run, config, reader, request.most_events))


async def list_calls(request: ApiRequest) -> JsonObject:
    """A run's tool calls, oldest first, with their contents where the policy captures them."""
    page, within, after = request.page, request.time_range, request.numeric_cursor
    found = await read_run(request, lambda tx, run: time_ranges.calls_in(tx, run, within, after, page.limit))
    listed = request.listed(found, lambda item: views.call(*item, request.principal), lambda item: str(item[0]))
    captured = any(entry.captured for _, entry in found[: page.limit - 1])
    return listed | (WITHHELD if captured and not sees_contents(request.principal) else {})


async def stop_run(request: ApiRequest) -> JsonObject:
    """Refuses the run's calls from now on."""
    body, actor = await request.body(NoteBody), request.principal.name
    run = await run_in_path(request)
    await request.gateway.run_cache.change(lambda tx: stops.stop_run(tx, run, actor, body.note), [run.lock])
    logs.info("run_stopped", run=run.name, principal=run.principal, operator=actor)
    return await show_run(request)


async def resume_run(request: ApiRequest) -> JsonObject:
    """Lets a stopped run go on, with other limits if wanted. Of any other run, it only changes the limits."""
    body, actor = await request.body(ResumeBody), request.principal.name
    run, limits = await run_in_path(request), body.budget or UNLIMITED

    def resume(tx: Transaction) -> None:
        resolutions.resume_run(tx, run, actor, body.note)
        if limits.given or body.remove_limits:
            change_limits(tx, run, limits, body.remove_limits)
            changes = [views.limits_in_words(limits), *(f"{name} removed" for name in body.remove_limits)]
            subject = ", ".join(filter(None, changes))
            runs.add_event(tx, run.id, "limits_set", actor=actor, subject=subject, note=body.note)
        clear_limit_notice(tx, run, request.gateway.config, actor)

    await request.gateway.run_cache.change(resume, [run.lock])
    logs.info("run_resumed", run=run.name, principal=run.principal, operator=actor)
    return await show_run(request)


async def declare_plan(request: ApiRequest) -> JsonObject:
    """Declares the run's plan, and creates the run if need be. Once it has written, only an operator can."""
    name, declarer, config = request.path("run"), request.principal, request.gateway.config
    if as_named(name) is None:
        raise ApiError(
            400, "an unnamed run cannot have a plan (choose a name, and give it to the calls as onceward/run)"
        )
    plan = _with_upstreams(await request.body(Plan), config, declarer)
    run_context = RunContext(await owner_of(request, name), name, plan.group)
    by_operator = declarer.role is Role.OPERATOR
    await request.gateway.run_cache.change(
        lambda tx: plan_store.declare(tx, runs.enter(tx, run_context), plan, declarer.name, by_operator=by_operator),
        runs.locks_of(run_context),
        run_context,
    )
    return await show_run(request)


def _with_upstreams(plan: Plan, config: Config, declarer: Principal) -> Plan:
    """Checks the plan against the policy, and fills in each upstream that is unambiguous. Raises ApiError."""
    parts = {
        field: tuple(
            _with_upstream(part, config, declarer, f"{field}.{index}")
            for index, part in enumerate(getattr(plan, field))
        )
        for field in ("steps", "start", "end")
    }
    for step in parts["steps"]:
        if all(plan.forbids(name, step.tool) for name in ([step.upstream] if step.upstream else config.upstreams)):
            raise ApiError(400, f'the step "{step.id}" calls {step.tool}, which the plan does not allow')
    return Plan.model_validate(plan.as_json | parts)


def _with_upstream(part: _Part, config: Config, declarer: Principal, place: str) -> _Part:
    if part.upstream is not None and part.upstream not in config.upstreams:
        raise ApiError(400, f'{place}: there is no upstream "{part.upstream}"')
    names = [part.upstream] if part.upstream else list(config.upstreams)
    reads = {
        name: [variant.effect is Effect.READ for variant in config.upstreams[name].policy.rule_for(part.tool).variants]
        for name in names
    }
    if isinstance(part, Step):
        if all(all(found) for found in reads.values()):
            advice = "leave it out, or check it under start or end"
            raise ApiError(400, f"{place}: {part.tool} is a read, and steps are writes ({advice})")
    else:
        names = [name for name in names if any(reads[name])]
        if len(names) != 1:
            cause = "name its upstream" if names else f"a probe must be a read, and {part.tool} is not"
            raise ApiError(400, f"{place}: {cause}")
        if not declarer.grant.allows(names[0], part.tool):
            raise ApiError(403, f"{place}: {declarer.name} may not call {part.tool}")
    return part.model_copy(update={"upstream": names[0]}) if len(names) == 1 else part


class CompensateBody(NoteBody, title="Compensation"):
    dry_run: StrictBool = False
    back_to: str | None = None
    include_shared: StrictBool = False
    only: frozenset[str] | None = None


class ClassifyBody(NoteBody, title="Correction"):
    failure: str
    name: Class = Field(alias="class")


async def show_settlement(request: ApiRequest) -> JsonObject:
    """The run's sheet, from what is on record."""
    return await settlement.sheet_of(request.gateway, await run_in_path(request), request.principal, afresh=False)


async def settle(request: ApiRequest) -> JsonObject:
    """The run's sheet, once its probes have been asked afresh."""
    return await settlement.sheet_of(request.gateway, await run_in_path(request), request.principal, afresh=True)


async def list_checkpoints(request: ApiRequest) -> JsonObject:
    """For each step: where a retry may start, what is fixed, and how to go back."""
    within, gateway = request.time_range, request.gateway
    history = await settlement.history_of(gateway, await run_in_path(request), afresh=False)

    def rows_within() -> list[JsonObject]:
        sheet, tried_at = (
            settlement.draw_up_sheet(history, gateway.config, request.principal),
            time_ranges.step_times(history),
        )
        return [row for row in (*sheet["steps"], *sheet["unplanned"]) if tried_at[row["id"]] in within]

    rows = await asyncio.to_thread(rows_within)
    return {"items": [{"step": row["id"], "status": row["status"], **row["checkpoint"]} for row in rows], "next": None}


async def compensate(request: ApiRequest) -> JsonObject:
    """Undoes the run's writes, latest first, and stops it from making others. With `dry_run`, only says how."""
    body, run, actor = await request.body(CompensateBody), await run_in_path(request), request.principal.name
    scope = CompensationScope(body.back_to, body.include_shared, body.only)
    report = await compensation.compensate(request.gateway, run, scope, actor, body.note, dry_run=body.dry_run)
    if not body.dry_run:
        logs.info("compensation_ordered", run=run.name, principal=run.principal, operator=actor)
    return report


async def _load_certificates() -> None:
    """The routes that sign are the only ones to need `cryptography`, of 7 MB."""
    await libraries.load("gateway.runs.certificates")


async def certify(request: ApiRequest) -> JsonObject:
    """Settles the run afresh, and gives its certificate as a DSSE envelope."""
    await _load_certificates()
    from gateway.runs import certificates

    return await certificates.certify(request.gateway, await run_in_path(request), request.principal.name)


async def export_record(request: ApiRequest) -> Response:
    """The run's record, as JSON Lines. `contents=true` adds the arguments and results of its writes."""
    if (contents := request.query.get("contents", "false")) not in ("true", "false"):
        raise ApiError(400, "contents must be true or false")
    found = await record.record_of(request.gateway, await run_in_path(request))
    config, reader = request.gateway.config, request.principal
    lines = record.lines_of(found, config, contents=contents == "true")
    if within := request.time_range:
        lines = iter(await asyncio.to_thread(time_ranges.lines_in, found, lines, within))

    def shown(line: JsonObject) -> JsonObject:
        """Hides a planned change from a caller who may not call the probes, since it may quote their answers."""
        check_answer(RecordLine, line)
        hidden = line.get("planned_change") and not config.may_see_probe_answers(reader, line["upstream"], line["tool"])
        return line | {"planned_change": None} if hidden else line

    body = await asyncio.to_thread(b"".join, (jsonvalue.encode(shown(line)) + b"\n" for line in lines))
    return Response(body, media_type=JSON_LINES)


async def list_failures(request: ApiRequest) -> JsonObject:
    """What went wrong in the run, each with its class."""
    within, found = request.time_range, await record.record_of(request.gateway, await run_in_path(request))
    return {"items": await asyncio.to_thread(time_ranges.failures_in, found, within), "next": None}


async def classify(request: ApiRequest) -> JsonObject:
    """Corrects the class of one of the run's failures."""
    body, run, actor = await request.body(ClassifyBody), await run_in_path(request), request.principal.name
    if body.failure not in (failure["id"] for failure in (await list_failures(request))["items"]):
        raise ApiError(404, f"the run has no failure {body.failure[:255]!r}")
    await request.gateway.ledger.write(
        lambda tx: failures.correct(tx, run, body.failure, body.name, actor, body.note), [run.lock]
    )
    return await list_failures(request)


async def _group_sheet(request: ApiRequest, *, afresh: bool) -> JsonObject:
    group = request.path("group")
    whose = request.whose | ({"name": request.query["run"]} if "run" in request.query else {})
    await request.gateway.call_recorder.flush()
    sheet = await settlement.group_sheet(request.gateway, group, whose, request.principal, afresh=afresh)
    if not sheet["runs"]:
        raise ApiError(404, f"no run is in the group {group}")
    return sheet


async def show_group_settlement(request: ApiRequest) -> JsonObject:
    """The group's sheet, from what is on record."""
    return await _group_sheet(request, afresh=False)


async def settle_group(request: ApiRequest) -> JsonObject:
    """The group's sheet, once its runs' probes have been asked afresh."""
    return await _group_sheet(request, afresh=True)


async def _switch_group(request: ApiRequest, *, stopped: bool) -> JsonObject:
    body, group, actor = await request.body(NoteBody), request.path("group"), request.principal.name
    await request.gateway.run_cache.change(lambda tx: stops.switch_group(tx, group, actor, body.note, stopped=stopped))
    logs.info("group_switched", group=group, stopped=stopped, operator=actor)
    return {"group": group, "stopped": stopped}


async def stop_group(request: ApiRequest) -> JsonObject:
    """Refuses the calls of every run in the group, those that begin later too."""
    return await _switch_group(request, stopped=True)


async def resume_group(request: ApiRequest) -> JsonObject:
    """Lifts the group's stop. A run's own stop stays."""
    return await _switch_group(request, stopped=False)


async def list_keys(request: ApiRequest) -> JsonObject:
    """The public keys, as a JWK set. The first is the one that signs now."""
    await _load_certificates()
    from gateway.runs import certificates, envelopes

    ledger = request.gateway.ledger
    if not (keys := await ledger.read(certificates.public_keys)):
        await ledger.write(certificates.signing_key, [certificates.KEYS_LOCK])
        keys = await ledger.read(certificates.public_keys)
    return {"keys": [envelopes.jwk(key) for key in keys]}


async def rotate_key(request: ApiRequest) -> JsonObject:
    """Signs with a new key from now on, on every replica. Earlier certificates still verify."""
    await _load_certificates()
    from gateway.runs import certificates

    await request.gateway.ledger.write(
        lambda tx: certificates.rotate_key(tx, request.principal.name), [certificates.KEYS_LOCK]
    )
    logs.info("key_rotated", operator=request.principal.name)
    return await list_keys(request)


# A run's name may have slashes, so the routes under a run come before the run's own.
ROUTES = [
    Route("GET", f"{RUN}/settlement", show_settlement, ALL_ROLES, query=_WHOSE, gives=sheets.RunSheet),
    Route.of(actions.SETTLE_RUN, settle, query=_WHOSE, gives=sheets.RunSheet),
    Route(
        "GET", f"{RUN}/checkpoints", list_checkpoints, ALL_ROLES, query=(*_WHOSE, *TIMES), gives=sheets.CheckpointList
    ),
    Route.of(actions.COMPENSATE, compensate, query=_WHOSE, body=CompensateBody, gives=sheets.CompensationReport),
    Route.of(actions.CERTIFY, certify, query=_WHOSE, gives=sheets.CertificateEnvelope),
    Route(
        "GET",
        f"{RUN}/record",
        export_record,
        ALL_ROLES,
        needs_a_token=True,
        query=(*_WHOSE, "contents", *TIMES),
        gives={JSON_LINES: RecordLine},
    ),
    Route("GET", f"{RUN}/failures", list_failures, ALL_ROLES, query=(*_WHOSE, *TIMES), gives=FailureList),
    Route.of(actions.CLASSIFY_FAILURE, classify, query=_WHOSE, body=ClassifyBody, gives=FailureList),
    Route.of(actions.DECLARE_PLAN, declare_plan, query=_WHOSE, body=Plan, gives=RunInFull),
    Route("GET", "/v1/runs", list_runs, ALL_ROLES, query=("group", "principal", *TIMES, *PAGING), gives=RunList),
    Route("GET", f"{RUN}/calls", list_calls, ALL_ROLES, query=("principal", *TIMES, *PAGING), gives=CallList),
    Route.of(actions.STOP_RUN, stop_run, query=_WHOSE, body=NoteBody, gives=RunInFull),
    Route.of(actions.RESUME_RUN, resume_run, query=_WHOSE, body=ResumeBody, gives=RunInFull),
    Route("GET", RUN, show_run, ALL_ROLES, query=_WHOSE, gives=RunInFull),
    Route("GET", f"{GROUP}/settlement", show_group_settlement, ALL_ROLES, query=_WHOSE, gives=sheets.GroupSheet),
    Route.of(actions.SETTLE_GROUP, settle_group, query=_WHOSE, gives=sheets.GroupSheet),
    Route.of(actions.STOP_GROUP, stop_group, body=NoteBody, gives=GroupSwitch),
    Route.of(actions.RESUME_GROUP, resume_group, body=NoteBody, gives=GroupSwitch),
    Route("GET", "/v1/keys", list_keys, public=True, gives=sheets.JwkSet),
    Route.of(actions.ROTATE_KEY, rotate_key, gives=sheets.JwkSet),
]
