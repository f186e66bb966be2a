"""A transaction that succeeds has saved all that it was given."""

import contextlib
import threading

import pytest
import trio
from sqlalchemy import event, orm, text

from tests.db.paths import insert, transact
from trioruntime import App
from trioruntime.db import TransactionError
from trioruntime.outbox import Outbox
from trioruntime.sqs import Publisher


class Base(orm.DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    sku: orm.Mapped[str]


CHANGES = {
    "add": lambda session: session.add(Order(id=3, sku="C")),
    "update": lambda session: setattr(session.get(Order, 1), "sku", "C"),
    "delete": lambda session: session.delete(session.get(Order, 1)),
}


@pytest.mark.parametrize("closes", [False, True])
@pytest.mark.parametrize("change", CHANGES)
async def test_changes_that_a_session_never_flushed_fail_the_transaction(target, change, closes):
    def work(connection):
        session = orm.Session(connection)
        with session if closes else contextlib.nullcontext():
            CHANGES[change](session)

    target.sql(insert(1))
    db = target.database()
    async with db.open():
        with pytest.raises(TransactionError, match="never flushed"):
            await transact(db, insert(2), work)
    assert target.ids() == [1]


async def test_a_session_that_is_bound_by_its_binds_counts_too(target):
    db = target.database()
    async with db.open():
        with pytest.raises(TransactionError, match="never flushed"):
            await transact(db, lambda c: orm.Session(binds={Base: c}).add(Order(id=1, sku="A")))


def flush_order(session):
    session.add(Order(id=1, sku="A"))
    session.flush()


def flush_in_a_savepoint(session):
    with session.begin_nested():
        flush_order(session)


def in_a_savepoint(how, *steps):
    def work(connection):
        mode = "create_savepoint" if how == "mode" else "conditional_savepoint"
        with (
            connection.begin_nested() if how == "nested" else contextlib.nullcontext(),
            orm.Session(connection, join_transaction_mode=mode) as session,
        ):
            for step in steps:
                step(session)

    return work


@pytest.mark.parametrize("how", ["nested", "mode"])
async def test_writes_that_a_sessions_close_undoes_fail_the_transaction(target, how):
    db = target.database()
    async with db.open():
        for write in flush_order, flush_in_a_savepoint, lambda s: s.execute(text(insert(1))):
            with pytest.raises(TransactionError, match=r"needs session\.commit"):
                await transact(db, insert(2), in_a_savepoint(how, write))
        assert target.ids() == []
        await transact(db, in_a_savepoint(how, flush_order, orm.Session.rollback))
        read = lambda session: session.get(Order, 2)  # noqa: E731
        await transact(db, in_a_savepoint(how, flush_order, orm.Session.commit, read))
    assert target.ids() == [1]


async def test_changes_that_were_flushed_or_given_up_do_not(target):
    def work(connection):
        with orm.Session(connection) as session:
            session.add(order := Order(id=1, sku="A"))
            session.flush()
            order.sku = "A"
            session.add(unwanted := Order(id=2, sku="B"))
            session.expunge(unwanted)
        with contextlib.suppress(KeyError), orm.Session(connection) as session:
            session.add(Order(id=3, sku="C"))
            raise KeyError

    db = target.database()
    async with db.open():
        await transact(db, work)
    assert target.ids() == [1]


@pytest.mark.parametrize("target", ["async asyncpg", "async aiosqlite"], indirect=True)
async def test_a_before_commit_listener_can_add_to_the_outbox(target, local_aws):
    queue, db, publisher = local_aws.create_queue("events"), target.database(), Publisher("events")
    outbox = Outbox(db, publisher, create=True)

    def announce(session):
        session.add(Order(id=2, sku="B"))
        outbox.add(session, publisher, "ordered")

    async with App(db, publisher, outbox).running():
        async with db.session() as session:
            await session.run_sync(event.listen, "before_commit", announce)
            session.add(Order(id=1, sku="A"))
        await queue.wait_for(sent=1, timeout=20)
    assert (target.ids(), queue.statistics().sent) == ([1, 2], 1)


@pytest.mark.parametrize("target", ["blocking pysqlite"], indirect=True)
async def test_two_increments_on_sqlite_both_count(target):
    both_have_read = threading.Barrier(2)

    def increment(connection):
        value = connection.scalar(text("SELECT id FROM orders"))
        # The barrier is passed only if the second read does not wait for the first transaction.
        with contextlib.suppress(threading.BrokenBarrierError):
            both_have_read.wait(0.3)
        connection.execute(text("UPDATE orders SET id = :id"), {"id": value + 1})

    target.sql(insert(0))
    db = target.database()
    async with db.open(), trio.open_nursery() as nursery:
        for _ in range(2):
            nursery.start_soon(db.run, increment)
    assert target.ids() == [2]


@pytest.mark.parametrize("target", ["async aiosqlite"], indirect=True)
async def test_a_read_on_sqlite_succeeds_while_another_transaction_keeps_the_lock(target):
    db = target.database(engine_options={"connect_args": {"timeout": 0.05}})
    async with db.open(), db.transaction() as writer:
        await writer.execute(text(insert(1)))
        assert (await transact(db, "SELECT count(*) FROM orders")).scalar() == 0
    assert target.ids() == [1]
