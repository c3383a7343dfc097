"""The fields of onceward.yaml and of a policy file."""

from gateway.config.schema.checks import (
    ApprovalSection,
    BeforeSection,
    Compiled,
    ForwardKeySection,
    OwnersSection,
    UndoSection,
    VerifySection,
)
from gateway.config.schema.gateway import (
    ConfigFile,
    GrantFields,
    JwtSection,
    LimitsSection,
    OAuthSection,
    PrincipalSection,
    TlsSection,
    UpstreamSection,
    WebhookSection,
)
from gateway.config.schema.sections import Section
from gateway.config.schema.spending import (
    BudgetsSection,
    LoopsSection,
    PriceSection,
    PrincipalBudgetSection,
    RunBudgetSection,
)
from gateway.config.schema.tools import (
    CaptureSection,
    CaseSection,
    KeySection,
    PolicyFile,
    RuleFields,
    RuleSection,
    ShortKeySection,
    SumSection,
)

__all__ = [
    "ApprovalSection",
    "BeforeSection",
    "BudgetsSection",
    "CaptureSection",
    "CaseSection",
    "Compiled",
    "ConfigFile",
    "ForwardKeySection",
    "GrantFields",
    "JwtSection",
    "KeySection",
    "LimitsSection",
    "LoopsSection",
    "OAuthSection",
    "OwnersSection",
    "PolicyFile",
    "PriceSection",
    "PrincipalBudgetSection",
    "PrincipalSection",
    "RuleFields",
    "RuleSection",
    "RunBudgetSection",
    "Section",
    "ShortKeySection",
    "SumSection",
    "TlsSection",
    "UndoSection",
    "UpstreamSection",
    "VerifySection",
    "WebhookSection",
]
