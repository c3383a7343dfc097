"""A former name, until its importer uses the new one."""

from gateway.features.approvals.settings import DEFAULT_APPROVAL as USUAL_APPROVAL

__all__ = ["USUAL_APPROVAL"]
