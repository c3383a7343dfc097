"""Former names, until their importers use the new ones."""

from gateway.config.fields import NamedExpressions as Formulas
from gateway.features.approvals.settings import AfterApproval as Then
from gateway.features.approvals.settings import Approval, Tier
from gateway.features.probes.settings import Before, Probe, Verify
from gateway.features.undo.settings import Undo, UndoKind

__all__ = ["Approval", "Before", "Formulas", "Probe", "Then", "Tier", "Undo", "UndoKind", "Verify"]
