"""Runs a user's agent under injected faults. Nothing that serves imports this package."""
