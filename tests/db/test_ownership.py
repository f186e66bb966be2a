import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy
import trio
from sqlalchemy.ext.asyncio import create_async_engine

from tests.db.paths import insert, transact
from tests.postgres_server import PASSWORD
from trioruntime import App, Component, ConfigError, StartError, State
from trioruntime.bridge import AsyncioBridge
from trioruntime.db import BlockingDatabase, Database, Databases


@pytest.fixture
def disposed(monkeypatch):
    engines, dispose = [], sqlalchemy.Engine.dispose
    monkeypatch.setattr(
        sqlalchemy.Engine, "dispose", lambda e, **o: engines.append(e) or dispose(e, **o)
    )
    return engines


async def test_an_owned_engine_serves_the_drain_and_is_disposed_of_once(target, disposed):
    class Writer(Component):
        async def work(self, stopping):
            await stopping.wait()
            await transact(db, insert(1))

    async def url_from_a_vault():
        return target.url

    db = target.kind(url_from_a_vault)
    async with App(db, Writer()).running():
        assert PASSWORD not in repr(db) + repr(db.statistics())
    assert (target.ids(), len(disposed)) == ([1], 1)


async def test_an_injected_engine_and_bridge_are_left_open(target, disposed):
    async with AsyncioBridge().running() as bridge:
        if target.kind is Database:
            engine = create_async_engine(target.url)
            options = {"bridge": bridge}
        else:
            engine, options = sqlalchemy.create_engine(target.url), {}
        for number in 1, 2:
            async with target.kind(engine, **options).running() as db:
                await transact(db, insert(number))
        assert (target.ids(), disposed) == ([1, 2], [])
        await bridge.run(engine.dispose) if options else engine.dispose()


async def test_a_wrong_password_fails_the_start_and_shows_nowhere(on_postgres, disposed, caplog):
    with pytest.raises(StartError, match="db could not connect") as raised:
        await on_postgres.kind(on_postgres.url.replace(PASSWORD, PASSWORD * 2)).serve()
    told = "".join(traceback.format_exception(raised.value))
    assert "authentication failed" in told
    assert PASSWORD not in told + caplog.text
    assert len(disposed) == 1


async def test_an_in_memory_database_is_shared_by_threads_whatever_its_connect_args():
    engine_options = {"connect_args": {"timeout": 7}}
    async with BlockingDatabase("sqlite://", engine_options=engine_options).running() as db:

        def ask_from_a_new_thread(connection):
            with ThreadPoolExecutor() as threads:
                query = sqlalchemy.text("PRAGMA busy_timeout")
                return threads.submit(connection.scalar, query).result()

        assert await db.run(ask_from_a_new_thread) == 7000


async def test_work_runs_in_a_thread_on_the_given_limiter():
    def look(connection):
        borrowed = trio.from_thread.run_sync(lambda: limiter.borrowed_tokens)
        return borrowed, threading.current_thread() is threading.main_thread()

    limiter = trio.CapacityLimiter(1)
    async with BlockingDatabase("sqlite://", limiter=limiter).running() as db:
        assert await db.run(look) == (1, False)
        with pytest.raises(TypeError, match="plain function"):
            await db.run(trio.sleep)
    assert (limiter.borrowed_tokens, limiter.total_tokens) == (0, 1)


@pytest.mark.parametrize("kind", [Database, BlockingDatabase])
async def test_an_in_memory_database_is_one_database(kind):
    async with kind("sqlite://").running() as db:
        await transact(db, "CREATE TABLE orders (id, sku)")
        async with trio.open_nursery() as nursery:
            for number in range(5):
                nursery.start_soon(transact, db, insert(number))
        assert (
            await transact(db, lambda c: c.exec_driver_sql("SELECT count(*) FROM orders").scalar())
            == 5
        )


URL = f"postgresql://user:{PASSWORD}@127.0.0.1/shop"


@pytest.mark.parametrize(
    ("kind", "source", "options", "says"),
    [
        (BlockingDatabase, URL, {"limiter": trio.CapacityLimiter(6)}, "pool's size of 5, got 6"),
        (BlockingDatabase, URL, {"engine_options": {"poolclass": sqlalchemy.NullPool}}, "no size"),
        (BlockingDatabase, URL, {"limiter": 5}, "CapacityLimiter"),
        (BlockingDatabase, URL, {"limiter": 0}, "CapacityLimiter"),
        (BlockingDatabase, URL, {"query_timeout": 0}, "query_timeout"),
        (BlockingDatabase, URL.replace(":", "+asyncpg:", 1), {}, "use Database"),
        (BlockingDatabase, create_async_engine(URL), {}, "use Database"),
        (BlockingDatabase, sqlalchemy.create_engine(URL), {"engine_options": {"echo": 1}}, "a URL"),
        (Database, URL, {"cancel_timeout": -1}, "cancel_timeout"),
        (Database, URL, {"engine_options": {"size": 1}}, "engine_options"),
        (Database, "sqlite+pysqlite://", {}, "use BlockingDatabase"),
        (Database, create_async_engine(URL), {}, "bridge must be given"),
        (Database, create_async_engine(URL), {"bridge": False}, "AsyncioBridge"),
        (Database, URL.replace("user:", "user:a@"), {}, "percent-encoded"),
        (Database, PASSWORD, {}, "must look like"),
        (Database, URL.replace("postgresql", "postgrez"), {}, "no dialect 'postgrez'"),
    ],
)
def test_a_bad_setting_is_named_without_the_password(kind, source, options, says):
    with pytest.raises(ConfigError, match=says) as raised:
        kind(source, **options)
    assert PASSWORD not in str(raised.value)


async def test_the_registry_names_its_databases_and_lists_them():
    databases = Databases(
        {"orders": Database("sqlite://"), "reports": BlockingDatabase("sqlite://")}
    )
    async with databases.running():
        await transact(databases["reports"], "SELECT 1")
        assert list((await databases.health()).components) == ["orders", "reports"]
    with pytest.raises(KeyError, match="'orders', 'reports'"):
        databases["users"]
    with pytest.raises(ConfigError, match="'orders' must be a Database"):
        Databases({"orders": URL})


async def test_a_registry_that_fails_partway_closes_what_was_open(disposed, tmp_path):
    good, bad = Database("sqlite://"), BlockingDatabase(f"sqlite:///{tmp_path}/missing/db")
    with pytest.raises(StartError, match="bad could not connect"):
        await Databases({"good": good, "bad": bad}).serve()
    assert (good.state, len(disposed)) == (State.STOPPED, 2)
