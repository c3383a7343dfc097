"""Authenticates callers and operators."""
