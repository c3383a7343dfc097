"""The settings by which a team's people reach the gateway: `sso`, `slack`, and the formats of webhooks."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import AfterValidator

from gateway.config import fields
from gateway.config.fields import Choice, Duration, OneOrMany, Section
from gateway.config.network import Network
from gateway.times import HOUR

ClaimValues = Annotated[tuple[fields.HeaderValue, ...], OneOrMany]


def _member_id(text: str) -> str:
    if not re.fullmatch(r"[UW][A-Z0-9_]+", text):
        raise ValueError('expected a member id such as U012AB3CD (in Slack, a profile has "Copy member ID")')
    return text


SlackMemberId = Annotated[fields.HeaderValue, AfterValidator(_member_id)]


class WebhookFormat(Choice):
    STANDARD = "standard"
    SLACK = "slack"
    TEAMS = "teams"


class Sso(Section):
    issuer: fields.Url
    client_id: fields.HeaderValue
    client_secret: fields.HeaderValue = field(repr=False)
    approvers: ClaimValues = ()
    operators: ClaimValues = ()
    roles_claim: fields.HeaderValue = "groups"
    principal_claim: fields.HeaderValue | None = None
    scope: fields.HeaderValue | None = None
    session: Duration = HOUR
    ca: fields.Word | None = None


class SlackSection(Section):
    token: fields.Token = field(repr=False)
    signing_secret: fields.Token = field(repr=False)
    channel: fields.HeaderValue
    api_url: fields.Url = "https://slack.com/api/"


@dataclass(frozen=True)
class Slack:
    app: SlackSection
    people: Mapping[str, str]
    """The names of principals, by their Slack member ids."""
    network: Network
