"""An approval on one screen. Opening it is what counts as having been shown the evidence."""

from collections.abc import Iterator
from dataclasses import dataclass

from gateway.core.identity import value_at
from gateway.operator.api import approvals, operations
from gateway.operator.api.routing import Problem
from gateway.operator.console.viewers import Done, Page, Shown, Viewer
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import Json, JsonObject, as_object


@dataclass(frozen=True, slots=True)
class Field:
    name: str
    now: Json
    planned: bool = False
    after: Json = None

    @property
    def changes(self) -> bool:
        return self.planned and jsonvalue.encode(self.now) != jsonvalue.encode(self.after)


def side_by_side(state: Json, planned: JsonObject | None) -> Iterator[Field]:
    """The fields that are planned come first. Their names may be dotted paths."""
    fields, planned = as_object(state), as_object(planned)
    yield from (Field(name, value_at(fields, tuple(name.split("."))), True, it) for name, it in planned.items())
    yield from (Field(name, value) for name, value in fields.items() if name not in planned)
    if state is not None and not isinstance(state, dict):
        yield Field("(the whole)", state)


async def show(viewer: Viewer) -> Shown:
    request, operation = viewer.request, viewer.request.path_params["operation"]
    unseen = request.headers.get("sec-fetch-dest", "document") != "document" or "sec-purpose" in request.headers
    if request.method == "HEAD" or unseen:
        raise Problem(403, "evidence is given only to a browser that is showing it")
    evidence = await viewer.call(approvals.show_approval, operation=operation)
    stored = await viewer.gateway.ledger.read(lambda tx: operations.find(tx, viewer.asked(), operation))
    facts = {
        "it": evidence,
        "operation": stored.operation,
        "run": stored.run,
        "fields": list(side_by_side(evidence["state"], evidence["planned_change"])),
        "may_decide": not evidence["approvers"] or viewer.principal.name in evidence["approvers"],
    }
    return Shown("approval", facts)


async def decide(viewer: Viewer) -> Done:
    decision = viewer.form["action"]
    body = viewer.noted | {"decision": decision, "digest": viewer.form.get("digest")}
    await viewer.call(approvals.decide, body, operation=viewer.request.path_params["operation"])
    return Done("approved" if decision == "approve" else "denied")


PAGES = [Page("/approvals/{operation}", show, {"approve": decide, "deny": decide})]
