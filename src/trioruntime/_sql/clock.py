"""The database's clock. Every stored time comes from it, so replicas need not agree on the time.

PostgreSQL stores a time as `timestamptz`. SQLite has no such type, and its `CURRENT_TIMESTAMP`
has only whole seconds, so there a time is stored as whole milliseconds since 1970 in UTC.
"""

from datetime import UTC, datetime, timedelta
from typing import Any

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    DateTime,
    Dialect,
    Float,
    TypeDecorator,
    cast,
    func,
    literal_column,
    type_coerce,
)

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MILLISECOND = timedelta(milliseconds=1)

# `julianday` counts days, and 2440587.5 of them had passed at the start of 1970.
SQLITE_NOW = "CAST(round((julianday('now') - 2440587.5) * 86400000) AS INTEGER)"


class Milliseconds(TypeDecorator[datetime]):
    """An aware `datetime`, stored as an integer."""

    impl = BigInteger
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> int | None:
        return None if value is None else (value - EPOCH) // MILLISECOND

    def process_result_value(self, value: int | None, dialect: Dialect) -> datetime | None:
        return None if value is None else EPOCH + value * MILLISECOND


# The type of a time in a table. It is made of SQLAlchemy's own types, so that a migration which
# Alembic writes imports nothing from this package.
TIME_COLUMN = DateTime(timezone=True).with_variant(BigInteger(), "sqlite")

# The type of a time in a query. It takes and gives an aware `datetime` on both databases.
TIME_VALUE = DateTime(timezone=True).with_variant(Milliseconds(), "sqlite")


def as_time(value: ColumnElement[Any] | datetime) -> ColumnElement[datetime]:
    """Wrap a time column that is selected, or a `datetime` that is stored or compared."""
    return type_coerce(value, TIME_VALUE)


def transaction_time(dialect: Dialect) -> ColumnElement[Any]:
    """Return the time to compare a column with. On PostgreSQL it is the transaction's start.

    PostgreSQL can bound an index scan by `now()`, and cannot by `clock_timestamp()`.
    """
    return literal_column(SQLITE_NOW) if dialect.name == "sqlite" else func.now()


def current_time(dialect: Dialect) -> ColumnElement[Any]:
    """Return the time at which the statement runs. A delay is counted from it."""
    return literal_column(SQLITE_NOW) if dialect.name == "sqlite" else func.clock_timestamp()


def plus_seconds(
    dialect: Dialect, time: ColumnElement[Any], seconds: ColumnElement[float] | float
) -> ColumnElement[Any]:
    """Return the time that is *seconds* after *time*. The seconds may be negative."""
    amount = cast(seconds, Float)
    if dialect.name == "sqlite":
        return time.op("+")(cast(amount * 1000, BigInteger))
    return time.op("+")(func.make_interval(0, 0, 0, 0, 0, 0, amount))
