"""The rows that one transaction has added. They wait in memory until just before its commit.

Waiting lets `Outbox.add` be a plain method on an async driver. It also lets a transaction take all
of its lane locks in one order, and hold them only for its inserts and its commit.
"""

from collections.abc import Mapping
from typing import NamedTuple

from sqlalchemy import Connection, Insert, text

from ..db import TransactionError
from ..db._interface import CommitHook
from ._destinations import NameReservation
from ._location import TableLocation
from ._relay import Relay
from ._rows import RowValues, insert_statement

# What one transaction may add, to all outboxes together.
MAX_MESSAGES = 100_000
MAX_CHARACTERS = 256 * 1024 * 1024
# Each lane takes an entry in PostgreSQL's lock table. All sessions share that table, and by default
# it has room for about 12,000.
MAX_LANES = 500

# The locks are taken in the order of the array.
LOCK_LANES = text(
    "SELECT pg_advisory_xact_lock(lane) FROM unnest(CAST(:lanes AS bigint[])) AS lane"
)


class TableWriter:
    """Inserts rows into the table that *relay* reads, and tells it which destinations have some.

    Args:
        reservations: That of each destination.
    """

    def __init__(
        self, location: TableLocation, reservations: Mapping[str, NameReservation], relay: Relay
    ) -> None:
        self._location = location
        self._reservations = reservations
        self._relay = relay
        self._statement: Insert | None = None

    def insert(self, connection: Connection, rows: list[RowValues]) -> None:
        """Insert *rows*, which get their IDs in the order of the list."""
        if self._statement is None:
            self._statement = insert_statement(self._location.table, connection.dialect)
        with self._location.pinned(connection):
            connection.execute(self._statement, rows)
        # A process may add messages and never start its outbox.
        for destination in {row["destination"] for row in rows}:
            self._reservations[destination].make(connection, has_written=True)

    def may_reserve(self, destination: str) -> bool:
        return not self._reservations[destination].is_settled

    def committed(self, destination: str) -> None:
        self._reservations[destination].committed()
        self._relay.wake(destination)


class StagedRow(NamedTuple):
    """A row, with the characters that it and the rows before it hold."""

    writer: TableWriter
    values: RowValues
    characters_so_far: int


class StagedRows(CommitHook):
    """The rows of one transaction, in the order in which they were added."""

    def __init__(self) -> None:
        self._rows: list[StagedRow] = []
        # Each lane, with the position of its first row. The positions rise in the dict's order.
        self._lanes: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, subject: str, writer: TableWriter, values: RowValues) -> None:
        """Stage a row, or raise `TransactionError` and change nothing if it passes a limit."""
        characters = len(values["body"]) + len(values["attributes"])
        if self._rows:
            characters += self._rows[-1].characters_so_far
        lane = values["lane"]
        if len(self._rows) >= MAX_MESSAGES:
            raise _limit_error(subject, f"{MAX_MESSAGES:,} messages")
        if characters > MAX_CHARACTERS:
            raise _limit_error(subject, f"{MAX_CHARACTERS:,} characters of bodies and attributes")
        if lane is not None and lane not in self._lanes:
            if len(self._lanes) >= MAX_LANES:
                raise _limit_error(subject, f"messages to {MAX_LANES:,} FIFO groups")
            self._lanes[lane] = len(self._rows)
        self._rows.append(StagedRow(writer, values, characters))

    def truncate(self, count: int) -> None:
        del self._rows[count:]
        while self._lanes and next(reversed(self._lanes.values())) >= count:
            self._lanes.popitem()

    def takes_locks(self) -> bool:
        return bool(self._lanes) or any(
            row.writer.may_reserve(row.values["destination"]) for row in self._rows
        )

    def before_commit(self, connection: Connection) -> None:
        # A lane is sent in the order of its IDs. The lock is held from before an ID is drawn until
        # the commit, so a row never becomes visible after a later row of its lane. Every writer
        # locks in ascending order, so two cannot deadlock. SQLite has only one writer at a time.
        if self._lanes and connection.dialect.name == "postgresql":
            connection.execute(LOCK_LANES, {"lanes": sorted(self._lanes)})
        by_writer: dict[TableWriter, list[RowValues]] = {}
        for row in self._rows:
            by_writer.setdefault(row.writer, []).append(row.values)
        for writer, rows in by_writer.items():
            writer.insert(connection, rows)

    def after_commit(self) -> None:
        for writer, destination in {(row.writer, row.values["destination"]) for row in self._rows}:
            writer.committed(destination)


def _limit_error(subject: str, limit: str) -> TransactionError:
    return TransactionError(
        f"{subject}: one transaction may add at most {limit}; split the work into several"
    )
