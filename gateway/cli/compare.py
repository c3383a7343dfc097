"""`onceward runs compare`: hold a run against what a person did."""

from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gateway.cli.bad_input import exit_on_bad_input
from gateway.cli.operating import connected
from gateway.cli.runs import SettleOption, fetch_record
from gateway.cli.terminal import FAILED, WRONG_CALL, ConfigOption, JsonOption, fail, json_text, print_table, visible

if TYPE_CHECKING:
    from gateway.tools.reliability.pairing import Side

app = typer.Typer()

_FILE_ENDINGS = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".xlsx", ".xls", ".ods")
_LONGEST = 200


class DecimalMark(StrEnum):
    POINT = "point"
    COMMA = "comma"


@app.command()
def compare(
    run: Annotated[str, typer.Argument(metavar="RUN", help="The run's name, or a file from `runs export --contents`.")],
    against: Annotated[
        str, typer.Argument(metavar="AGAINST", help="Another run, its record, or operations as JSON Lines or CSV.")
    ],
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="ARGUMENT", help="An argument or column to leave out. Repeatable.")
    ] = None,
    decimal: Annotated[
        DecimalMark | None, typer.Option(help="The CSV file's decimal mark, where 1,234 leaves doubt.")
    ] = None,
    settle: SettleOption = False,
    principal: Annotated[str | None, typer.Option(metavar="NAME", help="Whose RUN is meant.")] = None,
    against_principal: Annotated[str | None, typer.Option(metavar="NAME", help="Whose other run is meant.")] = None,
    config: ConfigOption = None,
    json: JsonOption = False,
) -> None:
    """Hold a run's writes against what a person did. Exits with 1 unless the outcome is the same."""
    from gateway.tools.reliability.compare import CompareOutcome
    from gateway.tools.reliability.compare import compare as compared

    if settle and _is_file(run):
        fail("--settle asks the gateway, so name the run and not a file")
    mark = {DecimalMark.POINT: ".", DecimalMark.COMMA: ",", None: None}[decimal]
    with exit_on_bad_input():
        sides = _side(run, principal, config, mark, settle=settle), _side(against, against_principal, config, mark)
        found = compared(*sides, ignore or ())
    if json:
        print(json_text(found))
    else:
        _print(found)
    raise typer.Exit(0 if found["outcome"] == CompareOutcome.SAME else FAILED)


def _is_file(name: str) -> bool:
    import os

    exists = os.path.exists(name) and not os.path.isdir(name)
    return not name.startswith("run:") and (exists or name.lower().endswith(_FILE_ENDINGS))


def _side(name: str, principal: str | None, config: Path | None, mark: str | None, *, settle: bool = False) -> "Side":
    from gateway.cli.remote import Declined
    from gateway.tools.reliability.pairing import side_of
    from gateway.tools.reliability.readers import read_side

    if _is_file(name):
        return read_side(Path(name), mark)
    with connected(config) as gateway:
        try:
            return side_of(fetch_record(gateway, name.removeprefix("run:"), principal, contents=True, settle=settle))
        except Declined as error:
            # Status 1 says that the runs differ, and a name that is wrong must not read as that.
            fail(error, WRONG_CALL)


def _short(value: object) -> str:
    text = json_text(value)
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}... (--json has all)"


def _write_rows(items: list[dict[str, Any]]) -> Iterator[list[object]]:
    return ([item["at"], item["tool"], _short(item["arguments"])] for item in items)


def _value_rows(items: list[dict[str, Any]]) -> Iterator[list[object]]:
    for item in items:
        for argument in item["arguments"]:
            expected, got = (_short(argument[side]) if side in argument else "nothing" for side in ("expected", "got"))
            said = [f"expected {expected}, got {got}"] if "expected" in argument or "got" in argument else []
            yield [item["at"], item["tool"], argument["argument"], ": ".join([*said, *filter(None, [argument["why"]])])]


def _print(found: dict[str, Any]) -> None:
    print(
        visible(f"{found['run']} against {found['against']}: {found['summary']} Writes that match: {found['matched']}.")
    )
    order = found["out_of_order"]
    for title, rows in (
        ("End conditions that do not hold", ([detail] for detail in found["unmet"])),
        ("Missing", _write_rows(found["missing"])),
        ("Differing arguments", _value_rows(found["differing"])),
        ("Unnecessary", _write_rows(found["unnecessary"])),
        ("Out of order", ([row["at"], row["tool"], f"{row['step']} must come after {row['after']}"] for row in order)),
        ("Not compared", _value_rows(found["not_compared"])),
        ("May or may not have happened", _write_rows(found["in_doubt"])),
        ("Did not succeed", ([row["at"], row["tool"], row["why"]] for row in found["unsuccessful"])),
    ):
        if listed := list(rows):
            print(f"\n{title}")
            print_table(listed, "  ")
    if found["notes"]:
        print("", *map(visible, found["notes"]), sep="\n")
