"""Decides which rule to draft for a tool: its effect, its cases, `poll` and `forward_key`."""

import re
from collections.abc import Iterator, Mapping, Sequence

from gateway.config.config import Policy
from gateway.config.rules import Effect
from gateway.protocol.jsonvalue import Json, JsonObject, as_object
from gateway.tools.authoring.drafting import vocabulary
from gateway.tools.authoring.drafting.arguments import Argument, Arguments
from gateway.tools.authoring.drafting.descriptions import read_description
from gateway.tools.authoring.drafting.draft import Draft
from gateway.tools.authoring.drafting.meaning import Definition, Meaning, meaning_of
from gateway.tools.authoring.drafting.vocabulary import Kind, words_of

_CONFIRMED: JsonObject = {"effect": "once", "on_repeat": "confirm"}
_FIELDS: dict[Kind, JsonObject] = {
    Kind.READS: {"effect": "read"},
    Kind.SETS: {"effect": "idempotent"},
    Kind.RUNS: {"effect": "repeatable"},
    Kind.WRITES: _CONFIRMED,
    Kind.ADDS: {"effect": "once"},
}
_LONGEST_NAME = 200
_PROTOCOL_DEFAULTS = {"readOnlyHint": False, "destructiveHint": True, "idempotentHint": False, "openWorldHint": True}
_FEWEST_TO_TELL_DEFAULTS = 3
_ACTION_ARGUMENTS = ("action", "method", "operation", "op", "command", "subcommand", "verb", "mode")
_USUAL_ACTIONS = ("get", "list", "read", "search", "create")
_CHOICE = re.compile(r"[A-Za-z0-9_. /:-]{1,64}")
_WRITING_SWITCHES = frozenset("create delete send mark consume ack acknowledge notify fix apply submit publish".split())
_KEY_NAMES = re.compile(r"(x )?idempoten(cy|ce|t) ?(key|token|id)")
_FORWARDED_KEY_LENGTH = 29


def draft_rules(tools: Mapping[str, Sequence[JsonObject]], policy: Policy) -> dict[str, Draft | None]:
    """A draft, or None, for each of one server's tools that `policy` does not name.

    `tools` gives each tool's definition in every protocol era that lists it.
    """
    # Some SDKs fill in the protocol's defaults for every tool. Such annotations say nothing about any of them.
    unannotated = len(tools) >= _FEWEST_TO_TELL_DEFAULTS and all(
        _PROTOCOL_DEFAULTS.items() <= as_object(tool.get("annotations")).items()
        for eras in tools.values()
        for tool in eras
    )
    drafts = {}
    for name, eras in tools.items():
        if policy.rule_for(name).origin is None:
            first, *others = (draft_rule(tool | {"annotations": {}} if unannotated else tool) for tool in eras)
            drafts[name] = first if all(other == first for other in others) else None
    return drafts


def draft_rule(tool: JsonObject) -> Draft | None:
    """The rule for a tool as its server lists it, or None where the definition leaves a doubt."""
    if len(tool["name"]) > _LONGEST_NAME:
        return None
    text = tool.get("description")
    description = read_description(text if isinstance(text, str) else "")
    definition = Definition(words_of(tool["name"]), description, Arguments(as_object(tool.get("inputSchema"))))
    meaning = meaning_of(definition)
    draft = _for_queries(definition, meaning) or _for_actions(definition, meaning) or _for_one_job(definition, meaning)
    return _with_forwarded_key(_heeding(as_object(tool.get("annotations")), draft), definition.arguments)


def _for_one_job(tool: Definition, meaning: Meaning | None) -> Draft | None:
    if meaning is None:
        return None
    fields = _FIELDS[meaning.kind]
    if meaning.kind is Kind.READS and (switches := list(_writing_switches(tool.arguments))):
        if not all(switch.can_be_named for switch in switches):
            return None
        when = " && ".join(f"({_is_one_of(it, [False], it.schema.get('default') is not True)})" for it in switches)
        return _read_when(when, f"reads, unless {switches[0].name} is set")
    waits = meaning.kind is Kind.READS and tool.names(vocabulary.AWAITED)
    pages = meaning.kind <= Kind.RUNS and tool.names(frozenset(("next", "scroll", "wait")))
    return (
        Draft(fields | {"poll": True}, f"{meaning.reason}, and is polled")
        if waits or pages
        else Draft(fields, meaning.reason)
    )


def _writing_switches(arguments: Arguments) -> Iterator[Argument]:
    """Switches such as `mark_as_read` and `auto_fix`."""
    for argument in arguments.all:
        verb = next((word for word in argument.words if word not in ("auto", "should")), None)
        if "boolean" in argument.types and verb in _WRITING_SWITCHES:
            yield argument


def _read_when(condition: str, reason: str) -> Draft:
    return Draft(_CONFIRMED | {"cases": [{"when": condition, "effect": "read"}]}, reason)


def _for_queries(tool: Definition, meaning: Meaning | None) -> Draft | None:
    """The rule for a tool that runs whatever SQL or GraphQL it is given."""
    texts = [it for it in tool.arguments.ending_in(("sql", "query", "statement")) if it.is_free_text]
    runs = frozenset((*vocabulary.LIGHT_VERBS, "query", "write", "sql", "graphql"))
    # `explain_query` can run its statement, but `search_database` and `read_query` say that they do not write.
    looks = tool.names(vocabulary.READ_VERBS - {"explain"} | {"search", "list", "readonly", "select"})
    if not texts or not tool.names(runs) or (meaning and meaning.kind is Kind.ADDS):
        return None
    if looks:
        writes = any(vocabulary.is_plain_write_verb(word) and word not in (*runs, "select") for word in tool.words)
        return None if writes or meaning is None or meaning.kind is Kind.READS else _named_as_read_only(tool)
    said = tool.description.words.union(tool.words, *(text.words for text in texts))
    if not all(text.can_be_named for text in texts):
        return Draft(_CONFIRMED, "runs queries")
    if said & {"cypher", "gremlin", "sparql"}:
        return Draft(_CONFIRMED, "runs queries")
    if "graphql" in said:
        test, reason = "!string({}).contains('mutation')", "runs GraphQL, where only a mutation writes"
    elif said & vocabulary.SQL or not tool.description.reads:
        test, reason = "is_sql_read({})", "runs SQL, where only a plain read is safe to repeat"
    else:
        return None
    given = " || ".join(_has(text) for text in texts)
    if len(texts) == 1:
        return _read_when(f"{given} && {test.format(_value(texts[0]))}", reason)
    each = (f"(!({_has(text)}) || {test.format(_value(text))})" for text in texts)
    return _read_when(" && ".join((f"({given})", *each)), reason)


def _named_as_read_only(tool: Definition) -> Draft | None:
    return None if tool.description.writes else Draft(_FIELDS[Kind.READS], "runs only queries that read")


def _for_actions(tool: Definition, meaning: Meaning | None) -> Draft | None:
    """The rule for a tool that does one of several jobs, chosen by an argument such as `action`."""
    for argument in tool.arguments.ending_in(_ACTION_ARGUMENTS):
        is_http = argument.words[-1] == "method" and tool.arguments.mention(("url", "path", "endpoint", "uri"))
        is_open = argument.words[-1] in ("action", "operation") and (meaning is None or tool.names(_MANY_JOBS))
        choices = argument.choices or (("GET", "get", "POST") if is_http else _USUAL_ACTIONS if is_open else ())
        kinds = {choice: _kind_of_action(tool, choice) for choice in choices if isinstance(choice, str)}
        writes = any(kind and kind >= Kind.SETS for kind in kinds.values())
        if meaning is None:
            is_a_choice_of_jobs = argument.words[-1] != "mode" and (writes or Kind.READS in kinds.values())
        elif meaning.kind is Kind.ADDS or (tool.names(vocabulary.MONEY) and meaning.kind is not Kind.READS):
            is_a_choice_of_jobs = False
        elif argument.words[-1] == "mode":
            is_a_choice_of_jobs = meaning.kind <= Kind.SETS and Kind.ADDS in kinds.values()
        else:
            is_a_choice_of_jobs = writes and (meaning.kind <= Kind.SETS or tool.names(_MANY_JOBS))
        if is_a_choice_of_jobs:
            return _with_cases(argument, kinds, meaning)
    return None


_MANY_JOBS = frozenset(("manage", "handle", "request", "call"))


def _kind_of_action(tool: Definition, choice: str) -> Kind | None:
    words = words_of(choice[:_LONGEST_NAME])
    if choice in ("PUT", "PATCH", "DELETE", "POST"):
        return Kind.WRITES
    meaning = meaning_of(Definition(words, read_description(""), Arguments({})))
    if meaning and meaning.kind in (Kind.SETS, Kind.RUNS):
        # Whether setting or deleting is harmless to repeat depends on what the tool acts on.
        nouns = [word for word in tool.words if word not in _MANY_JOBS]
        meaning = meaning_of(Definition(words + nouns, read_description(""), tool.arguments))
    return meaning.kind if meaning else None


def _with_cases(argument: Argument, kinds: Mapping[str, Kind | None], named: Meaning | None) -> Draft:
    if not argument.can_be_named:
        return Draft(_CONFIRMED, "does several jobs")
    default, cases = argument.schema.get("default"), []
    for kind in (Kind.READS, Kind.SETS, Kind.RUNS, Kind.ADDS):
        if choices := [choice for choice in kinds if kinds[choice] is kind and _CHOICE.fullmatch(choice)]:
            by_default = default in choices or (default is None and named is not None and named.kind is kind)
            fields = _FIELDS[kind] | ({"on_repeat": "replay"} if kind is Kind.ADDS else {})
            cases.append({"when": _is_one_of(argument, choices, by_default and not argument.required)} | fields)
    return Draft(_CONFIRMED | ({"cases": cases} if cases else {}), f"does several jobs, chosen by {argument.name}")


def _has(argument: Argument) -> str:
    return f"has(args.{argument.name})" if _is_field(argument) else f"'{argument.name}' in args"


def _value(argument: Argument) -> str:
    return f"args.{argument.name}" if _is_field(argument) else f"args['{argument.name}']"


def _is_field(argument: Argument) -> bool:
    return argument.name.isidentifier()


def _is_one_of(argument: Argument, values: Sequence[Json], by_default: bool) -> str:
    listed = ", ".join("false" if value is False else f"'{value}'" for value in values)
    test = f"{_value(argument)} in [{listed}]"
    return f"!({_has(argument)}) || {test}" if by_default else f"{_has(argument)} && {test}"


def _heeding(annotations: JsonObject, draft: Draft | None) -> Draft | None:
    """Drops a draft that the server's annotations speak against. They never loosen one."""
    reads = annotations.get("readOnlyHint")
    if draft is None or reads is True:
        return draft
    if draft.effect is Effect.READ and (reads is False or annotations.get("destructiveHint") is True):
        return None
    if draft.effect is Effect.IDEMPOTENT and annotations.get("idempotentHint") is False:
        return Draft(_CONFIRMED, "the server says that a repeat adds an effect")
    return draft


def _with_forwarded_key(draft: Draft | None, arguments: Arguments) -> Draft | None:
    """A tool that takes an idempotency key writes, whatever its name. Nothing says how long the server keeps one."""
    parents = [it for it in arguments.all if it.required and it.can_be_named]
    paths = [("", arguments), *((f"{parent.name}.", arguments.inside(parent)) for parent in parents)]
    for prefix, key in ((prefix, it) for prefix, inner in paths for it in inner.all):
        if _KEY_NAMES.fullmatch(" ".join(key.words)):
            if draft is None or draft.effect in (Effect.READ, Effect.IDEMPOTENT):
                draft = Draft(_CONFIRMED, "writes")
            if _takes_any_key(key):
                fields = draft.fields | {"forward_key": {"arg": prefix + key.name}}
                return Draft(fields, f"{draft.reason}; add `within` if the server honours its key")
    return draft


def _takes_any_key(key: Argument) -> bool:
    longest = key.schema.get("maxLength")
    too_short = isinstance(longest, int) and longest < _FORWARDED_KEY_LENGTH
    return key.can_be_named and key.is_free_text and not too_short and not key.schema.keys() & {"pattern", "format"}
