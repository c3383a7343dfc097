"""SQL that copies a ledger's rows as a gateway could have written them earlier, with other ids, names and digests."""

import zlib
from typing import Any

from sqlalchemy import Column, LargeBinary, Table
from sqlalchemy.engine import Dialect

_CROCKFORD = "0123456789ABCDEFGHJKMNPQRSTVWXYZ"
_TIME_DIGITS = 10
_NAMES = ("key", "step", "name")
# A shape is a digest of the tool and its rule. With a new one in each copy, the ledger would seem to have many tools.
_SAME_BYTES = ("data", "open_shape")
_PLACEHOLDERS = {"sqlite": ":{}", "postgresql": "%({})s"}


def _salt(copy: int) -> bytes:
    """Each copy has another, and they come in no order, as callers' names and digests do."""
    return zlib.crc32(copy.to_bytes(4)).to_bytes(4)


def name_in(copy: int, name: str) -> str:
    """Copy 0 is the original."""
    return f"{_salt(copy).hex()}-{name}" if copy else name


def parameters(copy: int, age: int, now: int) -> dict[str, object]:
    """For the copy whose rows are `age` milliseconds older."""
    time = "".join(_CROCKFORD[(now - age) >> 5 * place & 31] for place in reversed(range(_TIME_DIGITS)))
    return {"age": age, "time": time, "prefix": name_in(copy, ""), "salt": _salt(copy)}


def statement(table: Table, originals: str, dialect: Dialect) -> str:
    """Adds one copy of the rows in `originals` to the table."""
    columns = [column for column in table.c if column is not table.autoincrement_column]
    names = ", ".join(f'"{column.name}"' for column in columns)
    values = ", ".join(_copied(column, dialect) for column in columns)
    return f"INSERT INTO {table.name} ({names}) SELECT {values} FROM {originals}"


def _copied(column: Column[Any], dialect: Dialect) -> str:
    old, given = f'"{column.name}"', _PLACEHOLDERS[dialect.name].format
    if isinstance(column.type, LargeBinary) and column.name not in _SAME_BYTES:
        return f"CAST({given('salt')} || substr({old}, 5) AS {column.type.compile(dialect)})"
    if column.name in ("id", "run", "operation") or column.foreign_keys:
        # An id ends in a ULID: 10 digits of time, and 16 random ones. The copy's time takes the first 10 places, and
        # the last 4 digits of the old time come next, which keeps the copy's rows in order.
        end = f"length({old})"
        rest = f"substr({old}, {end} - 19, 4) || substr({old}, {end} - 11)"
        return f"substr({old}, 1, {end} - 26) || {given('time')} || {rest}"
    if column.name == "at" or column.name.endswith("_at"):
        return f"{old} - {given('age')}"
    return f"{given('prefix')} || {old}" if column.name in _NAMES else old
