"""The query with which a test learns that an outbox is empty, and need not wait for a backoff."""

from sqlalchemy import Connection, func, or_, select, update

from .._sql.clock import current_time
from .._sql.tables import read_committed
from ._location import TableLocation


def hurry(location: TableLocation, connection: Connection) -> int:
    """Make the rows that wait for a retry due. Count all rows but those that are delayed."""
    read_committed(connection)
    columns, now = location.table.c, current_time(connection.dialect)
    was_claimed = columns.first_due_at.is_not(None)
    is_unsent = or_(was_claimed, columns.due_at.is_(None), columns.due_at <= now)
    is_backing_off = was_claimed & columns.lease.is_(None) & (columns.due_at > now)
    counts = select(func.count().filter(is_unsent), func.count().filter(is_backing_off))
    with location.pinned(connection):
        unsent, backing_off = connection.execute(counts).one()
        # SQLite has one write lock, which is not taken for nothing.
        if backing_off:
            connection.execute(update(location.table).where(is_backing_off).values(due_at=now))
    return int(unsent)
