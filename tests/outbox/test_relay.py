"""Committed messages reach their destinations, once each and in the order of their groups."""

import os

import pytest
import trio

from tests.db.paths import transact
from tests.outbox.relaying import TABLE, Replica, bodies, numbers, running_replica
from tests.postgres_server import find_pgbouncer
from trioruntime.local import Fault
from trioruntime.outbox import _feed, _sending
from trioruntime.s3 import S3Payloads


async def test_a_commit_is_sent_without_waiting_for_a_poll(target, local_aws):
    async with running_replica(target, local_aws, poll_interval=3600) as r:
        subscriber = local_aws.create_queue("subscriber")
        r.events.subscribe(subscriber, raw=True)
        await r.first_poll()
        [event_id] = await r.add("a", attributes={"kind": "x"})
        await r.add("b", "c", group="g")
        await r.add("d", to=r.topic)
        await r.until_sent(4)
        [message] = r.shipments.messages()
        assert (message.body, message.attributes) == (
            "a",
            {"kind": "x", "trioruntime.event_id": event_id},
        )
        assert (bodies(r.ledger), bodies(subscriber), r.stored()) == (["b", "c"], ["d"], [])


async def relay_together(replicas, groups=3, each=40):
    """Write and relay in every replica at once, and check that each group arrives in order."""

    async def write(group):
        for number in range(0, each, 4):
            replica = replicas[number % len(replicas)]
            await replica.add(*(f"{group} {n}" for n in numbers(4, number)), group=group)
            await replica.add(f"{group} {number}")

    first = replicas[0]
    async with trio.open_nursery() as apps:
        for replica in replicas:
            await apps.start(replica.app.serve)
        async with trio.open_nursery() as writers:
            for group in numbers(groups):
                writers.start_soon(write, group)
        await first.target.until(f"SELECT count(*) FROM {TABLE}", 0)
        for replica in replicas:
            replica.app.request_stop()
    for group in numbers(groups):
        arrived = [body for body in bodies(first.ledger) if body.startswith(f"{group} ")]
        assert arrived == [f"{group} {number}" for number in range(each)]
    # A FIFO queue drops duplicates, so the sends are counted too.
    assert sum(r.observed.total("forward") for r in replicas) == groups * (each + each // 4)
    assert len(set(bodies(first.shipments))) == groups * each // 4


@pytest.mark.slow
async def test_several_relays_drain_a_group_in_the_order_written(target, local_aws):
    local_aws.latency = 0.002
    # SQLite's write lock has no queue. A writer can be overtaken until the others have finished,
    # which on a busy machine takes longer than the 5 s for which the driver waits by default.
    options = {} if target.is_postgres else {"connect_args": {"timeout": 60}}
    databases = [target.database(engine_options=options) for _ in range(3)]
    await relay_together([Replica(target, local_aws, db=d, poll_interval=0.005) for d in databases])


@pytest.mark.slow
async def test_relays_work_behind_pgbouncer(on_postgres, postgres, local_aws):
    if not find_pgbouncer():
        assert not os.environ.get("CI"), "CI needs PgBouncer"
        pytest.skip("PgBouncer is not installed")
    with postgres.pgbouncer() as port:
        url = on_postgres.url.replace(f":{postgres.port}", f":{port}") + "?pgbouncer=true"
        replicas = [Replica(on_postgres, local_aws, db=on_postgres.kind(url)) for _ in range(3)]
        await relay_together(replicas)
    assert not any(r.observed.total("poll", "failure") for r in replicas)


async def test_a_relay_reads_committed_whatever_the_engine_is_set_to(on_postgres, local_aws):
    options = {"isolation_level": "SERIALIZABLE"}
    db = on_postgres.database(engine_options=options)
    async with running_replica(on_postgres, local_aws, db=db) as r:
        on_postgres.sql(
            f"""ALTER TABLE {TABLE} ADD CHECK
            (lease IS NULL OR current_setting('transaction_isolation') = 'read committed')"""
        )
        await r.add("a")
        await r.until_sent(1)


async def test_more_groups_than_one_claim_holds_are_all_sent(target, local_aws, monkeypatch):
    monkeypatch.setattr(_feed, "MAX_ROWS", 7)
    async with running_replica(target, local_aws, poll_interval=3600) as r:
        rows = [(f"{group} {n}", group) for n in range(3) for group in numbers(30)]
        await transact(r.db, lambda c: [r.outbox.add(c, r.fifo, b, group=g) for b, g in rows])
        await r.until_sent(90)
        by_group = sorted(bodies(r.ledger), key=lambda body: int(body.split()[0]))
        assert by_group == [f"{group} {n}" for group in range(30) for n in range(3)]


async def test_a_delayed_row_waits_and_holds_up_no_other(target, local_aws):
    async with running_replica(target, local_aws) as r:
        await r.add("next year", delay=365 * 86400)
        began = trio.current_time()
        await r.add("soon", delay=0.3)
        await r.add("now")
        await r.until_sent(2)
        assert trio.current_time() - began >= 0.29
        assert (sorted(bodies(r.shipments)), r.stored()) == (["now", "soon"], ["next year"])


async def test_rows_for_an_unknown_destination_stay_as_they_are(target, local_aws):
    async with running_replica(target, local_aws) as r:
        await r.add("theirs", delay=3600)
        await r.alter_rows(f"UPDATE {TABLE} SET destination = 'other', due_at = created_at")
        await r.add("ours")
        await r.until_sent(1)
        await r.polls(2)
        assert (bodies(r.shipments), r.stored(), r.stored("attempts")) == (
            ["ours"],
            ["theirs"],
            [0],
        )


async def test_a_large_body_goes_through_s3(target, local_aws):
    bucket = local_aws.create_bucket("payloads")
    large = "é" * 2**20
    async with running_replica(target, local_aws, payloads=S3Payloads("payloads")) as r:
        event_id, _ = await r.add(large, "small", group="g")
        await r.until_sent(2)
        [(key, payload)] = bucket.objects().items()
        pointer, small = bodies(r.ledger)
        assert (payload.decode(), small) == (large, "small")
        assert key.endswith(event_id)
        assert key in pointer


@pytest.mark.parametrize("options", [{}, {"group": "g"}], ids=["standard", "fifo"])
async def test_claimed_bytes_have_a_bound(target, local_aws, monkeypatch, options):
    monkeypatch.setattr(_feed, "MAX_BYTES", 25_000)
    # A poll that began during the insert would find only the first rows due, and claim too few.
    async with running_replica(target, local_aws, poll_interval=3600) as r:
        await r.first_poll()
        held = []
        await r.add(*["é" * 5_000] * 20, "x" * 100_000, **options)
        await r.until(lambda: held.append(r.claimed()) or r.observed.total("forward") == 21)
        assert max(held) == 3


async def test_when_more_is_due_than_one_lease_can_send_nothing_goes_twice(
    target, local_aws, monkeypatch
):
    # A window fits one wave of calls, and a claim is more than that.
    monkeypatch.setattr(_sending, "SEND_WINDOW", 0.2)
    local_aws.inject("SendMessageBatch", Fault.slow(0.25), times=32)
    async with running_replica(target, local_aws) as r:
        await r.add(*numbers(600), delay=0.05)
        await r.until_sent(600)
        assert sorted(bodies(r.shipments), key=int) == numbers(600)
        assert r.observed.total("release") > 0


async def test_an_idle_relay_does_not_wait_for_a_writer(target, local_aws):
    async with running_replica(target, local_aws) as r:
        with target._engine.begin() as writer:
            writer.exec_driver_sql("INSERT INTO orders VALUES (1, 'a')")
            await r.polls(3)
        assert r.observed.total("poll", "failure") == 0
