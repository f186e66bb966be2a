"""The transactions of a schedule. They block, and run wherever the database runs them.

A schedule has a row for its last tick, and a `StoredValue` for the expression that is in force.
The time of that value is when a replica last confirmed that it runs the expression.

Each transaction that writes begins with its write. On SQLite, one that had read first could fail
at once when it loses a race.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import Connection, select

from .._sql.clock import as_time, current_time
from .._sql.tables import insert_into, read_committed
from ._bookkeeping import StoredValue
from ._location import TableLocation


@dataclass(frozen=True, kw_only=True)
class ScheduleState:
    """What the table says about one schedule.

    Attributes:
        last: The last tick, or when the schedule began.
        expression: The expression that is in force.
        confirmed_at: When a replica last confirmed that it runs that expression.
    """

    last: datetime
    now: datetime
    expression: str
    confirmed_at: datetime


class ScheduleStore:
    """The rows of the schedule *name*, for a replica whose expression is *expression*."""

    def __init__(self, location: TableLocation, name: str, expression: str) -> None:
        table = self._table = location.table
        self._location = location
        self._name = name
        self._expression = expression
        self._is_own = table.c.name == name
        self._in_force = StoredValue(table, "cron", name)

    def read(self, connection: Connection) -> ScheduleState | None:
        """Return the state, or `None` if one of the rows is missing."""
        with self._transaction(connection):
            # A change of expression between the two reads only makes `last` later.
            in_force = self._in_force.read(connection)
            times = as_time(self._table.c.last_at), as_time(current_time(connection.dialect))
            row = connection.execute(select(*times).where(self._is_own)).first()
            if row is None or in_force is None:
                return None
            expression, confirmed_at = in_force
            return ScheduleState(
                last=row[0], now=row[1], expression=expression, confirmed_at=confirmed_at
            )

    def take_over(self, connection: Connection, *, since: datetime | None = None) -> None:
        """Put this replica's expression in force, and make the rows that are missing.

        If it replaces another, its ticks count from *since*, or else from the present. A row of
        release 0.1 has no expression, and goes on after its last tick.
        """
        with self._transaction(connection):
            table, now = self._table, current_time(connection.dialect)
            new_row = insert_into(table, connection.dialect).values(name=self._name, last_at=now)
            # The update changes nothing. It locks the row, so that replicas take turns.
            unchanged = {"last_at": table.c.last_at}
            connection.execute(
                new_row.on_conflict_do_update(index_elements=["name"], set_=unchanged)
            )
            in_force = self._in_force.read(connection)
            if in_force is not None and in_force[0] != self._expression:
                start = now if since is None else as_time(since)
                is_behind = self._is_own & (table.c.last_at < start)
                connection.execute(table.update().where(is_behind).values(last_at=start))
            self._in_force.write(connection, self._expression, now)

    def confirm(self, connection: Connection) -> None:
        """Tell the replicas with another expression that this one is still being run."""
        with self._transaction(connection):
            self._in_force.touch(connection, self._expression, current_time(connection.dialect))

    def advance(self, connection: Connection, tick: datetime) -> bool:
        """Store *tick* as the last one, unless it has been reached or is not in force."""
        with self._transaction(connection):
            # The update of a racing replica waits for this transaction. It then finds that the row
            # no longer matches or, if this one rolled back, fires the tick itself.
            is_behind = self._is_own & (self._table.c.last_at < as_time(tick))
            update = self._table.update().where(is_behind, self._in_force.equals(self._expression))
            return connection.execute(update.values(last_at=as_time(tick))).rowcount > 0

    @contextmanager
    def _transaction(self, connection: Connection) -> Iterator[None]:
        read_committed(connection)
        with self._location.pinned(connection):
            yield
