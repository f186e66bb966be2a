"""Limits that replicas share. Each is an App with a database of its own, on a real clock."""

import enum
import hashlib
import json
import time
import uuid
from contextlib import AsyncExitStack

import pytest
import trio

from tests.limits.helpers import (
    PARKED,
    Jobs,
    command,
    first_letter,
    most_in,
    operate,
    per_letter,
    replica,
    until,
)
from tests.sqs.helpers import fill
from trioruntime.limits import Concurrency, Rate
from trioruntime.sqs import BatchConsumer


async def test_replicas_never_pass_the_limit_of_a_key(every_target, queue):
    bodies, jobs = [f"{key}{n}!" for n in range(15) for key in "ab"], Jobs()
    async with AsyncExitStack() as stack:
        for _ in range(3):
            app, _ = replica(every_target, jobs, lambda db: [per_letter(db, 2)])
            await stack.enter_async_context(app.running())
        fill(queue, *bodies)
        await every_target.until(PARKED, 26)
        await until(lambda: len(jobs.started) == 4)
        jobs.go.set()
        await until(lambda: len(jobs.finished) == 30)
    assert (sorted(jobs.finished), jobs.most["a"], jobs.most["b"]) == (sorted(bodies), 2, 2)
    assert every_target.sql(PARKED) == [0]


@pytest.mark.slow
@pytest.mark.parametrize("key", [None, first_letter])
async def test_replicas_share_a_rate(on_postgres, queue, key):
    jobs = Jobs()
    async with AsyncExitStack() as stack:
        for _ in range(3):
            app, _ = replica(
                on_postgres, jobs, lambda db: [Rate(5, key=key, db=db, name="crm", create=True)]
            )
            await stack.enter_async_context(app.running())
        fill(queue, *["a"] * 60)
        await until(lambda: len(jobs.finished) >= 20)
    assert 5 <= most_in(1, jobs.times) <= 6


async def test_a_quiet_key_passes_a_backlog_that_costs_one_receive_each(target, local_aws):
    dead = local_aws.create_queue("dead")
    queue = local_aws.create_queue("orders", dead_letter_queue=dead, max_receives=1)
    busy, jobs = ["a!", *(f"a{n}" for n in range(30))], Jobs()
    fill(queue, *busy, "b")
    app, consumer = replica(target, jobs)
    async with app.running():
        await until(lambda: jobs.finished == ["b"] and consumer.statistics().parked_messages == 30)
        [listed] = map(json.loads, (await operate(target, "list", "--json")).splitlines())
        assert (listed["name"], listed["limit"], listed["waiting"]) == ("letter", 1, 30)
        jobs.go.set()
        await until(lambda: len(jobs.finished) == 32)
    statistics = queue.statistics()
    assert (statistics.sent, statistics.received, statistics.acked) == (32, 32, 32)
    assert jobs.by_key["a"] == busy


async def test_a_busy_consumer_does_not_starve_another_queue(target, local_aws):
    first, second, jobs = local_aws.create_queue("first"), local_aws.create_queue("second"), Jobs()
    fill(first, *["a:0.2"] * 100)
    apps = [
        replica(
            target,
            jobs,
            lambda db: [Concurrency(1, db=db, name="all", create=True)],
            queue=name,
            concurrency=2,
        )[0]
        for name in ("first", "second")
    ]
    async with apps[0].running(), apps[1].running():
        await until(lambda: jobs.started)
        fill(second, "b")
        await second.wait_for(acked=1, timeout=30)
        assert len(jobs.finished) < 50
    assert jobs.most["all"] == 1


async def test_shared_and_local_limits_are_taken_together(target, queue):
    def limits(db):
        second = Concurrency(1, key=lambda m: m.body[1], db=db, name="second", create=True)
        return [Rate(200), Concurrency(1), second, per_letter(db)]

    bodies, jobs = [f"{one}{two}:0.005" for one in "ab" for two in "xy"] * 5, Jobs()
    fill(queue, *bodies)
    async with replica(target, jobs, limits)[0].running():
        await until(lambda: len(jobs.finished) == 20, timeout=100)
    assert (sorted(jobs.finished), jobs.most["all"]) == (sorted(bodies), 1)


async def test_a_fifo_waiter_is_held_and_keeps_its_place(target, fifo):
    jobs = Jobs()
    fill(fifo, "a!", group="1")
    fill(fifo, "a1", "b1", group="2")
    fill(fifo, "c1", group="3")
    app, consumer = replica(target, jobs, queue="orders.fifo", concurrency=2)
    async with app.running():
        await until(lambda: jobs.finished == ["c1"])
        assert (target.sql(PARKED), consumer.statistics().waiting_messages) == ([0], 1)
        jobs.go.set()
        await fifo.wait_for(acked=4, timeout=30)
    assert jobs.finished == ["c1", "a!", "a1", "b1"]


async def test_each_message_of_a_batch_counts(target, queue):
    async def handle(bodies: list[str]):
        batches.append("".join(bodies))

    batches = []
    fill(queue, *"aaaaabbc")
    app, _ = replica(
        target, handle, lambda db: [per_letter(db, 2)], kind=BatchConsumer, batch_size=8
    )
    async with app.running():
        await until(lambda: len("".join(batches)) == 8)
    assert batches == ["aabbc", "aa", "a"]


@pytest.mark.parametrize("key", [None, first_letter])
async def test_set_and_pause_reach_a_replica_and_outlast_it(target, queue, key):
    def start():
        limits = lambda db: [Concurrency(1, key=key, db=db, name="crm", create=True)]  # noqa: E731
        return replica(target, jobs, limits)

    jobs = Jobs()
    async with start()[0].running():
        await operate(target, "set", "crm", "2")
        await operate(target, "pause", "crm")
    fill(queue, *["a!"] * 5)
    app, consumer = start()
    async with app.running():
        await until(
            lambda: consumer.statistics().paused or consumer.statistics().parked_messages == 5
        )
        assert jobs.started == []
        assert "2 (code: 1)  paused" in await operate(target, "list")
        await operate(target, "resume", "crm")
        await until(lambda: len(jobs.started) == 2)
        await operate(target, "set", "crm", "3")
        await until(lambda: len(jobs.started) == 3)
        await operate(target, "reset", "crm")
        listed = json.loads(await operate(target, "list", "--json"))
        assert (listed["limit"], listed["running"], listed["override"]) == (1, 3, None)
        jobs.go.set()
        await until(lambda: len(jobs.finished) == 5)
    assert jobs.most["a"] == 3


async def test_the_command_refuses_mistakes(target, queue):
    async def refusal(*arguments):
        result = await trio.to_thread.run_sync(command, target.url, *arguments)
        assert result.exit_code == 2
        return result.output

    assert "no tables of limits" in await refusal("list")
    async with replica(target, Jobs())[0].running():
        assert "no consumer has used a limit named 'crm'" in await refusal("pause", "crm")
        for number in ("0", "1.5", "nan", "inf"):
            assert "needs a whole number" in await refusal("set", "letter", number)


@pytest.mark.slow
async def test_the_rows_of_idle_keys_are_removed(target, queue):
    def limits(db):
        return [per_letter(db), Rate(10, key=first_letter, db=db, name="rate")]

    fill(queue, *"aabbcdef")
    jobs = Jobs()
    async with replica(target, jobs, limits)[0].running():
        await until(lambda: len(jobs.finished) == 8)
        await target.until("SELECT count(*) FROM trioruntime_limit_keys WHERE name <> ''", 0)
    assert target.sql("SELECT count(*) FROM trioruntime_limit_lines") == [0]


@pytest.mark.slow
async def test_list_counts_the_messages_that_wait_in_memory(target, queue):
    async def waiting():
        return json.loads(await operate(target, "list", "--json"))["waiting"]

    fill(queue, *["a!"] * 4)
    limits = lambda db: [Concurrency(1, db=db, name="all", create=True)]  # noqa: E731
    async with replica(target, Jobs(), limits, shutdown_timeout=0)[0].running():
        with trio.fail_after(30):
            while await waiting() != 3:
                await trio.sleep(0.2)
    assert await waiting() == 0


async def test_a_lowered_rate_does_not_make_up_for_the_slots_of_the_higher_one(target, queue):
    jobs = Jobs()
    limits = lambda db: [Rate(10_000, db=db, name="crm", create=True)]  # noqa: E731
    async with replica(target, jobs, limits)[0].running():
        # This is the state of a rate that has given out every slot of the next tenth of a second.
        state = json.dumps({"level": 1000, "level_at": time.time()})
        insert = f"INSERT INTO trioruntime_limit_keys VALUES ('crm', '', '{state}', 1e12)"
        await trio.to_thread.run_sync(target.sql, insert)
        await operate(target, "set", "crm", "5")
        fill(queue, "a")
        await queue.wait_for(acked=1, timeout=30)


async def test_keys_are_stored_as_the_manual_says(target, queue):
    class Plan(str, enum.Enum):  # noqa: UP042
        FREE = "free"

    keys = {"a!": 7, "b!": Plan.FREE, "c!": ("é", 1), "d!": uuid.UUID(int=1), "e!": "é"}
    jobs = Jobs()
    fill(queue, *keys)

    def limits(db):
        return [Concurrency(1, key=lambda m: keys[m.body], db=db, name="any", create=True)]

    async with replica(target, jobs, limits, shutdown_timeout=0)[0].running():
        await until(lambda: len(jobs.started) == 5)
        assert set(target.sql("SELECT key FROM trioruntime_limit_keys WHERE name = 'any'")) == {
            "7",
            "free",
            '["\\u00e9", "1"]',
            "00000000-0000-0000-0000-000000000001",
            f"sha256:{hashlib.sha256('é'.encode()).hexdigest()}",
        }
