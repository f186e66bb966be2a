"""Each private name that `db/_drivers.py` uses has a test here, which fails when the name goes."""

import asyncio

import asyncpg
import pytest
import sqlalchemy
import trio
from sqlalchemy import text
from sqlalchemy.ext.asyncio import create_async_engine

from tests.db.paths import SLEEPING
from trioruntime.bridge import AsyncioBridge
from trioruntime.db import Database, _drivers


def test_the_capacity_includes_the_overflow_of_sqlalchemys_pool(tmp_path):
    options = {"pool_size": 2, "max_overflow": 5}
    db = Database(f"sqlite:///{tmp_path}/db", engine_options=options)
    assert db.statistics().capacity == 7


def test_sqlalchemys_greenlets_let_blocking_code_use_an_async_driver():
    engine = create_async_engine("sqlite+aiosqlite://").sync_engine

    def query():
        assert _drivers.is_inside_greenlet()
        try:
            with engine.connect() as connection:
                return _drivers.wait_in_greenlet(
                    asyncio.sleep(0, connection.scalar(text("SELECT 42")))
                )
        finally:
            engine.dispose()

    # An explicit loop is a plain one, whether or not trio-asyncio has patched asyncio.
    with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
        assert runner.run(_drivers.run_in_greenlet(query)) == 42
    assert not _drivers.is_inside_greenlet()


def test_sqlalchemys_pool_can_be_told_to_replace_every_connection(tmp_path):
    engine = sqlalchemy.create_engine(f"sqlite:///{tmp_path}/db")
    with engine.connect() as first, engine.connect() as second:
        first.info["old"] = second.info["old"] = True
        _drivers.discard_pooled_connections(first)
    with engine.connect() as first, engine.connect() as second:
        assert "old" not in {**first.info, **second.info}
    engine.dispose()


def test_the_commit_of_one_sqlalchemy_connection_can_be_replaced_and_restored():
    def refuse():
        raise RuntimeError("refused")

    engine = sqlalchemy.create_engine("sqlite://", poolclass=sqlalchemy.NullPool)
    with engine.connect() as connection:
        transaction = connection.begin()
        vars(connection)["commit"] = refuse
        with pytest.raises(RuntimeError, match="refused"):
            connection.commit()
        # The transaction's own commit must not go through the connection's.
        transaction.commit()

        connection.begin()
        del connection.commit
        connection.commit()
        assert not connection.in_transaction()


@pytest.mark.parametrize("target", ["async asyncpg"], indirect=True)
async def test_asyncpgs_private_cancel_stops_a_statement(target):
    async def sleep_until_interrupted():
        with pytest.raises(asyncpg.QueryCanceledError):
            await connection.execute(target.endless)

    async with AsyncioBridge().running() as bridge:
        connection = await bridge.run(asyncpg.connect, target.url.replace("+asyncpg", ""))
        with trio.fail_after(30):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(bridge.run, sleep_until_interrupted)
                await target.until(SLEEPING, 1)
                await bridge.run(_drivers.interrupt_async, "asyncpg", connection)
        await bridge.run(connection.close)


@pytest.mark.parametrize("target", ["async asyncpg"], indirect=True)
async def test_opening_warns_only_if_asyncpgs_private_cancel_has_gone(target, monkeypatch, caplog):
    async with target.database().running():
        assert caplog.text == ""
    monkeypatch.delattr(asyncpg.Connection, "_cancel")
    async with target.database().running():
        assert "asyncpg has no Connection._cancel" in caplog.text


def test_a_prepared_session_does_not_fire_its_listeners_again():
    from sqlalchemy import event, orm

    fired = []
    with orm.Session() as session:
        event.listen(session, "before_commit", fired.append)
        session.begin()._prepare_impl()
        assert fired == [session]
        session.commit()
    assert fired == [session]
