"""The routes that settle, compensate and certify a run, and that give its record."""

import asyncio

from pydantic import Field, StrictBool
from starlette.responses import Response

from gateway.features.undo.store import CompensationScope
from gateway.ledger.runs import Run
from gateway.operator.api.routing import ApiRequest, Noted, Problem, Route
from gateway.operator.api.runs import RUN, about_run
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import JsonObject
from gateway.runs import certificates, compensation, failures, record, settling
from gateway.runs.failures import Class
from gateway.telemetry import logs

_WHOSE = ("principal",)


class Compensation(Noted):
    dry_run: StrictBool = False
    back_to: str | None = None
    include_shared: StrictBool = False
    only: frozenset[str] | None = None


class Correction(Noted):
    failure: str
    name: Class = Field(alias="class")


async def _run(asked: ApiRequest) -> Run:
    return await about_run(asked, lambda _, run: run)


async def show_settlement(asked: ApiRequest) -> JsonObject:
    """The run's sheet, from what is on record."""
    return await settling.sheet_of(asked.gateway, await _run(asked), asked.principal, afresh=False)


async def settle(asked: ApiRequest) -> JsonObject:
    """The run's sheet, once its probes have been asked afresh."""
    return await settling.sheet_of(asked.gateway, await _run(asked), asked.principal, afresh=True)


async def list_checkpoints(asked: ApiRequest) -> JsonObject:
    """For each step: where a retry may start, what is fixed, and how to go back."""
    sheet = await show_settlement(asked)
    rows = (*sheet["steps"], *sheet["unplanned"])
    return {"items": [{"step": it["id"], "status": it["status"], **it["checkpoint"]} for it in rows], "next": None}


async def compensate(asked: ApiRequest) -> JsonObject:
    """Undoes the run's writes, latest first, and stops it from making others. With `dry_run`, only says how."""
    body, run, actor = await asked.body(Compensation), await _run(asked), asked.principal.name
    scope = CompensationScope(body.back_to, body.include_shared, body.only)
    report = await compensation.compensate(asked.gateway, run, scope, actor, body.note, dry_run=body.dry_run)
    if not body.dry_run:
        logs.info("compensation_ordered", run=run.name, principal=run.principal, operator=actor)
    return report


async def certify(asked: ApiRequest) -> JsonObject:
    """Settles the run afresh, and gives its certificate as a DSSE envelope."""
    return await certificates.certify(asked.gateway, await _run(asked), asked.principal.name)


async def export_record(asked: ApiRequest) -> Response:
    """The run's record, as JSON Lines. `contents=true` adds the arguments and results of its writes."""
    if (contents := asked.query.get("contents", "false")) not in ("true", "false"):
        raise Problem(400, "contents must be true or false")
    found = await record.record_of(asked.gateway, await _run(asked))
    lines = record.lines_of(found, asked.gateway.config, contents=contents == "true")

    def shown(line: JsonObject) -> JsonObject:
        """A planned change may quote a probe's answer."""
        quoted = line.get("planned_change")
        closed = quoted and not asked.gateway.config.probes_are_open_to(asked.principal, line["upstream"], line["tool"])
        return line | {"planned_change": None} if closed else line

    body = await asyncio.to_thread(b"".join, (jsonvalue.encode(shown(line)) + b"\n" for line in lines))
    return Response(body, media_type="application/jsonl")


async def list_failures(asked: ApiRequest) -> JsonObject:
    """What went wrong in the run, each with its class."""
    return {"items": (await record.record_of(asked.gateway, await _run(asked))).failures, "next": None}


async def classify(asked: ApiRequest) -> JsonObject:
    """Corrects the class of one of the run's failures."""
    body, run, actor = await asked.body(Correction), await _run(asked), asked.principal.name
    if body.failure not in (it["id"] for it in (await list_failures(asked))["items"]):
        raise Problem(404, f"the run has no failure {body.failure[:255]!r}")
    await asked.gateway.ledger.write(
        lambda tx: failures.correct(tx, run, body.failure, body.name, actor, body.note), [run.lock]
    )
    return await list_failures(asked)


ROUTES = [
    Route("GET", f"{RUN}/settlement", show_settlement, for_agents=True, query=_WHOSE),
    Route("POST", f"{RUN}/settlement", settle, for_agents=True, query=_WHOSE),
    Route("GET", f"{RUN}/checkpoints", list_checkpoints, for_agents=True, query=_WHOSE),
    Route("POST", f"{RUN}/compensate", compensate, query=_WHOSE, body=Compensation),
    Route("POST", f"{RUN}/certificate", certify, for_agents=True, query=_WHOSE),
    Route("GET", f"{RUN}/record", export_record, for_agents=True, needs_a_token=True, query=(*_WHOSE, "contents")),
    Route("GET", f"{RUN}/failures", list_failures, for_agents=True, query=_WHOSE),
    Route("POST", f"{RUN}/failures", classify, query=_WHOSE, body=Correction),
]
