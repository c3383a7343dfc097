"""Each upstream's tools, as the policy sees them, and the switch that stops its writes."""

import asyncio
import contextlib
import textwrap
import time
from dataclasses import dataclass, field

from gateway.catalog.listing import rule_for_listed
from gateway.config import pins, tool_patterns, yaml_text
from gateway.config.config import ANONYMOUS, Config, HttpServer, Policy, UpstreamConfig
from gateway.config.rules import Effect, Rule
from gateway.db.sql import Transaction
from gateway.features.probes import observation_store
from gateway.ledger import stops
from gateway.operator import actions, resolutions
from gateway.operator.api import switches
from gateway.operator.console import notices
from gateway.operator.console.page import ConsolePage, PageRequest, Redirect, Render, refusing_stale_forms
from gateway.pipeline.gateway import Gateway
from gateway.protocol.jsonvalue import JsonObject
from gateway.tools.authoring import pinning
from gateway.tools.authoring.drafting.draft import Draft
from gateway.tools.authoring.learning.judging import describe
from gateway.tools.authoring.policy_check import named_rules
from gateway.tools.authoring.suggestions import drafts_for, is_unclassified, rule_lines
from gateway.tools.authoring.tool_listing import Tools
from gateway.tools.input_files import BadInput
from gateway.upstreams import survey
from gateway.upstreams.oauth.store import has_any_sign_in, has_own_token
from gateway.upstreams.transport import SIGN_IN_NEEDED, UpstreamFailure
from gateway.upstreams.upstream import Upstream

PER_PAGE = 200

_FRESH_SECONDS = 60
_PATIENCE_SECONDS = 5
_SAFEGUARDS = ("key", "forward_key", "allow", "sums", "before", "approval", "learn", "verify", "undo")
_TOOLS_INDENT = 6
_FIRST = ("changed", "withdrawn", "conflict", "unclassified", None)


@dataclass(frozen=True, slots=True)
class _ToolListing:
    of: UpstreamConfig
    task: asyncio.Task[Tools | str]
    began: float = field(default_factory=time.monotonic)
    drafts: dict[Policy, dict[str, Draft | None]] = field(default_factory=dict)
    """Drafting takes a millisecond for each tool. A reload makes a new policy, which gets drafts of its own."""

    def drafts_for(self, upstream: UpstreamConfig, tools: Tools) -> dict[str, Draft | None]:
        if upstream.policy not in self.drafts:
            self.drafts[upstream.policy] = drafts_for(upstream, tools)
        return self.drafts[upstream.policy]

    def serves_for(self, upstream: UpstreamConfig) -> bool:
        fresh = not self.task.done() or time.monotonic() - self.began < _FRESH_SECONDS
        return fresh and self.of.server == upstream.server


@dataclass(frozen=True, slots=True)
class _Tool:
    name: str
    rule: Rule
    flag: str | None = None
    listed: JsonObject = field(default_factory=dict)

    @property
    def safeguards(self) -> list[str]:
        return [name for name in _SAFEGUARDS if any(getattr(variant, name) for variant in self.rule.variants)]


async def show(request: PageRequest) -> Render:
    config, surveys = request.gateway.config, _tool_listings(request)
    chosen, text, skip = (
        request.choice("upstream", list(surveys)),
        request.query.get("tool", ""),
        request.number("skip"),
    )
    await asyncio.wait([listing.task for listing in surveys.values()], timeout=_PATIENCE_SECONDS)
    listed = {name: listing for name, listing in surveys.items() if chosen in (None, name)}
    sections = await asyncio.to_thread(
        lambda: [_section(config, config.upstreams[name], listing, text, skip or 0) for name, listing in listed.items()]
    )
    stopped = {stop["upstream"]: stop for stop in (await switches.list_switches(request.for_api()))["items"]}

    def offers(tx: Transaction) -> dict[str | None, list[str]]:
        return {
            name: request.offered(resolutions.switch_causes(tx, name), actions.STOP_WRITES, actions.RESUME_WRITES)
            for name in (None, *surveys, *stopped)
        }

    def learned(tx: Transaction) -> dict[tuple[str, str], list[str]]:
        return {
            (section["upstream"].name, tool.name): [
                f"`{summary.probe.tool}`: {describe(summary)}"
                for summary in observation_store.summaries(tx, config, section["upstream"].name, tool.name)
            ]
            for section in sections
            for tool in section["tools"]
            if tool.rule.learn and not tool.rule.verify
        }

    switched = await request.gateway.ledger.read(stops.switches)
    facts = {
        "notice": request.done and notices.after_write_switch(switched, stopping=request.done == "stop"),
        "learned": await request.gateway.ledger.read(learned),
        "sign_ins": {name: await _sign_ins(request.gateway, name) for name in listed},
        "sections": sorted(sections, key=lambda section: not section["flagged"]),
        "upstreams": list(surveys),
        "stops": stopped,
        "offers": await request.gateway.ledger.read(offers),
    }
    return Render("tools", facts)


async def _sign_ins(gateway: Gateway, name: str) -> dict[str, bool]:
    """For each configured caller that has signed in to the upstream or been asked to, whether it has a token."""
    config, store = gateway.config, gateway.sign_ins
    server = config.upstreams[name].server
    if store is None or not isinstance(server, HttpServer) or has_own_token(server):
        return {}
    if not await gateway.ledger.read(has_any_sign_in):
        return {}
    from gateway.upstreams.oauth.sign_in import SignIn

    sign_in, found = SignIn(name, server, store), {}
    for caller in (ANONYMOUS, *(principal.name for principal in config.principals)):
        if (has_token := await sign_in.has_token_since(caller, 0)) or await sign_in.last_challenge(caller):
            found[caller] = has_token
    return found


def _tool_listings(request: PageRequest) -> dict[str, _ToolListing]:
    """Each upstream's listing of tools. A listing is reused for a while, since a stdio server's starts a process."""
    state, gateway = request.http.app.state, request.gateway

    def survey_of(upstream: UpstreamConfig) -> _ToolListing:
        kept: _ToolListing | None = getattr(state, "surveys", {}).get(upstream.name)
        return (
            kept
            if kept and kept.serves_for(upstream)
            else _ToolListing(upstream, gateway.spawn(_list(gateway.upstreams[upstream.name])))
        )

    state.surveys = surveys = {name: survey_of(upstream) for name, upstream in gateway.config.upstreams.items()}
    return surveys


async def _list(upstream: Upstream) -> Tools | str:
    tools: Tools = {}
    try:
        for era in await survey.list_tools_as_clients_see_them(upstream):
            for tool in era:
                tools.setdefault(tool["name"], []).append(tool)
    except (UpstreamFailure, OSError) as error:
        return str(error)
    return tools


def _section(config: Config, upstream: UpstreamConfig, listing: _ToolListing, text: str, skip: int) -> JsonObject:
    """With no list from the server, the policy's own rules are shown."""
    found = listing.task.result() if listing.task.done() else None
    if isinstance(found, dict):
        tools = [_tool_row(upstream, name, found.get(name, [])) for name in {*found, *upstream.pins}]
    else:
        tools = [_Tool(name, rule) for name, rule in dict(named_rules(upstream.policy)).items()]
    tools = sorted(
        (tool for tool in tools if text.lower() in tool.name.lower()),
        key=lambda tool: (_FIRST.index(tool.flag), tool.name),
    )
    shown, changes = tools[skip : skip + PER_PAGE], {}
    changed = [tool.name for tool in shown if tool.flag == "changed"]
    if changed and isinstance(found, dict):
        with contextlib.suppress(BadInput):
            differences = pinning.pin(config.pins_file, {upstream.name: found}, changed, write=False)
            changes = {difference["tool"]: difference["fields"] for difference in differences}
    unclassified = {tool.name for tool in shown if tool.flag == "unclassified"}
    drafts = listing.drafts_for(upstream, found) if unclassified and isinstance(found, dict) else {}
    drafts = {name: draft for name, draft in drafts.items() if name in unclassified}
    return {
        "upstream": upstream,
        "pending": found is None,
        "wants_sign_in": found == SIGN_IN_NEEDED,
        "failure": found if isinstance(found, str) else None,
        "total": len(tools),
        "flagged": sum(tool.flag is not None for tool in tools),
        "tools": shown,
        "next": skip + PER_PAGE if len(tools) > skip + PER_PAGE else None,
        "changes": changes,
        "to_deny": "".join(_denial(name) for name in changed),
        "to_classify": rule_lines(drafts, _TOOLS_INDENT),
        "drafts": drafts,
    }


def _tool_row(upstream: UpstreamConfig, name: str, eras: list[JsonObject]) -> _Tool:
    listed = eras[0] if eras else {"name": name}
    rule = rule_for_listed(upstream.policy, listed, trusted=upstream.trust_annotations)
    flags = {
        "withdrawn": not eras,
        "changed": name in upstream.pins
        and any(pins.digest_of(definition) not in upstream.pins[name] for definition in eras),
        "conflict": rule.conflict,
        "unclassified": is_unclassified(upstream, listed),
    }
    return _Tool(name, rule, next((flag for flag, raised in flags.items() if raised), None), listed)


def _denial(tool: str) -> str:
    """A rule to paste, in ASCII so that its name hides nothing."""
    rule = yaml_text.mapping({tool_patterns.literal(tool): Effect.DENY.value}, in_ascii=True)
    return textwrap.indent(rule, " " * _TOOLS_INDENT)


async def switch(request: PageRequest) -> Redirect:
    stop, body = request.form["action"] == "stop", request.note_body | {"upstream": request.form.get("upstream")}
    await request.take(actions.STOP_WRITES if stop else actions.RESUME_WRITES, body)
    return Redirect()


PAGES = [
    refusing_stale_forms(
        ConsolePage("/tools", show, {"stop": switch, "resume": switch}), lambda tx, _: stops.switches(tx), "resume"
    )
]
