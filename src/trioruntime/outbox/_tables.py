"""The three tables. They are a stored format: users' rows must open in every later release."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import Any

from sqlalchemy import (
    BigInteger,
    Column,
    Connection,
    Dialect,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    Uuid,
    func,
    inspect,
    select,
    text,
)
from sqlalchemy.dialects import postgresql, sqlite

from .. import ConfigError
from ..db._interface import MISSING_TABLE_ADVICE
from ..lowlevel import Validator
from ._clock import TIME_COLUMN

DIALECTS = ("postgresql", "sqlite")

# PostgreSQL cuts a name at 63 bytes, and the names that are made from a table's add up to 15.
TABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,47}")


def check_table_options(validator: Validator, metadata: MetaData | None, table: str) -> MetaData:
    """Check a component's options of these names, and return the `MetaData` for its tables."""
    allowed = "1 to 48 ASCII letters, digits or underscores, with no digit first"
    validator.matching("table", table, TABLE_NAME, allowed)
    return MetaData() if metadata is None else validator.instance("metadata", metadata, MetaData)


def outbox_table(metadata: MetaData, name: str) -> Table:
    """Return the table of the messages that are still to be sent, adding it to *metadata*."""
    unordered, ordered = text("lane IS NULL"), text("lane IS NOT NULL")
    parked, retrying = text("due_at IS NULL"), text("last_error IS NOT NULL AND due_at IS NOT NULL")
    return _define(
        name,
        metadata,
        # SQLite counts up only an INTEGER key, and reuses its values without AUTOINCREMENT.
        # It has no `Identity`, which Alembic would find missing on SQLite at every comparison.
        Column("id", BigInteger().with_variant(Integer(), "sqlite"), primary_key=True),
        Column("event_id", Uuid(), nullable=False),
        Column("destination", Text(), nullable=False),
        Column("group_id", Text()),
        # The rows of one lane are sent in the order of their IDs. See `lane_of`.
        Column("lane", BigInteger()),
        Column("subject", Text()),
        Column("body", Text(), nullable=False),
        # A JSON object in the form of SQS's `MessageAttributes`, without the event's ID.
        Column("attributes", Text(), nullable=False),
        # The end of the delay, of the backoff or of the lease. It is NULL in a parked row.
        Column("due_at", TIME_COLUMN),
        # What `due_at` was before the first lease, from which a row that keeps failing is aged.
        Column("first_due_at", TIME_COLUMN),
        Column("lease", Uuid()),
        Column("attempts", Integer(), nullable=False, server_default=text("0")),
        Column("last_error", Text()),
        Column("created_at", TIME_COLUMN, nullable=False),
        # The destination comes first, so that a relay never reads past the rows of destinations
        # that it does not know, or that are down.
        Index(
            f"{name}_due",
            "destination",
            "due_at",
            "id",
            postgresql_where=unordered,
            sqlite_where=unordered,
        ),
        Index(
            f"{name}_lanes",
            "destination",
            "lane",
            "id",
            postgresql_where=ordered,
            sqlite_where=ordered,
        ),
        # These two are empty while nothing fails, and then cost the writers nothing.
        Index(
            f"{name}_retry",
            "destination",
            "first_due_at",
            postgresql_where=retrying,
            sqlite_where=retrying,
        ),
        Index(f"{name}_parked", "id", postgresql_where=parked, sqlite_where=parked),
        sqlite_autoincrement=True,
    )


def schedules_table(metadata: MetaData, outbox_name: str) -> Table:
    """Return the table of each schedule's last tick, adding it to *metadata*.

    It holds the rows of `StoredValue` too.
    """
    return _define(
        f"{outbox_name}_schedules",
        metadata,
        Column("name", Text(), primary_key=True),
        Column("last_at", TIME_COLUMN, nullable=False),
    )


def inbox_table(metadata: MetaData, name: str) -> Table:
    """Return the table of the events that have been handled, adding it to *metadata*."""
    return _define(
        name,
        metadata,
        Column("consumer", Text(), primary_key=True),
        Column("key", Text(), primary_key=True),
        Column("handled_at", TIME_COLUMN, nullable=False),
        Index(f"{name}_handled", "handled_at"),
    )


def lane_of(destination: str, group: str) -> int:
    """Return the lane of a FIFO group. Two groups that share a lane only take turns.

    The result is stored and is locked by every writer, so this function must never change.
    """
    digest = hashlib.sha256(f"{destination}\0{group}".encode()).digest()
    return int.from_bytes(digest[:8], "big") >> 1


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


def take_turns(connection: Connection, purpose: str) -> None:
    """Wait until no other transaction is at *purpose*.

    On SQLite, this one must have written nothing.
    """
    if connection.dialect.name == "postgresql":
        connection.execute(select(func.pg_advisory_xact_lock(lane_of("", purpose))))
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


def _define(name: str, metadata: MetaData, *items: Column[Any] | Index, **options: Any) -> Table:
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
