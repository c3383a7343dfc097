"""Pairs a `once` tool with the one that takes its effect back, so that add, remove, add is no repeat."""

from collections.abc import Mapping

from gateway.tools.authoring.drafting.definition import Definition
from gateway.tools.authoring.drafting.vocabulary import MONEY, PREPOSITIONS

_ADDING, _REMOVING = ("add", "create"), ("remove", "delete")


def releases(name: str, tools: Mapping[str, Definition]) -> dict[str, str]:
    """The tool's `released_by`. The other tool must name its target by arguments that this one takes too."""
    adder = tools[name]
    subject = _subject(adder, _ADDING)
    if not subject or adder.names(MONEY):
        return {}
    takes = {argument.name for argument in adder.arguments.all}
    found = {}
    for other, remover in tools.items():
        if _subject(remover, _REMOVING) == subject:
            target = [it for it in remover.arguments.all if it.types != {"boolean"}]
            if target and all(it.is_field and it.name in takes for it in target):
                found[other] = " && ".join(f"args.{it.name} == earlier.args.{it.name}" for it in target)
    return found


def _subject(tool: Definition, verbs: tuple[str, ...]) -> list[str] | None:
    """`add_user_to_team` and `remove_user_from_team` have the same."""
    return (
        [word for word in tool.words if word not in verbs and word not in PREPOSITIONS] if tool.names(verbs) else None
    )
