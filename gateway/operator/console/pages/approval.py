"""An approval's page. Whoever opens it is recorded as having seen the evidence."""

from collections.abc import Iterator
from dataclasses import dataclass

from gateway.core.identity import value_at
from gateway.db.sql import Transaction
from gateway.ledger import runs
from gateway.operator import actions
from gateway.operator.actions import ApprovalFacts
from gateway.operator.api import operations
from gateway.operator.api.routing import ApiError, require_name
from gateway.operator.console import explanations, notices
from gateway.operator.console.page import ConsolePage, PageRequest, Redirect, Render
from gateway.operator.evidence import present_status
from gateway.protocol import jsonvalue
from gateway.protocol.jsonvalue import Json, JsonObject, as_object
from gateway.runs import status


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


def _facts(tx: Transaction, request: PageRequest) -> ApprovalFacts:
    held = operations.find(tx, request.for_api(), require_name(request.http.path_params["operation"], "the operation"))
    return ApprovalFacts(held, operations.latest_request(tx, held), request.principal.name, tx.now)


async def show(request: PageRequest) -> Render:
    http, operation = request.http, request.http.path_params["operation"]
    unseen = http.headers.get("sec-fetch-dest", "document") != "document" or "sec-purpose" in http.headers
    if http.method == "HEAD" or unseen:
        raise ApiError(403, "evidence is given only to a browser that is showing it")
    evidence = await operations.show_approval(request.for_api(operation=operation))

    def query(tx: Transaction) -> dict[str, object]:
        facts = _facts(tx, request)
        held, approval = facts.held, facts.request
        obstacles = status.obstacles_to(tx, held, request.gateway.config)
        by_gateway = evidence["then"] == "send" or bool(held.undoes)
        fate = explanations.fate_of_approved(held, obstacles, by_gateway=by_gateway)
        return {
            "notice": request.done and notices.after_approval(held, present_status(approval, tx.now), fate, obstacles),
            "obstacles": obstacles,
            "fate": fate,
            "by_gateway": by_gateway,
            "operation": held,
            "run": runs.get(tx, held.run).name,
            "offers": request.offered(facts, actions.APPROVE, actions.DENY),
            "forbidden": actions.DENY.why_forbidden(facts),
        }

    fields = list(side_by_side(evidence["state"], evidence["planned_change"]))
    return Render("approval", {"evidence": evidence, "fields": fields} | await request.gateway.ledger.read(query))


async def decide(request: PageRequest) -> Redirect:
    action = actions.APPROVE if request.form["action"] == actions.APPROVE.name else actions.DENY
    request.require_meant(action, await request.gateway.ledger.read(lambda tx: _facts(tx, request)))
    body = request.note_body | {"digest": request.form.get("digest")}
    await request.take(action, body, **request.http.path_params)
    return Redirect()


PAGES = [ConsolePage("/approvals/{operation}", show, {"approve": decide, "deny": decide})]
