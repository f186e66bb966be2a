"""`Schedule`, which adds one message to an outbox for each tick of a cron expression.

There is no leader. Every replica wakes at a tick, and tries to move the schedule's `last_at`
forwards to it. The one whose update changes the row adds the message in the same transaction.

Only one expression is in force for a name: that of the replica which started last. A replica with
another stands by, and takes over if no replica confirms the one in force for a while.
"""

import enum
import inspect
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from typing import Unpack
from uuid import UUID, uuid4, uuid5

import trio
from sqlalchemy import Connection

from .. import Component, ComponentOptions, ConfigError, Need, Outcome, Stage
from .._messaging.content import AttributeValue
from .._messaging.signature import underlying_function
from ..lowlevel import Validator, get_logger
from ..sns import TopicPublisher
from ..sqs import InvalidMessage, Outgoing, Publisher
from ._cron import Cron
from ._failure_streak import FailureStreak, transact_in_time
from ._outbox import Outbox, _encode
from ._schedule_store import ScheduleState, ScheduleStore

logger = get_logger("trioruntime")

# Inboxes store the IDs that are derived from this, so it must never change.
EVENT_ID_NAMESPACE = UUID("6f0d5c1e-8b0a-4a57-9d43-2c7e51b9a3f4")

# The most ticks that `Missed.ALL` makes up for.
MAX_MISSED = 1000

# `Missed.SKIP` drops a tick that is later than this.
MAX_LATENESS = timedelta(seconds=60)

# The bounds of one sleep, in seconds. Trio's clock drifts from the database's, and may stand still
# while the machine is suspended, so the database is asked again well within `MAX_LATENESS`.
MIN_SLEEP = 0.01
MAX_SLEEP = 30.0

# A replica confirms that it runs the expression in force when it wakes, unless that was done within
# this time. One with another expression takes over after these seconds without a confirmation.
CONFIRM_INTERVAL = timedelta(seconds=15)
TAKEOVER_AFTER = 90.0


class Missed(enum.StrEnum):
    """What a `Schedule` does about the ticks that passed while no replica could fire them.

    `LATEST` fires the last one. `SKIP` fires it only if it is at most a minute late. `ALL` fires
    the last 1,000, oldest first.
    """

    LATEST = "latest"
    SKIP = "skip"
    ALL = "all"


class Schedule(Component):
    """Adds one message to *outbox* for each tick of *cron*, however many replicas run it.

    `name=` is required. The last tick is stored under it, so keep it the same from release to
    release. A new name, expression or time zone begins with its next tick. While replicas differ,
    the expression of the one that started last is in force. The database's clock says when a tick
    is due.

    A failure is tried again for as long as the schedule runs. Until that succeeds its health is
    DOWN, which counts towards the App's only with `readiness=True`.

    Args:
        outbox: Stores and sends the messages. List it earlier in the App.
        cron: Five fields, from the minute to the day of the week, or six with the second first.
        publisher: One of the outbox's publishers.
        body: The message's body, or `fn(tick)` that returns it. The tick is a `datetime` in
            *timezone*. The function may be async, and otherwise runs in a thread. Several
            replicas may call it for one tick, so it should only compute the body.
        timezone: The IANA name of the zone on whose clocks *cron* is read.
        missed: `"latest"`, `"skip"` or `"all"`. See `Missed`.
        attributes: The attributes of each message.
        group: The group of each message. For a FIFO queue or topic it defaults to the name.
    """

    # A tick that is cancelled rolls back, and is left for another replica or the next start.
    drains = False
    default_readiness = False

    def __init__(
        self,
        outbox: Outbox,
        cron: str,
        publisher: Publisher | TopicPublisher,
        body: object,
        *,
        timezone: str = "UTC",
        missed: Missed | str = Missed.LATEST,
        attributes: Mapping[str, AttributeValue] | None = None,
        group: str | None = None,
        **options: Unpack[ComponentOptions],
    ) -> None:
        if options.get("name") is None:
            raise ConfigError("Schedule needs name=, under which its last tick is stored")
        super().__init__(**options)
        validator = Validator(self)
        self._subject = validator.subject
        self._outbox = validator.instance("outbox", outbox, Outbox)
        _, destination = outbox._destination_of(publisher)
        self._publisher = publisher
        self._cron = Cron(cron, timezone, validator)
        self._missed = validator.choice("missed", missed, Missed)
        self._make_body = body if callable(body) else None
        if group is None and destination.fifo:
            group = self.name
        try:
            # A function's result is not known yet, so a stand-in lets the rest be checked.
            known_body = {} if callable(body) else body
            self._message = Outgoing(known_body, attributes=attributes, group=group)
            _encode(destination, self._message, uuid4())
        except InvalidMessage as error:
            raise ConfigError(f"{self._subject}: its message cannot be sent: {error}") from None
        self._db = outbox._db
        self._store = ScheduleStore(outbox._schedules_location, self.name, self._cron.text)
        # While another expression is in force: its last confirmation, and when that was first read.
        self._standby: tuple[datetime, float] | None = None
        self._must_take_over = False
        self._failures = FailureStreak(self.name, "fire its ticks")

    def describe_needs(self) -> Iterator[Need | Component]:
        yield Need(
            "table", self._outbox._schedules_location.table.fullname, reads=True, writes=True
        )
        yield self._outbox
        yield self._publisher

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        await self._db._run_own(self._outbox._find_tables)
        state = await self._db._run_own(self._store.read)
        if state is None:
            await self._db._run_own(self._store.take_over)
        # `work` replaces another expression, so that a start which fails leaves that one in force.
        self._must_take_over = state is not None and state.expression != self._cron.text
        yield

    async def work(self, stopping: trio.Event) -> None:
        while True:
            began = trio.current_time()
            try:
                pause = await self._fire_due_ticks()
            except Exception as error:
                # The replicas in force may be failing too, so the wait for them begins again.
                self._standby = None
                # The user's body function runs in there, so this may be any error.
                self.observe(Stage.TICK, Outcome.FAILURE, seconds=trio.current_time() - began)
                pause = self._failures.record_failure(error)
            else:
                self._failures.record_success()
            await trio.sleep(pause)

    async def check(self) -> None:
        """Raise if the last attempt failed."""
        if self._failures.count:
            raise RuntimeError(f"{self.name} has failed {self._failures.count} times in a row")

    async def _fire_due_ticks(self) -> float:
        """Fire what is due, and return the seconds to sleep. A timer never decides what is due."""
        state = await transact_in_time(self._db, self._store.read)
        if state is None or self._must_take_over:
            await transact_in_time(self._db, self._store.take_over)
            self._must_take_over = False
            return MIN_SLEEP
        if state.expression != self._cron.text:
            return await self._stand_by(state)
        self._standby = None
        last, now = state.last, state.now
        if now - state.confirmed_at >= CONFIRM_INTERVAL:
            await transact_in_time(self._db, self._store.confirm)
        upcoming = self._cron.next_after(last)
        if upcoming is None:
            return MAX_SLEEP
        if upcoming > now:
            return min(max((upcoming - now).total_seconds(), MIN_SLEEP), MAX_SLEEP)

        # After a long gap the search may visit many ticks, which must not hold up other tasks.
        count = MAX_MISSED if self._missed is Missed.ALL else 1
        search = partial(self._cron.latest, count, after=last, until=now)
        for tick in await trio.to_thread.run_sync(search, abandon_on_cancel=True):
            is_skipped = self._missed is Missed.SKIP and now - tick > MAX_LATENESS
            if is_skipped:
                won = await transact_in_time(self._db, partial(self._advance, tick, None))
            else:
                won = await self._fire(tick)
            if not won:
                break  # Another replica is ahead, and the next read says how far.
            if upcoming is not None and (is_skipped or tick > upcoming):
                text = "%s missed its ticks from %s until %s, and drops them as missed=%r says"
                end = now if is_skipped else tick
                logger.warning(text, self.name, upcoming, end, self._missed.value)
            upcoming = None
        return MIN_SLEEP

    async def _stand_by(self, state: ScheduleState) -> float:
        """Take over if the expression in force has no replica left. Return the seconds to sleep."""
        now = trio.current_time()
        if self._standby is None:
            text = "%s stands by, because another replica has put %r in force"
            logger.info(text, self.name, state.expression)
        if self._standby is None or self._standby[0] != state.confirmed_at:
            self._standby = state.confirmed_at, now
        if now - self._standby[1] < TAKEOVER_AFTER:
            return MAX_SLEEP
        await transact_in_time(self._db, partial(self._store.take_over, since=state.confirmed_at))
        logger.info("%s takes over, because no replica runs %r", self.name, state.expression)
        return MIN_SLEEP

    async def _fire(self, tick: datetime) -> bool:
        """Add the message of *tick*. Return `False` if another replica has fired that tick."""
        began = trio.current_time()
        message = self._message
        # The body is made before the transaction, so that a slow function holds no lock.
        if self._make_body is not None:
            local = tick.astimezone(self._cron.zone)
            if inspect.iscoroutinefunction(underlying_function(self._make_body)):
                body = await self._make_body(local)
            else:
                body = await trio.to_thread.run_sync(self._make_body, local, abandon_on_cancel=True)
            message = replace(message, body=body)
        won = await transact_in_time(self._db, partial(self._advance, tick, message))
        if won:
            self.observe(Stage.TICK, Outcome.SUCCESS, seconds=trio.current_time() - began)
        return won

    def _advance(self, tick: datetime, message: Outgoing | None, connection: Connection) -> bool:
        """Store *tick* as the last one and add *message*, unless another replica is ahead."""
        won = self._store.advance(connection, tick)
        if won and message is not None:
            self._outbox._add(connection, self._publisher, message, event_id_of(self.name, tick))
        return won


def event_id_of(name: str, tick: datetime) -> UUID:
    """Return the ID of one tick of one schedule, which is the same in every replica and zone."""
    return uuid5(EVENT_ID_NAMESPACE, f"{name}/{int(tick.timestamp())}")
