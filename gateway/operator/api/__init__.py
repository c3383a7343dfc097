"""The HTTP routes for operators and orchestrators."""
