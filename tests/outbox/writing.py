"""An outbox that stores and does not send, so that a test can read what was stored."""

from contextlib import asynccontextmanager

from sqlalchemy import orm

from trioruntime.outbox import Outbox
from trioruntime.sns import TopicPublisher
from trioruntime.sqs import Publisher


class Writer:
    def __init__(self, target, db, *publishers):
        self.target = target
        self.db = db
        self.queue = Publisher("shipments")
        self.fifo = Publisher("ledger.fifo")
        self.topic = TopicPublisher("events")
        self.outbox = Outbox(db, self.queue, self.fifo, self.topic, *publishers, create=True)

    def add(self, transaction, body, **options):
        publisher = self.fifo if "group" in options else self.queue
        return self.outbox.add(transaction, publisher, body, **options)

    def adding(self, body, **options):
        """Return a step for `transact`."""
        return lambda connection: self.add(connection, body, **options)

    def stored(self, column="body"):
        return self.target.sql(f"SELECT {column} FROM trioruntime_outbox ORDER BY id")


@asynccontextmanager
async def open_writer(target, *publishers, **options):
    async with target.database(**options).running() as db:
        writer = Writer(target, db, *publishers)
        await db._run_own(writer.outbox._table.metadata.create_all)
        yield writer


class Base(orm.DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
