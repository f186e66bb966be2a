"""`run_with_faults` with transactions, the inbox and the outbox, on each database."""

import json
import os

import pytest
import trio
from sqlalchemy import text

from tests.db.conftest import make_target
from tests.testing.test_faults import KILLS_AT_FIRST_WAIT
from trioruntime import App
from trioruntime.db import BlockingDatabase
from trioruntime.limits import Concurrency
from trioruntime.local import Fault, LocalAws, WaitTimeout
from trioruntime.outbox import Inbox, Outbox
from trioruntime.sqs import Consumer, Publisher
from trioruntime.testing import run_with_faults

# These seeds kill in the handler, before the delete, before the send and after it.
SEEDS = range(*map(int, os.environ.get("FAULT_SEEDS", "0 6").split()))
SLOW = [
    pytest.param(path, marks=pytest.mark.slow)
    for path in ("blocking pysqlite", "async aiosqlite", "blocking psycopg", "async asyncpg")
]
CHARGE = text("INSERT INTO charges VALUES (1)")
SAVE = text("INSERT INTO orders (id) VALUES (1) ON CONFLICT (id) DO NOTHING")


@pytest.fixture(params=SLOW)
def target(request, tmp_path, monkeypatch):
    return make_target(request, tmp_path, monkeypatch)


def reset(target):
    tables = ("charges", "trioruntime_inbox", "trioruntime_outbox")
    drops = [f"DROP TABLE IF EXISTS {table}" for table in tables]
    target.sql(*drops, "CREATE TABLE charges (id int)", "DELETE FROM orders")
    local = LocalAws()
    local.create_queue("orders").send({"id": 1})
    local.create_queue("shipments")
    return local


def shipped(local):
    return {
        message.attributes["trioruntime.event_id"]: json.loads(message.body)
        for message in local.queues["shipments"].messages()
    }


async def execute(db, statement):
    """Run *statement* as one transaction, and return how many rows it changed."""
    if isinstance(db, BlockingDatabase):
        return await db.run(lambda connection: connection.execute(statement).rowcount)
    async with db.transaction() as tx:
        return (await tx.execute(statement)).rowcount


def correct_app(target):
    db, shipments = target.database(), Publisher("shipments")
    inbox, outbox = Inbox(db, create=True), Outbox(db, shipments, create=True)

    def in_a_thread(order: dict, connection):
        connection.execute(CHARGE)
        outbox.add(connection, shipments, order["id"])

    async def in_trio(order: dict, tx):
        await tx.execute(CHARGE)
        outbox.add(tx, shipments, order["id"])

    handler = inbox.once(in_a_thread if isinstance(db, BlockingDatabase) else in_trio)
    return App(db, shipments, inbox, outbox, Consumer("orders", handler))


@pytest.mark.parametrize("replicas", [1, 2])
async def test_the_inbox_and_the_outbox_give_one_effect_and_one_event(target, replicas):
    for seed in SEEDS[replicas - 1 :: 2]:
        local = reset(target)
        await run_with_faults(lambda: correct_app(target), local, seed=seed, replicas=replicas)
        assert target.sql("SELECT id FROM charges") == [1]
        assert list(shipped(local).values()) == [1]


async def charges_twice(db, shipments):
    await execute(db, CHARGE)
    await shipments.send(1)


async def marks_first(db, shipments):
    await shipments.send(1)
    if await execute(db, SAVE):
        await execute(db, CHARGE)


async def publishes_after_the_commit(db, shipments):
    if await execute(db, SAVE):
        await shipments.send(1)


@pytest.mark.parametrize("bug", [charges_twice, marks_first, publishes_after_the_commit])
async def test_a_bug_is_caught_within_30_seeds(target, bug):
    def create_app():
        db, shipments = target.database(), Publisher("shipments")
        return App(db, shipments, Consumer("orders", lambda order: bug(db, shipments)))

    table = "orders" if bug is publishes_after_the_commit else "charges"
    for seed in range(SEEDS.start, SEEDS.start + 30):
        local = reset(target)
        await run_with_faults(create_app, local, seed=seed)
        if target.sql(f"SELECT id FROM {table}") != [1] or not shipped(local):
            return
    pytest.fail("no seed caught it")


async def test_a_kill_rolls_back_the_open_transaction_even_on_a_virtual_clock(
    target, autojump_clock
):
    local = reset(target)
    lines = await run_with_faults(lambda: correct_app(target), local, seed=KILLS_AT_FIRST_WAIT)
    assert "only the faults replay" in lines[0]
    assert any("is killed at test_faults_db.py" in line for line in lines)
    assert not any("skips a duplicate" in line for line in lines)
    assert target.sql("SELECT id FROM charges") == [1]


@pytest.mark.parametrize("target", ["blocking pysqlite"], indirect=True)
@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 3])
async def test_the_run_waits_for_the_messages_that_a_limit_has_parked(target, seed):
    async def handle(order: dict):
        await trio.sleep(0.1)
        handled.add(order["id"])

    def create_app():
        db = target.database()
        limit = Concurrency(1, key=lambda message: "all", db=db, name="one", create=True)
        return App(db, Consumer("orders", handle, limits=[limit]))

    local, handled = reset(target), set()
    for number in range(2, 9):
        local.queues["orders"].send({"id": number})
    await run_with_faults(create_app, local, seed=seed)
    assert handled == set(range(1, 9))


@pytest.mark.parametrize("target", ["blocking pysqlite"], indirect=True)
@pytest.mark.slow
async def test_an_outbox_that_cannot_send_fails_with_its_rows(target):
    local = reset(target)
    local.inject("SendMessageBatch", Fault.error("AccessDenied", status=403), times=None)
    with pytest.raises(WaitTimeout, match=r"(?s)outbox has 1 unsent.*AccessDenied"):
        await run_with_faults(lambda: correct_app(target), local, seed=7, timeout=5)
