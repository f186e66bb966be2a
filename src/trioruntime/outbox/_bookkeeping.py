"""What replicas must agree on, stored as further rows of the schedules' table.

The `name` of such a row is a topic, a quoted subject and a value, such as
`trioruntime.cron "nightly" 0 0 2 * * * UTC`. Release 0.1 reads only the rows that have the names
of its schedules, so it ignores these. This is a stored format.
"""

import json
from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, Connection, Table, exists, func, select

from .._sql.clock import as_time
from .._sql.tables import insert_into


class StoredValue:
    """One text and one time, stored in *table* for a *topic* and a *subject*."""

    def __init__(self, table: Table, topic: str, subject: str) -> None:
        self._table = table
        # The quotes keep one subject's prefix from being the start of another's.
        self._prefix = f"trioruntime.{topic} {json.dumps(subject)} "
        self._is_own = func.substr(table.c.name, 1, len(self._prefix)) == self._prefix

    def row_name(self, value: str) -> str:
        return self._prefix + value

    def read(self, connection: Connection) -> tuple[str, datetime] | None:
        query = select(self._table.c.name, as_time(self._table.c.last_at)).where(self._is_own)
        row = connection.execute(query).first()
        return None if row is None else (row[0].removeprefix(self._prefix), row[1])

    def write(self, connection: Connection, value: str, time: ColumnElement[Any]) -> None:
        """Replace the value. The caller must hold a lock that keeps other writers out."""
        # A role that runs schedules may have been granted no DELETE.
        update = self._table.update().where(self._is_own)
        if not connection.execute(update.values(name=self.row_name(value), last_at=time)).rowcount:
            self.add(connection, value, time)

    def add(self, connection: Connection, value: str, time: ColumnElement[Any]) -> None:
        """Store a value where there is none. The caller must hold a lock, as for `write`."""
        insert = insert_into(self._table, connection.dialect)
        row = insert.values(name=self.row_name(value), last_at=time)
        # In a snapshot, a row may be there and not be seen.
        connection.execute(row.on_conflict_do_nothing())

    def touch(self, connection: Connection, value: str, time: ColumnElement[Any]) -> None:
        """Store *time*, if the value is *value*."""
        is_value = self._table.c.name == self.row_name(value)
        connection.execute(self._table.update().where(is_value).values(last_at=time))

    def equals(self, value: str) -> ColumnElement[bool]:
        return exists().where(self._table.alias().c.name == self.row_name(value))
