"""`Outbox`, which stores messages in the transaction that causes them, and sends them later."""

import time
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import Unpack
from uuid import UUID, uuid4

import trio
from sqlalchemy import Connection, MetaData

from .. import Component, ComponentOptions, ConfigError, Need
from .._core.validation import is_number
from .._messaging.content import AttributeValue
from .._messaging.destination import Destination, destination_of
from .._messaging.event_ids import EVENT_ID_ATTRIBUTE
from .._messaging.outgoing import Encoded
from .._sql.clock import EPOCH
from .._sql.tables import check_dialect, read_committed, require_tables
from ..db._interface import AbstractDatabase
from ..lowlevel import Validator
from ..sns import TopicPublisher
from ..sqs import InvalidMessage, Outgoing, Publisher
from ._destinations import NameReservation
from ._hurry import hurry
from ._location import TableLocation
from ._monitor import OutboxStatistics
from ._relay import Relay
from ._rows import row_values
from ._staging import StagedRows, TableWriter
from ._tables import (
    check_table_options,
    outbox_table,
    schedules_table,
)

# A stored time must be readable as a `datetime` in any time zone, and those end with this year.
LATEST_TIME = datetime(9999, 1, 1, tzinfo=UTC)


class Outbox(Component):
    """Sends a message if and only if the transaction that added it commits.

    `add` stores the message in a table of *db*. While this component runs, it sends the stored
    messages and deletes them. Every replica may run one. A message is sent at least once, and each
    copy carries the same event ID in the attribute `trioruntime.event_id`.

    A relay leases the rows that it sends for 30 seconds, and renews the lease during a slow send.
    The rows of a process that was killed are sent again when their lease ends. An outage of the
    database or of a destination is retried for ever, and holds up no other destination. A row is
    parked only if AWS refuses what it holds. A parked row stays in the table, and holds back the
    rest of its FIFO group.

    Its health is DOWN once its transactions, or the sends of a row, have failed for 30 seconds. A
    backlog or a parked row does not make it so. It counts towards the App's health only with
    `readiness=True`.

    Observers get these stages:

    - `poll`: a transaction that claims or settles rows.
    - `forward`: rows that were sent, or that failed and will be tried again.
    - `failure`: rows that were parked.
    - `release`: rows that were given back unsent.

    List it after *db* and the publishers, and before whatever adds messages.

    Args:
        db: A database on PostgreSQL or SQLite.
        publishers: Where messages may go. A row stores its publisher's `name`, so keep the names
            the same from release to release. Rows for any other name stay in the table, and a
            warning names it.
        metadata: Gets the tables, so that your migrations create them.
        table: The table's name. Schedules use a second table, whose name adds `_schedules`.
        create: Whether to make missing tables at the start. Otherwise they fail the start.
        poll_interval: The seconds between looks for messages that another process added, or whose
            delay has ended. A commit in this process is noticed at once.
    """

    default_name = "outbox"
    # A replica can still store messages while they cannot be sent.
    default_readiness = False

    def __init__(
        self,
        db: AbstractDatabase,
        *publishers: Publisher | TopicPublisher,
        metadata: MetaData | None = None,
        table: str = "trioruntime_outbox",
        create: bool = False,
        poll_interval: float = 1.0,
        **options: Unpack[ComponentOptions],
    ) -> None:
        super().__init__(**options)
        validator = Validator(self)
        self._subject = validator.subject
        if not isinstance(db, AbstractDatabase):
            validator.refuse("db", "a Database or a BlockingDatabase, or a DjangoDatabase", db)
        # A database that gets its URL from a function has no dialect yet, so `open` checks again.
        check_dialect(self._subject, db._dialect_name)
        self._db = db
        # An App may rename a member later. The stored name is the one that it had here.
        self._destinations = _named_destinations(validator, publishers)
        self._create = validator.instance("create", create, bool)
        poll_interval = validator.positive("poll_interval", poll_interval)
        metadata = check_table_options(validator, metadata, table)
        self._table = outbox_table(metadata, table)
        self._location = TableLocation(self._table)
        schedules = self._schedules_location = TableLocation(schedules_table(metadata, table))
        by_name = dict(self._destinations.values())
        self._relay = Relay(self, db, self._location, by_name, poll_interval)
        self._reservations = {
            name: NameReservation(self._subject, publisher, each, schedules)
            for publisher, (name, each) in self._destinations.items()
        }
        self._writer = TableWriter(self._location, self._reservations, self._relay)

    def add(
        self,
        transaction: object,
        publisher: Publisher | TopicPublisher,
        body: object,
        *,
        attributes: Mapping[str, AttributeValue] | None = None,
        group: str | None = None,
        subject: str | None = None,
        delay: float | None = None,
        at: datetime | None = None,
    ) -> str:
        """Have *publisher* send *body* once *transaction* has committed, and return the event's ID.

        The message is checked and encoded now, and its row is inserted just before the commit. A
        savepoint that rolls back takes its messages with it. For a savepoint of an ORM session,
        pass that session. The outbox need not be running.

        One transaction may add 100,000 messages, of 256 MiB of text in all, to 500 FIFO groups.

        Args:
            transaction: The `Connection` of `db.run` or `run_sync`, an ORM `Session` on it, or
                what `db.transaction()` or `db.session()` gives. For a `DjangoDatabase` it is
                Django's connection.
            publisher: One of this outbox's publishers.
            body: Text goes as it is, bytes as UTF-8, and anything else as JSON.
            attributes: Up to nine, or eight if the publisher has `payloads`.
            group: A FIFO queue or topic needs one. A group's messages are sent in the order of
                their commits, and those of one transaction in the order in which they were added.
            subject: For a topic only.
            delay: The seconds to wait from the end of the transaction, by the database's clock.
                SQS's limit of 15 minutes does not apply. A FIFO queue or topic takes none.
            at: In place of *delay*, the time to wait for. It must have a time zone.

        Raises:
            InvalidMessage: AWS would refuse the message, or *delay* or *at* is not allowed.
            ConfigError: *publisher* was not given to this outbox.
            TransactionError: *transaction* is not a running transaction of this outbox's
                database, or has reached a limit. This message is not added.
        """
        message = Outgoing(body, attributes=attributes, group=group, subject=subject)
        event_id = uuid4()
        self._add(transaction, publisher, message, event_id, delay=delay, at=at)
        return str(event_id)

    def describe_needs(self) -> Iterator[Need | Component]:
        yield Need("table", self._table.fullname, reads=True, writes=True)
        yield self._db
        yield from self._destinations

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        await self._db._run_own(self._find_tables)
        await self._db._run_own(self._reserve_names)
        for reservation in self._reservations.values():
            reservation.committed()
        async with self._relay.open():
            yield

    async def work(self, stopping: trio.Event) -> None:
        await self._relay.run(stopping)

    async def settle(self) -> None:
        """Send what was committed during the drain, record the answers, and give back the rest."""
        await self._relay.settle()

    async def check(self) -> None:
        self._relay.monitor.check()

    def statistics(self) -> OutboxStatistics:
        return self._relay.monitor.statistics(super().statistics(), self._relay.claimed_rows())

    def describe_work(self) -> Iterable[str]:
        return self._relay.describe_work()

    def _add(
        self,
        transaction: object,
        publisher: Component,
        message: Outgoing,
        event_id: UUID,
        *,
        delay: float | None = None,
        at: datetime | None = None,
    ) -> None:
        """Like `add`, for a caller that chooses the event's ID."""
        name, destination = self._destination_of(publisher)
        _check_timing(delay, at, fifo=destination.fifo)
        values = row_values(
            _encode(destination, message, event_id),
            event_id=event_id,
            destination=name,
            fifo=destination.fifo,
            delay=delay,
            at=None if at is None else max(at, EPOCH).astimezone(UTC),
        )
        check_dialect(self._subject, self._db._dialect_name)
        add = partial(StagedRows.add, subject=self._subject, writer=self._writer, values=values)
        self._db._stage(f"{self.name}.add", transaction, StagedRows, add)

    async def _hurry(self) -> int:
        """For `run_with_faults`: end the backoffs, and count the rows that are left to send."""
        unsent = await self._db._run_own(partial(hurry, self._location))
        if unsent:
            for name, _ in self._destinations.values():
                self._relay.wake(name)
        return unsent

    def _find_tables(self, connection: Connection) -> None:
        tables = [self._table, self._schedules_location.table]
        require_tables(connection, self._subject, tables, self._create)
        self._location.learn(connection)
        self._schedules_location.learn(connection)

    def _reserve_names(self, connection: Connection) -> None:
        read_committed(connection)
        has_written = False
        for reservation in self._reservations.values():
            has_written |= reservation.make(connection, has_written=has_written)

    def _destination_of(self, publisher: Component) -> tuple[str, Destination]:
        """Return the name that rows store for *publisher* and its destination, or raise."""
        if destination_of(publisher) is None:
            given = type(publisher).__name__
            raise TypeError(f"{self._subject} needs a Publisher or a TopicPublisher, got {given}")
        if publisher not in self._destinations:
            raise ConfigError(
                f"{self._subject} was not given this publisher, {publisher.name!r}; pass the same "
                "object to Outbox(db, ...)"
            )
        return self._destinations[publisher]


def _named_destinations(
    validator: Validator, publishers: tuple[Component, ...]
) -> dict[Component, tuple[str, Destination]]:
    if not publishers:
        raise ConfigError(f"{validator.subject} needs a publisher, as in Outbox(db, publisher)")
    named: dict[Component, tuple[str, Destination]] = {}
    for publisher in publishers:
        if (destination := destination_of(publisher)) is None:
            validator.refuse("each publisher", "a Publisher or a TopicPublisher", publisher)
        if any(publisher.name == name for name, _ in named.values()):
            raise ConfigError(
                f"{validator.subject} has two publishers named {publisher.name!r}; rows store "
                "that name, so list each publisher once and give each its own name="
            )
        named[publisher] = publisher.name, destination
    return named


def _encode(destination: Destination, message: Outgoing, event_id: UUID) -> Encoded:
    """Check *message* as it will be sent, with the event's ID in it."""
    if destination.fifo:
        message = replace(message, dedup_id=str(event_id))
    encoded = destination.encode(message, reserved=1)
    if EVENT_ID_ATTRIBUTE in encoded.attributes:
        raise InvalidMessage(f"the attribute {EVENT_ID_ATTRIBUTE!r} is kept for the event's ID")
    return encoded


def _check_timing(delay: float | None, at: datetime | None, *, fifo: bool) -> None:
    if delay is not None and at is not None:
        raise InvalidMessage("a message takes delay or at, not both")
    if delay is not None and not (
        is_number(delay) and 0 <= delay < LATEST_TIME.timestamp() - time.time()
    ):
        raise InvalidMessage(
            f"delay must be 0 or more seconds that end before the year 9999, got {delay!r:.100}"
        )
    if at is not None and not (
        isinstance(at, datetime) and at.utcoffset() is not None and at < LATEST_TIME
    ):
        raise InvalidMessage(
            f"at must be a datetime with a time zone, before the year 9999, got {at!r:.100}"
        )
    if fifo and (delay or at is not None):
        raise InvalidMessage(
            "a message to a FIFO queue or topic takes no delay or at, since it would hold back "
            "the rest of its group"
        )
