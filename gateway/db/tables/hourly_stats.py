"""Totals by the hour, which gateway.background.hourly_stats keeps in the background."""

from sqlalchemy import BigInteger, Column, Table, Text

from gateway.db.tables.base import metadata

FIGURES = ("writes", "duplicates", "unknowns", "loops", "spend")

# `spend` is in millionths of a US dollar.
hours = Table(
    "hours",
    metadata,
    Column("start", BigInteger, primary_key=True, autoincrement=False),
    *(Column(name, BigInteger, nullable=False) for name in FIGURES),
    sqlite_with_rowid=False,
)

# gateway.background.hourly_stats.Bookmark explains the columns.
bookmarks = Table(
    "bookmarks",
    metadata,
    Column("source", Text, primary_key=True),
    Column("position", BigInteger, nullable=False),
    Column("at", BigInteger, nullable=False),
    sqlite_with_rowid=False,
)
