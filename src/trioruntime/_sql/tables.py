"""Defines, checks and creates tables, and begins the transactions that replicas run on them."""

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import Any

from sqlalchemy import Column, Connection, Dialect, Index, MetaData, Table, inspect
from sqlalchemy.dialects import postgresql, sqlite

from .. import ConfigError

DIALECTS = ("postgresql", "sqlite")

# The name of an engine's execution option that says how its users make a table that is missing.
MISSING_TABLE_ADVICE = "trioruntime_missing_table_advice"


def insert_into(table: Table, dialect: Dialect) -> postgresql.Insert | sqlite.Insert:
    """Return an INSERT that can take ON CONFLICT."""
    return sqlite.insert(table) if dialect.name == "sqlite" else postgresql.insert(table)


def check_dialect(subject: str, dialect: str | None) -> None:
    if dialect is not None and dialect not in DIALECTS:
        raise ConfigError(f"{subject} works on PostgreSQL and SQLite, and this is {dialect}")


def read_committed(connection: Connection) -> None:
    """Have each statement see what other replicas have committed. This must come first.

    At a stricter level, which the user's engine may have, a replica that loses a race fails.
    """
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")


def take_turns(connection: Connection, *purposes: str) -> None:
    """Wait until no other transaction is at any of *purposes*, which are locked in order.

    On SQLite, this one must have written nothing.
    """
    if connection.dialect.name == "postgresql":
        locks = ", ".join(f"pg_advisory_xact_lock({_lock_of(each)})" for each in purposes)
        connection.exec_driver_sql(f"SELECT {locks}")
        return
    # The driver or a listener may have begun a transaction. Once that has read, it cannot wait for
    # the write lock, so it is replaced. The driver is called directly, since no listener must see
    # the moment between the two.
    driver: Any = connection.connection.driver_connection
    if driver.in_transaction:
        with closing(connection.connection.cursor()) as cursor:
            cursor.execute("COMMIT")
    connection.exec_driver_sql("BEGIN IMMEDIATE")


def require_tables(
    connection: Connection, subject: str, tables: Sequence[Table], create: bool
) -> None:
    """Make the missing *tables* if *create* is true, and otherwise raise if one is missing.

    A table that exists must have every column. It may have more, as a later release's may. This
    must come first in its transaction.
    """
    check_dialect(subject, connection.dialect.name)
    read_committed(connection)
    missing = _missing(connection, tables)
    for table in tables:
        if table not in missing:
            _require_columns(connection, subject, table)
    if not missing:
        return
    if not create:
        advice = connection.get_execution_options().get(
            MISSING_TABLE_ADVICE,
            "pass create=True, or pass metadata= and create the table with your migrations",
        )
        raise ConfigError(f"{subject}: the table {missing[0].fullname!r} does not exist; {advice}")
    # Replicas that start together all find the tables missing. They take turns from here on, and
    # each looks again. On PostgreSQL even IF NOT EXISTS fails when two sessions race.
    take_turns(connection, "create tables")
    for table in _missing(connection, tables):
        table.create(connection)


def _missing(connection: Connection, tables: Sequence[Table]) -> list[Table]:
    inspector = inspect(connection)
    return [table for table in tables if not inspector.has_table(table.name, table.schema)]


def _require_columns(connection: Connection, subject: str, table: Table) -> None:
    found = inspect(connection).get_columns(table.name, table.schema)
    if lacking := _lacking(table.columns, [column["name"] for column in found]):
        raise ConfigError(
            f"{subject}: the table {table.fullname!r} exists, but lacks the columns {lacking}; "
            "if it has another purpose, choose another name with table="
        )


def define_table(
    name: str, metadata: MetaData, *items: Column[Any] | Index, **options: Any
) -> Table:
    """Add a table to *metadata*, unless it is there, as when a program builds its App twice."""
    known = metadata.tables.get(f"{metadata.schema}.{name}" if metadata.schema else name)
    if known is None:
        return Table(name, metadata, *items, **options)
    if _lacking([item for item in items if isinstance(item, Column)], known.columns.keys()):
        raise ConfigError(
            f"the MetaData already has another table named {name!r}; choose another name with "
            "table="
        )
    return known


def _lacking(columns: Iterable[Column[Any]], names: Sequence[str]) -> str:
    """Return the names of the *columns* that are not among *names*, joined by commas."""
    return ", ".join(column.name for column in columns if column.name not in names)


def _lock_of(purpose: str) -> int:
    """Return the number of a lock. Every release must give the same."""
    digest = hashlib.sha256(f"\0{purpose}".encode()).digest()
    return int.from_bytes(digest[:8], "big") >> 1
