"""What the commands under `onceward policy` print for a person."""

from typing import Any

from gateway.cli.terminal import json_text, print_items, print_table, visible
from gateway.text import counted


def print_explanation(found: dict[str, Any]) -> None:
    unnamed = (
        "none, so the server's annotations or the default" if found["left_to_annotations"] else "none: the default"
    )
    rows = [
        *((name, found[name]) for name in ("upstream", "tool", "effect", "mode")),
        ("rule", found["rule"] or unnamed),
        ("case", found["case"]),
        ("overrides", ", ".join(found["overrides"])),
        *((name, value if isinstance(value, str) else json_text(value)) for name, value in found["settings"].items()),
        ("refused", found["refused"] and ": ".join(filter(None, found["refused"].values()))),
        ("content", None if found["content"] is None else json_text(found["content"])),
    ]
    print_table(row for row in rows if row[1])
    if found["identities"]:
        print()
        lines = ((row["kind"], ", ".join(row["made_of"]), row["lasts"], row["digest"][:16]) for row in found["identities"])
        print_table([("IDENTITY", "MADE OF", "LASTS", "DIGEST"), *lines])


def print_replay(report: dict[str, Any]) -> None:
    from gateway.core.operation import State

    def because_of(row: dict[str, Any]) -> str | None:
        if (earlier := row["earlier"]) is None:
            return None
        return f"call {earlier['call']}" + ("" if earlier["run"] == row["run"] else f" of {earlier['run'] or '-'}")

    columns, stopped = ("run", "call", "tool", "decision", "recorded"), report["stopped"]
    if stopped:
        rows = ([*(row[name] for name in columns), because_of(row)] for row in stopped)
        print_table([[*map(str.upper, columns), "BECAUSE OF"], *rows])
        print()
    for warning in report["warnings"]:
        print(visible(warning))
    succeeded = sum(row["recorded"] == State.SUCCEEDED for row in stopped)
    print(
        f"{counted(report['calls'], 'call')} in {counted(report['runs'], 'run')}: "
        f"{len(stopped):,} stopped, of which {succeeded:,} had succeeded."
    )
    for row in report["mismatches"]:
        print(visible(f"{row['place']}: {row['tool']}: expected {row['expect']}, and got {row['decision']}"))
    if expected := report["expectations"]:
        print(f"{expected - len(report['mismatches']):,} of {counted(expected, 'expectation')} met.")


def print_pins(changes: list[dict[str, Any]], unreachable: dict[str, str]) -> None:
    for change in changes:
        print(visible(f"{change['change']:7}  {change['upstream']}/{change['tool']}"))
        sides = ((name, *side) for name, both in change["fields"].items() for side in both.items())
        print_table(((name, when, json_text(value)) for name, when, value in sides), indent="    ")
    for name, cause in unreachable.items():
        print(visible(f"cannot list the tools of {name}, so its pins stay as they were: {cause}"))


def print_observed(items: list[dict[str, Any]]) -> None:
    if not items:
        print("Enforcing would have stopped nothing so far. Only calls under `mode: observe` are counted.")
        return
    print_items(items, ("upstream", "tool", "would", "count", "last_at", "last_run"))
    total = sum(item["count"] for item in items)
    replayed = sum(item["count"] for item in items if item["would"] == "replayed")
    print(
        f"\nEnforcing would have stopped {counted(total, 'call')}: {replayed:,} replayed, "
        f"{total - replayed:,} refused. Where a repeat was wanted, give that tool another effect."
    )
