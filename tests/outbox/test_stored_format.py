"""What an earlier release stored must still open. `write_dumps.py` made the dumps."""

import json
import sqlite3
import uuid
from contextlib import closing
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import psycopg
import pytest
import trio
from click.testing import CliRunner
from sqlalchemy import text

from trioruntime import App
from trioruntime._sql.clock import TIME_VALUE
from trioruntime.cli import main
from trioruntime.db import BlockingDatabase
from trioruntime.outbox import Inbox, Outbox, Schedule
from trioruntime.outbox._tables import lane_of
from trioruntime.sns import TopicPublisher
from trioruntime.sqs import Consumer, Publisher

DUMPS = Path(__file__).parent / "dumps"
EVENT_ID = "trioruntime.event_id"
CENTURY = 36_500 * 24 * 60 * 60


@pytest.fixture(params=["0.1.0"])
def url(request, empty_url):
    """The URL of a database that holds the dump of a release."""
    if empty_url.startswith("sqlite"):
        with closing(sqlite3.connect(empty_url.removeprefix("sqlite:///"))) as connection:
            connection.executescript((DUMPS / f"{request.param}-sqlite.sql").read_text("utf-8"))
    else:
        with psycopg.connect(empty_url.replace("+psycopg", "")) as connection:
            connection.execute((DUMPS / f"{request.param}-postgresql.sql").read_text("utf-8"))
    return empty_url


def test_a_lane_keeps_its_number():
    # Old and new replicas run side by side during a release, and must lock the same number.
    assert lane_of("ordered.fifo", "a") == 3664367404970624975
    assert lane_of("topic.fifo", "Grüße") == 9107972097749018038


async def test_stored_rows_are_relayed_as_they_were_written(url, local_aws):
    plain, ordered, subscribed = map(
        local_aws.create_queue, ["plain", "ordered.fifo", "subscribed"]
    )
    local_aws.create_topic("topic").subscribe(subscribed)
    db, fifo = BlockingDatabase(url), Publisher("ordered.fifo")
    publishers = Publisher("plain"), fifo, TopicPublisher("topic")
    outbox = Outbox(db, *publishers, poll_interval=0.1)

    def stored(connection):
        rows = connection.execute(text("SELECT body, event_id FROM trioruntime_outbox"))
        return {body: str(uuid.UUID(str(event_id))) for body, event_id in rows}

    def add_third(connection):
        outbox.add(connection, fifo, "third", group="a")

    async with db.running():
        event_ids = await db.run(stored)
        await db.run(add_third)
        async with App(*publishers, outbox).running():
            await plain.wait_for(sent=3)
            await subscribed.wait_for(sent=1)
            await ordered.wait_for(sent=3)
            assert [each.body for each in ordered.messages()] == ["first", "second", "third"]

            retry = partial(
                CliRunner().invoke, main, ["outbox", "retry", "--all", "--database", url]
            )
            assert (await trio.to_thread.run_sync(retry)).output == "Retried 1 row.\n"
            await ordered.wait_for(sent=5)
        assert list(await db.run(stored)) == ["delayed"]

    assert [(each.group, each.body) for each in ordered.messages()[3:]] == [
        ("blocked", "parked"),
        ("blocked", "behind the parked row"),
    ]
    quoted = json.dumps({"text": "Grüße, 'quoted' \\ ☃"}, ensure_ascii=False, separators=(",", ":"))
    assert {each.body: each.attributes for each in plain.messages()} == {
        quoted: {EVENT_ID: event_ids[quoted]},
        "attributes": {EVENT_ID: event_ids["attributes"], "s": "t", "n": "7", "b": b"\0\xff"},
        "delay has ended": {EVENT_ID: event_ids["delay has ended"]},
    }
    notification = json.loads(subscribed.messages()[0].body)
    assert (notification["Subject"], notification["Message"]) == ("A subject", "to a topic")


async def test_a_stored_inbox_record_still_keeps_out_its_event(url, local_aws):
    queue, db, handled = local_aws.create_queue("incoming"), BlockingDatabase(url), []
    inbox = Inbox(db, keep=CENTURY)
    handler = inbox.once(lambda message, connection: handled.append(message.body))
    for event_id in ("handled", "new"):
        queue.send(event_id, attributes={EVENT_ID: event_id})
    async with App(db, inbox, Consumer("incoming", handler, finish_polls=False)).running():
        await queue.wait_for(acked=2)
    assert handled == ["new"]


async def test_a_stored_schedule_makes_up_for_the_tick_that_it_missed(url, local_aws):
    queue, db, publisher = (
        local_aws.create_queue("ticks"),
        BlockingDatabase(url),
        Publisher("ticks"),
    )
    outbox = Outbox(db, publisher)
    schedule = Schedule(outbox, "0 0 1 1 *", publisher, "new year", name="yearly")
    async with App(db, publisher, outbox, schedule).running():
        await queue.wait_for(sent=1)
        # A replica of release 0.1 reads this row, and so does not fire the tick again.
        query = text("SELECT last_at FROM trioruntime_outbox_schedules WHERE name = 'yearly'")
        last = await db.run(lambda connection: connection.scalar(query.columns(last_at=TIME_VALUE)))
    assert last == datetime(datetime.now(UTC).year, 1, 1, tzinfo=UTC)
    assert [each.body for each in queue.messages()] == ["new year"]
