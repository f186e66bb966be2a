"""What `Outbox` refuses, and what a stored row turns back into."""

import math
from datetime import UTC, datetime, timedelta, timezone

import pytest
import sqlalchemy
import trio
from sqlalchemy import MetaData, select

from tests.db.paths import transact
from tests.outbox.writing import open_writer
from tests.sns.test_content import LOGIN
from trioruntime import App, ConfigError, StartError
from trioruntime._sql.clock import as_time
from trioruntime.db import BlockingDatabase
from trioruntime.outbox import Outbox
from trioruntime.outbox._rows import message_of
from trioruntime.s3 import S3Payloads
from trioruntime.sqs import InvalidMessage, Outgoing, Publisher

on_one_path = pytest.mark.parametrize("target", ["blocking pysqlite"], indirect=True)


def attributes(count):
    return {f"a{number}": number for number in range(count)}


async def test_a_row_turns_back_into_its_message_with_the_events_id(target):
    def write(connection):
        given = {"text": "é", "bytes": b"\0\xff", "number": 1.5}
        return [
            w.outbox.add(connection, w.topic, {"id": 1}, subject="Hi", attributes=given, group="g"),
            w.add(connection, "€ 😀", group="g"),
        ]

    async with open_writer(target) as w:
        ids = await transact(w.db, write)
        table = w.outbox._table
        rows = await transact(w.db, lambda c: c.execute(select(table).order_by(table.c.id)).all())
    assert [(row.destination, row.lane is None) for row in rows] == [
        ("events-publisher", True),
        ("ledger.fifo-publisher", False),
    ]
    first, second = messages = [message_of(row) for row in rows]
    assert (first.body, first.subject, first.group, first.dedup_id) == ('{"id":1}', "Hi", "g", None)
    assert (second.body, second.group, second.dedup_id) == ("€ 😀", "g", ids[1])
    assert [message.payload_key for message in messages] == ids
    assert {name: each.value for name, each in first.attributes.items()} == {
        "text": "é",
        "bytes": b"\0\xff",
        "number": "1.5",
        "trioruntime.event_id": ids[0],
    }


@on_one_path
async def test_the_outbox_stores_a_list_and_refuses_what_a_publisher_would(target):
    def write(connection):
        for body, says in [(Outgoing("a"), "an Outgoing cannot"), (LOGIN, "is a secret")]:
            with pytest.raises(InvalidMessage, match=says):
                w.outbox.add(connection, w.topic, body)
        w.outbox.add(connection, w.topic, "a", attributes={"regions": ["eu", "us"]})

    async with open_writer(target) as w:
        await transact(w.db, write)
        [row] = await transact(w.db, lambda c: c.execute(select(w.outbox._table)).all())
    regions = message_of(row).attributes["regions"]
    assert (regions.data_type, regions.value) == ("String.Array", '["eu","us"]')


async def test_a_delay_or_a_time_of_any_length_becomes_the_rows_due_time(target):
    year, far = 365 * 86400, datetime(9000, 1, 1, tzinfo=timezone(timedelta(hours=5)))
    timings = [{}, {"delay": 1.5}, {"delay": 100 * year}, {"at": datetime.min.replace(tzinfo=UTC)}]
    async with open_writer(target) as w:
        await transact(w.db, *(w.adding("x", **each) for each in [*timings, {"at": far}]))
        columns = w.outbox._table.c
        query = select(as_time(columns.created_at), as_time(columns.due_at)).order_by(columns.id)
        *rows, last = await transact(w.db, lambda connection: connection.execute(query).all())
    delays = [(due - created).total_seconds() for created, due in rows]
    assert delays == pytest.approx([0, 1.5, 100 * year, 0], abs=0.25)
    assert last[1] == far


@on_one_path
@pytest.mark.parametrize("timing", [{"delay": 0.1}, {"at": datetime(2100, 1, 1, tzinfo=UTC)}])
async def test_a_delayed_row_never_stalls_its_group_because_it_is_refused(target, timing):
    def write(connection):
        with pytest.raises(InvalidMessage, match="would hold back the rest of its group"):
            w.add(connection, "delayed", group="g", **timing)
        w.add(connection, "ready", group="g", delay=0)
        # A standard queue keeps no order, so there a group's delayed row holds nothing back.
        w.outbox.add(connection, w.queue, "unordered", group="g", **timing)

    async with open_writer(target) as w:
        await transact(w.db, write)
        assert (w.stored(), w.stored("lane IS NULL")) == (["ready", "unordered"], [0, 1])


@on_one_path
async def test_a_bad_message_is_refused_at_once_and_the_transaction_goes_on(target):
    def write(connection):
        for publisher, body, options, words in [
            (w.queue, "", {}, "empty"),
            (w.queue, object(), {}, "cannot be sent as text"),
            (w.queue, "x" * 2**20, {}, "the queue allows"),
            (large, "x" * 2**21 + "\0", {}, "U\\+0000"),
            (w.queue, "x", {"attributes": attributes(10)}, "room for 9 attributes"),
            (large, "x", {"attributes": attributes(9)}, "room for 8 attributes"),
            (w.queue, "x", {"attributes": {"trioruntime.event_id": "1"}}, "kept for the event"),
            (w.queue, "x", {"subject": "Hi"}, "only a topic"),
            (w.fifo, "x", {}, "needs a group"),
            (w.queue, "x", {"delay": 1, "at": datetime.now(UTC)}, "not both"),
            *((w.queue, "x", {"delay": bad}, "delay must be") for bad in bad_delays),
            *((w.queue, "x", {"at": bad}, "with a time zone") for bad in bad_times),
        ]:
            with pytest.raises(InvalidMessage, match=words):
                w.outbox.add(connection, publisher, body, **options)
        with pytest.raises(ConfigError, match="was not given this publisher"):
            w.outbox.add(connection, Publisher("shipments"), "x")
        with pytest.raises(TypeError, match="needs a Publisher"):
            w.outbox.add(connection, "shipments", "x")
        w.add(connection, "x", attributes=attributes(9))
        w.outbox.add(connection, large, "x" * 2**21, attributes=attributes(8))

    bad_delays = [-1, math.nan, math.inf, 1e12, True, "5", timedelta(1)]
    bad_times = [datetime(2100, 1, 1), datetime.max.replace(tzinfo=UTC), 5]
    large = Publisher("large", payloads=S3Payloads("bucket"))
    async with open_writer(target, large) as w:
        await transact(w.db, write)
        assert w.stored("length(body)") == [1, 2**21]


def test_bad_settings_are_refused_by_the_constructor():
    db, queue = BlockingDatabase("sqlite://"), Publisher("shipments")
    for args, options, words in [
        ((queue,), {}, "db must be a Database"),
        ((db,), {}, "needs a publisher"),
        ((db, "shipments"), {}, "each publisher must be"),
        ((db, queue, Publisher("shipments")), {}, "two publishers named 'shipments-publisher'"),
        ((db, queue), {"table": "a b"}, "table must be"),
        ((db, queue), {"table": "a" * 49}, "table must be"),
        ((db, queue), {"metadata": {}}, "metadata must be"),
        ((db, queue), {"create": "no"}, "create must be"),
        ((db, queue), {"poll_interval": 0}, "poll_interval must be"),
    ]:
        with pytest.raises(ConfigError, match=words):
            Outbox(*args, **options)


def test_another_dialect_is_refused(tmp_path):
    engine = sqlalchemy.create_engine(f"sqlite:///{tmp_path}/db")
    engine.dialect.name = "mysql"
    with pytest.raises(ConfigError, match="works on PostgreSQL and SQLite, and this is mysql"):
        Outbox(BlockingDatabase(engine), Publisher("shipments"))


def test_both_tables_go_on_the_users_metadata():
    metadata = MetaData()
    Outbox(BlockingDatabase("sqlite://"), Publisher("shipments"), metadata=metadata, table="mail")
    assert list(metadata.tables) == ["mail", "mail_schedules"]


async def test_a_missing_table_fails_the_start_and_racing_replicas_can_create_it(target, local_aws):
    async def run_replica(**options):
        db, queue = target.database(), Publisher("shipments")
        async with App(db, queue, Outbox(db, queue, **options)).running():
            pass

    local_aws.create_queue("shipments")
    with pytest.raises(StartError, match=r"'trioruntime_outbox' does not exist; pass create=True"):
        await run_replica()
    async with trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(lambda: run_replica(create=True))
    await run_replica()
    assert sorted(target.sql("SELECT name FROM trioruntime_outbox_schedules")) == [
        'trioruntime.account "shipments-publisher" 000000000000',
        'trioruntime.destination "shipments-publisher" queue',
        'trioruntime.region "shipments-publisher" us-east-1',
    ]
