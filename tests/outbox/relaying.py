"""A running outbox with a queue, a FIFO queue and a topic, and ways to wait for what it does."""

from contextlib import asynccontextmanager

import trio

from tests.db.paths import transact
from trioruntime import App
from trioruntime.outbox import Outbox
from trioruntime.sns import TopicPublisher
from trioruntime.sqs import Publisher
from trioruntime.testing import Observations

TABLE = "trioruntime_outbox"


class Replica:
    """One process of a service. Its App is not started."""

    def __init__(self, target, aws, *members, db=None, payloads=None, app=None, **options):
        self.target = target
        self.shipments = aws.create_queue("shipments")
        self.ledger = aws.create_queue("ledger.fifo")
        self.events = aws.create_topic("events")
        self.db = db or target.database()
        self.queue = Publisher("shipments", payloads=payloads)
        self.fifo = Publisher("ledger.fifo", payloads=payloads)
        self.topic = TopicPublisher("events", payloads=payloads)
        self.observed = Observations()
        self._changed = trio.Event()
        publishers = self.queue, self.fifo, self.topic
        options = {"poll_interval": 0.05, "observers": [self._observe], **options}
        self.outbox = Outbox(self.db, *publishers, create=True, **options)
        self.app = App(self.db, *publishers, self.outbox, *members, **app or {})

    async def add(self, *bodies, to=None, **options):
        """Commit *bodies* in one transaction, and return their event IDs."""
        publisher = to or (self.fifo if "group" in options else self.queue)
        return await transact(
            self.db, lambda c: [self.outbox.add(c, publisher, body, **options) for body in bodies]
        )

    async def alter_rows(self, *statements):
        """Run SQL in a thread, since it may wait for the relay to release its lock on SQLite."""
        await trio.to_thread.run_sync(self.target.sql, *statements)

    async def until(self, holds):
        """Wait until `holds()` is true just after one of the outbox's observations."""
        with trio.fail_after(20):
            while not holds():
                await self._changed.wait()

    async def until_sent(self, count):
        """Wait until *count* rows have been sent in all, and their rows are gone."""
        await self.until(lambda: self.observed.total("forward") >= count and not self.claimed())

    async def polls(self, count):
        wanted = self.observed.total("poll") + count
        await self.until(lambda: self.observed.total("poll") >= wanted)

    async def first_poll(self):
        await self.until(lambda: self.observed.total("poll"))

    def claimed(self):
        return self.outbox.statistics().active_jobs

    def stored(self, column="body", where="true"):
        return self.target.sql(f"SELECT {column} FROM {TABLE} WHERE {where} ORDER BY id")

    def _observe(self, observation):
        self.observed(observation)
        self._changed.set()
        self._changed = trio.Event()


@asynccontextmanager
async def running_replica(*args, **options):
    replica = Replica(*args, **options)
    async with replica.app.running():
        yield replica


def bodies(queue):
    return [message.body for message in queue.messages()]


def numbers(count, start=0):
    return [str(number) for number in range(start, start + count)]
