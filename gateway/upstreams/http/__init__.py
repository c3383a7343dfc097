"""Reaches a server at a URL, in Streamable HTTP or in the HTTP+SSE of 2024."""
