"""The rows of parked messages. The methods block, and the caller has locked the queue.

A row is a message as a queue holds one. A consumer leases it, runs it from there, and then deletes
it or makes it due again. So a parked message never goes to the back of a deep queue.
"""

import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from sqlalchemy import ColumnElement, Connection, Row, Table, Text, bindparam, cast, literal, select

from .._messaging.ledger import Answer, Key
from .._messaging.limits import PERMIT_LIFE, Candidate, Settlement, Unparked
from .._messaging.wire import COPY_ATTRIBUTE, Attribute, CopyMark, Received
from .._sql.tables import insert_into

_decode_message = msgspec.json.Decoder(Received).decode


class ParkedMessages:
    """The messages of *queue*, within one transaction that runs at the time *now*.

    Attributes:
        change: By how many the transaction has changed their number.
    """

    def __init__(self, connection: Connection, table: Table, queue: str, now: float) -> None:
        self.change = 0
        self._connection = connection
        self._table = table
        self._columns = table.c
        self._queue = queue
        self._now = now

    def park(self, refused: Sequence[tuple[Candidate, Answer]]) -> None:
        """Put each message in the line of the key that has refused it."""
        new, leased = [], []
        for (_, received, attempt), answer in refused:
            assert answer.refused_by is not None
            name, key = answer.refused_by
            row = {"name": name, "key": key, "since": answer.since, "tries": attempt - 1}
            if isinstance(received, Unparked):
                leased.append((received, {**row, "due_at": None, "lease": None}))
                continue
            text = msgspec.json.encode(
                msgspec.structs.replace(received, receipt_handle="")
            ).decode()
            row |= {"queue": self._queue, "message_id": received.message_id, "message": text}
            new.append({**row, "parked_at": self._now})
        self._update(leased)
        if new:
            # A message comes again if its delete was lost after it was parked.
            insert = insert_into(self._table, self._connection.dialect).on_conflict_do_nothing()
            self._connection.execute(insert, new)
            self.change += len(new)

    def count_tries(self, started: Sequence[Candidate]) -> None:
        """Count each try before it begins, so that one which kills the process counts too."""
        rows = [
            (each, {"tries": tries}) for _, each, tries in started if isinstance(each, Unparked)
        ]
        self._update(rows)

    def settle(self, settled: Sequence[Settlement]) -> None:
        if done := [each.message for each in settled if each.delay is None]:
            deleted = self._connection.execute(self._table.delete().where(*self._are_leased(done)))
            self.change -= deleted.rowcount
        self._update(
            [
                (message, {"due_at": self._now + delay, "lease": None, "tries": tries})
                for message, delay, tries in settled
                if delay is not None
            ]
        )

    def renew(self, messages: Sequence[Unparked]) -> list[Unparked]:
        """Extend the leases of *messages*, and return those that have been lost."""
        if not messages:
            return []
        update = self._table.update().where(*self._are_leased(messages))
        update = update.values(due_at=self._now + PERMIT_LIFE)
        renewed = set(self._connection.scalars(update.returning(self._columns.lease)))
        return [each for each in messages if each.receipt_handle not in renewed]

    def first_in_line(self, key: Key, count: int) -> Sequence[Row[int, float]]:
        """Return the ID and the `since` of the *count* oldest messages that wait for *key*."""
        columns = self._columns
        query = select(columns.id, columns.since).where(
            columns.queue == self._queue,
            columns.name == key.name,
            columns["key"] == key.value,
            columns.due_at.is_(None),
        )
        return self._connection.execute(
            query.order_by(columns.since, columns.id).limit(count)
        ).all()

    def due(self, count: int) -> list[int]:
        """Return the IDs of rows whose retry is due, or whose holder has died."""
        columns = self._columns
        query = select(columns.id).where(columns.queue == self._queue, columns.due_at <= self._now)
        return list(self._connection.scalars(query.order_by(columns.due_at).limit(count)))

    def lease_any(self, after: int, count: int, *only: ColumnElement[bool]) -> list[Unparked]:
        """Lease rows whatever their limits say, from the ID *after* on."""
        columns = self._columns
        is_free = columns.lease.is_(None) | (columns.due_at <= self._now)
        query = select(columns.id, columns.due_at).where(columns.queue == self._queue, *only)
        query = query.where(is_free, columns.id > after).order_by(columns.id).limit(count)
        rows = self._connection.execute(query)
        return self.lease({row.id: max(0, (row.due_at or 0) - self._now) for row in rows})

    def lease(self, delays: Mapping[int, float]) -> list[Unparked]:
        """Lease the rows that have these IDs, and return them oldest first."""
        if not delays:
            return []
        token = literal(f"{uuid.uuid4().hex}-", Text) + cast(self._columns.id, Text)
        update = self._table.update().where(self._columns.id.in_(list(delays)))
        update = update.values(lease=token, due_at=self._now + PERMIT_LIFE).returning(self._table)
        rows = sorted(self._connection.execute(update), key=lambda row: (row.since, row.id))
        return [self._message_of(row, delays[row.id]) for row in rows]

    def _message_of(self, row: Row[Any], delay: float) -> Unparked:
        stored = _decode_message(row.message)
        mark = CopyMark(stored.first_id, stored.first_sent_timestamp, row.tries)
        marked = {COPY_ATTRIBUTE: Attribute("String", msgspec.json.encode(mark).decode())}
        return Unparked(
            # A consumer tells deliveries apart by this ID. The handler sees the one in the mark.
            message_id=row.lease,
            receipt_handle=row.lease,
            body=stored.body,
            attributes=msgspec.structs.replace(stored.attributes, approximate_receive_count="1"),
            message_attributes=(stored.message_attributes or {}) | marked,
            row=row.id,
            line=Key(row.name, row.key),
            since=row.since,
            waited=max(0, self._now - row.parked_at),
            delay=delay,
        )

    def _are_leased(self, messages: Sequence[Unparked]) -> list[ColumnElement[bool]]:
        return [
            self._columns.id.in_([each.row for each in messages]),
            self._columns.lease.in_([each.receipt_handle for each in messages]),
        ]

    def _update(self, changes: Sequence[tuple[Unparked, Mapping[str, object]]]) -> None:
        """Change each row whose lease is still the message's. All must change the same columns."""
        if changes:
            is_row = self._columns.id == bindparam("row"), self._columns.lease == bindparam("token")
            rows = [{"row": m.row, "token": m.receipt_handle, **values} for m, values in changes]
            self._connection.execute(self._table.update().where(*is_row), rows)
