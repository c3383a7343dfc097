"""The inbox. It shows only the start of a call's arguments, so opening it records nobody as having seen evidence."""

import re
from dataclasses import dataclass, replace

from gateway.config.config import Config
from gateway.core.operation import Operation
from gateway.db.sql import Transaction
from gateway.features.approvals import store as approval_store
from gateway.features.plans import store as plan_store
from gateway.features.undo import store as undo_store
from gateway.ledger import inbox, operations, queries, runs, stops
from gateway.ledger.inbox import Cursor, Item, ItemKind
from gateway.ledger.runs import Run
from gateway.links import Links
from gateway.operator import actions, resolutions
from gateway.operator.api.routing import ApiError
from gateway.operator.console import explanations, notices
from gateway.operator.console.page import ConsolePage, PageRequest, Redirect, Render, refusing_stale_forms
from gateway.protocol.messages import LONGEST_NAME
from gateway.runs import status

PER_PAGE = 25

# The role of the owner who is named for each kind of item, if there is one.
_ROLES = {ItemKind.APPROVAL: "business", ItemKind.CONTRADICTED: "quality", ItemKind.EXHAUSTED: "business"}


@dataclass(frozen=True, slots=True)
class _Row:
    item: Item
    link: str
    title: str
    detail: str | None
    run: Run | None = None
    owner: str | None = None
    upstream: str | None = None
    expires_at: int | None = None
    summary: str | None = None


async def show(request: PageRequest) -> Render:
    chosen, config = request.choice("kind", list(ItemKind)), request.gateway.config
    after = {kind: _parse_cursor(kind, request.query[kind]) for kind in ItemKind if kind in request.query}

    def query(tx: Transaction) -> dict[str, object]:
        items = inbox.oldest(tx, [ItemKind(chosen)] if chosen else ItemKind, after, PER_PAGE + 1)
        reached = after | {item.kind: (item.at, item.subject) for item in items[:PER_PAGE]}
        cursors = {kind.value: f"{at}.{subject}"[:LONGEST_NAME] for kind, (at, subject) in reached.items()}
        return {
            "notice": request.done and notices.after_write_switch(stops.switches(tx), stopping=False),
            "offers": request.offered(resolutions.switch_causes(tx, None), actions.ACCEPT_LEDGER),
            "rows": [_row(tx, item, request.links, config) for item in items[:PER_PAGE]],
            "ledger_doubt": stops.ledger_doubt(tx),
            "counts": inbox.counts(tx),
            "next": request.links.to(kind=chosen, **cursors) if len(items) > PER_PAGE else None,
            "unused": not items and not queries.search_runs(tx, {}, queries.Page(1)).items,
        }

    url = request.gateway.authenticator.public_url(request.http.headers)
    token = {"headers": {"Authorization": "Bearer AGENT_TOKEN"}} if config.has_agents else {}
    servers = {name: {"type": "http", "url": f"{url}/mcp/{name}", **token} for name in config.upstreams}
    facts = {"kind": chosen, "paged": bool(after), "most": inbox.MOST_COUNTED, "servers": servers}
    return Render("inbox", facts | await request.gateway.ledger.read(query))


def _parse_cursor(kind: ItemKind, cursor: str) -> Cursor:
    if (found := re.fullmatch(r"([0-9]{1,15})\.(.+)", cursor)) is None:
        raise ApiError(400, f"{kind} must come from the link to a later page")
    return int(found[1]), found[2]


def _row(tx: Transaction, item: Item, links: Links, config: Config) -> _Row:
    if item.kind is ItemKind.STOPPED and "/" in item.subject:
        return _wider_stop(tx, item, links)
    if item.kind in (ItemKind.STOPPED, ItemKind.EXHAUSTED):
        run = runs.get(tx, item.subject)
        stopper = next((stop.actor for stop in runs.stops_of(tx, run)), None)
        said = f"Stopped by {stopper}{f': {item.detail}' if item.detail else ''}"
        detail = said if item.kind is ItemKind.STOPPED else f"It reached the limit {item.detail}"
        if item.kind is ItemKind.EXHAUSTED:
            detail = next(iter(status.limits_in_the_way(tx, run, config)), f"{detail}, which no longer holds it up")
        return _Row(item, links.run(run.name, run.principal), run.name, detail, run, _owner(tx, item, run) or stopper)
    operation = operations.require(tx, item.subject)
    summary = explanations.arguments_in_brief(tx, operation, config)
    return replace(_about_operation(tx, item, operation, links), summary=summary)


def _wider_stop(tx: Transaction, item: Item, links: Links) -> _Row:
    what, _, name = item.subject.partition("/")
    owner = stop.actor if (stop := runs.stop_on(tx, item.subject)) else None
    if what == "group":
        return _Row(item, links.to("runs", group=name), f"The group {name}", item.detail, owner=owner)
    return _Row(item, links.to("tools"), f"All writes to {name}" if name else "All writes", item.detail, owner=owner)


def _about_operation(tx: Transaction, item: Item, operation: Operation, links: Links) -> _Row:
    run, detail = runs.get(tx, operation.run), item.detail
    owner = _owner(tx, item, run, operation.owners_by_role)
    if item.kind is ItemKind.APPROVAL and (approval := approval_store.latest(tx, operation)):
        owner = " or ".join(approval.terms.by) or owner
        return _Row(
            item,
            links.approval(operation.id),
            operation.tool,
            None,
            run,
            owner,
            operation.upstream,
            approval.expires_at,
        )
    if item.kind is ItemKind.CONTRADICTED:
        detail = explanations.contradiction(tx, operation)
    elif item.kind in (ItemKind.STUCK, ItemKind.OVERDUE) and (order := undo_store.get(tx, operation.id)):
        action = undo_store.stored_action(tx, operation)
        detail = explanations.undo_progress(order.status, order.kind, order.detail, action.task if action else None)
        item = replace(item, at=order.ordered_at) if item.kind is ItemKind.STUCK else item
    return _Row(item, links.operation(operation.id), operation.tool, detail, run, owner, operation.upstream)


def _owner(tx: Transaction, item: Item, run: Run, of_rule: dict[str, str] | None = None) -> str | None:
    owners = (plan.owners_by_role if (plan := plan_store.of_run(tx, run)) else {}) | (of_rule or {})
    return owners.get(_ROLES.get(item.kind, "system")) or owners.get("system") or next(iter(owners.values()), None)


async def accept_ledger(request: PageRequest) -> Redirect:
    causes = await request.gateway.ledger.read(lambda tx: resolutions.switch_causes(tx, None))
    request.require_meant(actions.ACCEPT_LEDGER, causes)
    await request.take(actions.ACCEPT_LEDGER, request.note_body)
    return Redirect()


PAGES = [
    refusing_stale_forms(
        ConsolePage(path, show, {"accept": accept_ledger}), lambda tx, _: stops.ledger_doubt(tx), "accept"
    )
    for path in ("", "/")
]
