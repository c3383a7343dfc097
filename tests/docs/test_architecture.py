"""The code keeps to the layers and the states that the manual draws."""

import ast
import fnmatch
import re
from pathlib import Path

from gateway.core.operation import MOVES

PACKAGE = Path(__file__).parents[2] / "gateway"
PAGE = (PACKAGE.parent / "docs" / "architecture.md").read_text()
ROWS = re.findall(r"^\| (`.*?) \|", PAGE.partition("## Layout")[2].partition("\n## ")[0], re.M)
LAYERS = {pattern: layer for layer, row in enumerate(ROWS) for pattern in re.findall(r"`(\S+)`", row)}
FILES = [str(path.relative_to(PACKAGE)) for path in PACKAGE.rglob("*.py") if not path.name.startswith("__")]


def layer_of(file):
    layers = [layer for it, layer in LAYERS.items() if fnmatch.fnmatch(file, it + "*" * it.endswith("/"))]
    assert layers, f"docs/architecture.md gives {file} no place"
    return layers[0]


def imported_by(file):
    for node in ast.walk(ast.parse((PACKAGE / file).read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (node.module, *(f"{node.module}.{it.name}" for it in node.names))
        elif isinstance(node, ast.Import):
            yield from (it.name for it in node.names)


def test_imports_point_one_way():
    modules = {"gateway." + file.removesuffix(".py").replace("/", "."): layer_of(file) for file in FILES}
    assert {(file, it) for file in FILES for it in imported_by(file) if modules.get(it, 0) > layer_of(file)} == set()


def test_pipeline_knows_no_web_server():
    imports = {it for file in FILES if file.startswith("pipeline/") for it in imported_by(file)}
    assert {it for it in imports if it.startswith(("starlette", "uvicorn"))} == set()


def test_diagram_has_exactly_the_moves_of_the_table():
    assert set(re.findall(r"(\w+) --> (\w+)", PAGE)) == {(old, new) for old, states in MOVES.items() for new in states}
