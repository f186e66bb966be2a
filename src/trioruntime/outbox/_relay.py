"""The relay, which moves rows from the outbox's table to their publishers.

A row is claimed, sent and settled. A claim leases the row by moving its `due_at` ahead, and is
committed before the send. Settling deletes the row, or makes it due again. If a relay dies between
the two, the lease runs out and any relay sends the row again. So there is no leader, and each row
is sent at least once.

One loop runs every transaction, so the relay uses one connection at a time. Each transaction
settles the batches that have ended, and then claims for the feeds that have room. Each batch is
sent by a task of its own, so a destination that hangs holds up no other.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import trio
from sqlalchemy import Connection, Table

from .. import Backoff, Component, LifecycleError, Statistics
from ..db import TransactionError
from ..db._base import BaseDatabase
from ..lowlevel import current_deadline, get_logger
from ..sqs._base_publisher import BasePublisher
from ._claims import LEASE, Batch, Claim, Demand
from ._feed import Feed
from ._monitor import Monitor, OutboxStatistics
from ._sending import Sender
from ._store import Store, Survey

logger = get_logger("trioruntime")

# A transaction is given up after this many seconds, as its connection may never answer.
TRANSACTION_TIMEOUT = 30.0
TRANSACTION_BACKOFF = Backoff(0.1, limit=5)

# A publisher's name may have passed from a FIFO queue to a standard one, or the other way. So the
# kind of row that it does not write is looked for too, but only this often.
OTHER_KIND_INTERVAL = 60.0

# The least time between two surveys of the table.
MIN_SURVEY_INTERVAL = 1.0

# At the stop, the last sends get this share of the time for settling, and no more seconds than
# this. The rest of the time is for recording their results.
LAST_SENDS_SHARE = 0.5
MAX_LAST_SENDS = 2.0

# How often the stop tries a transaction that fails.
LAST_ATTEMPTS = 3


@dataclass
class Exchange:
    """What one transaction is to do, and what it has found.

    The transaction fills in *claims* and *survey*, so they are known even if its commit fails.
    """

    to_settle: dict[Batch, Feed]
    demands: dict[Feed, Demand] = field(default_factory=dict)
    to_survey: Sequence[str] = ()
    claims: dict[Feed, Claim] = field(default_factory=dict)
    survey: Survey | None = None

    def execute(self, store: Store, connection: Connection) -> None:
        store.begin(connection)
        for batch in self.to_settle:
            store.settle(connection, batch)
        if self.to_survey:
            self.survey = store.survey(connection, self.to_survey)
        for feed, demand in self.demands.items():
            self.claims[feed] = store.claim(connection, demand)


class Relay:
    """Sends the rows of *table* whose destinations are in *publishers_by_name*.

    Call every method on Trio's thread.

    Args:
        component: The component in whose name it logs and observes.
        poll_interval: The seconds between looks for rows of which `wake` did not tell.
    """

    def __init__(
        self,
        component: Component,
        db: BaseDatabase,
        table: Table,
        publishers_by_name: Mapping[str, BasePublisher],
        poll_interval: float,
    ) -> None:
        self._component = component
        self._db = db
        self._table = table
        self._store: Store | None = None
        self._monitor = Monitor(component)
        self._senders = {name: Sender(each) for name, each in publishers_by_name.items()}
        self._main_feeds = [
            Feed(name, ordered=each._fifo, poll_interval=poll_interval)
            for name, each in publishers_by_name.items()
        ]
        self._feeds = self._main_feeds + [
            Feed(name, ordered=not each._fifo, poll_interval=OTHER_KIND_INTERVAL)
            for name, each in publishers_by_name.items()
        ]
        self._survey_interval = max(poll_interval, MIN_SURVEY_INTERVAL)
        self._survey_at = -math.inf
        # Invariant: each batch of each feed is either here, or with one `_send` task.
        self._to_settle: dict[Batch, Feed] = {}
        self._failed_transactions = 0
        self._paused_until = -math.inf
        # Cancelling this ends the loop's wait. The loop reads the state anew before each wait, with
        # no checkpoint in between, so it misses no change.
        self._waiting = trio.CancelScope()

    def wake(self) -> None:
        """Look for new rows at once."""
        for feed in self._main_feeds:
            feed.wake()
        self._waiting.cancel()

    async def run(self, stopping: trio.Event) -> None:
        """Relay until *stopping* is set, and then wait for the calls to AWS that have begun.

        However this ends, `settle` must follow.
        """
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._wake_when_set, stopping)
            while not stopping.is_set():
                await self._step(nursery, stopping)

    async def settle(self) -> None:
        """Send the rows that were committed during the drain, and give back what stays unsent."""
        deadline = current_deadline()
        seconds = min(MAX_LAST_SENDS, (deadline - trio.current_time()) * LAST_SENDS_SHARE)
        try:
            with trio.move_on_after(max(0, seconds)):
                await self._send_last_rows()
            for attempt in range(LAST_ATTEMPTS):
                if self._to_settle:
                    await trio.sleep(TRANSACTION_BACKOFF.delay(attempt) if attempt else 0)
                    await self._transact(Exchange(dict(self._to_settle)))
        finally:
            if claimed := self._claimed_rows():
                text = "%s could not settle %d rows; any relay will send them again after %g s"
                logger.warning(text, self._component.name, claimed, LEASE)

    def check(self) -> None:
        self._monitor.check()

    def statistics(self, base: Statistics) -> OutboxStatistics:
        return self._monitor.statistics(base, self._claimed_rows())

    def describe_work(self) -> Iterator[str]:
        yield from self._monitor.describe_backlog()
        for feed in self._feeds:
            for batch in feed.batches:
                doing = "settling" if batch in self._to_settle else "sending"
                yield (
                    f"{doing} {batch.row_count} rows for {feed.destination}, "
                    f"of which {len(batch.sent)} are sent"
                )

    def _claimed_rows(self) -> int:
        return sum(batch.row_count for feed in self._feeds for batch in feed.batches)

    async def _wake_when_set(self, stopping: trio.Event) -> None:
        await stopping.wait()
        self._waiting.cancel()

    async def _send_last_rows(self) -> None:
        """Relay until nothing is left to do at once, or until a transaction fails."""
        self.wake()
        self._paused_until = -math.inf
        never = trio.Event()
        async with trio.open_nursery() as nursery:
            while self._claimed_rows() or self._claim_at() <= trio.current_time():
                await self._step(nursery, never)
                if self._failed_transactions:
                    break

    def _claim_at(self) -> float:
        return min((feed.claim_at() for feed in self._feeds), default=math.inf)

    async def _step(self, nursery: trio.Nursery, stopping: trio.Event) -> None:
        """Run one transaction if there is a reason to, and otherwise wait for one."""
        now = trio.current_time()
        wanted_at = now if self._to_settle else min(self._claim_at(), self._survey_at)
        if (begin_at := max(wanted_at, self._paused_until)) > now:
            with trio.CancelScope() as self._waiting:
                await trio.sleep_until(begin_at)
            return
        exchange = Exchange(
            to_settle=dict(self._to_settle),
            demands={feed: feed.begin_claim(now) for feed in self._feeds if feed.claim_at() <= now},
            to_survey=list(self._senders) if self._survey_at <= now else (),
        )
        if not await self._transact(exchange):
            return
        now = trio.current_time()
        for feed, claim in exchange.claims.items():
            feed.end_claim(claim, now)
            if claim.runs:
                nursery.start_soon(self._send, feed, feed.hold(claim), stopping)
        if exchange.survey is not None:
            self._survey_at = now + self._survey_interval
            oldest_head = max((feed.oldest_head(now) for feed in self._feeds), default=0)
            self._monitor.surveyed(exchange.survey, oldest_head)

    async def _transact(self, exchange: Exchange) -> bool:
        """Run *exchange*, and say whether it is known to have committed."""
        began = trio.current_time()
        error: Exception | None = TimeoutError(f"no answer within {TRANSACTION_TIMEOUT:g} s")
        try:
            with trio.move_on_after(TRANSACTION_TIMEOUT):
                await self._db._run_blocking(partial(self._execute, exchange))
                error = None
        except (TransactionError, LifecycleError) as raised:
            error = raised
        except trio.Cancelled:
            self._give_back(exchange)
            raise
        now = trio.current_time()
        self._monitor.transaction_ended(now - began, error)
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
            self._store = Store(self._table, connection.dialect)
        exchange.execute(self._store, connection)

    async def _send(self, feed: Feed, batch: Batch, stopping: trio.Event) -> None:
        began = trio.current_time()
        try:
            await self._senders[feed.destination].send(batch, stopping)
        finally:
            # A batch whose sending was cancelled is settled too, by `settle`.
            now = trio.current_time()
            self._to_settle[batch] = feed
            feed.end_sending(batch, now)
            self._waiting.cancel()
            self._monitor.batch_ended(feed.destination, batch, now - began)
