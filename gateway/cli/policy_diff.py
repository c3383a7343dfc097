"""`onceward policy diff`: what an edit of a policy would change."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gateway.cli.bad_input import exit_on_bad_input
from gateway.cli.terminal import FAILED, JsonOption, fail, json_text, print_items, print_table, visible
from gateway.text import counted

if TYPE_CHECKING:
    from gateway.config.config import Config


def diff(
    old: Annotated[
        Path, typer.Argument(metavar="OLD", help="A gateway's configuration, a policy file, or preset:NAME.")
    ],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="The same, after the edit.")],
    calls: Annotated[Path | None, typer.Argument(metavar="[CALLS]", help="Recorded calls, as for replay.")] = None,
    upstream: Annotated[
        str | None, typer.Option(metavar="NAME", help="The upstream of a policy file, and of calls that name none.")
    ] = None,
    json: JsonOption = False,
) -> None:
    """Show which tools, and which recorded calls, would be treated differently. Exits with 1 if any would."""
    from gateway.tools.authoring import policy_diff

    with exit_on_bad_input():
        before, after = _load_both(old, new, upstream)
        names = list({**before.upstreams, **after.upstreams})
        if upstream is not None and upstream not in names:
            fail(f'there is no upstream "{upstream}" (the upstreams are {", ".join(names)})')
        replayed = calls and _compare_calls(before, after, calls, names, upstream)
    report = policy_diff.report(before, after) | {"calls": replayed}
    differs = bool(report["settings"] or report["tools"] or (report["calls"] and report["calls"]["changed"]))
    if json:
        print(json_text({"differs": differs} | report))
    else:
        _print_report(report, differs=differs)
    raise typer.Exit(FAILED if differs else 0)


def _compare_calls(before: "Config", after: "Config", calls: Path, names: list[str], upstream: str | None) -> Any:
    """Raises BadInput."""
    from gateway.tools.authoring import call_diff, recordings

    recorded = recordings.read_calls(calls, names, upstream or (names[0] if len(names) == 1 else None))
    return recorded and call_diff.report(before, after, recorded)


def _load_both(old: Path, new: Path, upstream: str | None) -> tuple["Config", "Config"]:
    """Raises BadConfig."""
    from gateway.config.without_secrets import load_without_secrets

    for path in (path for path in (old, new) if path.exists() and not (path.is_file() or path.is_dir())):
        fail(f"{path} is a pipe, so the files that it names cannot be found (`git worktree add` gives an old version)")
    (before, _, old_is_lone), (after, _, new_is_lone) = map(load_without_secrets, (old, new))
    if old_is_lone == new_is_lone:
        return before, after
    if old_is_lone:
        return _with_policy_of(after, before, upstream), after
    return before, _with_policy_of(before, after, upstream)


def _with_policy_of(config: "Config", lone: "Config", upstream: str | None) -> "Config":
    """A policy file is held against the rules of one of the configuration's upstreams."""
    name = upstream or (next(iter(config.upstreams)) if len(config.upstreams) == 1 else "")
    if name not in config.upstreams:
        fail(f"say with --upstream whose rules the policy file is compared with: {', '.join(config.upstreams)}")
    (given,) = lone.upstreams.values()
    return replace(config, upstreams={**config.upstreams, name: replace(config.upstreams[name], policy=given.policy)})


def _print_changes(changes: list[dict[str, Any]]) -> None:
    def text(value: object) -> str:
        return "(none)" if value is None else value if isinstance(value, str) else json_text(value)

    print_table(((change["setting"], f"{text(change['old'])}  ->  {text(change['new'])}") for change in changes), "  ")


def _print_report(report: dict[str, Any], *, differs: bool) -> None:
    if report["settings"]:
        print("settings")
        _print_changes(report["settings"])
    for tool in report["tools"]:
        origins = " -> ".join(tool[side] or "the default" for side in ("old_rule", "new_rule"))
        print(visible(f"{tool['upstream']}/{tool['tool']}  ({origins})"))
        _print_changes(tool["changes"])
    calls = report["calls"]
    if calls and calls["changed"]:
        print()
        print_items(calls["changed"], ("run", "call", "tool", "old", "new", "place"))
    if differs:
        print(f"\nChanged: {counted(len(report['tools']), 'rule')} and {counted(len(report['settings']), 'setting')}.")
        print(f"Policy digest: {report['old_digest'][:16]} -> {report['new_digest'][:16]}")
    else:
        print("No call would be treated differently.")
    if calls:
        print(
            f"{len(calls['changed']):,} of {counted(calls['replayed'], 'recorded call')} would be decided differently."
        )
    if calls and (alike := calls["alike_under_a_changed_rule"]):
        print(
            f"{alike:,} more fall under a changed rule, and are decided alike as far as a replay with no probes shows."
        )
