"""Repeats that the model confirms, by giving the gateway's own tool the token from a refusal."""
