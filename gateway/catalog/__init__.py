"""What the upstreams list of their tools, and what callers are shown of that."""
