"""Replicas that start together all start, however the user's engine begins its transactions."""

import sys

import pytest
import sqlalchemy
import trio
from sqlalchemy import event

from trioruntime import App
from trioruntime.db import BlockingDatabase
from trioruntime.outbox import Inbox, Outbox, Schedule
from trioruntime.sqs import Publisher


def with_begin_listener(url):
    engine = sqlalchemy.create_engine(url, connect_args={"isolation_level": None})
    event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    return engine


def without_autocommit(url):
    if sys.version_info < (3, 12):
        pytest.skip("sqlite3 has no autocommit option")
    return sqlalchemy.create_engine(url, connect_args={"autocommit": False})


def at_level(level):
    return lambda url: sqlalchemy.create_engine(url, isolation_level=level)


@pytest.mark.parametrize(
    ("empty_url", "make_engine"),
    [
        ("postgresql", at_level("REPEATABLE READ")),
        ("postgresql", at_level("SERIALIZABLE")),
        ("sqlite", sqlalchemy.create_engine),
        ("sqlite", with_begin_listener),
        ("sqlite", without_autocommit),
    ],
    ids=["repeatable read", "serializable", "sqlite", "begin listener", "no autocommit"],
    indirect=["empty_url"],
)
async def test_replicas_make_the_tables_together_and_relay(empty_url, make_engine, local_aws):
    async def run_replica(engine):
        db, publisher = BlockingDatabase(engine), Publisher("shipments")
        outbox = Outbox(db, publisher, create=True)
        schedule = Schedule(outbox, "0 0 29 2 *", publisher, "leap", name="leap")
        async with App(db, publisher, outbox, Inbox(db, create=True), schedule).running():
            await db.run(lambda connection: outbox.add(connection, publisher, "hello"))
            await queue.wait_for(sent=4, timeout=20)

    queue = local_aws.create_queue("shipments")
    engines = [make_engine(empty_url) for _ in range(4)]
    try:
        async with trio.open_nursery() as nursery:
            for engine in engines:
                nursery.start_soon(run_replica, engine)
    finally:
        for engine in engines:
            engine.dispose()
    assert [each.body for each in queue.messages()] == ["hello"] * 4
