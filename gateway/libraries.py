"""Loads the libraries that most gateways never use. Each would add to every start, and to the memory at rest."""

import asyncio
import importlib
import importlib.util

# A plain gateway imports none of these. A request, an edit of the configuration or an older ledger may need them.
ON_FIRST_USE = (
    "alembic cel_expr_python cryptography genai_prices google.protobuf httpx2 jinja2 jsonschema jwt mcp mcp_types "
    "opentelemetry.proto slack_sdk"
).split()

_loaded: set[str] = set()


def missing() -> list[str]:
    """Those that are not installed, so that a broken installation shows at the start."""
    return [name for name in ON_FIRST_USE if not _is_installed(name)]


def _is_installed(name: str) -> bool:
    # Looking for a module raises if the package around it is missing.
    return all(map(importlib.util.find_spec, (name.partition(".")[0], name)))


async def load(module: str) -> None:
    """Imports in a thread, so that other calls go on. An import statement for the module then costs nothing."""
    if module not in _loaded:
        await asyncio.to_thread(importlib.import_module, module)
        _loaded.add(module)
