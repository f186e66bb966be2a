"""A message is stored if and only if the transaction that added it commits."""

import contextlib
import traceback

import pytest
import sqlalchemy
import trio
from sqlalchemy import event, exc, orm, text

from tests.db.paths import SLEEPING, insert, transact
from tests.outbox.writing import Order, open_writer
from trioruntime.db import (
    CommitUnknown,
    DatabaseUnavailable,
    TransactionConflict,
    TransactionError,
)
from trioruntime.outbox import Outbox, _staging
from trioruntime.outbox._tables import lane_of

ASYNC = ["async asyncpg", "async psycopg", "trio-loop asyncpg", "async aiosqlite"]
on_async = pytest.mark.parametrize("target", ASYNC, indirect=True)
on_sqlite = pytest.mark.parametrize(
    "target", ["blocking pysqlite", "async aiosqlite"], indirect=True
)

WAITING = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"


def fail_and_catch(statement):
    def step(connection):
        with pytest.raises(exc.IntegrityError):
            connection.execute(text(statement))

    return step


@contextlib.contextmanager
def holding_lane(w, group):
    with w.target._engine.begin() as connection:
        lane = lane_of(w.fifo.name, group)
        connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({lane})")
        yield connection


async def test_a_message_is_stored_only_by_a_commit(target):
    async with open_writer(target) as w:
        await transact(w.db, insert(1), w.adding("a"), w.adding("b", group="g"), w.adding("c"))
        event_id = await transact(w.db, w.adding("d"))
        with pytest.raises(ZeroDivisionError):
            await transact(w.db, insert(2), w.adding("lost"), lambda _: 1 / 0)
        # On PostgreSQL this constraint is deferred, so it is the commit itself that fails.
        with pytest.raises(TransactionConflict):
            await transact(w.db, w.adding("lost"), insert(3, sku="1"))
        assert (target.ids(), w.stored()) == ([1], ["a", "b", "c", "d"])
        assert str(w.stored("event_id")[-1]).replace("-", "") == event_id.replace("-", "")


@on_async
async def test_trio_code_adds_through_its_tx_or_its_session(target):
    async with open_writer(target) as w:
        async with w.db.transaction() as tx:
            w.add(tx, "tx")
            await tx.run_sync(lambda _: w.add(tx, "tx in run_sync"))
        async with w.db.session() as session:
            session.add(Order(id=1))
            w.add(session, "session")
            await session.run_sync(w.adding("orm"))
        with trio.CancelScope() as scope:
            async with w.db.session() as session:
                w.add(session, "lost")
                scope.cancel()
        assert (target.ids(), w.stored()) == ([1], ["tx", "tx in run_sync", "session", "orm"])


@on_async
async def test_the_last_flush_of_a_session_may_add(target):
    def add_at_each_flush(session):
        event.listen(session, "after_flush", lambda session, _: w.add(session, "flushed"))

    async with open_writer(target) as w:
        async with w.db.session() as session:
            await session.run_sync(add_at_each_flush)
            session.add(Order(id=1))
        assert (target.ids(), w.stored()) == ([1], ["flushed"])


async def test_the_relay_is_woken_on_trios_thread_after_a_commit_that_stored_rows(target):
    def undone(connection):
        savepoint = connection.begin_nested()
        w.add(connection, "lost")
        savepoint.rollback()

    def look(destination):
        woken.append((trio.lowlevel.in_trio_task(), w.db.statistics().active_jobs, w.stored()))

    woken = []
    async with open_writer(target) as w:
        w.outbox._relay.wake = look
        await transact(w.db, insert(1))
        await transact(w.db, undone)
        with pytest.raises(TransactionConflict):
            await transact(w.db, w.adding("lost"), insert(2, sku="1"))
        await transact(w.db, w.adding("a"), w.adding("b"))
    assert woken == [(True, 0, ["a", "b"])]


async def test_two_outboxes_share_a_transaction(target):
    target.sql("DROP TABLE IF EXISTS second")
    async with open_writer(target) as w:
        second = Outbox(w.db, w.queue, table="second")
        await w.db._run_own(second._table.create)
        await transact(w.db, w.adding("a"), lambda c: second.add(c, w.queue, "b"), w.adding("c"))
        assert (w.stored(), target.sql("SELECT body FROM second")) == (["a", "c"], ["b"])


async def test_a_connection_outside_a_running_transaction_is_refused(target):
    def add_after_rollback(connection):
        connection.rollback()
        w.add(connection, "lost")

    async with open_writer(target) as w, target.database().running() as other:
        ended = await transact(w.db, lambda connection: connection)
        with target._engine.begin() as plain:
            for handle in ended, plain, orm.Session(ended), orm.Session(target._engine):
                with pytest.raises(TransactionError, match="not in a running transaction of db"):
                    w.add(handle, "lost")
        with pytest.raises(TransactionError, match="not in a running transaction of db"):
            await transact(other, w.adding("lost"))
        with pytest.raises(TransactionError, match="has ended"):
            await transact(w.db, add_after_rollback)
        with pytest.raises(TypeError, match=r"outbox.add takes the connection.*Database"):
            w.add(w.db, "lost")
        assert w.stored() == []


@on_async
async def test_a_tx_or_a_session_that_has_ended_is_refused(target):
    async with open_writer(target) as w:
        async with w.db.transaction() as tx:
            pass
        with contextlib.suppress(KeyError):
            async with w.db.session() as session:
                raise KeyError
        for handle in tx, session:
            with pytest.raises(TransactionError, match="has ended"):
                w.add(handle, "lost")


@on_async
async def test_a_task_cannot_add_into_another_tasks_savepoint(target):
    def count_for_ever(connection):
        with connection.begin_nested():
            connection.execute(text(target.endless))

    async with open_writer(target) as w:
        with trio.CancelScope() as scope:
            async with w.db.transaction() as tx, trio.open_nursery() as nursery:
                nursery.start_soon(tx.run_sync, count_for_ever)
                while not tx._transaction._user_steps:  # noqa: ASYNC110
                    await trio.lowlevel.checkpoint()
                with pytest.raises(TransactionError, match="another task is in run_sync"):
                    w.add(tx, "lost")
                scope.cancel()


async def test_an_engine_that_commits_each_statement_is_refused(target):
    async with open_writer(target, engine_options={"isolation_level": "AUTOCOMMIT"}) as w:
        with pytest.raises(TransactionError, match="AUTOCOMMIT"):
            await transact(w.db, w.adding("lost"))


async def test_a_commit_from_inside_cannot_save_the_writes_without_their_message(target):
    def commit_inside(connection):
        connection.get_transaction().commit()

    async with open_writer(target, pool_size=1) as w:
        with pytest.raises(TransactionError, match="don't commit inside"):
            await transact(w.db, insert(1), w.adding("lost"), commit_inside)
        await transact(w.db, insert(2))
        assert (target.ids(), w.stored()) == ([2], [])


async def test_a_rollback_from_inside_leaves_no_message(target):
    async with open_writer(target) as w:
        for rollback in "ROLLBACK", sqlalchemy.Connection.rollback:
            with pytest.raises(TransactionError, match="rolled back from inside"):
                await transact(w.db, insert(1), w.adding("lost"), rollback)
        assert (target.ids(), w.stored()) == ([], [])


async def test_after_a_caught_failure_the_message_shares_the_fate_of_the_writes(target):
    async with open_writer(target) as w:
        steps = insert(1), w.adding("a"), fail_and_catch(insert(1)), w.adding("b")
        with pytest.raises(TransactionError) if target.is_postgres else contextlib.nullcontext():
            await transact(w.db, *steps)
        assert (target.ids(), w.stored()) == (([], []) if target.is_postgres else ([1], ["a", "b"]))


@on_sqlite
async def test_a_caught_failure_that_made_sqlite_roll_back_leaves_no_message(target):
    failure = fail_and_catch("INSERT OR ROLLBACK INTO orders VALUES (1, 'again')")
    async with open_writer(target) as w:
        for later in [], [insert(2)]:
            with pytest.raises(TransactionError, match="rolled back from inside"):
                await transact(w.db, w.adding("lost"), insert(1), failure, *later)
        assert (target.ids(), w.stored()) == ([], [])


async def test_a_failed_insert_rolls_back_the_writes(target):
    async with open_writer(target) as w:
        target.sql("DROP TABLE trioruntime_outbox")
        with pytest.raises(TransactionError) as caught:
            await transact(w.db, insert(1), w.adding("lost"))
        assert (type(caught.value), target.ids()) == (TransactionError, [])


async def test_a_wait_for_a_lane_can_be_cancelled(on_postgres):
    async with open_writer(on_postgres) as w:
        with holding_lane(w, "g"):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(transact, w.db, insert(1), w.adding("lost", group="g"))
                await on_postgres.until(WAITING, 1)
                nursery.cancel_scope.cancel()
            await on_postgres.until(WAITING, 0)
        await on_postgres.assert_nothing_is_held(w.db)
        assert (on_postgres.ids(), w.stored()) == ([], [])


async def test_only_a_connection_lost_in_the_commit_itself_is_an_unknown_commit(on_postgres):
    async def write(number, error, **options):
        with pytest.raises(error):
            await transact(w.db, insert(number), w.adding("lost", **options))

    async def end_session(waiting):
        await on_postgres.until(waiting, 1)
        on_postgres.sql(waiting.replace("count(*)", "pg_terminate_backend(pid)"))

    woken = []
    async with open_writer(on_postgres) as w:
        w.outbox._writer.on_commit = lambda: woken.append(True)
        with holding_lane(w, "g"):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(end_session, WAITING)
                await write(1, DatabaseUnavailable, group="g")
        on_postgres.slow_commits(600)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(end_session, SLEEPING)
            await write(2, CommitUnknown)
        assert (on_postgres.ids(), w.stored(), woken) == ([], [], [])


@pytest.mark.parametrize("on_postgres", ["async asyncpg"], indirect=True)
async def test_a_task_that_adds_while_the_rows_are_being_inserted_is_refused(on_postgres):
    async def write(task_status):
        async with w.db.transaction() as tx:
            w.add(tx, "a", group="g")
            task_status.started(tx)

    async with open_writer(on_postgres) as w:
        async with trio.open_nursery() as nursery:
            with holding_lane(w, "g"):
                tx = await nursery.start(write)
                await on_postgres.until(WAITING, 1)
                with pytest.raises(TransactionError, match="has ended"):
                    w.add(tx, "late")
        assert w.stored() == ["a"]


@pytest.mark.parametrize("target", ["blocking pysqlite"], indirect=True)
@pytest.mark.parametrize(
    ("limit", "value", "words"),
    [
        ("MAX_MESSAGES", 2, "2 messages"),
        ("MAX_CHARACTERS", 7, "7 characters"),
        ("MAX_LANES", 2, "messages to 2 FIFO groups"),
    ],
)
async def test_a_limit_refuses_one_message_and_a_rollback_frees_its_share(
    target, monkeypatch, limit, value, words
):
    def fill(connection):
        w.add(connection, "a", group="a")
        savepoint = connection.begin_nested()
        w.add(connection, "b", group="b")
        savepoint.rollback()
        w.add(connection, "c", group="c")
        with pytest.raises(TransactionError, match=f"may add at most {words}"):
            w.add(connection, "d", group="d")

    monkeypatch.setattr(_staging, limit, value)
    async with open_writer(target) as w:
        await transact(w.db, fill)
        assert w.stored() == ["a", "c"]


async def test_a_failed_insert_keeps_the_body_out_of_the_traceback(target):
    # An engine that the user made shows a statement's parameters, as this one does.
    async with open_writer(target, engine_options={"hide_parameters": False}) as writer:
        target.sql("DROP TABLE trioruntime_outbox")
        with pytest.raises(TransactionError) as raised:
            await transact(writer.db, writer.adding(f"card {4000 + 111}"))
    logged = "".join(traceback.format_exception(raised.value))
    assert "INSERT INTO trioruntime_outbox" in logged
    assert "card 4111" not in logged
