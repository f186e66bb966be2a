"""Permits through outages, lost replies, full pools and a blocked thread."""

import threading
import time

import pytest
import trio

from tests.db.paths import transact
from tests.limits.helpers import PARKED, Jobs, per_letter, replica, until
from tests.sqs.helpers import fill
from trioruntime import Status
from trioruntime._messaging.ledger import Key, Quota, Request
from trioruntime.db import CommitUnknown
from trioruntime.limits import Concurrency, Rate, _round, _store
from trioruntime.sqs import DeadLetter, Message
from trioruntime.sqs._consumer import holdings, limiter
from trioruntime.sqs._consumer.local_limits import LocalLimits

TIME_LEFT = """SELECT expires_at - extract(epoch FROM now()) FROM trioruntime_limit_keys
WHERE name = 'letter'"""


@pytest.fixture
def short_life(monkeypatch):
    """Permits that live for 3 seconds, and not for 27."""
    monkeypatch.setattr(_round, "PERMIT_LIFE", 3)
    for name, seconds in {
        "TRUSTED_TIME": 2.8,
        "RENEWAL_INTERVAL": 0.2,
        "BLOCKED_AFTER": 1.1,
    }.items():
        monkeypatch.setattr(holdings, name, seconds)


@pytest.mark.slow
async def test_a_restart_of_the_database_cancels_nothing_and_loses_nothing(
    on_postgres, postgres, queue
):
    jobs = Jobs()
    fill(queue, "a!", "a1")
    app, consumer = replica(on_postgres, jobs)
    async with app.running():
        await on_postgres.until(PARKED, 1)
        await trio.to_thread.run_sync(postgres.stop)
        try:
            fill(queue, "b")
            await until(lambda: consumer._parts.limiter.error)
            assert (await consumer.health()).status is Status.DOWN
            await trio.sleep(1)
            assert jobs.started == ["a!"]
        finally:
            await trio.to_thread.run_sync(postgres.start)
        await until(lambda: jobs.finished == ["b"])
        assert (await consumer.health()).status is Status.UP
        jobs.go.set()
        await until(lambda: len(jobs.finished) == 3)
    assert (jobs.cancelled, queue.statistics().received) == ([], 3)


@pytest.mark.slow
async def test_a_handler_is_cancelled_before_its_permit_expires_and_that_is_no_try(
    on_postgres, postgres, queue, short_life, caplog
):
    async def handle(message: Message[str]):
        attempts.append(message.attempt)
        await jobs(message.body)

    jobs, attempts = Jobs(), []
    fill(queue, "a!")
    async with replica(on_postgres, handle)[0].running():
        await until(lambda: jobs.started)
        with postgres.frozen():
            await until(lambda: jobs.cancelled)
        jobs.go.set()
        await until(lambda: jobs.finished)
    assert (attempts, "lost the permits of 1 messages" in caplog.text) == ([1, 1], True)


async def test_a_thread_whose_permit_the_database_forgot_takes_it_again(
    target, queue, short_life, caplog
):
    def handle(body: str):
        started.append(body)
        may_end.wait(30)

    started, may_end = [], threading.Event()
    fill(queue, "a1")
    async with replica(target, handle)[0].running():
        await until(lambda: started)
        while "no longer had them" not in caplog.text:
            # A renewal that is under way can write the row again.
            await trio.to_thread.run_sync(target.sql, "DELETE FROM trioruntime_limit_keys")
            await trio.sleep(0.1)
        fill(queue, "a2")
        await target.until(PARKED, 1)
        assert started == ["a1"]
        may_end.set()
        await target.until(PARKED, 0)
    assert started == ["a1", "a2"]


@pytest.mark.slow
async def test_renewals_go_on_while_handlers_have_every_connection(on_postgres, queue, short_life):
    async def handle(body: str):
        await transact(app["db"], "SELECT pg_sleep(4)")
        finished.append(body)

    finished = []
    fill(queue, "a")
    app, _ = replica(on_postgres, handle, pool_size=1)
    async with app.running():
        await queue.wait_for(acked=1, timeout=30)
    assert (finished, queue.statistics().received) == (["a"], 1)


@pytest.mark.slow
async def test_a_handler_that_blocks_trio_keeps_its_permit(on_postgres, queue, short_life, caplog):
    async def handle(body: str):
        time.sleep(5)  # noqa: ASYNC251
        left.extend(on_postgres.sql(TIME_LEFT))
        await trio.sleep(0.5)

    left = []
    fill(queue, "a")
    async with replica(on_postgres, handle)[0].running():
        await queue.wait_for(acked=1, timeout=30)
    assert (len(left), left[0] > 0, "lost the permits" in caplog.text) == (1, True, False)


async def test_slots_that_aged_while_trio_was_blocked_are_taken_again(target, queue):
    async def handle(body: str):
        times.append(time.monotonic())
        time.sleep(0.6 * (len(times) == 1))  # noqa: ASYNC251

    times = []
    fill(queue, *"aaaaaaaa")
    limits = lambda db: [Rate(5, burst=4, db=db, name="crm", create=True)]  # noqa: E731
    async with replica(target, handle, limits)[0].running():
        await queue.wait_for(acked=8, timeout=30)
    # The three slots that were given with the first would otherwise add to the new burst.
    assert sum(times[1] <= each < times[1] + 0.15 for each in times) <= 4


@pytest.mark.slow
async def test_a_commit_whose_reply_is_lost_leaks_no_permit_and_no_message(
    target, queue, monkeypatch
):
    async def exchange(store, work):
        reply = await real(store, work)
        if work.candidates and not failed:
            failed.append(work)
            raise CommitUnknown("the reply was lost")
        return reply

    real, failed, jobs = _store.SqlStore.exchange, [], Jobs()
    monkeypatch.setattr(_store.SqlStore, "exchange", exchange)
    fill(queue, "a1", "a2", "b1")
    limits = lambda db: [per_letter(db), Concurrency(3)]  # noqa: E731
    async with replica(target, jobs, limits)[0].running():
        await until(lambda: set(jobs.finished) == {"a1", "a2", "b1"}, timeout=15)
    assert (len(failed), jobs.most["a"]) == (1, 1)


@pytest.mark.parametrize(("seconds", "free"), [(0, 2), (1, 1), (2, 0)])
async def test_a_slot_that_a_slow_database_left_unused_is_not_given_back_twice(
    autojump_clock, seconds, free
):
    """Time gives back the slots of a rate too, and another consumer may have used them since."""
    key, quotas = Key("rate", ""), {"rate": Quota(1, per=1, burst=2)}
    slow, other = LocalLimits(quotas), LocalLimits(quotas)

    def take_all(limits):
        with limits.ledger() as ledger:
            answers = ledger.decide([Request(keys=[key], since={key: 0})] * 3)
        return sum(not answer.refused_by for answer in answers)

    assert take_all(slow) == 2
    spent_until = slow.spent_until([key])
    await trio.sleep(seconds)
    assert take_all(other) == seconds
    slow.undo([key, key], spent_until)
    assert take_all(other) == free


async def test_a_lost_permit_does_not_use_up_the_last_receive_of_a_fifo_message(
    target, local_aws, short_life
):
    dead = local_aws.create_queue("dead.fifo")
    queue = local_aws.create_queue("orders.fifo", dead_letter_queue=dead, max_receives=1)
    queue.send("a!", group="A")
    jobs = Jobs()
    async with replica(target, jobs, queue=queue.name)[0].running():
        await until(lambda: jobs.started)
        await trio.to_thread.run_sync(target.sql, "DELETE FROM trioruntime_limit_keys")
        await until(lambda: jobs.cancelled)
        jobs.go.set()
        await until(lambda: jobs.finished or dead.messages())
    assert (jobs.finished, dead.messages()) == (["a!"], [])


async def test_no_handler_takes_a_step_after_a_freeze_that_outlasts_its_permit(target, queue):
    def freeze():
        # The clock jumps while Trio waits, as it does for a process that was stopped.
        clock = trio.lowlevel.current_clock()
        object.__setattr__(clock, "offset", clock.offset + 60)

    jobs = Jobs()
    fill(queue, *(f"{key}:50" for key in "abcdefgh"))
    # A poll that the freeze times out may have taken messages, which must come back in time.
    async with replica(target, jobs, shutdown_timeout=0, visibility_timeout=5)[0].running():
        for _ in range(5):  # Trio runs the tasks that are due in a random order.
            await until(lambda: jobs.running["all"] == 8)
            ended = len(jobs.cancelled) + 8
            freeze()
            await until(lambda: jobs.finished or len(jobs.cancelled) == ended)  # noqa: B023
            assert jobs.finished == []


@pytest.mark.slow
async def test_a_permit_that_expired_while_its_reply_waited_for_trio_is_not_used(
    on_postgres, queue, short_life, monkeypatch
):
    async def exchange(store, work):
        reply = await real(store, work)
        if work.candidates and jobs.started == ["a!"] and not blocked:
            blocked.append(time.sleep(4))  # noqa: ASYNC251
        return reply

    async def handle(body: str):
        left.extend(on_postgres.sql(f"{TIME_LEFT} AND key = '{body[0]}'"))
        await jobs(body)

    real, blocked, left, jobs = _store.SqlStore.exchange, [], [], Jobs()
    monkeypatch.setattr(_store.SqlStore, "exchange", exchange)
    monkeypatch.setattr(limiter, "TRANSACTION_TIMEOUT", 2)
    fill(queue, "a!")
    async with replica(on_postgres, handle, shutdown_timeout=0)[0].running():
        await until(lambda: jobs.started)
        fill(queue, "b")
        await until(lambda: "b" in jobs.started)
    assert blocked
    assert len(left) == len(jobs.started)
    assert min(left) > 0


async def test_a_suspect_whose_request_fails_asks_again(
    target, fifo, local_aws, monkeypatch, caplog
):
    async def fail_first_request(store, work):
        if work.candidates and faults:
            raise faults.pop()
        return await exchange(store, work)

    jobs, faults, exchange = Jobs(), [CommitUnknown("as planned")], _store.SqlStore.exchange
    monkeypatch.setattr(_store.SqlStore, "exchange", fail_first_request)
    for body in ("a", "b"):
        fifo.send(body, group=body)
    for stored in fifo._store.messages.values():
        stored.receive_count = 2  # Two processes have died with it.
    dead_letter = DeadLetter(local_aws.create_queue("dead.fifo").name, max_receives=2)
    async with replica(target, jobs, queue=fifo.name, dead_letter=dead_letter)[0].running():
        await until(lambda: len(jobs.finished) == 2)
    assert (sorted(jobs.finished), caplog.text.count("alone, because")) == (["a", "b"], 2)
