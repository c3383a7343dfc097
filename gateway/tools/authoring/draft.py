"""Writes the text of a first onceward.yaml. Whatever a server or a client's file says stays text in it."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from gateway.config.rules import Effect
from gateway.text import escaped
from gateway.tools.authoring import patterns
from gateway.tools.authoring.clients import Server
from gateway.tools.authoring.variables import Variable
from gateway.tools.authoring.yaml_text import scalar

LISTEN = "127.0.0.1:8484"

_LONGEST_KEY = 1000
_CLAIMS = {
    Effect.READ: "the server says that it only reads",
    Effect.IDEMPOTENT: "the server says that a repeat is harmless",
    Effect.ONCE: "the server says that it writes",
}
_HEAD = f"""\
# Onceward's configuration. After an edit, run `onceward policy check --live`.
#
# Each tool has an effect. One that no rule names is `once`, so its repeats get the first answer, even if it only reads.
#   read        changes nothing, and is always forwarded
#   idempotent  sets a state, so sending it again is harmless
#   repeatable  each call adds an effect, and identical calls are normal
#   once        each call adds an effect, and an identical call is a mistake
#   deny        refused, and left out of the list of tools

listen: {LISTEN}
# To stop nothing at first, write `observe`, and see what would be stopped with `onceward policy observed`.
# To send no write at all, and only record them, write `shadow`.
mode: enforce

# Room for a long day's work, and an end to a runaway. A run that no caller names ends after 30 idle minutes.
budgets:
  run: {{calls: 5000, writes: 1000}}

# The third identical call with the same result gets a warning, and the sixth is refused. Give a tool that is meant to
# be polled `poll: true`. Where several agents share this gateway and name no runs, set `unnamed_runs: false`.
loops: {{warn: 3, block: 5, unnamed_runs: true}}
"""


@dataclass(frozen=True)
class Surveyed:
    server: Server
    problem: str | None = None
    """Why its tools are not known."""
    tools: int = 0
    preset: str | None = None
    suggested: Mapping[str, Effect | None] = field(default_factory=dict)
    """For each tool that the preset leaves out, what its annotations suggest."""
    stderr: tuple[str, ...] = ()
    """The last lines of a failed server. They are shown and never written, since they may hold a secret."""


def config_text(surveyed: Iterable[Surveyed], variables: Mapping[str, Variable], *, accept: bool) -> str:
    lines = [_HEAD]
    if variables:
        lines += ["# Set these in the gateway's environment:"]
        lines += [*(_comment(f"  {name}: {variable.meaning}") for name, variable in variables.items()), ""]
    lines.append("upstreams:")
    for item in surveyed:
        lines += [*server_lines(item.server), *(f"    {line}" for line in _policy_lines(item, accept)), ""]
    return "\n".join(lines)


def server_lines(server: Server) -> Iterator[str]:
    yield f"  {scalar(server.name)}:"
    yield from (f"    {_comment(f'Note: {note}.')}" for note in server.notes)
    for name, value in server.settings.items():
        if isinstance(value, list):
            yield f"    {name}: [{', '.join(map(scalar, value))}]"
        elif isinstance(value, str):
            yield f"    {name}: {scalar(value)}"
        elif value:
            yield f"    {name}:"
            yield from (f"      {scalar(key)}: {scalar(item)}" for key, item in value.items())


def _policy_lines(item: Surveyed, accept: bool) -> Iterator[str]:
    if item.problem:
        yield _comment(f"Its tools could not be listed, so each is `once`: {item.problem}")
    if item.preset:
        yield f"policy: [{scalar(item.preset)}]  # has rules for {item.tools - len(item.suggested)} of {item.tools} tools"
    yield "tools:"
    if not item.suggested:
        yield '  # Your own rules go here, as in "get_*": read'
    elif not accept or None in item.suggested.values():
        yield "  # Check what each tool does, correct its effect, and remove the #. A server's word may be wrong."
    for tool, effect in item.suggested.items():
        if len(key := scalar(patterns.literal(tool))) > _LONGEST_KEY:
            yield f"  # A tool's name is too long for a rule. It starts {scalar(tool[:40])}"
        else:
            note = _CLAIMS[effect] if effect else "the server does not say"
            yield f"  {'' if accept and effect else '# '}{key}: {effect or Effect.ONCE}  # {note}"


def _comment(text: str) -> str:
    return f"# {escaped(text)}"
