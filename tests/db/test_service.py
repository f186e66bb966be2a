import threading

import fastapi
import pytest
import trio

from tests.db.paths import SLEEPING, insert, transact
from tests.http.clients import client_of, hang_up, request
from trioruntime import App
from trioruntime.db import DatabaseUnavailable
from trioruntime.http import HttpServer, error_handlers
from trioruntime.sqs import Consumer


def serving(db):
    api = fastapi.FastAPI(exception_handlers=error_handlers())

    @api.get("/")
    async def run(sql: str):
        await transact(db, *sql.split(";"))

    server = HttpServer(api, port=0, health=True, cancel_on_disconnect=True)
    return App(db, server), server


async def test_failures_reach_a_client_as_fixed_replies(on_postgres, postgres):
    async def ask(sql):
        reply = await client.get("/", params={"sql": sql})
        assert not any(word in reply.text for word in ("orders", "nowhere", "127.0.0.1", "pg"))
        return reply.status_code, reply.json()["error"]

    app, server = serving(on_postgres.database())
    async with app.running(), client_of(server) as client:
        assert await ask(f"{insert(1, 'A')};{insert(2, 'A')}") == (409, "transaction_conflict")
        assert await ask("SELECT * FROM nowhere") == (500, "transaction_failed")
        await trio.to_thread.run_sync(postgres.stop)
        try:
            for _ in ("on a stale connection", "on a new one"):
                assert await ask("SELECT 1") == (503, "database_unavailable")
            down = await client.get("/readyz/db")
        finally:
            postgres.start()
        assert (down.status_code, down.json()) == (
            503,
            {"status": "DOWN", "details": {"db": "DOWN"}},
        )
        assert (await client.get("/readyz/db")).status_code == 200


async def test_a_clients_disconnect_cancels_its_query(on_postgres):
    app, server = serving(on_postgres.database())
    async with app.running():
        stream = await request(server, "GET /?sql=SELECT+pg_sleep(600)")
        await on_postgres.until(SLEEPING, 1)
        await hang_up(stream, "FIN")
        await on_postgres.until(SLEEPING, 0)


async def test_twenty_probes_of_a_frozen_server_cost_one_connection(on_postgres, postgres):
    db = on_postgres.database(query_timeout=0.05, cancel_timeout=0.05)
    app, server = serving(db)
    async with app.running(), client_of(server) as client:
        threads = threading.active_count()
        with postgres.frozen():
            for _ in range(20):
                assert (await client.get("/readyz/db")).json()["status"] == "TIMEOUT"
                assert db.statistics().active_jobs <= 1
            assert (await client.get("/healthz/db")).status_code == 200
            assert threading.active_count() <= threads + 2
        with trio.fail_after(20):
            while (await client.get("/readyz/db")).status_code != 200:
                pass


async def test_an_exhausted_pool_shows_in_probes_and_statistics(on_postgres):
    db = on_postgres.database(1, query_timeout=0.01, engine_options={"pool_timeout": 0.2})
    app, server = serving(db)
    async with app.running(), client_of(server) as client, trio.open_nursery() as nursery:
        nursery.start_soon(transact, db, on_postgres.endless)
        await on_postgres.until(SLEEPING, 1)
        for _ in range(20):
            assert (await client.get("/readyz")).json()["details"] == {
                "db": "TIMEOUT",
                "http": "UP",
            }
        assert db.statistics().saturated
        with pytest.raises(DatabaseUnavailable, match="no free connection"):
            await transact(db, "SELECT 1")
        nursery.cancel_scope.cancel()


async def test_a_handler_whose_commit_fails_does_not_acknowledge(on_postgres, local_aws):
    async def handler(message):
        await transact(db, insert(1, "A"), insert(2, "A"))

    queue, db = local_aws.create_queue("orders"), on_postgres.database()
    queue.send("a")
    async with App(db, Consumer("orders", handler, retry=0, finish_polls=False)).running():
        await queue.wait_for(received=2, timeout=20)
    assert (queue.statistics().acked, on_postgres.ids()) == (0, [])


@pytest.mark.slow
async def test_a_restart_under_a_consumer_loses_and_dead_letters_nothing(
    on_postgres, postgres, local_aws, caplog
):
    async def handler(number: int):
        await transact(db, f"{insert(number)} ON CONFLICT (id) DO NOTHING", "SELECT pg_sleep(0.01)")

    caplog.set_level("INFO")
    dead = local_aws.create_queue("dead")
    queue = local_aws.create_queue("orders", dead_letter_queue=dead, max_receives=3)
    for number in range(300):
        queue.send(number)
    db = on_postgres.database()
    consumer = Consumer("orders", handler, retry=0, requires=[db], finish_polls=False)
    async with App(db, consumer).running():
        await queue.wait_for(acked=20, timeout=20)
        await trio.to_thread.run_sync(postgres.stop)
        try:
            with trio.fail_after(20):  # A restart can be over before the consumer has noticed.
                while "orders has stopped polling, because db" not in caplog.text:
                    await db.health()
        finally:
            postgres.start()
        await queue.wait_for(acked=300, timeout=60)
    assert (on_postgres.ids(), dead.statistics().sent) == (list(range(300)), 0)
    assert "orders is polling again" in caplog.text
