"""A handler that has left its work undone records no event, so its retry is handled."""

import sys

import pytest
import trio
from sqlalchemy import text

from tests.db.paths import SLEEPING, insert
from tests.outbox.conftest import make_empty_target
from trioruntime import App
from trioruntime._core.completion import was_cut_short
from trioruntime.db import Database
from trioruntime.outbox import Inbox
from trioruntime.sqs import Consumer, Message, Publisher
from trioruntime.testing import message

pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")

events = Publisher("events")


@pytest.fixture(
    params=["blocking psycopg", "async asyncpg", "blocking pysqlite", "async aiosqlite"]
)
def site(request, tmp_path, monkeypatch):
    return make_empty_target(request, tmp_path, monkeypatch)


def saving(site, then):
    """Return a handler that inserts its body, and returns `then(message, transaction)`."""

    def save(message: Message[int], connection):
        connection.execute(text(insert(message.body)))
        return then(message, connection)

    async def save_async(message: Message[int], tx):
        await tx.execute(text(insert(message.body)))
        return then(message, tx)

    return save_async if site.kind is Database else save


async def ship(): ...


async def ship_each():
    yield


def forget_to_send(transaction):
    events.send("shipped")


def forget_to_execute(tx):
    tx.execute(text(insert(99)))


async def test_an_event_is_handled_again_after_each_mistake(site, start, local_aws, caplog):
    mistakes = {
        "events-publisher: send() was called but never awaited": forget_to_send,
        "returned a coroutine, so ship() never ran": lambda _: ship(),
        "returned a generator": lambda _: (each for each in "ab"),
        "returned an async generator": lambda _: ship_each(),
        "returned an exception, ValueError": lambda _: ValueError("no stock"),
        "SystemExit: 0": lambda _: sys.exit(0),
    }
    if site.kind is Database:
        mistakes["Transaction: execute() was called but never awaited"] = forget_to_execute
    remaining = list(mistakes.values())

    def err(message, transaction):
        return remaining.pop()(transaction) if remaining else None

    queue, db = local_aws.create_queue("orders"), site.database()
    inbox = Inbox(db, create=True)
    queue.send(1)
    handler = inbox.once(saving(site, err))
    await start(App(db, inbox, Consumer("orders", handler, retry=0, finish_polls=False)))
    await queue.wait_for(acked=1)
    assert (remaining, site.ids(), queue.statistics().received) == ([], [1], len(mistakes) + 1)
    assert [expected for expected in mistakes if expected not in caplog.text] == []


@pytest.mark.parametrize("site", ["blocking pysqlite"], indirect=True)
async def test_a_handler_that_does_not_await_the_inbox_fails(site, start, local_aws, caplog):
    async def dispatch(message: Message[int]):
        call = save_once(message)
        if message.receive_count > 1:
            await call

    queue, db = local_aws.create_queue("orders"), site.database()
    inbox = Inbox(db, create=True)
    save_once = inbox.once(saving(site, lambda *_: None))
    queue.send(1)
    await start(App(db, inbox, Consumer("orders", dispatch, retry=0, finish_polls=False)))
    await queue.wait_for(acked=1)
    assert site.ids() == [1]
    assert "inbox: handle_once() was called but never awaited" in caplog.text


@pytest.mark.parametrize("site", ["blocking psycopg", "async asyncpg"], indirect=True)
async def test_an_event_whose_commit_outlasts_a_cancellation_is_complete(site, start):
    async def handle():
        await inbox.once(saving(site, lambda *_: None), name="orders")(message(1))
        cut_short.append(was_cut_short())

    db, cut_short = site.database(cancel_timeout=30), []
    inbox = Inbox(db, create=True)
    await start(App(db, inbox))
    site.slow_commits(0.5)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(handle)
        await site.until(SLEEPING, 1)
        nursery.cancel_scope.cancel()
    assert (cut_short, site.ids()) == ([False], [1])
