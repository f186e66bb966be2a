"""What counts as an outage and what does not, and closing during one."""

import contextlib
import gc

import pytest
import sqlalchemy
import trio

from tests.db.paths import SLEEPING, insert, transact
from tests.postgres_server import PASSWORD, free_port
from trioruntime import App, Component, ShutdownError, StartError, Status
from trioruntime.db import Databases, DatabaseUnavailable, TransactionError
from trioruntime.sqs import Consumer

ASYNCPG_LOOPS = ["async asyncpg", "thread-loop asyncpg", "trio-loop asyncpg"]


@contextlib.asynccontextmanager
async def read_only(target):
    """Make the server refuse writes, on the connections that are open too."""
    engine = sqlalchemy.create_engine(
        sqlalchemy.make_url(target.url).set(drivername="postgresql"),
        poolclass=sqlalchemy.NullPool,
        isolation_level="AUTOCOMMIT",
    )

    async def switch(value):
        with engine.connect() as connection:
            connection.exec_driver_sql(f"ALTER SYSTEM SET default_transaction_read_only = {value}")
            connection.exec_driver_sql("SELECT pg_reload_conf()")
        await target.until("SHOW transaction_read_only", value)

    await switch("on")
    try:
        yield
    finally:
        await switch("off")


@pytest.fixture
def patient(monkeypatch):
    """Make a database's own limits so long that only the App's deadline can end its close."""
    monkeypatch.setattr("trioruntime.db._base.ROLLBACK_SHARE", 1000)
    monkeypatch.setattr("trioruntime.db._base.DISPOSE_SHARE", 1000)
    yield
    gc.collect()  # The connections that the close abandoned warn now, and not in a later test.


def backend_pid(connection):
    return connection.exec_driver_sql("SELECT pg_backend_pid()").scalar()


async def status(db):
    return (await db.health(timeout=30)).status


async def test_a_writer_that_turns_read_only_is_down_and_its_connections_go(on_postgres):
    async def note_pid():
        old.add(await transact(db, "SELECT pg_sleep(0.1)", backend_pid))

    old = set()
    async with on_postgres.database(3, query_timeout=20).running() as db:
        async with trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(note_pid)
        async with read_only(on_postgres):
            assert await status(db) is Status.UP  # So far, this program has only read.
            with pytest.raises(DatabaseUnavailable, match="read-only"):
                await transact(db, insert(1))
            assert not old & {await transact(db, backend_pid) for _ in range(3)}
            assert [await status(db), await status(db)] == [Status.DOWN] * 2
        assert await status(db) is Status.UP
        await transact(db, insert(2))
        await on_postgres.assert_nothing_is_held(db)
    assert on_postgres.ids() == [2]


async def test_a_consumer_waits_while_the_writer_is_read_only(on_postgres, local_aws, caplog):
    async def handler(number: int):
        await transact(db, insert(number))

    dead = local_aws.create_queue("dead")
    queue = local_aws.create_queue("orders", dead_letter_queue=dead, max_receives=3)
    db = on_postgres.database(query_timeout=4)
    consumer = Consumer("orders", handler, retry=0, requires=[db], finish_polls=False)
    async with App(db, consumer).running():
        async with read_only(on_postgres):
            for number in range(20):
                queue.send(number)
            with trio.fail_after(20):
                while "orders has stopped polling, because db" not in caplog.text:
                    await db.health()
        await queue.wait_for(acked=20, timeout=30)
    assert (on_postgres.ids(), dead.statistics().sent) == (list(range(20)), 0)


async def test_a_standby_is_down_only_for_those_who_wrote_to_it(on_postgres, postgres, caplog):
    async with on_postgres.database(query_timeout=20).running() as writer:
        await trio.to_thread.run_sync(lambda: postgres.restart_as(standby=True))
        try:
            for reason in "became unavailable", "read-only":
                with pytest.raises(DatabaseUnavailable, match=reason):
                    await transact(writer, insert(1))
            assert await status(writer) is Status.DOWN

            async with on_postgres.database(query_timeout=20).running() as replica:
                with pytest.raises(TransactionError, match="25006") as raised:
                    await transact(replica, insert(1))
                assert type(raised.value) is TransactionError
                assert await status(replica) is Status.UP
            assert "counts as a replica" in caplog.text

            with pytest.raises(StartError, match="target_session_attrs is not met"):
                await on_postgres.kind(f"{on_postgres.url}?target_session_attrs=read-write").serve()
        finally:
            postgres.restart_as(standby=False)
        assert await status(writer) is Status.UP


@pytest.mark.parametrize(
    ("steps", "code"),
    [
        (["SET TRANSACTION READ ONLY", insert(1)], "25006"),
        (
            [
                "SET LOCAL temp_file_limit = 0",
                "SET LOCAL work_mem = 64",
                "SELECT count(*) FROM generate_series(1, 100000)",
            ],
            "53400",
        ),
    ],
)
async def test_one_transactions_own_limit_is_no_outage(on_postgres, steps, code):
    async with on_postgres.database(1).running() as db:
        pid = await transact(db, backend_pid)
        with pytest.raises(TransactionError, match=code) as raised:
            await transact(db, *steps)
        assert type(raised.value) is TransactionError
        assert await transact(db, insert(2), backend_pid) == pid


async def test_a_missing_value_is_the_programs_error(target):
    async with target.database().running() as db:
        with pytest.raises(TransactionError, match="refused a null value") as raised:
            await transact(db, "CREATE TABLE t (a int NOT NULL)", "INSERT INTO t VALUES (NULL)")
    assert type(raised.value) is TransactionError
    assert (raised.value.status, raised.value.code) == (500, "transaction_failed")


async def test_a_failed_connect_says_why_and_quotes_nothing(on_postgres, postgres):
    for old, new, reason in [
        (PASSWORD, PASSWORD * 2, "the user or password was refused"),
        (f":{postgres.port}", f":{free_port()}", "the connection was refused"),
        (f"{postgres.port}/postgres", f"{postgres.port}/nowhere", "the database does not exist"),
    ]:
        with pytest.raises(StartError, match=reason) as raised:
            await on_postgres.kind(on_postgres.url.replace(old, new)).serve()
        assert not any(word in str(raised.value) for word in (PASSWORD, "127.0.0.1", "nowhere"))


async def test_a_busy_pool_is_healthy_until_its_successes_are_old(on_postgres, monkeypatch):
    monkeypatch.setattr("trioruntime.db._health.PROOF_LIFETIME", 10_000)
    async with on_postgres.database(1, query_timeout=0.05).running() as db:
        for expected in Status.UP, Status.TIMEOUT:
            await transact(db, "SELECT 1")
            async with trio.open_nursery() as nursery:
                nursery.start_soon(transact, db, on_postgres.endless)
                await on_postgres.until(SLEEPING, 1)
                assert await status(db) is expected
                nursery.cancel_scope.cancel()
            await on_postgres.until(SLEEPING, 0)
            monkeypatch.setattr("trioruntime.db._health.PROOF_LIFETIME", 0)


async def test_a_success_does_not_hide_a_frozen_server(on_postgres, postgres, monkeypatch):
    monkeypatch.setattr("trioruntime.db._health.PROOF_LIFETIME", 10_000)
    async with on_postgres.database(1, query_timeout=0.05).running() as db:
        await transact(db, "SELECT 1")
        with postgres.frozen():
            assert [await status(db) for _ in range(3)] == [Status.TIMEOUT] * 3


async def test_the_wait_for_a_connection_is_observed(on_postgres, observations):
    db = on_postgres.database(1, observers=[observations], engine_options={"pool_timeout": 0.05})
    async with db.running(), trio.open_nursery() as nursery:
        nursery.start_soon(transact, db, on_postgres.endless)
        await on_postgres.until(SLEEPING, 1)
        with pytest.raises(DatabaseUnavailable):
            await transact(db, "SELECT 1")
        with trio.move_on_after(0):
            await transact(db, "SELECT 1")
        nursery.cancel_scope.cancel()
    checkouts = [each for each in observations if each.stage == "checkout"]
    assert [each.outcome for each in checkouts] == ["success", "timeout", "cancelled"]
    assert checkouts[1].seconds >= 0.05


@pytest.mark.parametrize("target", ASYNCPG_LOOPS, indirect=True)
@pytest.mark.usefixtures("patient")
@pytest.mark.filterwarnings("ignore::ResourceWarning")
async def test_frozen_databases_close_by_the_apps_deadline(target, postgres, caplog, observations):
    # Only asyncpg waits for the server when it closes a connection.
    members = {name: target.database() for name in "abc"}
    with pytest.raises(ShutdownError, match="did not close"), contextlib.ExitStack() as stack:
        async with Databases(members, close_timeout=0.5, observers=[observations]).running():
            stack.enter_context(postgres.frozen())
    for name in members:
        assert f"{name} ran out of time to close its idle connections" in caplog.text
    assert "stuck" not in caplog.text
    outcomes = {each.component: each.outcome for each in observations if each.stage == "shutdown"}
    assert {outcomes[name] for name in members} == {"failure"}


class NeverCloses(Component):
    @contextlib.asynccontextmanager
    async def open(self):
        yield
        await trio.sleep_forever()


@pytest.mark.slow
@pytest.mark.parametrize("target", ASYNCPG_LOOPS, indirect=True)
@pytest.mark.usefixtures("patient")
@pytest.mark.filterwarnings("ignore::ResourceWarning")
async def test_a_frozen_database_is_not_stuck_after_hung_members(target, postgres, caplog):
    app = App(target.database(), *(NeverCloses() for _ in range(20)), grace_period=5)
    with pytest.raises(ShutdownError), contextlib.ExitStack() as stack:
        async with app.running():
            stack.enter_context(postgres.frozen())
    assert "db ran out of time to close its idle connections" in caplog.text
    assert "db is stuck" not in caplog.text


@pytest.mark.usefixtures("patient")
@pytest.mark.filterwarnings("ignore::ResourceWarning")
async def test_a_rollback_that_the_close_gives_up_on_is_logged(on_postgres, postgres, caplog):
    async def linger():
        with contextlib.suppress(Exception):
            await transact(db, on_postgres.endless)

    db = on_postgres.database(cancel_timeout=0.05)
    async with trio.open_nursery() as nursery:
        with contextlib.suppress(ShutdownError), contextlib.ExitStack() as stack:
            async with App(db, close_timeout=0.5).running():
                nursery.start_soon(linger)
                await on_postgres.until(SLEEPING, 1)
                stack.enter_context(postgres.frozen())
        nursery.cancel_scope.cancel()
    on_postgres.sql(SLEEPING.replace("count(*)", "pg_terminate_backend(pid)"))
    await on_postgres.until(SLEEPING, 0)
    assert "db ran out of time to close, with 1 of its connections still in use" in caplog.text
    assert "stuck" not in caplog.text
