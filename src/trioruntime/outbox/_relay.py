"""The relay, which moves rows from the outbox's table to their publishers.

A row is claimed, sent and settled. A claim leases the row by moving its `due_at` ahead, and is
committed before the send. Settling deletes the row, or makes it due again. If a relay dies between
the two, the lease runs out and any relay sends the row again. So there is no leader, and each row
is sent at least once.

One loop runs every transaction, so the relay uses one connection at a time. Each transaction
settles the batches that have ended, renews the leases of slow ones, and then claims for the feeds
that have room. Each batch is sent by a task of its own, so a destination that hangs holds up no
other.

A publisher cannot take a message back, so a row that is given back during its send arrives twice.
The stop therefore ceases to begin sends well before it ceases to wait for them.
"""

import math
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial

import trio
from sqlalchemy import Connection

from .. import Backoff, Component, LifecycleError
from .._messaging.destination import Destination
from ..db import TransactionError
from ..db._interface import AbstractDatabase
from ..lowlevel import current_deadline, get_logger
from ._claims import LEASE, RENEW_INTERVAL, Batch, Claim, Demand
from ._failure_streak import transact_in_time
from ._feed import Feed
from ._location import TableLocation
from ._monitor import Monitor
from ._sending import Sender
from ._store import Store, Survey

logger = get_logger("trioruntime")

TRANSACTION_BACKOFF = Backoff(0.1, limit=5)

# A publisher's name may have passed from a FIFO queue to a standard one, or the other way. So the
# kind of row that it does not write is looked for too, but only this often.
OTHER_KIND_INTERVAL = 60.0

# The least time between two surveys of the table.
MIN_SURVEY_INTERVAL = 1.0

# The seconds between looks for the rows of destinations that this relay does not know.
STRANDED_INTERVAL = 600.0

# At the stop, sends begin during this share of the time for settling, and for no more seconds than
# this.
LAST_SENDS_SHARE = 0.25
MAX_LAST_SENDS = 1.0

# The sends are awaited until only this much is left, which is for recording their results.
RECORDING_SHARE = 0.25
MAX_RECORDING = 1.0

# How often the stop tries a transaction that fails.
LAST_ATTEMPTS = 3


class Sending:
    """When to renew the lease of a batch that is being sent, and the scope of its task."""

    def __init__(self, leased_at: float) -> None:
        self.scope = trio.CancelScope()
        self.leased(leased_at)

    def leased(self, at: float) -> None:
        self.renew_at = at + RENEW_INTERVAL


@dataclass
class Exchange:
    """What one transaction is to do, and what it has found.

    The transaction fills in *claims*, *survey* and *stranded*, so they are known even if its commit
    fails. It looks for stranded rows only if it is given *known_destinations*.
    """

    to_settle: dict[Batch, Feed]
    to_renew: Sequence[Batch] = ()
    demands: dict[Feed, Demand] = field(default_factory=dict)
    to_survey: Sequence[str] = ()
    known_destinations: Sequence[str] = ()
    claims: dict[Feed, Claim] = field(default_factory=dict)
    survey: Survey | None = None
    stranded: dict[str, float] | None = None

    def execute(self, store: Store, connection: Connection) -> None:
        for batch in self.to_settle:
            store.settle(connection, batch)
        for batch in self.to_renew:
            store.renew(connection, batch)
        if self.to_survey:
            self.survey = store.survey(connection, self.to_survey)
        if self.known_destinations:
            self.stranded = store.stranded(connection, self.known_destinations)
        for feed, demand in self.demands.items():
            self.claims[feed] = store.claim(connection, demand)


class Relay:
    """Sends the rows at *location* that name one of *destinations*.

    Call every method on Trio's thread. Any thread may call `wake` of a relay that is not running.

    Args:
        component: The component in whose name it logs and observes.
        poll_interval: The seconds between looks for rows of which `wake` did not tell.
    """

    def __init__(
        self,
        component: Component,
        db: AbstractDatabase,
        location: TableLocation,
        destinations: Mapping[str, Destination],
        poll_interval: float,
    ) -> None:
        self._component = component
        self._db = db
        self._location = location
        self._store: Store | None = None
        self.monitor = Monitor(component)
        self._senders = {name: Sender(each) for name, each in destinations.items()}
        self._main_feeds = {
            name: Feed(name, ordered=each.fifo, poll_interval=poll_interval)
            for name, each in destinations.items()
        }
        self._feeds = list(self._main_feeds.values()) + [
            Feed(name, ordered=not each.fifo, poll_interval=OTHER_KIND_INTERVAL)
            for name, each in destinations.items()
        ]
        self._survey_interval = max(poll_interval, MIN_SURVEY_INTERVAL)
        self._survey_at = -math.inf
        self._stranded_at = -math.inf
        self._nursery: trio.Nursery | None = None
        # Invariant: each batch of each feed is in exactly one of these two.
        self._sending: dict[Batch, Sending] = {}
        self._to_settle: dict[Batch, Feed] = {}
        self._failed_transactions = 0
        self._paused_until = -math.inf
        # Cancelling this ends the loop's wait. The loop reads the state anew before each wait, with
        # no checkpoint in between, so it misses no change.
        self._waiting = trio.CancelScope()

    def wake(self, destination: str) -> None:
        """Look at once for new rows of *destination*."""
        self._main_feeds[destination].wake()
        self._waiting.cancel()

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        """Hold the tasks that send. They outlast a `run` that is cancelled, for `settle`."""
        async with trio.open_nursery() as self._nursery:
            yield
            self._nursery.cancel_scope.cancel()

    async def run(self, stopping: trio.Event) -> None:
        """Relay until *stopping* is set, and then wait for the calls to AWS that have begun.

        However this ends, `settle` must follow.
        """
        self._limit_sends(begin_by=math.inf)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._stop_sending_when_set, stopping)
            while not stopping.is_set() or self._sending:
                await self._step()

    async def settle(self) -> None:
        """Send the rows that were committed during the drain, and give back what stays unsent."""
        now, deadline = trio.current_time(), current_deadline()
        seconds = max(0, deadline - now)
        answer_by = deadline - min(MAX_RECORDING, seconds * RECORDING_SHARE)
        begin_by = now + min(MAX_LAST_SENDS, seconds * LAST_SENDS_SHARE)
        self._limit_sends(begin_by=begin_by, answer_by=answer_by)
        try:
            with trio.move_on_at(answer_by):
                await self._send_last_rows()
            await self._cancel_sends()
            for attempt in range(LAST_ATTEMPTS):
                if self._to_settle:
                    await trio.sleep(TRANSACTION_BACKOFF.delay(attempt) if attempt else 0)
                    await self._transact(Exchange(dict(self._to_settle)))
        finally:
            if claimed := self.claimed_rows():
                text = "%s could not settle %d rows; any relay will send them again after %g s"
                logger.warning(text, self._component.name, claimed, LEASE)

    def describe_work(self) -> Iterator[str]:
        yield from self.monitor.describe_backlog()
        for feed in self._feeds:
            for batch in feed.batches:
                doing = "settling" if batch in self._to_settle else "sending"
                yield (
                    f"{doing} {batch.row_count} rows for {feed.destination}, "
                    f"of which {len(batch.sent)} are sent"
                )

    def claimed_rows(self) -> int:
        return sum(batch.row_count for feed in self._feeds for batch in feed.batches)

    def _limit_sends(self, *, begin_by: float, answer_by: float = math.inf) -> None:
        for sender in self._senders.values():
            sender.limit(begin_by=begin_by, answer_by=answer_by)

    async def _stop_sending_when_set(self, stopping: trio.Event) -> None:
        try:
            await stopping.wait()
        finally:
            self._limit_sends(begin_by=-math.inf)
            self._waiting.cancel()

    async def _send_last_rows(self) -> None:
        """Relay until nothing is left to do at once. A failed transaction ends the claiming."""
        for feed in self._main_feeds.values():
            feed.wake()
        self._paused_until = -math.inf
        while self.claimed_rows() or self._feeds_to_claim(trio.current_time()):
            await self._step()
            if self._failed_transactions:
                self._limit_sends(begin_by=-math.inf)
                if not self._sending:
                    break

    async def _cancel_sends(self) -> None:
        for sending in self._sending.values():
            sending.scope.cancel()
        while self._sending:
            await self._wait_until(math.inf)

    async def _wait_until(self, deadline: float) -> None:
        """Wait until *deadline*, or until the relay's state changes."""
        with trio.CancelScope() as self._waiting:
            await trio.sleep_until(deadline)

    def _open_feeds(self, now: float) -> list[Feed]:
        """Return the feeds whose rows could still be sent."""
        return [feed for feed in self._feeds if self._senders[feed.destination].may_begin(now)]

    def _feeds_to_claim(self, now: float) -> list[Feed]:
        return [feed for feed in self._open_feeds(now) if feed.claim_at() <= now]

    def _next_transaction_at(self, now: float) -> float:
        claims = (feed.claim_at() for feed in self._open_feeds(now))
        renewals = (sending.renew_at for sending in self._sending.values())
        wanted_at = now if self._to_settle else min([self._survey_at, *claims, *renewals])
        return max(wanted_at, self._paused_until)

    async def _step(self) -> None:
        """Run one transaction if there is a reason to, and otherwise wait for one."""
        assert self._nursery is not None, "`open` comes before `run` and `settle`"
        now = trio.current_time()
        if (begin_at := self._next_transaction_at(now)) > now:
            await self._wait_until(begin_at)
            return
        renewals = {batch: each for batch, each in self._sending.items() if each.renew_at <= now}
        began = now
        exchange = Exchange(
            to_settle=dict(self._to_settle),
            to_renew=list(renewals),
            demands={feed: feed.begin_claim(now) for feed in self._feeds_to_claim(now)},
            to_survey=list(self._senders) if self._survey_at <= now else (),
            known_destinations=list(self._senders) if self._stranded_at <= now else (),
        )
        if not await self._transact(exchange):
            return
        now = trio.current_time()
        for sending in renewals.values():
            sending.leased(began)
        for feed, claim in exchange.claims.items():
            feed.end_claim(claim, now)
            if claim.runs:
                batch = feed.hold(claim)
                self._sending[batch] = Sending(began)
                self._nursery.start_soon(self._send, feed, batch)
        if exchange.stranded is not None:
            self._stranded_at = now + STRANDED_INTERVAL
            self.monitor.found_stranded(exchange.stranded)
        if exchange.survey is not None:
            self._survey_at = now + self._survey_interval
            oldest_head = max((feed.oldest_head(now) for feed in self._feeds), default=0)
            self.monitor.surveyed(exchange.survey, oldest_head)

    async def _transact(self, exchange: Exchange) -> bool:
        """Run *exchange*, and say whether it is known to have committed."""
        began = trio.current_time()
        error: Exception | None = None
        try:
            await transact_in_time(self._db, partial(self._execute, exchange))
        except (TransactionError, LifecycleError, TimeoutError) as raised:
            error = raised
        except trio.Cancelled:
            self._give_back(exchange)
            raise
        now = trio.current_time()
        self.monitor.transaction_ended(now - began, error)
        if error is None:
            self._failed_transactions = 0
            for batch, feed in exchange.to_settle.items():
                del self._to_settle[batch]
                feed.forget(batch)
            return True
        self._failed_transactions += 1
        self._paused_until = now + TRANSACTION_BACKOFF.delay(self._failed_transactions)
        self._give_back(exchange)
        return False

    def _give_back(self, exchange: Exchange) -> None:
        """Have the next transaction release what *exchange* claimed, in case it did commit."""
        # An abandoned thread may still be adding claims, so they are copied first.
        for feed, claim in exchange.claims.copy().items():
            if claim.runs:
                self._to_settle[feed.hold(claim)] = feed

    def _execute(self, exchange: Exchange, connection: Connection) -> None:
        """Run the statements of *exchange*. This may be in another thread."""
        if self._store is None:
            self._store = Store(self._location.table, connection.dialect)
        self._store.begin(connection)
        with self._location.pinned(connection):
            exchange.execute(self._store, connection)

    async def _send(self, feed: Feed, batch: Batch) -> None:
        began = trio.current_time()
        try:
            with self._sending[batch].scope:
                await self._senders[feed.destination].send(batch)
        finally:
            # A batch whose sending was cancelled is settled too, by `settle`.
            now = trio.current_time()
            del self._sending[batch]
            self._to_settle[batch] = feed
            feed.end_sending(batch, now)
            self._waiting.cancel()
            self.monitor.batch_ended(feed.destination, batch, now - began)
