"""Holds the settlement sheets against what the relay saw."""

from collections import Counter
from collections.abc import Iterator, Sequence

from gateway.config.config import Config
from gateway.core.operation import State
from gateway.protocol.jsonvalue import JsonObject
from gateway.runs.steps import Status
from gateway.tools.drill import books
from gateway.tools.drill.books import Content, Fate, Write
from gateway.tools.drill.desk import Claim

_HAPPENED = (Status.EXECUTED, Status.PENDING_CANCEL, Status.COMPENSATED, State.SUCCEEDED, State.RELEASED)
_MAY_HAVE = (State.UNKNOWN, State.SENT, State.ERRORED, State.AWAITING_INPUT)


def disagreements(
    config: Config,
    sheets: Sequence[JsonObject],
    claims: Sequence[Claim],
    effects: Sequence[Write],
    writes: Sequence[Write],
) -> Iterator[str]:
    """`effects` are from before the sheets were made and `writes` from after, so a write under way proves nothing.

    `unknown` is always an honest word.
    """
    said = _statuses(sheets, claims)
    done = Counter(it.content for it in claims if said.get(it.operation.id) in _HAPPENED)
    unsure = Counter(it.content for it in claims if said.get(it.operation.id) in _MAY_HAVE)
    possible = Counter(it.content for it in writes if it.fate is not Fate.NO_EFFECT)
    certain = Counter(it.content for it in effects)
    for content, write in {it.content: it for it in effects}.items():
        if certain[content] > (admitted := done[content] + unsure[content]):
            yield (
                f"the upstream applied {write.shown(config)} {_times(certain[content])}, and the sheet allows for "
                f"{admitted or 'none'}{_cause(content, claims, State.NOT_APPLIED)}"
            )
    for content, claim in {it.content: it for it in claims}.items():
        if done[content] > possible[content]:
            call = Write(claim.intent.upstream, claim.intent.tool, claim.intent.arguments, claim.rule).shown(config)
            yield (
                f"the sheet has {call} as executed {_times(done[content])}, and the upstream got "
                f"{possible[content] or 'none'}{_cause(content, claims, State.SUCCEEDED)}"
            )


def truth_about(claim: Claim, claims: Sequence[Claim], writes: Sequence[Write]) -> bool | None:
    """Whether an unknown operation took effect, or None if the relay cannot tell either."""
    alike = [it for it in writes if it.content == claim.content]
    others = sum(it.content == claim.content and it.operation.state in _HAPPENED for it in claims)
    if len(books.effects(alike)) > others:
        return True
    return None if any(it.fate in (Fate.PENDING, Fate.IN_DOUBT) for it in alike) else False


def _statuses(sheets: Sequence[JsonObject], claims: Sequence[Claim]) -> dict[str, str]:
    """A row gives the status of one of its operations. Its other tries, and undos, go by their states."""
    rows = [row for sheet in sheets for row in (*sheet["steps"], *sheet["unplanned"])]
    listed = {name for row in rows for name in row["operations"]}
    states = {it.operation.id: it.operation.state for it in claims if it.operation.id in listed or it.operation.undoes}
    return {**states, **{row["operation"]: row["status"] for row in rows if row["operation"]}}


def _cause(content: Content, claims: Sequence[Claim], state: State) -> str:
    """A verdict with no owner is a probe's, since the drill's operator says only what the relay saw."""
    for it in claims:
        if it.content == content and it.operation.state is state and it.operation.owner is None and it.rule.verify:
            wrong = "`applied`" if state is State.SUCCEEDED else "`absent` or `absent_after`"
            return f": {wrong} is wrong in the `verify` at {it.rule.origin}"
    return ""


def _times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count} times")
