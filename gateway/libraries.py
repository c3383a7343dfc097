"""Loads the libraries that most gateways never use. Each would add to every start, and to the memory at rest."""

import asyncio
import importlib
import importlib.util

# A part that the configuration switches on is imported at the start. These are needed by what a request asks for.
_ON_FIRST_USE = ("cel_expr_python", "cryptography", "jinja2", "jsonschema", "mcp", "opentelemetry.proto")

_loaded: set[str] = set()


def missing() -> list[str]:
    """Those that are not installed, so that a broken installation shows at the start."""
    return [name for name in _ON_FIRST_USE if importlib.util.find_spec(name) is None]


async def load(module: str) -> None:
    """Imports in a thread, so that other calls go on. An import statement for the module then costs nothing."""
    if module not in _loaded:
        await asyncio.to_thread(importlib.import_module, module)
        _loaded.add(module)
