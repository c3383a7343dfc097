"""What the tables share."""

from sqlalchemy import BigInteger, Column, Index, Integer, MetaData, text

metadata = MetaData()


def partial_index(name: str, *columns: str, where: str) -> Index:
    return Index(name, *columns, sqlite_where=text(where), postgresql_where=text(where))


def serial() -> Column[int]:
    return Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True)
