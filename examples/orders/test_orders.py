import logging
import re
import signal
import socket
import sqlite3
import subprocess
import sysconfig
from contextlib import closing
from pathlib import Path

import httpx
import pytest
import trio

from orders.service import create_app
from trioruntime.local import Fault
from trioruntime.testing import run_with_faults

TEA = {"id": "a1", "sku": "tea", "quantity": 2}


@pytest.fixture(autouse=True)
def settings(monkeypatch, tmp_path):
    monkeypatch.setenv("DATABASE_URL", f"sqlite:///{tmp_path}/orders.db")
    monkeypatch.setenv("HTTP_PORT", "0")
    monkeypatch.setenv("PROBE_PORT", "0")
    monkeypatch.setenv("WAIT_TIME", "1")


@pytest.fixture
def queue(local_aws):
    local_aws.create_queue("orders-dead")
    local_aws.create_queue("orders-reports")
    return local_aws.create_queue("orders")


@pytest.fixture
async def app(queue, observations, start):
    return await start(create_app())


@pytest.fixture
async def client(app):
    async with httpx.AsyncClient(base_url=app["api"].url, trust_env=False, timeout=20) as client:
        yield client


def logged(local_aws):
    return [event.message for event in local_aws.log_events("/shop/orders", socket.gethostname())]


async def test_an_order_that_is_sent_and_published_twice_is_shipped_once(
    app, client, queue, local_aws
):
    local_aws.inject("SendMessageBatch", Fault.lose_reply())  # So the message is sent again.
    for _ in range(2):
        assert (await client.post("/orders", json=TEA)).status_code == 202
    await queue.wait_for(acked=2, timeout=20)
    assert (await client.get("/orders/a1")).json() == {**TEA, "shipped": True}

    await app.stop()
    assert queue.statistics().sent == 2
    assert logged(local_aws).count("shipped order a1") == 1


async def test_an_order_is_taken_while_sqs_refuses_it_and_ships_afterwards(
    client, queue, local_aws
):
    local_aws.inject("SendMessageBatch", Fault.error("AccessDenied"), times=None)
    assert (await client.post("/orders", json=TEA)).status_code == 202
    assert not (await client.get("/orders/a1")).json()["shipped"]

    local_aws.clear_faults()
    await queue.wait_for(acked=1, timeout=20)
    assert (await client.get("/orders/a1")).json()["shipped"]


async def test_the_schedule_has_a_report_written(
    queue, local_aws, start, observations, monkeypatch
):
    monkeypatch.setenv("REPORT_CRON", "* * * * * *")  # Every second.
    app = await start(create_app())
    await local_aws.queues["orders-reports"].wait_for(acked=1, timeout=20)
    await app.stop()
    pattern = r"report of \d{4}-\d\d-\d\d: 0 parcels so far"
    assert any(re.fullmatch(pattern, line) for line in logged(local_aws))


async def test_bad_requests_are_refused_and_publish_nothing(app, client, queue):
    await client.post("/orders", json=TEA)
    assert (await client.post("/orders", json={**TEA, "sku": "jam"})).status_code == 409
    assert (await client.post("/orders", json={**TEA, "quantity": 0})).status_code == 422
    assert (await client.get("/orders/b2")).json()["error"] == "no_such_order"
    await queue.wait_for(acked=1, timeout=20)
    await app.stop()
    assert queue.statistics().sent == 1


async def test_an_unknown_order_is_retried_and_then_set_aside(
    queue, local_aws, start, observations, monkeypatch
):
    monkeypatch.setattr("orders.service.Backoff", lambda first: 0)  # Retry at once.
    await start(create_app())
    queue.send(TEA)
    await queue.wait_for(acked=1, timeout=20)
    assert local_aws.queues["orders-dead"].statistics().visible == 1
    assert observations.total("invoke", outcome="failure") == 5


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))  # A service of your own deserves 30.
async def test_each_order_gets_one_parcel_through_duplicates_stops_and_kills(
    queue, local_aws, seed, tmp_path, monkeypatch
):
    # A killed replica does not take its handler off the root logger.
    monkeypatch.setattr(logging.root, "handlers", logging.root.handlers.copy())
    # SQS refuses the orders for now, so they are still in the outbox when the faults begin.
    local_aws.inject("SendMessageBatch", Fault.error("AccessDenied"), times=None)
    async with create_app().running() as app, httpx.AsyncClient(trust_env=False) as client:
        for order_id in ("a1", "b2"):
            await client.post(f"{app['api'].url}/orders", json={**TEA, "id": order_id}, timeout=20)
    local_aws.clear_faults()

    await run_with_faults(create_app, local_aws, seed=seed, replicas=2)

    with closing(sqlite3.connect(tmp_path / "orders.db")) as db:
        parcels = db.execute("SELECT order_id FROM parcels ORDER BY 1").fetchall()
    assert parcels == [("a1",), ("b2",)]
    assert not local_aws.queues["orders-dead"].messages()


async def test_probes_and_metrics_have_a_port_of_their_own(app, client):
    await client.post("/orders", json=TEA)
    probes = app["probes"].url
    assert (await client.get(f"{probes}/healthz")).status_code == 200
    assert (await client.get(f"{probes}/readyz")).json()["details"]["db"] == "UP"
    assert 'stage="transaction"' in (await client.get(f"{probes}/metrics")).text
    assert (await client.get("/metrics")).status_code == 404


@pytest.mark.slow
async def test_one_command_runs_it_and_sigterm_stops_it_cleanly():
    program = Path(sysconfig.get_path("scripts"), "trioruntime")
    command = [program, "run", "orders.service:create_app", "--local", "--port", "0"]
    process = await trio.lowlevel.open_process(
        command, cwd=Path(__file__).parent.parent, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    try:
        with trio.fail_after(60):
            url = (await read_until(process, r"api is listening at (http://[\d.:]+)\D"))[1]
            async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=20) as client:
                assert (await client.post("/orders", json=TEA)).status_code == 202
                await read_until(process, "shipped order a1")
                # The handler logs before its transaction commits.
                while not (await client.get("/orders/a1")).json()["shipped"]:
                    pass
            process.send_signal(signal.SIGTERM)
            assert await process.wait() == 0
    finally:
        process.kill()
        await process.wait()
        await process.stdout.aclose()


async def read_until(process, pattern):
    output = b""
    async for chunk in process.stdout:
        output += chunk
        if found := re.search(pattern, output.decode(errors="replace")):
            return found
    pytest.fail(f"the service ended without {pattern!r}:\n{output.decode()}")
