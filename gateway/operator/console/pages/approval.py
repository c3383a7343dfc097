"""An approval's page. Whoever opens it is recorded as having seen the evidence."""

from collections.abc import Iterator
from dataclasses import dataclass

from gateway.core.identity import value_at
from gateway.db.sql import Transaction
from gateway.ledger import runs
from gateway.operator import actions
from gateway.operator.actions import ApprovalFacts
from gateway.operator.api import operations
from gateway.operator.api.routing import ApiError
from gateway.operator.console.page import ConsolePage, PageRequest, Redirect, Render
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
    """Each field's present and planned value, planned fields first. Their names may be dotted paths."""
    fields, planned = as_object(state), as_object(planned)
    yield from (Field(name, value_at(fields, tuple(name.split("."))), True, after) for name, after in planned.items())
    yield from (Field(name, value) for name, value in fields.items() if name not in planned)
    if state is not None and not isinstance(state, dict):
        yield Field("(the whole)", state)


async def show(request: PageRequest) -> Render:
    http, operation = request.http, request.http.path_params["operation"]
    unseen = http.headers.get("sec-fetch-dest", "document") != "document" or "sec-purpose" in http.headers
    if http.method == "HEAD" or unseen:
        raise ApiError(403, "evidence is given only to a browser that is showing it")
    evidence = await operations.show_approval(request.for_api(operation=operation))

    def query(tx: Transaction) -> dict[str, object]:
        held = operations.find(tx, request.for_api(), operation)
        approval = operations.latest_request(tx, held)
        facts = ApprovalFacts(held, approval, request.principal.name, tx.now)
        return {
            "operation": held,
            "run": runs.get(tx, held.run).name,
            "offers": request.offered(facts, actions.APPROVE, actions.DENY),
            "forbidden": actions.DENY.why_forbidden(facts),
        }

    fields = list(side_by_side(evidence["state"], evidence["planned_change"]))
    return Render("approval", {"evidence": evidence, "fields": fields} | await request.gateway.ledger.read(query))


async def decide(request: PageRequest) -> Redirect:
    approve = request.form["action"] == actions.APPROVE.name
    body = request.note_body | {"digest": request.form.get("digest")}
    await request.take(actions.APPROVE if approve else actions.DENY, body, **request.http.path_params)
    return Redirect("approved" if approve else "denied")


PAGES = [ConsolePage("/approvals/{operation}", show, {"approve": decide, "deny": decide})]
