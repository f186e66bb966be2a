"""Write this version's dumps: `python -m tests.outbox.write_dumps`.

Run it when a release changes what is stored. Never edit or replace the dumps of an earlier release.
"""

import re
import sqlite3
import subprocess
import tempfile
from contextlib import closing
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import trio
from sqlalchemy import MetaData

from tests.outbox.keyed_messages import KINDS, deliver, inbox_at
from tests.postgres_server import find_programs, running_postgres
from trioruntime import App
from trioruntime._sql.clock import as_time
from trioruntime.db import BlockingDatabase
from trioruntime.local import Fault, LocalAws
from trioruntime.outbox import Inbox, Outbox, Schedule
from trioruntime.sns import TopicPublisher
from trioruntime.sqs import Consumer, Publisher

DUMPS = Path(__file__).parent / "dumps"


async def fill(url):
    """Leave a row of each kind in the database, by way of the components themselves."""
    local, metadata, db = LocalAws(auto_create=True), MetaData(), BlockingDatabase(url)
    queue, fifo, topic = Publisher("plain"), Publisher("ordered.fifo"), TopicPublisher("topic")
    outbox = Outbox(db, queue, fifo, topic, metadata=metadata, create=True)
    inbox = Inbox(db, create=True)
    schedule = Schedule(outbox, "0 0 1 1 *", queue, "new year", name="yearly")
    handler = inbox.once(lambda message, connection: None)

    def add_rows(connection):
        outbox.add(connection, queue, {"text": "Grüße, 'quoted' \\ ☃"})
        outbox.add(connection, queue, "attributes", attributes={"s": "t", "n": 7, "b": b"\0\xff"})
        outbox.add(connection, queue, "delay has ended", delay=1)
        outbox.add(connection, queue, "delayed", at=datetime(2999, 1, 1, tzinfo=UTC))
        outbox.add(connection, fifo, "behind the parked row", group="blocked")
        for body in ("first", "second"):
            outbox.add(connection, fifo, body, group="a")
        outbox.add(connection, topic, "to a topic", subject="A subject")
        # With its last tick long ago, the schedule fires whenever the dump is opened.
        schedules = metadata.tables["trioruntime_outbox_schedules"]
        long_ago = as_time(datetime(2020, 1, 1, tzinfo=UTC))
        assert connection.execute(schedules.update().values(last_at=long_ago)).rowcount == 1

    with local.standing_in():
        async with db.running():
            consumer = Consumer("incoming", handler, wait_time=1)
            async with App(queue, fifo, topic, outbox, inbox, schedule, consumer).running():
                local.queues["incoming"].send("x", attributes={"trioruntime.event_id": "handled"})
                await local.queues["incoming"].wait_for(acked=1)
                refusal = Fault.entries({0: "InvalidMessageContents"}, sender_fault=True)
                local.inject("SendMessageBatch", refusal)
                await db.run(lambda conn: outbox.add(conn, fifo, "parked", group="blocked"))
                while not outbox.statistics().parked:
                    await trio.sleep(0.1)
            await db.run(add_rows)


async def fill_inbox(url):
    """Leave the record of a message with each kind of key."""
    async with inbox_at(url) as (inbox, _):
        for kind in KINDS:
            await deliver(inbox, kind)


def dump_sqlite(fill):
    with tempfile.TemporaryDirectory() as directory:
        trio.run(fill, f"sqlite:///{directory}/db")
        with closing(sqlite3.connect(f"{directory}/db")) as connection:
            return "\n".join(connection.iterdump())


def dump_postgresql(fill):
    with running_postgres() as server:
        trio.run(fill, server.url())
        url = server.url().replace("+psycopg", "")
        command = [find_programs() / "pg_dump", "--column-inserts", "--no-owner", url]
        dump = subprocess.check_output(command, text=True)
    # Comments, psql's own commands and the session's settings differ between PostgreSQL's versions.
    return re.sub(r"(?m)^(--.*|\\.*|SET .*|SELECT pg_catalog.set_config.*)?\n", "", dump)


if __name__ == "__main__":
    for dialect, dump in {"sqlite": dump_sqlite, "postgresql": dump_postgresql}.items():
        for name, filler in {dialect: fill, f"inbox-{dialect}": fill_inbox}.items():
            path = DUMPS / f"{version('trioruntime')}-{name}.sql"
            if not path.exists():
                path.write_text(dump(filler).rstrip() + "\n", encoding="utf-8")
