"""The four tables. They are a stored format: users' rows must open in every later release.

Every time is in seconds since 1970, by the database's clock. A rate needs more precision than the
milliseconds of the outbox's times on SQLite.
"""

from typing import NamedTuple

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    text,
)

from .._messaging.ledger import Key
from .._sql.tables import define_table

# The format of a limit's rows. A release refuses a limit whose version is higher than its own.
VERSION = 1


class Tables(NamedTuple):
    limits: Table
    keys: Table
    lines: Table
    messages: Table


def consumers_key(queue: str) -> Key:
    """Return the key whose holders are the running consumers of *queue*."""
    return Key("", queue)


def waiters_key(name: str) -> Key:
    """Return the key whose holders count the messages that wait in memory for the limit *name*."""
    return Key("", f"waiting {name}")


def define_tables(metadata: MetaData) -> Tables:
    """Return the tables, adding them to *metadata*."""
    in_line, timed = text("due_at IS NULL"), text("due_at IS NOT NULL")
    limits = define_table(
        "trioruntime_limits",
        metadata,
        Column("name", Text(), primary_key=True),
        Column("version", Integer(), nullable=False),
        # These three are from the code of the replica that started last, for the commands.
        Column("number", Double(), nullable=False),
        Column("per", Double()),  # It is NULL for a `Concurrency`.
        Column("burst", Integer(), nullable=False),
        Column("override", Double()),
        Column("paused", Boolean(), nullable=False),
    )
    keys = define_table(
        "trioruntime_limit_keys",
        metadata,
        Column("name", Text(), primary_key=True),
        Column("key", Text(), primary_key=True),
        Column("state", Text(), nullable=False),  # A `KeyState`, as JSON.
        Column("expires_at", Double(), nullable=False),
        Index("trioruntime_limit_keys_expiry", "expires_at"),
    )
    # A row for each key for which messages of a queue are parked. It says when to look at them.
    lines = define_table(
        "trioruntime_limit_lines",
        metadata,
        Column("name", Text(), primary_key=True),
        Column("key", Text(), primary_key=True),
        Column("queue", Text(), primary_key=True),
        Column("since", Double(), nullable=False),
        Column("due_at", Double(), nullable=False),
        Index("trioruntime_limit_lines_due", "queue", "due_at"),
    )
    messages = define_table(
        "trioruntime_limit_messages",
        metadata,
        Column("id", BigInteger().with_variant(Integer(), "sqlite"), primary_key=True),
        Column("queue", Text(), nullable=False),
        Column("message_id", Text(), nullable=False),
        Column("name", Text(), nullable=False),
        Column("key", Text(), nullable=False),
        # The message as SQS gave it, as JSON, with an empty receipt handle.
        Column("message", Text(), nullable=False),
        Column("tries", Integer(), nullable=False),
        Column("parked_at", Double(), nullable=False),
        # When it began to wait for its present key.
        Column("since", Double(), nullable=False),
        # The end of the lease or of a retry's delay. It is NULL while the row waits in its line.
        Column("due_at", Double()),
        Column("lease", Text()),
        Index("trioruntime_limit_messages_id", "queue", "message_id", unique=True),
        Index(
            "trioruntime_limit_messages_line",
            *("queue", "name", "key", "since", "id"),
            postgresql_where=in_line,
            sqlite_where=in_line,
        ),
        Index(
            "trioruntime_limit_messages_due",
            *("queue", "due_at"),
            postgresql_where=timed,
            sqlite_where=timed,
        ),
        sqlite_autoincrement=True,
    )
    return Tables(limits, keys, lines, messages)
