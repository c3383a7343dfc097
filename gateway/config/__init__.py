"""Turns YAML into a checked Config: document.py reads it, sections.py and rules.py declare its fields, build.py
puts them together, and load.py runs those steps. A feature's own fields are in features/NAME/settings.py.
"""
