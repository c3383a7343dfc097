"""Probes that are learned: pairs writes with reads, and turns what those reads saw into rules."""
