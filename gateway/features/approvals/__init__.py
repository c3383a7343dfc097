"""Holding a write until a person approves it."""
