"""Drafts a rule for a tool from its definition, offline and with no model. Start at `rules.py`."""
