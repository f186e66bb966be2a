"""Making the tables, and opening what was stored earlier. `write_dumps.py` made the dumps."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import psycopg
import pytest
import trio
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import MetaData, NullPool, create_engine

from tests.limits.helpers import Jobs, command, first_letter, replica, until
from trioruntime import App, StartError
from trioruntime.db import BlockingDatabase
from trioruntime.limits import Concurrency, Rate
from trioruntime.sqs import Consumer, Message

DUMPS = Path(__file__).parent / "dumps"


async def test_metadata_has_the_tables_for_a_migration(empty_url, queue):
    metadata, db = MetaData(), BlockingDatabase(empty_url)
    limits = [Rate(1, db=db, name=name, metadata=metadata) for name in "ab"]
    with create_engine(empty_url, poolclass=NullPool).begin() as connection:
        metadata.create_all(connection)
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []
    queue.send("a")
    async with App(db, Consumer("orders", Jobs(), limits=limits, finish_polls=False)).running():
        await queue.wait_for(acked=1, timeout=30)


async def test_a_start_that_cannot_work_says_why(target, queue):
    async def fails(text, limit):
        with pytest.raises(StartError, match=text):
            await replica(target, Jobs(), lambda db: [limit(1, db=db, name="letter")])[0].serve()

    await fails("does not exist; pass create=True", Concurrency)
    async with replica(target, Jobs())[0].running():
        await fails("stored as a Concurrency; choose another name", Rate)
    target.sql("UPDATE trioruntime_limits SET version = 2")
    await fails("a later release's", Concurrency)


async def test_an_engine_without_transactions_is_refused(on_postgres, queue):
    db = on_postgres.database(engine_options={"isolation_level": "AUTOCOMMIT"})
    consumer = Consumer("orders", Jobs(), limits=[Rate(1, db=db, name="crm", create=True)])
    with pytest.raises(StartError, match="needs transactions"), trio.fail_after(30):
        await App(db, consumer).serve()


async def test_what_version_1_stored_opens(empty_url, queue):
    async def handle(message: Message[str]):
        seen.append((message.body, message.attempt, message.attributes))

    if empty_url.startswith("sqlite"):
        with closing(sqlite3.connect(empty_url.removeprefix("sqlite:///"))) as connection:
            connection.executescript((DUMPS / "1-sqlite.sql").read_text("utf-8"))
    else:
        with psycopg.connect(empty_url.replace("+psycopg", "")) as connection:
            connection.execute((DUMPS / "1-postgresql.sql").read_text("utf-8"))
    listed = (await trio.to_thread.run_sync(command, empty_url, "list", "--json")).stdout
    found = [
        (e["name"], e["limit"], e["paused"], e["waiting"])
        for e in map(json.loads, listed.splitlines())
    ]
    assert found == [("crm", 50, True, 0), ("letter", 1, False, 2)]
    seen, db = [], BlockingDatabase(empty_url)
    limits = [Concurrency(1, key=first_letter, db=db, name="letter")]
    async with App(db, Consumer("orders", handle, limits=limits, finish_polls=False)).running():
        await until(lambda: len(seen) == 2)
    assert seen == [("a Grüße", 1, {"raw": b"\0\xff"}), ("a2", 1, {})]
