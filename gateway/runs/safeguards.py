"""What a policy says about undoing, checking and approving one tool's writes."""

import msgspec

from gateway.config.config import Config, Principal, Role
from gateway.config.rules import Effect
from gateway.features.undo.settings import UndoKind


class Safeguards(msgspec.Struct, frozen=True, kw_only=True):
    """A rule with cases has a safeguard only if each of its writing cases has it."""

    effect: str
    origin: str | None = None
    mode: str = "enforce"
    tier: str | None = None
    reversible: bool = False
    verified: bool = False
    shown: bool = False
    """An approver would see the state or the planned change, and not only the arguments."""
    approval: str = "never"
    """What the rule itself asks for: `always`, `sometimes` or `never`."""
    held_by: tuple[str, ...] = ()
    """Whose `autonomy` holds it for approval: `upstream`, `principal`, both or neither."""
    ignore: tuple[tuple[str, ...], ...] = ()
    owners: dict[str, str] = {}

    @property
    def always_held(self) -> bool:
        return self.mode != "observe" and (self.approval == "always" or bool(self.held_by))


def safeguards_of(config: Config, upstream: str, tool: str, principal: str) -> Safeguards | None:
    """None if the policy has no such upstream, or lets the tool write nothing."""
    if (server := config.upstreams.get(upstream)) is None:
        return None
    rule = server.policy.rule_for(tool)
    writes = [variant for variant in rule.variants if variant.effect not in (Effect.READ, Effect.DENY)]
    if not writes:
        return None
    agent = config.agent_named(principal) or Principal(principal, Role.AGENT)
    tiers = [write.tier for write in writes if write.tier]
    ceilings = {"upstream": server.autonomy, "principal": agent.autonomy}
    always = all(
        write.approval and (write.approval.when is None or write.approval.when.source == "true") for write in writes
    )
    return Safeguards(
        effect=rule.effect.value,
        origin=rule.origin,
        mode=server.mode_for(writes[0], agent).value,
        tier=max(tiers, key=lambda tier: tier.rank).value if len(tiers) == len(writes) else None,
        reversible=all(write.undo and write.undo.kind is UndoKind.REVERSE for write in writes),
        verified=all(write.verify or write.expect for write in writes),
        shown=all(write.before or write.expect for write in writes),
        approval="always" if always else "sometimes" if any(write.approval for write in writes) else "never",
        held_by=tuple(
            whose for whose, tier in ceilings.items() if tier and all(write.is_above(tier) for write in writes)
        ),
        ignore=tuple(path for path in writes[0].ignore if all(path in write.ignore for write in writes)),
        owners=dict(rule.owners),
    )
