"""A kind of database needs only `AbstractDatabase`, even if its users hold no SQLAlchemy object."""

import threading
from contextlib import asynccontextmanager, contextmanager

import pytest
import sqlalchemy
import trio

from tests.outbox.relaying import bodies
from trioruntime import App, Stage
from trioruntime.db import BlockingDatabase
from trioruntime.db._interface import AbstractDatabase, HandlerForm
from trioruntime.lowlevel import call_in_trio
from trioruntime.outbox import Inbox, Outbox, Schedule
from trioruntime.sqs import Consumer, Publisher
from trioruntime.testing import Observations


class DriverDatabase(AbstractDatabase):
    """Each thread has a connection of the driver's own, and nothing can run before its commit."""

    _handler_form = HandlerForm(is_async=False, parameters=("body",))

    def __init__(self, url):
        super().__init__()
        self.local = threading.local()
        self.engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)
        self._own = BlockingDatabase(url)
        self._token = None

    @contextmanager
    def atomic(self):
        pooled = self.engine.raw_connection()
        driver = self.local.connection = pooled.driver_connection
        self.local.on_commit = []
        try:
            yield driver
            driver.commit()
        finally:
            pooled.close()
        for fn in self.local.on_commit:
            call_in_trio(self._token, fn) if self._token else fn()

    @asynccontextmanager
    async def open(self):
        async with self._own.running():
            self._token = trio.lowlevel.current_trio_token()
            yield
            self._token = None

    @property
    def _dialect_name(self):
        return self._own._dialect_name

    async def _run_own(self, fn):
        return await self._own._run_own(fn)

    def _stage(self, subject, transaction, kind, add):
        if isinstance(transaction, sqlalchemy.Connection):
            self._own._stage(subject, transaction, kind, add)
            return
        add(hook := kind())
        hook.before_commit(self._wrap(transaction))
        self.local.on_commit.append(hook.after_commit)

    async def _run_handler(self, call):
        def record_and_call():
            with self.atomic() as driver:
                if None in [self._wrap(driver).scalar(record) for record in call.records]:
                    return False
                call.check_result(call.handler())
                return True

        return await trio.to_thread.run_sync(record_and_call)

    def _wrap(self, driver):
        pool = sqlalchemy.StaticPool(lambda: driver, reset_on_return=None)
        return sqlalchemy.Connection(self.engine, pool.connect())


async def test_it_adds_while_no_app_runs_and_only_what_commits(empty_url, local_aws):
    ledger = local_aws.create_queue("ledger.fifo")
    db, publisher, metadata = (
        DriverDatabase(empty_url),
        Publisher(ledger.name),
        sqlalchemy.MetaData(),
    )
    outbox = Outbox(db, publisher, metadata=metadata)
    metadata.create_all(db.engine)

    def add(*bodies):
        with db.atomic() as connection:
            for body in bodies:
                outbox.add(connection, publisher, 6 // body, group="g")

    thread = threading.Thread(target=add, args=(1, 2))
    thread.start()
    thread.join()
    with pytest.raises(ZeroDivisionError):
        add(3, 0)
    add(6)
    async with App(db, publisher, outbox).running():
        await until(lambda: len(bodies(ledger)) >= 3)
    assert bodies(ledger) == ["6", "3", "1"]


async def test_it_runs_a_handler_of_one_argument_once_for_each_event(empty_url, local_aws):
    orders, shipments = local_aws.create_queue("orders"), local_aws.create_queue("shipments")
    db, publisher, observed = DriverDatabase(empty_url), Publisher("shipments"), Observations()
    outbox = Outbox(db, publisher, create=True, poll_interval=3600)
    inbox = Inbox(db, create=True, observers=[observed])

    def ship(order: str):
        outbox.add(db.local.connection, publisher, order)

    for order in "aab":
        orders.send(order)
    consumer = Consumer("orders", inbox.once(ship, key=lambda message: message.body))
    async with App(db, publisher, outbox, inbox, consumer).running():
        await until(lambda: len(bodies(shipments)) >= 2 and observed.total(Stage.DUPLICATE))
    assert sorted(bodies(shipments)) == ["a", "b"]


@pytest.mark.slow
async def test_it_fires_a_schedule(empty_url, local_aws):
    ticks = local_aws.create_queue("ticks")
    db, publisher = DriverDatabase(empty_url), Publisher("ticks")
    outbox = Outbox(db, publisher, create=True)
    schedule = Schedule(outbox, "* * * * * *", publisher, "tick", name="each-second")
    async with App(db, publisher, outbox, schedule).running():
        await until(lambda: bodies(ticks))
    assert bodies(ticks)[0] == "tick"


async def until(holds):
    with trio.fail_after(20):
        while not holds():
            await trio.sleep(0.01)
