"""Drafts the rules of tools whose effect depends on an argument: a SQL text, an `action`, or a switch.

Each such rule asks the model to confirm a repeat, except in the cases that it lists.
"""

import re
from collections.abc import Mapping, Sequence

from gateway.protocol.jsonvalue import Json, JsonObject
from gateway.tools.authoring.drafting import vocabulary as v
from gateway.tools.authoring.drafting.arguments import Argument, Arguments
from gateway.tools.authoring.drafting.definition import Definition, Meaning
from gateway.tools.authoring.drafting.draft import CONFIRMED, FIELDS, Draft
from gateway.tools.authoring.drafting.meaning import meaning_of
from gateway.tools.authoring.drafting.vocabulary import Kind, word_set, words_of

_QUERYING = v.LIGHT_VERBS | word_set("query write sql psql graphql")
# `explain_query` can run its statement, but `search_database` and `read_query` say that they do not write.
_LOOKING = v.READ_VERBS - {"explain"} | word_set("search list readonly select")
_OTHER_WRITING_LANGUAGES = word_set("cypher gremlin sparql aql surrealql edgeql n1ql partiql fql")
_ACTION_ARGUMENTS = word_set("action method operation op command subcommand verb mode")
_MANY_JOBS = word_set("manage handle request call")
_USUAL_ACTIONS = ("get", "list", "read", "search")
_HTTP_METHODS = {"GET": Kind.READS, "get": Kind.READS, "HEAD": Kind.READS, "POST": Kind.WRITES}
_CHOICE = re.compile(r"[A-Za-z0-9_. /:-]{1,64}")
_WRITING_SWITCHES = word_set("create delete send mark consume ack acknowledge notify fix apply submit publish")


def for_queries(tool: Definition, meaning: Meaning | None) -> Draft | None:
    """The rule for a tool that runs whatever SQL or GraphQL it is given."""
    named = tool.arguments.ending_in(("sql", "query", "statement"))
    if tool.names({"sql", "psql"}) and not tool.names(v.SHELLS):
        named += tool.arguments.ending_in({"command"})
    texts = [it for it in tool.arguments.all if it.is_free_text and (it in named or it.words == ("sql", "text"))]
    if not texts or not tool.names(_QUERYING) or (meaning and meaning.kind is Kind.ADDS):
        return None
    if tool.names(_LOOKING):
        writes = any(v.is_plain_write_verb(word) and word not in v.LIGHT_VERBS | {"select"} for word in tool.words)
        only_reads = tool.names({"readonly", "select"}) and not writes and not tool.description.writes
        return Draft(FIELDS[Kind.READS], "runs only queries that read") if only_reads else None
    said = tool.description.words.union(tool.words, *(text.words for text in texts))
    if said & _OTHER_WRITING_LANGUAGES or not all(text.can_be_named for text in texts):
        return Draft(CONFIRMED, "runs queries that can write")
    if "graphql" in said:
        test, reason = "!string({}).contains('mutation')", "runs GraphQL, where only a mutation writes"
    elif said & v.SQL or not (tool.description.reads or _is_a_search(tool, meaning)):
        test, reason = "is_sql_read({})", "runs SQL, where only a plain read is safe to repeat"
    else:
        return None
    given = " || ".join(map(_has, texts))
    if len(texts) == 1:
        return _read_when(f"{given} && {test.format(_value(texts[0]))}", reason)
    each = (f"(!({_has(text)}) || {test.format(_value(text))})" for text in texts)
    return _read_when(" && ".join((f"({given})", *each)), reason)


def _is_a_search(tool: Definition, meaning: Meaning | None) -> bool:
    """`query_logs` says what it looks at, and `query` does not."""
    return bool(meaning and meaning.kind is Kind.READS and tool.words[0] == "query" and tool.words[1:])


def for_switches(tool: Definition, meaning: Meaning | None) -> Draft | None:
    """The rule for a read that a switch such as `mark_as_read` or `auto_fix` turns into a write."""
    switches = [
        argument
        for argument in tool.arguments.all
        if "boolean" in argument.types
        and next((word for word in argument.words if word not in ("auto", "should")), None) in _WRITING_SWITCHES
    ]
    if not (switches and meaning and meaning.kind <= Kind.SETS):
        return None
    if meaning.kind is Kind.SETS and not any(it.words[0] in ("send", "submit", "publish") for it in switches):
        return None
    if meaning.kind is Kind.SETS or not all(switch.can_be_named for switch in switches):
        return Draft(CONFIRMED, "a switch can make it add an effect")
    off = (f"({_is_one_of(it, [False], by_default=it.schema.get('default') is not True)})" for it in switches)
    return _read_when(" && ".join(off), f"reads, unless {switches[0].name} is set")


def _read_when(condition: str, reason: str) -> Draft:
    return Draft(CONFIRMED | {"cases": [{"when": condition, "effect": "read"}]}, reason)


def for_actions(tool: Definition, meaning: Meaning | None) -> Draft | None:
    """The rule for a tool that does one of several jobs, chosen by an argument such as `action`."""
    named = meaning.kind if meaning else None
    for argument in tool.arguments.ending_in(_ACTION_ARGUMENTS):
        kinds = _kinds_of_choices(tool, argument, named)
        if _chooses_the_job(tool, argument, kinds, named):
            return _with_cases(argument, kinds, named)
    return None


def _kinds_of_choices(tool: Definition, argument: Argument, named: Kind | None) -> Mapping[str, Kind | None]:
    is_http = not argument.choices or any(str(choice).upper() in _HTTP_METHODS for choice in argument.choices)
    if argument.words[-1] == "method" and is_http and tool.arguments.mention(("url", "path", "endpoint", "uri")):
        return _HTTP_METHODS
    is_open = argument.words[-1] in ("action", "operation") and (named is None or tool.names(_MANY_JOBS))
    choices = argument.choices or (_USUAL_ACTIONS if is_open else ())
    return {it: _kind_of_choice(tool, it) for it in choices if isinstance(it, str) and _CHOICE.fullmatch(it)}


def _kind_of_choice(tool: Definition, choice: str) -> Kind | None:
    words, plain = words_of(choice), tool.undescribed()
    meaning = meaning_of(Definition(words, plain.description, Arguments({})))
    if meaning and meaning.kind is not Kind.READS:
        # What a repeat does depends on what the tool acts on.
        meaning = meaning_of(plain.with_name(words + [word for word in tool.words if word not in _MANY_JOBS]))
    return meaning.kind if meaning else None


def _chooses_the_job(
    tool: Definition, argument: Argument, kinds: Mapping[str, Kind | None], named: Kind | None
) -> bool:
    reads, writes = Kind.READS in kinds.values(), any(kind not in (None, Kind.READS) for kind in kinds.values())
    if argument.words[-1] == "mode":
        return named in (Kind.READS, Kind.SETS) and any(v.NEVER_IN_A_READ.intersection(words_of(it)) for it in kinds)
    if named is Kind.READS:
        # An audit log may be filtered by `action: delete`.
        return writes and (reads or argument.required or not tool.description.reads)
    if named is Kind.SETS:
        return writes
    return (named is None or (named is not Kind.ADDS and tool.names(_MANY_JOBS))) and (reads or writes)


def _with_cases(argument: Argument, kinds: Mapping[str, Kind | None], named: Kind | None) -> Draft:
    if not argument.can_be_named:
        return Draft(CONFIRMED, "does several jobs")
    default = argument.schema.get("default")
    unsaid = None if argument.required else named if default is None else kinds.get(str(default))
    cases: list[JsonObject] = []
    for kind in (Kind.READS, Kind.SETS, Kind.RUNS, Kind.ADDS):
        choices = [choice for choice in kinds if kinds[choice] is kind]
        if (choices or unsaid is kind) and (kind is not Kind.ADDS or named is not Kind.READS):
            # A case that writes would otherwise inherit the rule's `confirm`.
            fields = FIELDS[kind] | ({} if kind is Kind.READS else {"on_repeat": "replay"})
            cases.append({"when": _is_one_of(argument, choices, by_default=unsaid is kind)} | fields)
    return Draft(CONFIRMED | ({"cases": cases} if cases else {}), f"does several jobs, chosen by {argument.name}")


def _has(argument: Argument) -> str:
    return f"has(args.{argument.name})" if argument.is_field else f"'{argument.name}' in args"


def _value(argument: Argument) -> str:
    return f"args.{argument.name}" if argument.is_field else f"args['{argument.name}']"


def _is_one_of(argument: Argument, values: Sequence[Json], *, by_default: bool) -> str:
    listed = ", ".join("false" if value is False else f"'{value}'" for value in values)
    test = f"{_value(argument)} in [{listed}]"
    if not by_default:
        return f"{_has(argument)} && {test}"
    return f"!({_has(argument)})" + (f" || {test}" if values else "")
