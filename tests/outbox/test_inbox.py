"""The inbox, on each path to each database."""

import json
import os
import signal
import sys
from dataclasses import dataclass

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy import Connection, orm, text

from tests.outbox.conftest import make_empty_target
from trioruntime import App, ConfigError, LifecycleError, StartError, db
from trioruntime._messaging.keys import storable
from trioruntime.outbox import Inbox
from trioruntime.sqs import Action, Consumer, DeadLetter, Message, Router, Sns
from trioruntime.testing import message

POSTGRES = ["blocking psycopg", "async asyncpg"]
SQLITE = ["blocking pysqlite", "async aiosqlite"]
EVENT_ID = "trioruntime.event_id"
PAY = text("INSERT INTO payments VALUES (:id)")
WAITING = "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'"

only_postgres = pytest.mark.parametrize("site", POSTGRES, indirect=True)


@dataclass
class Order:
    id: int


class Base(orm.DeclarativeBase):
    pass


class Payment(Base):
    __tablename__ = "payments"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)


@pytest.fixture(params=POSTGRES + SQLITE)
def site(request, tmp_path, monkeypatch):
    """A database with no inbox, and a table of payments that does not refuse a second one."""
    site = make_empty_target(request, tmp_path, monkeypatch)
    site.sql(
        "DROP TABLE IF EXISTS payments",
        "CREATE TABLE payments (id int)",
    )
    return site


def payments(site):
    return site.sql("SELECT id FROM payments ORDER BY id")


def keys(site):
    return site.sql("SELECT key FROM trioruntime_inbox ORDER BY key")


def paying(site, annotation=Order, *, then=lambda given: None):
    """Return a handler of the kind that *site* needs, which pays and then calls *then*."""

    def order_in(given):
        body = getattr(given, "body", given)
        return {"id": getattr(body, "message", body).id}

    def pay(given: annotation, connection):
        connection.execute(PAY, order_in(given))
        then(given)

    async def pay_async(given: annotation, tx):
        await tx.execute(PAY, order_in(given))
        then(given)

    return pay_async if site.kind is db.Database else pay


async def open_inbox(site, start, **options):
    database = site.database()
    inbox = Inbox(database, create=True, **options)
    await start(App(database, inbox))
    return inbox


def consumer_of(queue, handler, **options):
    return Consumer(queue, handler, finish_polls=False, **options)


def event(number, event_id="e1"):
    return message(Order(number), attributes={EVENT_ID: event_id})


async def test_an_event_that_is_sent_twice_takes_effect_once(site, start, local_aws, observations):
    queue = local_aws.create_queue("orders")
    inbox = await open_inbox(site, start)
    for number in (1, 2, 1, 1):
        queue.send({"id": number}, attributes={EVENT_ID: f"e{number}"})
    await start(consumer_of(queue.url, inbox.once(paying(site)), name="renamed"))
    await queue.wait_for(acked=4)
    assert payments(site) == [1, 2]
    assert site.sql("SELECT consumer FROM trioruntime_inbox") == ["orders", "orders"]
    assert observations.total("duplicate", component="inbox") == 2


KILLED_AFTER_COMMIT = """
import os, signal, sys, trio
from sqlalchemy import text
from trioruntime import App, db
from trioruntime.outbox import Inbox
from trioruntime.sqs import Consumer

def pay(order: dict, connection):
    connection.execute(text("INSERT INTO payments VALUES (:id)"), order)

async def pay_async(order: dict, tx):
    await tx.execute(text("INSERT INTO payments VALUES (:id)"), order)

async def die(message, call_next):
    await call_next()
    os.kill(os.getpid(), signal.SIGKILL)

database = getattr(db, sys.argv[1])(sys.argv[2])
inbox = Inbox(database, create=True)
handler = inbox.once(pay_async if sys.argv[1] == "Database" else pay)
trio.run(App(database, inbox, Consumer("orders", handler, middleware=[die])).serve)
"""


@pytest.mark.slow
async def test_a_kill_just_after_the_commit_does_not_repeat_the_writes(site, start, local_aws):
    queue = local_aws.create_queue("orders", visibility_timeout=1)
    message_id = queue.send({"id": 1})
    async with local_aws.serving() as url:
        command = [sys.executable, "-c", KILLED_AFTER_COMMIT, site.kind.__name__, site.url]
        environment = {**os.environ, "AWS_ENDPOINT_URL": url}
        process = await trio.run_process(command, env=environment, check=False)
    assert process.returncode == -signal.SIGKILL
    assert (payments(site), queue.statistics().acked) == ([1], 0)
    inbox = await open_inbox(site, start)
    await start(consumer_of("orders", inbox.once(paying(site))))
    await queue.wait_for(acked=1)
    assert (payments(site), keys(site)) == ([1], [message_id])


async def test_an_event_whose_handler_failed_is_handled_when_it_returns(site, start):
    inbox = await open_inbox(site, start)
    divisors = [1, 0]
    handle = inbox.once(paying(site, then=lambda _: 1 / divisors.pop()), name="pay")
    with pytest.raises(ZeroDivisionError):
        await handle(event(1))
    assert (payments(site), keys(site)) == ([], [])
    await handle(event(1))
    assert (payments(site), keys(site)) == ([1], ["e1"])


async def test_of_copies_that_arrive_together_only_one_begins(site, start):
    inbox, begun = await open_inbox(site, start), []
    handle = inbox.once(paying(site, then=begun.append), name="pay")
    async with trio.open_nursery() as nursery:
        for _ in range(5):
            nursery.start_soon(handle, event(1))
    assert (begun, payments(site)) == ([Order(1)], [1])


@only_postgres
@pytest.mark.parametrize(("first_ends_with", "paid"), [("commit", []), ("rollback", [1])])
async def test_a_copy_waits_for_the_outcome_of_the_first(site, start, first_ends_with, paid):
    inbox = await open_inbox(site, start)
    with site._engine.connect() as first:
        first.exec_driver_sql("INSERT INTO trioruntime_inbox VALUES ('pay', 'e1', now())")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(inbox.once(paying(site), name="pay"), event(1))
            await site.until(WAITING, 1)
            getattr(first, first_ends_with)()
    assert payments(site) == paid


async def test_each_subscriber_handles_an_event_once_raw_or_wrapped(site, start, local_aws):
    topic, inbox = local_aws.create_topic("orders"), await open_inbox(site, start)
    raw, wrapped = local_aws.create_queue("raw"), local_aws.create_queue("wrapped")
    topic.subscribe(raw, raw=True)
    topic.subscribe(wrapped, raw=False)
    for _ in range(2):
        topic.send({"id": 1}, attributes={EVENT_ID: "e1"})
    handle = inbox.once(paying(site, Sns[Order]))
    await start(App(consumer_of("raw", handle), consumer_of("wrapped", handle)))
    await raw.wait_for(acked=2)
    await wrapped.wait_for(acked=2)
    assert (payments(site), keys(site)) == ([1, 1], ["e1", "e1"])


async def test_a_router_takes_it_and_an_envelope_gives_its_id(site, start, local_aws):
    queue, inbox = local_aws.create_queue("orders"), await open_inbox(site, start)
    inner = json.dumps({"type": "paid", "id": 1})
    for _ in range(2):
        queue.send({"Type": "Notification", "TopicArn": "t", "MessageId": "m1", "Message": inner})
    router = Router({"paid": inbox.once(paying(site, Message[Order]))}, field="type")
    await start(consumer_of("orders", router))
    await queue.wait_for(acked=2)
    assert (payments(site), keys(site)) == ([1], ["m1"])


async def test_a_rejected_event_is_handled_once_after_its_redrive(site, start, local_aws):
    queue, dead = local_aws.create_queue("orders"), local_aws.create_queue("dead")
    inbox, reasons = await open_inbox(site, start), ["not yet"]

    def reject_at_first(message):
        if reasons:
            message.reject(reasons.pop())

    handle = inbox.once(paying(site, Message[Order], then=reject_at_first))
    queue.send({"id": 1}, attributes={EVENT_ID: "e1"})
    await start(consumer_of("orders", handle, dead_letter=DeadLetter("dead")))
    await queue.wait_for(acked=1)
    assert (payments(site), keys(site)) == ([], [])
    [letter] = dead.messages()
    for _ in range(2):
        queue.send(letter.body, attributes=letter.attributes)
    await queue.wait_for(acked=3)
    assert (payments(site), keys(site)) == ([1], ["e1"])


async def test_retry_rolls_back_and_keeps_its_delay(site, start):
    inbox, delivered = await open_inbox(site, start), event(1)
    handler = paying(site, Message[Order], then=lambda message: message.retry(7))
    await inbox.once(handler, name="pay")(delivered)
    assert (delivered.verdict.action, delivered.verdict.delay) == (Action.RETRY, 7)
    assert (payments(site), keys(site)) == ([], [])


async def test_an_early_ack_counts_only_if_the_transaction_commits(site, start, local_aws):
    queue, inbox = local_aws.create_queue("orders"), await open_inbox(site, start)

    def ack_and_fail_at_first(message):
        message.ack()
        if message.receive_count == 1:
            raise RuntimeError("after the ack")

    queue.send({"id": 1})
    handle = inbox.once(paying(site, Message[Order], then=ack_and_fail_at_first))
    consumer = await start(consumer_of("orders", handle, retry=0))
    await queue.wait_for(acked=1)
    await consumer.stop()
    assert (payments(site), queue.statistics().received) == ([1], 2)


async def test_the_second_annotation_asks_for_an_orm_session(site, start):
    def pay(order: Order, session: orm.Session):
        session.add(Payment(id=order.id))
        if order.id == 2:
            session.commit()
            raise KeyError

    async def pay_async(order: Order, session: db.Session):
        session.add(Payment(id=order.id))
        if order.id == 2:
            await session.flush()
            raise KeyError

    inbox = await open_inbox(site, start)
    handle = inbox.once(pay_async if site.kind is db.Database else pay, name="pay")
    await handle(event(1))
    await handle(event(1))
    with pytest.raises(KeyError):
        await handle(event(2, "e2"))
    assert (payments(site), keys(site)) == ([1], ["e1"])


async def test_long_and_odd_keys_are_told_apart(site, start):
    noise = "".join(storable(f"\0{number}") for number in range(200))
    odd = [noise + "a", noise + "b", "a\0b", "a\0c", "\ud800", "\ud801", "'; --", storable("a\0b")]
    inbox = await open_inbox(site, start)
    handle = inbox.once(paying(site), name=noise, key=lambda message: odd[message.body.id])
    for number in [*range(len(odd))] * 2:
        await handle(event(number))
    assert payments(site) == [*range(len(odd))]


@given(st.text(st.characters(), min_size=1))
def test_a_stored_key_is_short_ascii_and_never_that_of_another(key):
    stored = storable(key)
    assert stored.isascii() and stored.isprintable() and len(stored) <= 200
    assert stored == key or storable(stored) != stored


def test_the_stored_form_of_a_key_never_changes():
    digest = "6e340b9cffb37a989ca544e6bb780a2c78901d3fb33738768511a30617afa01d"
    assert (storable("order 1"), storable("\0")) == ("order 1", f"sha256:{digest}")


async def test_a_missing_table_fails_the_start(site):
    database = site.database()
    with pytest.raises(StartError, match="'trioruntime_inbox' does not exist; pass create=True"):
        await App(database, Inbox(database)).serve()


@pytest.mark.parametrize("site", ["blocking pysqlite"], indirect=True)
async def test_a_call_that_cannot_work_records_nothing(site, start):
    with pytest.raises(LifecycleError, match="inbox is not open"):
        await Inbox(site.database()).once(paying(site), name="pay")(event(1))
    inbox = await open_inbox(site, start)
    with pytest.raises(ConfigError, match="pass name="):
        await inbox.once(paying(site))(event(1))
    for key in (lambda _: None, lambda _: ""):
        with pytest.raises(TypeError, match="key must return a string"):
            await inbox.once(paying(site), name="pay", key=key)(event(1))
    with pytest.raises(TypeError, match="returned a coroutine"):
        await inbox.once(lambda body, tx: takes_tx(body, tx), name="pay")(event(1))
    assert keys(site) == []


def takes_connection(order: Order, connection: Connection): ...
def takes_one(order: Order): ...
def takes_async_session(order: Order, session: db.Session): ...
async def takes_tx(order: Order, tx): ...
async def takes_blocking_session(order: Order, session: orm.Session): ...
def yields(order: Order, connection):
    yield


@pytest.mark.parametrize(
    ("kind", "handler", "options", "expected"),
    [
        (db.Database, takes_connection, {}, r"`async def \(body, tx\)` on a Database"),
        (db.Database, takes_blocking_session, {}, "must be a trioruntime.db.Session"),
        (db.BlockingDatabase, takes_tx, {}, "a plain `def"),
        (db.BlockingDatabase, takes_one, {}, "a function of 2 arguments"),
        (db.BlockingDatabase, takes_async_session, {}, "must be a sqlalchemy.orm.Session"),
        (db.BlockingDatabase, yields, {}, "not a generator"),
        (db.BlockingDatabase, takes_connection, {"name": ""}, "name must be"),
        (db.BlockingDatabase, takes_connection, {"key": "id"}, "key must be callable"),
        (db.BlockingDatabase, takes_connection, {"key": takes_tx}, "not an async one"),
    ],
)
def test_once_refuses_what_cannot_work(kind, handler, options, expected, tmp_path):
    with pytest.raises(ConfigError, match=expected):
        Inbox(kind(f"sqlite:///{tmp_path}/db")).once(handler, **options)


@pytest.mark.parametrize("option", [{"keep": 0}, {"keep": "14d"}, {"table": ""}, {"metadata": 1}])
def test_a_bad_setting_is_refused(option, tmp_path):
    with pytest.raises(ConfigError, match=f"{next(iter(option))} must be"):
        Inbox(db.BlockingDatabase(f"sqlite:///{tmp_path}/db"), **option)
