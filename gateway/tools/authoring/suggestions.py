"""The rules that `policy suggest` and the console offer for a server's tools that have none."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from gateway.catalog.listing import rule_for_listed
from gateway.config.config import UpstreamConfig
from gateway.config.rules import Effect
from gateway.protocol.jsonvalue import JsonObject
from gateway.tools.authoring.drafting.draft import Draft, review_order, rule_line
from gateway.tools.authoring.drafting.rules import draft_rules

if TYPE_CHECKING:
    # It would bring in the transports and the ledger, which `policy check` does without.
    from gateway.tools.authoring.tool_listing import Tools


def is_unclassified(upstream: UpstreamConfig, tool: JsonObject) -> bool:
    """`default: deny` is a decision about every other tool, and so are annotations that are trusted."""
    rule = rule_for_listed(upstream.policy, tool, trusted=upstream.trust_annotations)
    return rule is upstream.policy.default and rule.effect is not Effect.DENY


def is_read_in(upstream: UpstreamConfig, tool: str) -> bool:
    """Whether a probe may call the tool, with some arguments at least."""
    return any(variant.effect is Effect.READ for variant in upstream.policy.rule_for(tool).variants)


def drafts_for(upstream: UpstreamConfig, tools: "Tools") -> dict[str, Draft | None]:
    """A draft, or None, for each unclassified tool. The risky ones come first."""
    # A tool that is left to its annotations has no rule, and so cannot be a draft's probe either.
    known = {
        name: eras
        for name, eras in tools.items()
        if upstream.policy.rule_for(name).origin or is_unclassified(upstream, eras[0])
    }
    drafts = draft_rules(known, upstream.policy)
    return dict(sorted(drafts.items(), key=lambda entry: review_order(entry[1])))


def rule_lines(drafts: Mapping[str, Draft | None], indent: int = 0) -> str:
    return "".join(f"{' ' * indent}{rule_line(tool, draft)}\n" for tool, draft in drafts.items())
