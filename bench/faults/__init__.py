"""Counts effects under faults, with no gateway and with three policies."""
