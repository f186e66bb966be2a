"""An outage of PostgreSQL dead-letters nothing, although the consumer has no `requires`."""

import pytest
import trio
from sqlalchemy import text

from trioruntime import App
from trioruntime.db import BlockingDatabase, Database
from trioruntime.outbox import Inbox
from trioruntime.sqs import Consumer, DeadLetter


class Wrapped(Exception):
    pass


def blocking(postgres, done):
    db = BlockingDatabase(postgres.url())

    async def handler(number: int):
        await db.run(lambda connection: connection.execute(text("SELECT 1")))
        done.add(number)

    return [db], handler


def wrapping_the_error(postgres, done):
    db = Database(postgres.url("asyncpg"))

    async def handler(number: int):
        try:
            async with db.transaction() as tx:
                await tx.execute(text("SELECT 1"))
        except Exception as error:
            raise Wrapped from error
        done.add(number)

    return [db], handler


def under_an_inbox(postgres, done):
    db = BlockingDatabase(postgres.url())
    inbox = Inbox(db, table="outage_inbox", create=True)

    def handler(number: int, connection):
        done.add(number)

    return [db, inbox], inbox.once(handler)


@pytest.mark.slow
@pytest.mark.parametrize("by_policy", [False, True])
@pytest.mark.parametrize("make", [blocking, wrapping_the_error, under_an_inbox])
async def test_messages_wait_for_the_database(local_aws, postgres, make, by_policy, caplog):
    dead, done = local_aws.create_queue("dead"), set()
    policy = {"dead_letter_queue": dead, "max_receives": 1} if by_policy else {}
    queue = local_aws.create_queue("orders", **policy)
    dead_letter = None if by_policy else DeadLetter("dead", max_receives=1)
    members, handler = make(postgres, done)
    consumer = Consumer("orders", handler, retry=0, dead_letter=dead_letter, wait_time=1)
    async with App(*members, consumer).running():
        await trio.to_thread.run_sync(postgres.stop)
        try:
            for number in range(30):
                queue.send(number)
            with trio.fail_after(30):
                while "orders has stopped polling, because db is not UP" not in caplog.text:
                    await trio.sleep(0.05)
        finally:
            await trio.to_thread.run_sync(postgres.start)
        await queue.wait_for(visible=0, hidden=0)
    assert (done, dead.messages()) == (set(range(30)), [])
