"""One package for each feature.

In each, `settings` is its YAML, `rules` is pure, `store` is SQL, `checks` can stop a call, and `actions` is async.
"""
