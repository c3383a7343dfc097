"""The shapes of what the routes answer. Each class is a schema in /v1/openapi.json, under its own name.

They are TypedDicts, which cost next to nothing to import. Pydantic builds a schema when a route first answers with it.
"""
