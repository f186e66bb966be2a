"""The inbox handlers of one `Router` do not take each other's events for duplicates."""

import functools

import pytest

from trioruntime import App, ConfigError
from trioruntime.db import BlockingDatabase
from trioruntime.outbox import Inbox
from trioruntime.sqs import Consumer, Router


def by_order(message):
    return str(message.body["order"])


def ignore(event: dict, connection): ...


def decorated(handler):
    @functools.wraps(handler)
    async def wrapper(message):
        await handler(message)

    return wrapper


@pytest.fixture
def db(tmp_path):
    return BlockingDatabase(f"sqlite:///{tmp_path}/db")


@pytest.mark.parametrize(
    "arrange",
    [
        lambda a, b: Router({"paid": a, "shipped": b}, field="type"),
        lambda a, b: Router({"paid": a}, field="type", default=b),
        lambda a, b: Router({"paid": a, "v2": Router({"shipped": b}, field="type")}, field="type"),
        lambda a, b: Router({"paid": decorated(a), "shipped": decorated(b)}, field="type"),
    ],
)
def test_two_handlers_with_keys_and_no_names_are_refused(db, arrange):
    with pytest.raises(ConfigError, match="give each a name="):
        arrange(Inbox(db).once(ignore, key=by_order), Inbox(db).once(ignore, key=by_order))


async def test_one_handler_may_take_two_types_for_one_event(db, local_aws, observations, start):
    queue, inbox = local_aws.create_queue("orders"), Inbox(db, create=True)
    for kind in ("paid", "paid-v2"):
        queue.send({"type": kind, "order": 7})
    handler = inbox.once(ignore, key=by_order)
    router = Router({"paid": handler, "paid-v2": handler}, field="type")
    await start(App(db, inbox, Consumer("orders", router, finish_polls=False)))
    await queue.wait_for(acked=2)
    assert observations.total("duplicate") == 1


@pytest.mark.parametrize(
    ("first", "second", "table"),
    [
        ({}, {}, "one"),
        ({"key": by_order}, {}, "one"),
        ({"key": by_order}, {"key": by_order, "name": "shipments"}, "one"),
        ({"key": by_order}, {"key": by_order}, "another"),
    ],
)
async def test_handlers_whose_records_differ_both_run(db, local_aws, first, second, table):
    def handle(event: dict, connection):
        handled.append(event["type"])

    queue, handled = local_aws.create_queue("orders"), []
    for kind in ("paid", "shipped"):
        queue.send({"type": kind, "order": 7})
    a, b = Inbox(db, table="one", create=True), Inbox(db, table=table, create=True, name="b")
    handlers = {"paid": a.once(handle, **first), "shipped": b.once(handle, **second)}
    consumer = Consumer("orders", Router(handlers, field="type"), finish_polls=False)
    async with App(db, a, b, consumer).running():
        await queue.wait_for(acked=2)
    assert sorted(handled) == ["paid", "shipped"]
