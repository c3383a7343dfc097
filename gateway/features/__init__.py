"""One package for each feature: `settings` is its YAML, `rules` is pure, `store` is SQL, and `actions` is async."""
