"""Settling, compensating, certifying and exporting a run."""
