"""Compensating a run's writes."""
