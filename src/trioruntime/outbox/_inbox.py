"""`Inbox`, which records the events that have been handled, and forgets the old ones."""

import inspect
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import Any, Unpack

import trio
from sqlalchemy import Connection, Dialect, Executable, MetaData, delete, select, tuple_

from .. import Component, ComponentOptions, ConfigError, LifecycleError, Need, Outcome, Stage
from .._core.unawaited import call_watched, mark_async
from .._messaging.handler_code import mark_wrapper
from .._messaging.hooks import hooks_of, set_hooks
from .._messaging.keys import storable
from .._messaging.routes import mark_keyed_in_queue_scope
from .._sql.clock import current_time, plus_seconds, transaction_time
from .._sql.tables import insert_into, read_committed, require_tables
from ..db import TransactionError
from ..db._interface import AbstractDatabase
from ..lowlevel import Validator, current_component
from ..sqs import Consumer, Message
from ._failure_streak import FailureStreak, transact_in_time
from ._keys import default_keys
from ._once import TransactionalHandler
from ._tables import check_table_options, inbox_table

DAY = 24 * 60 * 60

# SQS keeps a message for at most 14 days.
DEFAULT_KEEP = 14 * DAY
MAX_KEEP = 36_500 * DAY

# One transaction of the purge deletes at most this many rows, so it holds its locks briefly.
PURGE_BATCH = 1000

# The seconds after a full batch. SQLite's waiting writers need this gap to get the write lock.
PURGE_PAUSE = 0.1

# The most seconds between two purges.
PURGE_INTERVAL = 60


class Inbox(Component):
    """Makes a handler's writes to *db* happen once for each event, however often it arrives.

    List it in the App after *db*, and before the consumers that use it. While it runs it deletes
    old records in small batches. Every replica may do that at the same time.

    Args:
        metadata: The `MetaData` to put the table on, so that your migrations create it.
        table: The table's name. Inboxes that share a table must have the same *keep*.
        create: Whether to create a missing table at the start. Otherwise the start fails.
        keep: For how long an event is remembered, in seconds or as a `timedelta`. A copy that
            arrives later, as one that is redriven can, is handled again. The default is 14 days.
    """

    # A purge that is cancelled only rolls back, so the stop does not wait for it.
    drains = False

    def __init__(
        self,
        db: AbstractDatabase,
        *,
        metadata: MetaData | None = None,
        table: str = "trioruntime_inbox",
        create: bool = False,
        keep: float | timedelta = DEFAULT_KEEP,
        **options: Unpack[ComponentOptions],
    ) -> None:
        super().__init__(**options)
        validator = self._validator = Validator(self)
        if not isinstance(db, AbstractDatabase):
            validator.refuse("db", "a Database or a BlockingDatabase, or a DjangoDatabase", db)
        metadata = check_table_options(validator, metadata, table)
        seconds = keep.total_seconds() if isinstance(keep, timedelta) else keep
        self._keep = validator.between("keep", seconds, 1, MAX_KEEP)
        self._create = validator.instance("create", create, bool)
        self._db = db
        self._table = inbox_table(metadata, table)
        # This is `None` unless the inbox is open.
        self._dialect: Dialect | None = None

    def once(
        self,
        handler: Callable[[Any, Any], Any] | Callable[[Any], Any],
        *,
        name: str | None = None,
        key: Callable[[Message[Any]], str] | None = None,
    ) -> Callable[[Message[Any]], Awaitable[None]]:
        """Return a handler for a `Consumer` or a `Router` that calls *handler* once for each event.

        The event's record and the handler's writes are one transaction, which commits when the
        handler returns and rolls back if it raises. A duplicate is acknowledged without a call,
        and is observed as `Stage.DUPLICATE`. A copy that arrives while the first is being handled
        waits for the outcome. (At REPEATABLE READ it then fails, and is skipped when it returns.)
        An effect outside this transaction, such as an HTTP call, can still happen twice.

        An `ack()` counts only if the transaction commits. Any other verdict rolls it back, so the
        event can still be handled later. It also rolls back if the handler has read
        `message.stopping` as true, and gives no verdict. Middleware runs outside the transaction.

        SQLite has one writer, so there the handlers run one at a time. Keep them short.

        Args:
            handler: `def (body, connection)` on a `BlockingDatabase`, or `async def (body, tx)`
                on a `Database`, or `def (body)` on a `DjangoDatabase`. The first annotation says
                how the body is decoded, as in any handler. For SQLAlchemy's ORM, annotate the
                second with `sqlalchemy.orm.Session` on a `BlockingDatabase`, or with
                `trioruntime.db.Session` on a `Database`.
            name: The scope in which an event counts as handled; by default the queue's name.
                It is stored, so a release that changes it forgets every event. Give a name
                before you rename a queue, or to share one scope with a dead-letter queue.
            key: `fn(message)` gives the text that identifies an event. The default is
                `message.event_id`. If several handlers of one `Router` have a key, each needs a
                *name*, because their keys could be equal.

        Raises:
            ConfigError: The handler is not the kind of function that the database needs.
        """
        validator = self._validator
        transactional = TransactionalHandler(self._db, handler, validator)
        if name is not None and not (isinstance(name, str) and name):
            validator.refuse("name", "a string that is not empty", name)
        if key is not None and inspect.iscoroutinefunction(validator.function("key", key)):
            validator.refuse("key", "a plain function, not an async one", key)
        message_type: Any = transactional.message_type

        async def handle(message: Message[Any]) -> None:
            scope = name or self._queue_name()
            keys = default_keys(message) if key is None else [key(message)]
            if not await transactional.call(message, [self._record(scope, each) for each in keys]):
                self.observe(Stage.DUPLICATE, Outcome.SUCCESS)

        # A consumer reads this annotation to choose the decoder.
        @mark_async
        def handle_once(message: message_type) -> Awaitable[None]:
            return call_watched(self, "handle_once", handle, message)

        if key is not None and name is None:
            mark_keyed_in_queue_scope(handle_once, table=(self._db, self._table.fullname))
        mark_wrapper(handle_once, handler)
        set_hooks(handle_once, hooks_of(handler))
        return handle_once

    def describe_needs(self) -> Iterator[Need | Component]:
        yield Need("table", self._table.fullname, reads=True, writes=True)
        yield self._db

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        def prepare(connection: Connection) -> Dialect:
            require_tables(connection, self._validator.subject, [self._table], self._create)
            return connection.dialect

        self._dialect = await self._db._run_own(prepare)
        try:
            yield
        finally:
            self._dialect = None

    async def work(self, stopping: trio.Event) -> None:
        failures = FailureStreak(self.name, "purge its old records")
        while True:
            began = trio.current_time()
            try:
                count = await transact_in_time(self._db, self._purge_batch)
            except (TransactionError, TimeoutError) as error:
                self.observe(Stage.PURGE, Outcome.FAILURE, seconds=trio.current_time() - began)
                await trio.sleep(failures.record_failure(error))
                continue
            failures.record_success()
            if count:
                seconds = trio.current_time() - began
                self.observe(Stage.PURGE, Outcome.SUCCESS, seconds=seconds, count=count)
            # The random share keeps replicas that started together from purging together.
            interval = PURGE_INTERVAL * random.uniform(0.5, 1)
            await trio.sleep(PURGE_PAUSE if count >= PURGE_BATCH else interval)

    def _queue_name(self) -> str:
        consumer = current_component()
        if not isinstance(consumer, Consumer):
            raise ConfigError(
                f"{self._validator.subject}: no Consumer called this handler, so there is no "
                "queue to name its scope; pass name= to once()"
            )
        return consumer.queue_name

    def _record(self, scope: str, key: object) -> Executable:
        """Return the statement that records an event, and gives a row unless it is a duplicate.

        If another open transaction has recorded the same event, the statement waits for its end.
        """
        if self._dialect is None:
            raise LifecycleError(f"{self.name} is not open; list it before whatever uses it")
        # Turning `None` or "" into a key would make all such events duplicates of the first.
        if not (isinstance(key, str) and key):
            found = "an empty one" if key == "" else f"a {type(key).__name__}"
            raise TypeError(f"{self._validator.subject}: key must return a string, got {found}")
        now = current_time(self._dialect)
        return (
            insert_into(self._table, self._dialect)
            .values(consumer=storable(scope), key=storable(key), handled_at=now)
            .on_conflict_do_nothing()
            .returning(self._table.c["key"])
        )

    def _purge_batch(self, connection: Connection) -> int:
        dialect, columns = connection.dialect, self._table.c
        read_committed(connection)
        if dialect.name == "postgresql":
            # A plan that was cached while the table was small would read the whole table.
            connection.exec_driver_sql("SET LOCAL enable_seqscan = off")
        # Each replica skips the rows that another has locked, so purges never wait or deadlock.
        expired = (
            select(columns.consumer, columns["key"])
            .where(
                columns.handled_at < plus_seconds(dialect, transaction_time(dialect), -self._keep)
            )
            .order_by(columns.handled_at)
            .limit(PURGE_BATCH)
            .with_for_update(skip_locked=True)
        )
        is_expired = tuple_(columns.consumer, columns["key"]).in_(expired)
        return connection.execute(delete(self._table).where(is_expired)).rowcount
