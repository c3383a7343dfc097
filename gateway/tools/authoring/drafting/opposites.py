"""Pairs a `once` tool with the one that takes its effect back, so that add, remove, add is no repeat."""

from collections.abc import Mapping

from gateway.tools.authoring.drafting.definition import Definition
from gateway.tools.authoring.drafting.reads import has_payload
from gateway.tools.authoring.drafting.vocabulary import MONEY, PREPOSITIONS

_ADDING, _REMOVING = ("add", "create"), ("remove", "delete")


def releases(tools: Mapping[str, Definition]) -> dict[str, dict[str, str]]:
    """By tool, its `released_by`. The remover must name its target by arguments that the adder takes too."""
    adders = {_subject(tool, _ADDING): name for name, tool in tools.items() if not tool.names(MONEY)}
    found: dict[str, dict[str, str]] = {}
    for name, remover in tools.items():
        if (subject := _subject(remover, _REMOVING)) and (adder := adders.get(subject)):
            takes = {argument.name for argument in tools[adder].arguments.all}
            target = [argument for argument in remover.arguments.all if argument.types != {"boolean"}]
            if target and all(it.is_field and it.name in takes for it in target):
                same = (f"args.{it.name} == earlier.args.{it.name}" for it in target)
                found.setdefault(adder, {})[name] = " && ".join(same)
    return found


def removable(tools: Mapping[str, Definition]) -> set[str]:
    """The tools that add a member or a mark which another tool removes. They make nothing new, so they take no text."""
    removed = {_subject(tool, ("remove",)) for tool in tools.values()} - {()}
    adders = {name: tool for name, tool in tools.items() if _subject(tool, ("add",)) in removed}
    return {
        name
        for name, tool in adders.items()
        if not (tool.names(MONEY) or has_payload(tool) or tool.arguments.ending_in({"text"}))
    }


def _subject(tool: Definition, verbs: tuple[str, ...]) -> tuple[str, ...]:
    """`add_user_to_team` and `remove_user_from_team` have the same. Empty for a tool with none of the verbs."""
    return tuple(word for word in tool.words if word not in (*verbs, *PREPOSITIONS)) if tool.names(verbs) else ()
