"""Tells what a second call does to a tool whose name has a verb that writes."""

import itertools

from gateway.tools.authoring.drafting import vocabulary as v
from gateway.tools.authoring.drafting.definition import Definition, Meaning
from gateway.tools.authoring.drafting.reads import has_payload
from gateway.tools.authoring.drafting.vocabulary import WRITE_VERBS, Kind, word_set

_DOES = {
    Kind.SETS: "sets a state",
    Kind.RUNS: "is often meant again",
    Kind.WRITES: "has an effect that may be wanted again",
    Kind.ADDS: "adds an effect each time",
}
_REMOVING = word_set("delete remove drop erase close")
_POSITIONS = word_set("index indexes indices idx position row rows line number count range cell")
_INCREMENTS = word_set("delta increment amount quantity adjustment append comment note notify children answers")
# These hold steps to carry out, such as MongoDB's `$inc` or a document's `insertText`, and not the state to reach.
_STEPS = word_set("expression operations ops requests")
_FILE_ARGUMENTS = v.PLACES | word_set("file_path output_path directory_path")


def with_write_verb(tool: Definition, at: int) -> Meaning:
    verb = tool.words[at]
    if verb in (*v.LIGHT_VERBS, "make", "process", "request", "checkout") and _is_about_money(tool):
        return Meaning(Kind.ADDS, "moves money or goods")
    kind = Kind.SETS if _puts_at_a_path(tool, verb) else WRITE_VERBS[verb]
    if kind in (Kind.SETS, Kind.RUNS) and _may_add(tool, at):
        return Meaning(Kind.WRITES, f'this "{verb}" may add an effect each time')
    if kind is Kind.ADDS and _may_be_meant_again(tool, at):
        kind = Kind.WRITES
    return Meaning(kind, f'"{verb}" {_DOES[kind]}')


def _is_about_money(tool: Definition) -> bool:
    return tool.names(v.MONEY) and not tool.names(v.SQL)


def _puts_at_a_path(tool: Definition, verb: str) -> bool:
    """Whether the caller names the one place that is written, so that a second call leaves the same."""
    if verb in ("checkout", "add"):
        return tool.words[-2:] in (["git", verb], ["checkout", "branch"])
    if not any("_".join(argument.words) in _FILE_ARGUMENTS for argument in tool.arguments.all):
        return False
    if verb in ("create", "make", "mkdir"):
        return tool.words[-1] in ("directory", "dir", "mkdir")
    in_place = tool.words[-1] in ("file", "write") or tool.arguments.mention(("cell", "range"))
    return verb in ("write", "save") and in_place and tool.description.words.isdisjoint(("append", "appends"))


def _may_add(tool: Definition, at: int) -> bool:
    """Whether a verb that usually sets a state may do more here: `update_order`, `set_reminder`, `delete_row`."""
    verb, arguments, description = tool.words[at], tool.arguments, tool.description
    others = tool.words[:at] + tool.words[at + 1 :]
    if any(word in v.NEVER_IN_A_READ or word == "add" for word in others) or tool.names(v.MONEY):
        return True
    if WRITE_VERBS[verb] is Kind.RUNS:
        return description.adds or tool.names({"call"}) or bool(arguments.ending_in({"amount"}))
    if verb not in _REMOVING | {"clear", "reset"} and _is_appended_to(tool, at):
        return True
    # `post_update` may post one.
    if description.verb != verb and any(WRITE_VERBS.get(word, Kind.SETS) > Kind.SETS for word in tool.words[:at]):
        return True
    if verb in _REMOVING and arguments.ending_in(_POSITIONS) and tool.names(v.REMADE | {"range", "item", "element"}):
        return True
    if _is_relative(tool, verb):
        return True
    if verb in ("set", "reset", "open") and v.MADE_ANEW & {tool.words[-1], _object_of(tool.words, at)}:
        return True
    # Writing a file "creates" it, and a removal is "destructive". Neither happens twice.
    is_expected = verb in _REMOVING | {"upsert", "download"} or WRITE_VERBS[verb] > Kind.SETS
    adds = description.sends or "import" in description.writes or (description.adds and not is_expected)
    # `close_issue` can add its `comment`, where `update_comment` replaces one.
    increments = arguments.ending_in(_INCREMENTS - {"comment", "note"}.intersection(tool.words))
    return adds or tool.names(v.RELATIVE) or bool(increments)


def _is_relative(tool: Definition, verb: str) -> bool:
    """Whether what the call does depends on the state that it finds, which a first call has changed."""
    arguments, said = tool.arguments, tool.description.words
    if verb in _REMOVING:
        return not said.isdisjoint(("shift", "shifts", "searching"))
    has_steps = arguments.ending_in(_STEPS) or (arguments.ending_in({"update"}) and arguments.mention({"filter"}))
    is_http_patch = verb == "patch" and (tool.names({"http"}) or "http" in said)
    return bool(has_steps) or is_http_patch or (verb == "turn" and not tool.names({"on", "off"}))


def _is_appended_to(tool: Definition, at: int) -> bool:
    """`update_log` adds a line, and `update_status(text)` posts one, since it names nothing to update."""
    subject = _object_of(tool.words, at)
    has_text, has_target = tool.arguments.ending_in({"text", "message"}), tool.arguments.ending_in({"id"})
    return subject in v.RUNNING_TOTALS or (subject == "status" and bool(has_text) and not has_target)


def _may_be_meant_again(tool: Definition, at: int) -> bool:
    """Under plain `once` a model has no way to repeat a call, so a tool gets that only where a repeat is a mistake."""
    verb = tool.words[at]
    if verb in v.ALSO_NOUNS and _may_be_a_read(tool):
        return True
    if tool.names(v.MONEY):
        return False
    # An entry is published again after each edit.
    if verb == "publish" and tool.arguments.ending_in({"id"}) and not has_payload(tool):
        return not tool.arguments.ending_in({"text", "data"})
    if verb in ("create", "add", "append"):
        return _object_of(tool.words, at) in v.REMADE or tool.arguments.mention(("slide", "paragraph"))
    return verb in v.ALSO_NOUNS and tool.description.reads


def _may_be_a_read(tool: Definition) -> bool:
    """`place_details` and `latest_email` name what they give, unless they are given something to write."""
    first, last = tool.words[0], tool.words[-1]
    names_an_answer = last in v.READ_NOUNS or first in v.QUESTIONS | v.RELATIVE
    return names_an_answer and not (has_payload(tool) or tool.arguments.ending_in({last, "text"}))


def _object_of(words: list[str], at: int) -> str:
    """The noun that the verb acts on: `slide` in `add_slide_with_layout` and in `slide_add`."""
    after = list(itertools.takewhile(lambda word: word not in v.PREPOSITIONS, words[at + 1 :]))
    return (after or words[:at] or [""])[-1]
