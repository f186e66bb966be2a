"""How a message becomes a row of the outbox's table, and how a row becomes a message again."""

from datetime import datetime
from typing import Any, TypedDict
from uuid import UUID

import msgspec
from sqlalchemy import Dialect, Float, Insert, Row, Table, bindparam, func

from .._messaging.content import InvalidMessage
from .._messaging.event_ids import EVENT_ID_ATTRIBUTE
from .._messaging.outgoing import Encoded
from .._messaging.wire import Attribute
from .._sql.clock import EPOCH, TIME_VALUE, current_time, plus_seconds
from ._tables import lane_of

ATTRIBUTES_DECODER = msgspec.json.Decoder(dict[str, Attribute])


class RowValues(TypedDict):
    """The parameters of `insert_statement`. All but the last two are columns."""

    event_id: UUID
    destination: str
    group_id: str | None
    lane: int | None
    subject: str | None
    body: str
    attributes: str
    delay: float
    not_before: datetime


def row_values(
    message: Encoded,
    *,
    event_id: UUID,
    destination: str,
    fifo: bool,
    delay: float | None = None,
    at: datetime | None = None,
) -> RowValues:
    """Return the row for *message*. Only a FIFO destination's groups are kept in order."""
    group = message.group
    return {
        "event_id": event_id,
        "destination": destination,
        "group_id": group,
        "lane": lane_of(destination, group) if fifo and group is not None else None,
        "subject": message.subject,
        "body": message.body,
        "attributes": msgspec.json.encode(message.attributes).decode(),
        "delay": float(delay or 0),
        "not_before": at or EPOCH,
    }


def insert_statement(table: Table, dialect: Dialect) -> Insert:
    """Return the statement that stores `RowValues`."""
    now = current_time(dialect)
    after_delay = plus_seconds(dialect, now, bindparam("delay", type_=Float))
    # A time in the past becomes the present, or the row would seem to have been waiting since then.
    later_of = func.max if dialect.name == "sqlite" else func.greatest
    due_at = later_of(after_delay, bindparam("not_before", type_=TIME_VALUE))
    # `inline` leaves out the RETURNING that would fetch the new ID.
    return table.insert().inline().values(due_at=due_at, created_at=now)


def message_of(row: Row[*tuple[Any, ...]]) -> Encoded:
    """Return the message to send for a stored *row*. It is the same at every attempt.

    Raises:
        InvalidMessage: The row's attributes cannot be read.
    """
    try:
        attributes = ATTRIBUTES_DECODER.decode(row.attributes)
    except msgspec.DecodeError:
        raise InvalidMessage("the row's attributes are not in the form that SQS takes") from None
    event_id = str(row.event_id)
    attributes[EVENT_ID_ATTRIBUTE] = Attribute("String", string_value=event_id)
    return Encoded(
        row.body,
        attributes,
        group=row.group_id,
        dedup_id=None if row.lane is None else event_id,
        subject=row.subject,
        # A second attempt overwrites the first one's object, and leaves no orphan in the bucket.
        payload_key=event_id,
    )
