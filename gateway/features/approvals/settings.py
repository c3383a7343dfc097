"""A rule's `approval`, `tier` and `owners`: which writes wait for a person, and who answers for them."""

from dataclasses import asdict
from typing import Annotated

from pydantic import ValidateAs

from gateway.config import fields
from gateway.config.fields import Choice, Duration, MayBeEmpty, OneOrMany, Section
from gateway.times import HOUR, SECOND


class Tier(Choice):
    """In order of rising risk."""

    READ = "read"
    DRAFT = "draft"
    REVERSIBLE = "reversible"
    HIGH = "high"

    @property
    def rank(self) -> int:
        return list(Tier).index(self)


class AfterApproval(Choice):
    """Whether an approved write waits for the agent's retry, or the gateway sends it."""

    WAIT = "wait"
    SEND = "send"


class Approval(Section):
    when: fields.BeforeCondition | None = None
    """None holds every call."""
    expires: Duration = HOUR
    then: AfterApproval = AfterApproval.WAIT
    by: Annotated[tuple[fields.Name, ...], OneOrMany] = ()
    min_review: Duration = 5 * SECOND


DEFAULT_APPROVAL = Approval()
"""The terms for a call that is held only because its tier is above the autonomy ceiling."""


class OwnersSection(Section):
    business: fields.Line | None = None
    system: fields.Line | None = None
    quality: fields.Line | None = None

    def as_pairs(self) -> tuple[tuple[str, str], ...]:
        return tuple((role, name) for role, name in asdict(self).items() if name)


OwnersByRole = Annotated[tuple[tuple[str, str], ...], ValidateAs(OwnersSection, OwnersSection.as_pairs), MayBeEmpty]
