"""An operator's queries: look at the outbox's rows, and retry or discard the parked ones.

Only parked rows are changed. No relay holds or claims a parked row, so these statements may run
while relays do.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal

from sqlalchemy import ColumnElement, Connection, Row, Table, and_, func, null, select

from .._sql.clock import as_time, current_time, transaction_time

# Counting stops here, since a count reads every row that it counts.
MAX_BEHIND = 10_000

RowState = Literal["parked", "due", "sending", "retrying", "delayed"]


@dataclass(frozen=True, kw_only=True)
class StoredRow:
    """One row of the outbox. The names of the fields are the keys that --json prints.

    Attributes:
        behind: For a parked row of a FIFO group, how many rows wait for it, up to `MAX_BEHIND`.
    """

    id: int
    event_id: str
    state: RowState
    destination: str
    group: str | None
    behind: int | None
    attempts: int
    created_at: datetime
    due_at: datetime | None
    last_error: str | None
    body: str | None


def list_rows(
    connection: Connection, table: Table, *, parked_only: bool, limit: int, bodies: bool
) -> list[StoredRow]:
    """Return up to *limit* rows, oldest first. A body is read only if *bodies* is true."""
    columns = table.c
    query = select(
        *columns["id", "event_id", "destination", "group_id", "lane", "lease"],
        *columns["attempts", "last_error"],
        as_time(columns.created_at).label("created_at"),
        as_time(columns.due_at).label("due_at"),
        (columns.due_at <= transaction_time(connection.dialect)).label("is_due"),
        (columns.body if bodies else null()).label("body"),
    )
    if parked_only:
        query = query.where(columns.due_at.is_(None))
    rows = connection.execute(query.order_by(columns.id).limit(limit)).all()
    return [
        StoredRow(
            id=row.id,
            event_id=str(row.event_id),
            state=_state_of(row),
            destination=row.destination,
            group=row.group_id,
            behind=_count_behind(connection, table, row),
            attempts=row.attempts,
            created_at=row.created_at.astimezone(UTC),
            due_at=row.due_at and row.due_at.astimezone(UTC),
            last_error=row.last_error,
            body=row.body,
        )
        for row in rows
    ]


def retry_parked(connection: Connection, table: Table, ids: Sequence[int] | None) -> list[int]:
    """Make the parked rows among *ids*, or all of them, due now. Return the IDs that changed."""
    # A row that kept its error would count as one that has been failing since its first attempt.
    afresh = {"first_due_at": None, "lease": None, "attempts": 0, "last_error": None}
    now = current_time(connection.dialect)
    statement = table.update().where(_parked(table, ids)).values(due_at=now, **afresh)
    return sorted(connection.scalars(statement.returning(table.c.id)))


def discard_parked(connection: Connection, table: Table, ids: Sequence[int] | None) -> list[int]:
    """Delete the parked rows among *ids*, or all of them. Return the IDs that were deleted."""
    statement = table.delete().where(_parked(table, ids))
    return sorted(connection.scalars(statement.returning(table.c.id)))


def _parked(table: Table, ids: Sequence[int] | None) -> ColumnElement[bool]:
    is_parked = table.c.due_at.is_(None)
    return is_parked if ids is None else and_(is_parked, table.c.id.in_(ids))


def _state_of(row: Row[*tuple[Any, ...]]) -> RowState:
    if row.due_at is None:
        return "parked"
    if row.is_due:
        return "due"
    if row.lease is not None:
        return "sending"
    return "retrying" if row.last_error is not None else "delayed"


def _count_behind(connection: Connection, table: Table, row: Row[*tuple[Any, ...]]) -> int | None:
    if row.lane is None or row.due_at is not None:
        return None
    later = select(table.c.id).where(
        table.c.destination == row.destination, table.c.lane == row.lane, table.c.id > row.id
    )
    return connection.scalar(select(func.count()).select_from(later.limit(MAX_BEHIND).subquery()))
