"""The search page."""

from starlette.responses import RedirectResponse, Response

from gateway.db.sql import Transaction
from gateway.ledger import operations, queries, runs
from gateway.operator.api import views
from gateway.operator.console.page import ConsolePage, PageRequest, Render
from gateway.operator.console.pages import lists
from gateway.runs import search

PER_KIND = 25


async def show(request: PageRequest) -> Render | Response:
    text, config = request.query.get("q", "").strip(), request.gateway.config
    if text and (found := await request.gateway.ledger.read(lambda tx: _operation_with_id(tx, text))):
        return RedirectResponse(request.links.operation(found), 303)

    def query(tx: Transaction) -> dict[str, object]:
        by, named = search.operations_matching(tx, config, text), search.runs_starting_with(tx, text, {})
        shown = {name: queries.with_ids(tx, matches.ids[:PER_KIND]) for name, matches in by.items() if matches.ids}
        keyed = (stored.operation for name in (search.BUSINESS_KEY, "key") for stored in shown.get(name, ()))
        theirs = sorted({run for operation in keyed for run in operations.runs_of(tx, operation)}, reverse=True)
        group = search.group_named(tx, text)
        grouped = queries.search_runs(tx, {"group_name": group}, queries.Page(PER_KIND)).items if group else []

        def in_brief(ids: list[str]) -> list[object]:
            return [views.run_in_brief(tx, runs.get(tx, run), config) for run in ids[:PER_KIND]]

        return {
            "matches": by,
            "operations": {name: lists.operation_rows(tx, items, config) for name, items in shown.items()},
            "theirs": in_brief(theirs),
            "run_matches": named,
            "named": in_brief(named.ids),
            "group": group,
            "grouped": in_brief([run.id for run in grouped]),
            "partial": any(matches.partial for matches in (named, *by.values())),
        }

    await request.gateway.call_recorder.flush()
    return Render("search", {"text": text} | (await request.gateway.ledger.read(query) if text else {}))


def _operation_with_id(tx: Transaction, text: str) -> str | None:
    kind, _, rest = text.partition("_")
    operation = operations.get(tx, f"{kind.lower()}_{rest.upper()}")
    return operation.id if operation else None


PAGES = [ConsolePage("/search", show)]
