"""Tells, at the relay, which calls are writes."""

from collections.abc import Mapping

from gateway.catalog.listing import named_tools
from gateway.config.config import ANONYMOUS, Config, Role
from gateway.config.rules import Effect, Rule
from gateway.core.call import classify
from gateway.core.identity import Intent, value_at, without
from gateway.protocol.jsonvalue import JsonObject, as_object
from gateway.tools.drill.books import Write


class Classifier:
    def __init__(self, config: Config, run: str) -> None:
        self._config = config
        self._run = run
        self._annotations: dict[tuple[str, str], JsonObject] = {}

    def learn(self, upstream: str, response: JsonObject) -> None:
        """Remembers the annotations in a list of tools. A gateway that trusts them lists tools before any call."""
        page = as_object(response.get("result"))
        for tool in named_tools(page) if isinstance(page.get("tools"), list) else ():
            self._annotations[upstream, tool["name"]] = as_object(tool.get("annotations"))

    def rule_for(self, upstream: str, tool: str, arguments: JsonObject) -> Rule:
        section = self._config.upstreams[upstream]
        named = section.policy.rule_for(tool)
        if named.origin is None and section.trust_annotations:
            return section.policy.trusting(self._annotations.get((upstream, tool), {}))
        # A request does not say whose it is, so a case that asks is tried for each agent.
        agents = [principal.name for principal in self._config.principals if principal.role is Role.AGENT] or [ANONYMOUS]
        rules = [classify(named, Intent(agent, upstream, tool, arguments, self._run))[0] for agent in agents]
        return next((rule for rule in rules if rule.effect is not Effect.DENY), rules[0])

    def write_in(self, upstream: str, params: JsonObject, headers: Mapping[str, str]) -> Write | None:
        """The write that a tools/call request makes, or None for a read."""
        tool, arguments = params["name"], as_object(params.get("arguments"))
        rule = self.rule_for(upstream, tool, arguments)
        if rule.effect is Effect.READ:
            return None
        if rule.forward_key is None:
            return Write(upstream, tool, arguments, rule)
        if path := rule.forward_key.arg:
            return Write(upstream, tool, without(arguments, (path,)), rule, value_at(arguments, path))
        return Write(upstream, tool, arguments, rule, headers.get(rule.forward_key.header or ""))
