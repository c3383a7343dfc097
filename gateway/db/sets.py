"""A condition on a list of any length, so that one compiled statement reads the rows of many keys."""

from collections.abc import Iterable
from typing import Any

import msgspec
from sqlalchemy import ColumnElement, Text, bindparam
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement


class _Among(FunctionElement[bool]):
    pass


@compiles(_Among)
def _for_sqlite(element: _Among, compiler: SQLCompiler, **options: Any) -> str:
    column, texts = (compiler.process(part, **options) for part in element.clauses)
    return f"{column} IN (SELECT value FROM json_each({texts}))"


@compiles(_Among, "postgresql")
def _for_postgres(element: _Among, compiler: SQLCompiler, **options: Any) -> str:
    column, texts = (compiler.process(part, **options) for part in element.clauses)
    return f"{column} = ANY(ARRAY(SELECT json_array_elements_text(CAST({texts} AS json))))"


def among(column: ColumnElement[Any], parameter: str) -> ColumnElement[bool]:
    """The column holds one of the texts in the parameter, whose value `listed` makes."""
    return _Among(column, bindparam(parameter, type_=Text))


def listed(texts: Iterable[str]) -> str:
    return msgspec.json.encode(list(texts)).decode()
