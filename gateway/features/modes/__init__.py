"""Observe mode, which stops nothing, and shadow mode, which sends nothing."""
