"""Which messages an inbox takes for one event, also beside the records of an earlier release."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import psycopg
import pytest
import trio
from sqlalchemy import text

from tests.outbox.keyed_messages import EVENT_ID, KINDS, deliver, event, inbox_at, sns
from trioruntime import App
from trioruntime.local import Fault
from trioruntime.outbox import Outbox
from trioruntime.s3 import S3Payloads
from trioruntime.sns import TopicPublisher
from trioruntime.sqs import Consumer, EventBridge, Message, Publisher, Sns

DUMPS = Path(__file__).parent / "dumps"


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path}/db"


@pytest.fixture
def released_url(empty_url):
    """The URL of a database in which release 0.1.0 has recorded each of `KINDS`."""
    if empty_url.startswith("sqlite"):
        with closing(sqlite3.connect(empty_url.removeprefix("sqlite:///"))) as connection:
            connection.executescript((DUMPS / "0.1.0-inbox-sqlite.sql").read_text("utf-8"))
    else:
        with psycopg.connect(empty_url.replace("+psycopg", "")) as connection:
            connection.execute((DUMPS / "0.1.0-inbox-postgresql.sql").read_text("utf-8"))
    return empty_url


def take_records(connection):
    return set(connection.execute(text("DELETE FROM trioruntime_inbox RETURNING consumer, key")))


def consuming(handler, *before, **options):
    return App(*before, Consumer("orders", handler, finish_polls=False, **options)).running()


async def test_an_event_that_the_released_inbox_recorded_is_still_a_duplicate(released_url):
    async with inbox_at(released_url) as (inbox, _):
        assert [kind for kind in KINDS if await deliver(inbox, kind)] == []
        # The redelivery has recorded EventBridge's ID as well, so another copy is known too.
        assert not await deliver(inbox, "eventbridge", "another copy")
        assert await deliver(inbox, "plain", "another message")


async def test_a_released_replica_finds_its_own_key_for_what_this_one_handled(released_url):
    async with inbox_at(released_url) as (inbox, db):
        released = await db.run(take_records)
        assert [kind for kind in KINDS if not await deliver(inbox, kind)] == []
        written = await db.run(take_records)
    assert len(released) == len(KINDS)
    assert written == released | {("orders", "bridge-1"), ("orders", "bridge-2")}


@pytest.mark.parametrize("kind", ["plain", "eventbridge"])
async def test_a_copy_counts_as_its_recorded_original(released_url, kind):
    mark = json.dumps({"message_id": kind, "sent_timestamp": 0, "tries": 1})
    async with inbox_at(released_url) as (inbox, _):
        assert not await deliver(inbox, kind, "the copy", {"trioruntime.copy": mark})


async def test_of_eventbridge_copies_that_arrive_together_one_is_handled(empty_url):
    async def receive(sqs_id):
        handled.append(await deliver(inbox, "eventbridge", sqs_id))

    handled = []
    async with inbox_at(empty_url) as (inbox, _), trio.open_nursery() as nursery:
        for sqs_id in "aabbc":
            nursery.start_soon(receive, sqs_id)
    assert sorted(handled) == [False] * 4 + [True]


@pytest.mark.parametrize("through_sns", [False, True])
async def test_two_messages_that_hold_one_eventbridge_event_run_once(url, local_aws, through_sns):
    def pay(given: Sns[EventBridge[dict]], connection):
        handled.append(given.message.id)

    queue, handled = local_aws.create_queue("orders"), []
    for number, event_id in enumerate("aab"):
        queue.send(sns(event(event_id), f"sns-{number}") if through_sns else event(event_id))
    async with inbox_at(url) as (inbox, _), consuming(inbox.once(pay)):
        await queue.wait_for(acked=3)
    assert sorted(handled) == ["a", "b"]


@pytest.mark.parametrize("path", ["queue", "raw topic", "wrapped topic"])
async def test_a_send_that_lost_its_reply_is_one_event_and_two_sends_are_two(url, local_aws, path):
    def pay(given: Sns[str], connection):
        handled.append(given.message)

    queue, handled = local_aws.create_queue("orders"), []
    local_aws.create_topic("orders").subscribe(queue, raw=path == "raw topic")
    publisher = Publisher("orders") if path == "queue" else TopicPublisher("orders")
    local_aws.inject("SendMessageBatch" if path == "queue" else "PublishBatch", Fault.lose_reply())
    async with inbox_at(url) as (inbox, _), consuming(inbox.once(pay), publisher):
        for body in ("retried", "sent twice", "sent twice"):
            await publisher.send(body)
        await queue.wait_for(acked=4)
    assert sorted(handled) == ["retried", "sent twice", "sent twice"]


@pytest.mark.parametrize("sender", ["publisher", "outbox"])
async def test_messages_that_get_a_handlers_attributes_are_new_events(url, local_aws, sender):
    def split(message: Message[str], connection):
        handled.append((message.body, dict(message.attributes)))
        for part in "abc" if message.body == "whole" else "":
            outbox.add(connection, publisher, part, attributes=message.attributes)

    async def split_first(message: Message[str], call_next):
        if sender == "publisher" and message.body == "whole":
            for part in "abc":
                await publisher.send(part, attributes=message.attributes)
            handled.append((message.body, dict(message.attributes)))
            message.ack()
        else:
            await call_next()

    queue, publisher, handled = local_aws.create_queue("orders"), Publisher("orders"), []
    queue.send("whole", attributes={EVENT_ID: "e1", "tenant": "t"})
    async with inbox_at(url) as (inbox, db):
        outbox = Outbox(db, publisher, create=True)
        async with consuming(inbox.once(split), publisher, outbox, middleware=[split_first]):
            await queue.wait_for(acked=4)
    assert sorted(handled) == [(body, {"tenant": "t"}) for body in ("a", "b", "c", "whole")]


async def test_the_size_of_a_fetched_payload_is_not_among_the_attributes(url, local_aws):
    def handle(message: Message[str], connection):
        seen.append((len(message.body), dict(message.attributes)))

    queue, seen = local_aws.create_queue("orders"), []
    local_aws.create_bucket("payloads")
    payloads = S3Payloads("payloads")
    publisher = Publisher("orders", payloads=payloads)
    async with (
        inbox_at(url) as (inbox, _),
        consuming(inbox.once(handle), publisher, payloads=payloads),
    ):
        await publisher.send("x" * 2**21, attributes={"tenant": "t"})
        await queue.wait_for(acked=1)
    assert seen == [(2**21, {"tenant": "t"})]
