import asyncio
import contextlib
import gc
import random
import sqlite3

import pytest
import sqlalchemy
import trio
from sqlalchemy import orm, text
from trio.testing import wait_all_tasks_blocked

from tests.db.paths import SLEEPING, insert, transact
from trioruntime import LifecycleError
from trioruntime.db import CommitUnknown, DatabaseUnavailable, TransactionConflict, TransactionError


async def test_success_commits_and_is_observed_under_fixed_tags(target, observations):
    db = target.database(observers=[observations])
    with pytest.raises(LifecycleError, match="not open"):
        await transact(db, insert(0))
    async with db.running():
        assert await transact(db, insert(1), lambda connection: "done") == "done"
    with pytest.raises(LifecycleError, match="not open"):
        await transact(db, insert(2))
    assert target.ids() == [1]
    assert observations.total("transaction") == 1
    backend = "postgresql" if target.is_postgres else "sqlite"
    assert {(each.component, each.backend) for each in observations} == {("db", backend)}


@pytest.mark.parametrize(
    "error", [KeyError("mine"), OSError("mine"), sqlalchemy.exc.NoResultFound()]
)
async def test_the_callers_own_error_rolls_back_and_passes_unchanged(target, error):
    def fail(connection):
        raise error

    async with target.database().running() as db:
        with pytest.raises(type(error)) as raised:
            await transact(db, insert(1), fail)
        await target.assert_nothing_is_held(db)
    assert (raised.value, target.ids()) == (error, [])


@pytest.mark.parametrize(
    ("step", "kind"),
    [
        ("SELECT secret FROM nowhere", TransactionError),
        (insert(1, "secret"), TransactionConflict),
        (insert(2, "1"), TransactionConflict),  # On PostgreSQL, only at the commit.
    ],
)
async def test_a_database_failure_is_wrapped_and_says_no_sql(target, step, kind):
    async with target.database().running() as db:
        with pytest.raises(TransactionError) as raised:
            await transact(db, insert(1), step)
        await target.assert_nothing_is_held(db)
    assert type(raised.value) is kind
    assert isinstance(raised.value.__cause__, sqlalchemy.exc.DBAPIError)
    assert not any(word in str(raised.value) for word in ("secret", "orders", "127.0.0.1"))
    assert target.ids() == []


@pytest.mark.parametrize(
    "first",
    [
        "DROP TABLE orders",
        "-- Not yet.\n/* Now: */ alter table orders rename to others",
        "WITH new(id) AS (SELECT 1) INSERT INTO orders SELECT id, 'A' FROM new",
    ],
)
async def test_whatever_writes_first_is_rolled_back(target, first):
    async with target.database().running() as db:
        with pytest.raises(ZeroDivisionError):
            await transact(db, first, lambda _: 1 / 0)
    assert target.ids() == []


@pytest.mark.parametrize("target", ["blocking pysqlite", "async aiosqlite"], indirect=True)
async def test_on_sqlite_ddl_and_reads_take_the_write_lock(target, tmp_path):
    def is_locked(connection):
        with contextlib.closing(sqlite3.connect(tmp_path / "db", timeout=0)) as other:
            try:
                other.execute(f"BEGIN {mode}")
            except sqlite3.OperationalError:
                return True
            return False

    async with target.database().running() as db:
        mode = "IMMEDIATE"
        assert await transact(db, "CREATE TABLE IF NOT EXISTS orders (id)", is_locked)
        mode, read = (
            "EXCLUSIVE",
            "WITH a AS (SELECT replace(sku, 1, 2) FROM orders) SELECT * FROM a",
        )
        assert await transact(db, read, is_locked)
        mode = "IMMEDIATE"
        assert await transact(db, read, is_locked)
        assert not await transact(db, "BEGIN", read, is_locked)


@pytest.mark.parametrize("target", ["blocking pysqlite", "async aiosqlite"], indirect=True)
async def test_an_sqlite_engine_that_autocommits_gets_no_begin(target):
    async with target.database(engine_options={"isolation_level": "AUTOCOMMIT"}).running() as db:
        with pytest.raises(ZeroDivisionError):
            await transact(db, "CREATE TABLE others (id)", "VACUUM", insert(1), lambda _: 1 / 0)
    assert target.ids() == [1]


async def test_a_caught_failure_does_not_pass_for_a_commit(on_postgres):
    def shrug(connection, savepoint=contextlib.nullcontext):
        with contextlib.suppress(sqlalchemy.exc.IntegrityError), savepoint():
            connection.execute(text(insert(1)))

    async with on_postgres.database().running() as db:
        with pytest.raises(TransactionError):
            await transact(db, insert(1), shrug)
        await transact(db, insert(1), lambda connection: shrug(connection, connection.begin_nested))
    assert on_postgres.ids() == [1]


async def test_fifty_transactions_share_a_pool_of_two(target):
    async with target.database(2).running() as db, trio.open_nursery() as nursery:
        for number in range(50):
            nursery.start_soon(transact, db, insert(number))
    assert target.ids() == list(range(50))


async def test_cancelling_a_query_or_a_checkout_leaves_nothing_behind(target, observations):
    token, inserted = trio.lowlevel.current_trio_token(), trio.Event()
    async with target.database(1, observers=[observations]).running() as db:
        async with trio.open_nursery() as nursery:
            steps = insert(1), lambda _: token.run_sync_soon(inserted.set), target.endless
            nursery.start_soon(transact, db, *steps)
            await inserted.wait()
            with trio.move_on_after(0.05):
                await transact(db, insert(2))
            assert db.statistics().saturated
            nursery.cancel_scope.cancel()
        await target.assert_nothing_is_held(db)
        await transact(db, insert(3))
    assert target.ids() == [3]
    assert observations.total("transaction", "cancelled") == 2


async def test_a_cancel_that_the_server_missed_is_repeated(on_postgres):
    # It really misses one that comes just before the statement. This statement acts that out.
    stubborn = """DO 'BEGIN PERFORM pg_sleep(30);
    EXCEPTION WHEN query_canceled THEN PERFORM pg_sleep(30); END'"""
    async with on_postgres.database().running() as db:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(transact, db, stubborn)
            await on_postgres.until(SLEEPING, 1)
            nursery.cancel_scope.cancel()
        await on_postgres.assert_nothing_is_held(db)


@pytest.mark.parametrize("target", ["async aiosqlite"], indirect=True)
async def test_a_connection_is_kept_while_an_interrupt_is_on_its_way(target, monkeypatch):
    async def slow_interrupt(driver, connection):
        await connection.interrupt()
        try:
            await asyncio.sleep(0.2)
        finally:
            checked_out.add(db._engine.pool.checkedout())

    def cancel_and_go_on(connection):
        token.run_sync_soon(scope.cancel)
        connection.execute(text(target.endless))

    token, checked_out = trio.lowlevel.current_trio_token(), set()
    monkeypatch.setattr("trioruntime.db._async_transaction.interrupt_async", slow_interrupt)
    async with target.database(cancel_timeout=30).running() as db:
        with trio.CancelScope() as scope:
            await transact(db, cancel_and_go_on)
    assert checked_out == {1}


@pytest.mark.parametrize("target", ["async asyncpg", "async psycopg"], indirect=True)
async def test_a_connect_that_is_cancelled_at_any_step_logs_nothing(target, caplog):
    async with target.database().running() as db:
        for steps in range(40):
            await db._dispose()
            async with trio.open_nursery() as nursery:
                nursery.start_soon(transact, db, target.endless)
                for _ in range(steps):
                    await trio.lowlevel.checkpoint()
                nursery.cancel_scope.cancel()
        await target.assert_nothing_is_held(db)
    gc.collect()  # asyncio reports an abandoned future only when it is collected.
    assert caplog.text == ""


async def test_a_cancellation_does_not_cut_the_rollback_short(target):
    def cancel_and_fail(connection):
        token.run_sync_soon(scope.cancel)
        raise KeyError

    token = trio.lowlevel.current_trio_token()
    async with target.database(1).running() as db:
        with trio.CancelScope() as scope, contextlib.suppress(KeyError):
            await transact(db, insert(1), cancel_and_fail)
        await target.assert_nothing_is_held(db)
        await transact(db, insert(2))
    assert target.ids() == [2]


@pytest.mark.parametrize(("cancel_timeout", "reported"), [(30, "committed"), (0.01, "unknown")])
async def test_a_commit_that_is_cancelled_is_never_reported_so(
    on_postgres, cancel_timeout, reported
):
    async def write():
        try:
            await transact(db, insert(1))
            outcomes.append("committed")
        except CommitUnknown:
            outcomes.append("unknown")

    outcomes = []
    on_postgres.slow_commits(1)
    async with on_postgres.database(1, cancel_timeout=cancel_timeout).running() as db:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(write)
            await on_postgres.until(SLEEPING, 1)
            nursery.cancel_scope.cancel()
        await transact(db, "SELECT 1")
        await on_postgres.assert_nothing_is_held(db)
    assert (outcomes, on_postgres.ids()) == ([reported], [1])


@pytest.mark.parametrize(
    ("last", "kind"), [("SELECT pg_sleep(60)", DatabaseUnavailable), ("SELECT 1", CommitUnknown)]
)
async def test_a_lost_connection_is_unknown_only_in_the_commit(on_postgres, last, kind):
    async def write():
        with pytest.raises(kind):
            await transact(db, insert(1), last)

    on_postgres.slow_commits(60)
    async with on_postgres.database(1).running() as db:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(write)
            await on_postgres.until(SLEEPING, 1)
            on_postgres.sql(SLEEPING.replace("count(*)", "pg_terminate_backend(pid)"))
        await transact(db, "SELECT 1")


@pytest.mark.slow
async def test_the_table_holds_exactly_what_600_cancelled_transactions_reported(on_postgres):
    async def work(numbers):
        allowed = 0.02
        for number in numbers:
            with trio.move_on_after(chance.uniform(0, allowed)) as scope:
                await transact(db, insert(number), "SELECT pg_sleep(0.002)")
                committed.append(number)
            allowed *= 1.2 if scope.cancelled_caught else 0.8  # About half, on any machine.

    chance, committed = random.Random(5), []
    async with on_postgres.database(cancel_timeout=30).running() as db:
        async with trio.open_nursery() as nursery:
            for first in range(6):
                nursery.start_soon(work, range(first, 600, 6))
        await on_postgres.assert_nothing_is_held(db)
    assert on_postgres.ids() == sorted(committed)
    assert 100 < len(committed) < 500


@pytest.mark.parametrize("target", ["blocking pysqlite", "async aiosqlite"], indirect=True)
async def test_a_commit_that_sqlite_refused_is_not_made_by_the_next(target, tmp_path):
    options = {"connect_args": {"timeout": 0}}
    async with target.database(1, engine_options=options).running() as db:
        with contextlib.closing(sqlite3.connect(tmp_path / "db")) as reader:
            reader.executescript("BEGIN; SELECT * FROM orders;")
            with pytest.raises(TransactionConflict):
                await transact(db, insert(1))
        await transact(db, insert(2))
    assert target.ids() == [2]


async def test_nothing_inside_can_end_the_transaction_unnoticed(target):
    def through_the_orm(connection):
        with orm.Session(connection) as session:
            session.execute(text(insert(1)))

    def in_a_savepoint(connection):
        with connection.begin_nested():
            connection.execute(text(insert(4)))

    async with target.database().running() as db:
        await transact(db, through_the_orm)
        with pytest.raises(TransactionError, match="rolled back from inside"):
            await transact(db, insert(2), lambda connection: connection.rollback())
        with pytest.raises(TransactionError, match="don't commit inside"):
            await transact(db, insert(3), lambda connection: connection.commit())
        with pytest.raises(ZeroDivisionError):
            await transact(db, in_a_savepoint, lambda _: 1 / 0)
    assert target.ids() == [1]


async def test_a_transaction_that_is_open_at_the_close_is_rolled_back(target):
    async def linger():
        with pytest.raises((LifecycleError, TransactionError)):
            await transact(
                db, insert(1), lambda _: token.run_sync_soon(inserted.set), target.endless
            )

    token, inserted = trio.lowlevel.current_trio_token(), trio.Event()
    async with trio.open_nursery() as nursery, target.database().running() as db:
        nursery.start_soon(linger)
        await inserted.wait()
        await (target.until(SLEEPING, 1) if target.is_postgres else wait_all_tasks_blocked(0.05))
    await target.assert_nothing_is_held(db)
    assert target.ids() == []
