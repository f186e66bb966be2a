"""The three tables. They are a stored format: users' rows must open in every later release."""

import hashlib
import re

from sqlalchemy import (
    BigInteger,
    Column,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    Uuid,
    text,
)

from .._sql.clock import TIME_COLUMN
from .._sql.tables import define_table
from ..lowlevel import Validator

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
    return define_table(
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
    return define_table(
        f"{outbox_name}_schedules",
        metadata,
        Column("name", Text(), primary_key=True),
        Column("last_at", TIME_COLUMN, nullable=False),
    )


def inbox_table(metadata: MetaData, name: str) -> Table:
    """Return the table of the events that have been handled, adding it to *metadata*."""
    return define_table(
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
