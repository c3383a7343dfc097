"""`onceward costs`: what model calls cost, and what caching saved."""

from enum import StrEnum
from typing import Annotated, Any

import typer

from gateway.cli.operating import CursorOption, LimitOption, connected, given, print_page
from gateway.cli.runs import PrincipalOption
from gateway.cli.terminal import ConfigOption, JsonOption, print_table, visible
from gateway.cli.time_ranges import SinceOption, UntilOption

_COUNTS = {
    "MODEL_CALLS": "model_calls",
    "INPUT": "input_tokens",
    "CACHE_READ": "cache_read_tokens",
    "CACHE_CREATION": "cache_creation_tokens",
    "OUTPUT": "output_tokens",
}


class By(StrEnum):
    MODEL = "model"
    RUN = "run"
    PRINCIPAL = "principal"


def _dollars(amount: object) -> str:
    text = str(amount)
    return f"-${text[1:]}" if text.startswith("-") else f"${text}"


def _figures(item: dict[str, Any]) -> list[object]:
    cost = ([] if item["cost"] is None else [_dollars(item["cost"])]) + ["unpriced"] * bool(item["unpriced"])
    saved = None if item["saved"] is None else _dollars(item["saved"])
    return [*(item[name] for name in _COUNTS.values()), " + ".join(cost), saved]


def costs(
    by: Annotated[By, typer.Option(help="What each row stands for.")] = By.MODEL,
    run: Annotated[str | None, typer.Option(metavar="NAME", help="Only this run.")] = None,
    principal: PrincipalOption = None,
    limit: LimitOption = 50,
    cursor: CursorOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
    config: ConfigOption = None,
    json: JsonOption = False,
) -> None:
    """Show tokens, cost and what caching saved, by model, run or principal."""
    query = given(run=run, principal=principal, since=since, until=until, cursor=cursor)
    with connected(config) as gateway:
        page = gateway.call("GET", "/v1/costs", query | {"by": by.value, "limit": str(limit)})
    names, total = ["run", "principal"] if by is By.RUN else [by.value], page["total"]

    def print_costs(items: list[dict[str, Any]]) -> None:
        head = [*(name.upper() for name in names), *_COUNTS, "COST", "SAVED"]
        rows = ([*(item[name] for name in names), *_figures(item)] for item in items)
        print_table([head, *rows, ["(total)", *[""] * (len(names) - 1), *_figures(total)]])
        if total["unpriced"]:
            print(visible(f"No price is known for {', '.join(total['unpriced'])}. Add one under `prices`."))

    print_page(page, print_costs, "No usage matches." if query else "No usage has been reported yet.", json=json)
