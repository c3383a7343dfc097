"""The routes that erase a subject, and list the erasures that were made."""

import asyncio
from dataclasses import asdict
from typing import Annotated

from pydantic import Field, PlainValidator
from typing_extensions import TypedDict

from gateway.db.database import LedgerUnavailable
from gateway.features.erasure import actions as erasure_actions
from gateway.features.erasure import record_store
from gateway.features.erasure.record_store import Counts
from gateway.features.erasure.rules import Subject, name_of
from gateway.operator import actions
from gateway.operator.api.models.common import Paged, Time
from gateway.operator.api.routing import PAGING, TIMES, ApiError, ApiRequest, NoteBody, Route
from gateway.protocol.jsonvalue import JsonObject, Number
from gateway.telemetry import logs
from gateway.times import format_time

_LONGEST_SUBJECT = 1000
_MOST_LISTED = 1000


def _subject_name(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | Number):
        raise ValueError("expected text or a number, for one subject")
    if not 0 < len(name := name_of(value)) <= _LONGEST_SUBJECT:
        raise ValueError(f"expected 1 to {_LONGEST_SUBJECT} characters")
    return name


class ErasureBody(NoteBody, title="Erasing"):
    subject: Annotated[str, PlainValidator(_subject_name, str | float)]


class Erasure(TypedDict):
    at: Time
    by: str
    note: Annotated[str | None, Field(description="With the subject taken out.")]
    operations: int
    captures: int
    plans: int
    mentions: Annotated[int, Field(description="Notes, queued webhooks, and others' probe states and evidence.")]


class ErasureReport(Erasure):
    """Each list has the ids of at most 1,000 operations."""

    unfinished: Annotated[list[str], Field(description="Erased while in flight, in doubt or being compensated.")]
    still_named: Annotated[list[str], Field(description="The subject's name is still in them.")]
    unreadable: Annotated[list[str], Field(description="Not searched, since their ledger key is missing.")]
    warnings: list[str]


class ErasureList(Paged):
    items: list[Erasure]


def _view(at: int, actor: str, note: str | None, counts: Counts) -> JsonObject:
    return {"at": format_time(at), "by": actor, "note": note} | asdict(counts)


async def erase(request: ApiRequest) -> JsonObject:
    """Removes a subject's arguments, results, evidence, captures, notes and plan values. No retry is sent again.

    It reads the whole ledger, and answers when it is done. It is safe to repeat.
    """
    body, actor, gateway = await request.body(ErasureBody), request.principal.name, request.gateway

    async def to_the_end() -> erasure_actions.ErasureResult | None:
        try:
            report = await erasure_actions.erase(gateway, Subject(body.subject), actor, body.note)
        except LedgerUnavailable:
            return None
        logs.warning("erased", operator=actor, **asdict(report.counts))
        return report

    # It goes on if the caller stops waiting.
    if (report := await asyncio.shield(gateway.spawn(to_the_end()))) is None:
        raise ApiError(503, "the ledger is unavailable, and the erasure may be incomplete: make it again")
    lists = {name: getattr(report, name)[:_MOST_LISTED] for name in ("unfinished", "still_named", "unreadable")}
    return _view(report.at, actor, report.note, report.counts) | lists | {"warnings": _warnings(request, report)}


def _warnings(request: ApiRequest, report: erasure_actions.ErasureResult) -> list[str]:
    policies = (upstream.policy for upstream in request.gateway.config.upstreams.values())
    rules = (rule for it in policies for rule in (it.default, *(r for at in it.layers for r in at.rules.values())))
    warnings = []
    if not any(variant.subject for rule in rules for variant in rule.variants):
        warnings.append("No rule has a `subject`. Give one to each tool that is about someone, and erase again.")
    if not report.log_emptied:
        warnings.append("A reader kept SQLite's -wal file from being emptied. Erase again when it has ended.")
    return warnings


async def list_erasures(request: ApiRequest) -> JsonObject:
    """Who erased, when and why, newest first. Whom they erased is not recorded."""
    page, within, cursor = request.page, request.time_range, request.numeric_cursor
    found = await request.gateway.ledger.read(lambda tx: record_store.latest(tx, cursor, page.limit, within))
    return request.listed(found, lambda it: _view(it.at, it.actor, it.note, it.counts), lambda it: str(it.id))


ROUTES = [
    Route.of(actions.ERASE, erase, body=ErasureBody, gives=ErasureReport),
    Route("GET", actions.ERASE.path, list_erasures, actions.OPERATORS, query=(*TIMES, *PAGING), gives=ErasureList),
]
