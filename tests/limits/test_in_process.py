"""Limits without a database, on virtual time."""

import subprocess
import sys
import threading

import pytest
import trio

from tests.limits.helpers import Jobs, first_letter, most_in, until
from tests.sqs.helpers import counts, fill
from trioruntime import App, Capacity, ConfigError
from trioruntime.db import BlockingDatabase
from trioruntime.limits import Concurrency, Rate
from trioruntime.sqs import BatchConsumer, Consumer, Message
from trioruntime.sqs._consumer import local_limits


def one_per_letter():
    return [Concurrency(1, key=first_letter)]


@pytest.fixture
def strict(local_aws):
    """A queue that dead-letters a message at its second receive."""
    dead = local_aws.create_queue("dead")
    return local_aws.create_queue("orders", dead_letter_queue=dead, max_receives=1)


async def test_each_key_runs_its_messages_in_turn(queue, autojump_clock, observations):
    bodies = [f"{key}{number}:1" for key in "abc" for number in range(20)]
    fill(queue, *bodies)
    jobs = Jobs()
    consumer = Consumer("orders", jobs, limits=one_per_letter(), observers=[observations])
    async with consumer.running():
        await trio.sleep(0.5)
        assert consumer.statistics().waiting_messages == 57
        await queue.wait_for(acked=60)
        assert trio.current_time() < 21
    assert jobs.most == {"a": 1, "b": 1, "c": 1, "all": 3}
    assert (jobs.by_key["b"], queue.statistics().received) == (bodies[20:40], 60)
    assert observations.total("refusal") == observations.total("wait") == 57


@pytest.mark.parametrize("heartbeat", [True, False])
async def test_a_quiet_key_passes_a_busy_one_and_waiting_is_no_try(
    strict, autojump_clock, heartbeat
):
    async def handle(message: Message[str]):
        seen[message.id] = message.attempt
        await jobs(message.body)

    ids, jobs, seen = fill(strict, "a:2", *(f"a{n}:0.5" for n in range(129)), "b"), Jobs(), {}
    async with Consumer("orders", handle, limits=one_per_letter(), heartbeat=heartbeat).running():
        await trio.sleep(1)
        assert jobs.finished == ["b"]
        await until(lambda: len(jobs.finished) == 131, timeout=300)
    assert (seen, strict.statistics().redriven) == (dict.fromkeys(ids, 1), 0)
    assert strict.statistics().sent < 131 * 6


async def test_consumers_that_have_one_limit_share_it_fairly(local_aws, autojump_clock):
    first, second = local_aws.create_queue("first"), local_aws.create_queue("second")
    fill(first, *["a:1"] * 60)
    fill(second, *["b:1"] * 5, delay=3)
    jobs, limit = Jobs(), Concurrency(2)
    async with App(*(Consumer(n, jobs, limits=[limit]) for n in ("first", "second"))).running():
        await second.wait_for(acked=5, timeout=15)
        await first.wait_for(acked=60)
    assert jobs.most["all"] == 2


async def test_limits_in_opposite_orders_do_not_deadlock(local_aws, autojump_clock):
    queues, jobs = [local_aws.create_queue(name) for name in ("first", "second")], Jobs()
    limits = [Concurrency(1, key=first_letter), Concurrency(1, key=lambda m: m.body[1]), Rate(10)]
    for queue in queues:
        fill(queue, *[f"{one}{two}:1" for one in "ab" for two in "xy"] * 5)
    consumers = (
        Consumer("first", jobs, limits=limits),
        Consumer("second", jobs, limits=limits[::-1]),
    )
    async with App(*consumers).running():
        await until(lambda: len(jobs.finished) == 40, timeout=45)
    assert jobs.most == {"a": 1, "b": 1, "all": 2}


@pytest.mark.parametrize(
    "options", [{"limits": [Rate(5)]}, {"rate_limit": 5}, {"limits": [Rate(5, key=first_letter)]}]
)
async def test_a_rate_holds_after_a_wait_for_slots(queue, autojump_clock, options):
    fill(queue, "a:10", *["a"] * 50)
    jobs = Jobs()
    async with Consumer("orders", jobs, concurrency=1, prefetch=20, **options).running():
        await queue.wait_for(acked=51, timeout=21)
    assert 5 <= most_in(1, jobs.times) <= 6


async def test_a_burst_begins_at_once(queue, autojump_clock):
    fill(queue, *["a"] * 6)
    jobs = Jobs()
    async with Consumer("orders", jobs, limits=[Rate(2, per=60, burst=4)]).running():
        await queue.wait_for(acked=6, timeout=100)
    assert jobs.times == pytest.approx([0, 0, 0, 0, 30, 60])


async def test_a_message_that_waits_for_a_shared_slot_holds_no_permit(local_aws, autojump_clock):
    names, jobs, limits = ("hog", "held", "free"), Jobs(), one_per_letter()
    for name, body, delay in zip(names, ["x:9", "a1", "a2"], [0, 1, 2], strict=True):
        local_aws.create_queue(name).send(body, delay=delay)
    capacity = Capacity(1)
    async with App(
        Consumer("hog", jobs, capacity=capacity),
        Consumer("held", jobs, capacity=capacity, limits=limits),
        Consumer("free", jobs, limits=limits),
    ).running():
        await trio.sleep(10)
    assert jobs.finished == ["a2", "x:9", "a1"]


@pytest.mark.parametrize("batch", [False, True])
async def test_a_fifo_group_keeps_its_order_and_delays_no_other(fifo, autojump_clock, batch):
    async def handle_batch(bodies: list[str]):
        assert len({body[0] for body in bodies}) == len(bodies)
        for body in bodies:
            await jobs(body)

    groups = {"1": ["a1:50", "b1", "a2"], "2": ["c1", "a3", "c2"], "3": ["d1", "d2"]}
    for group, bodies in groups.items():
        fill(fifo, *bodies, group=group)
    jobs = Jobs()
    kind, handler, size = (
        (BatchConsumer, handle_batch, {"batch_size": 3}) if batch else (Consumer, jobs, {})
    )
    async with kind(
        "orders.fifo", handler, limits=one_per_letter(), concurrency=2, **size
    ).running():
        await trio.sleep(40)
        assert sorted(jobs.finished) == ["c1", "d1", "d2"]
        await fifo.wait_for(acked=8)
    for bodies in groups.values():
        assert [each for each in jobs.finished if each in bodies] == bodies
    assert (jobs.most["a"], fifo.statistics().received) == (1, 8)


async def test_each_message_of_a_batch_counts(queue, autojump_clock):
    async def handle(bodies: list[str]):
        batches.append("".join(bodies))
        await trio.sleep(1)

    batches = []
    fill(queue, *"aaaaabbc")
    async with BatchConsumer("orders", handle, limits=[Concurrency(2, key=first_letter)]).running():
        await queue.wait_for(acked=8)
    assert batches == ["aabbc", "aa", "a"]


async def test_rate_limit_leaves_batches_full(queue, autojump_clock):
    async def handle(bodies: list[str]):
        sizes.append(len(bodies))

    sizes = []
    fill(queue, *["a"] * 200)
    async with BatchConsumer("orders", handle, rate_limit=50).running():
        await queue.wait_for(acked=200, timeout=5)
    assert sizes == [10] * 20


@pytest.mark.parametrize("key", [lambda m: {"a": 1}[m.body], lambda m: {"a": (1, "x")}.get(m.body)])
async def test_a_bad_key_fails_only_its_message(queue, autojump_clock, caplog, key):
    _, bad, _ = fill(queue, "a", "secret", "a")
    jobs = Jobs()
    async with Consumer("orders", jobs, limits=[Concurrency(1, key=key)]).running():
        await trio.sleep(1)
    assert (jobs.finished, counts(queue)) == (["a", "a"], (0, 1, 2))
    assert (f"message {bad} (receive 1) failed" in caplog.text, "secret" in caplog.text) == (1, 0)


@pytest.mark.parametrize("pause", [False, True])
async def test_a_stop_or_a_pause_gives_the_waiters_back_untried(strict, autojump_clock, pause):
    fill(strict, "a1:9", "a2", "a3")
    jobs, limits = Jobs(), one_per_letter()
    async with Consumer("orders", jobs, limits=limits).running() as consumer:
        await trio.sleep(1)
        if pause:
            consumer.pause()
            await trio.sleep(6)
            assert counts(strict)[:2] == (2, 1)
    assert jobs.finished == ["a1:9"]
    async with Consumer("orders", jobs, limits=limits).running():
        await until(lambda: len(jobs.finished) == 3, timeout=5)


async def test_a_cancelled_thread_keeps_its_permit_until_it_ends(queue, observations):
    def handle(body: str):
        log.append(body)
        may_end.wait(10)
        log.append("ended")

    log, may_end = [], threading.Event()
    fill(queue, "a1", "a2")
    options = {"handler_timeout": 0.5, "finish_polls": False}
    async with Consumer("orders", handle, limits=one_per_letter(), **options).running():
        await until(lambda: log)
        await trio.sleep(0.6)
        may_end.set()
        await queue.wait_for(acked=2)
    assert log == ["a1", "ended", "a2", "ended"]


async def test_idle_keys_are_forgotten(queue, autojump_clock):
    fill(queue, *map(str, range(1000)))
    async with Consumer("orders", Jobs(), limits=[Concurrency(1, key=lambda m: m.id)]).running():
        await queue.wait_for(acked=1000)
    assert len(local_limits._keys.get().states) <= local_limits.MIN_PURGE_SIZE


def database():
    return BlockingDatabase("sqlite://")


def consumer(*limits):
    return Consumer("orders", Jobs(), limits=list(limits))


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: Concurrency(0), "limit must be a whole number"),
        (lambda: Rate(0), "count must be a positive"),
        (lambda: Rate(1, per=1e-9), "a million a second"),
        (lambda: Rate(1, burst=0.5), "burst must be"),
        (lambda: Rate(1, key="account"), "key must be callable"),
        (lambda: Rate(1, key=until), "not an async one"),
        (lambda: Rate(1, db=database()), "name must be given with db"),
        (lambda: Rate(1, db="postgres://a:b@c", name="crm"), "db must be a database.*got a URL"),
        (lambda: Rate(1, name="crm", create=True), "db must be given"),
        (lambda: Rate(1, name="#1"), "name must be 1 to 100"),
        (lambda: consumer(5), "a list of Concurrency and Rate"),
        (lambda: consumer(*[Rate(1)] * 2), "different limits"),
        (lambda: consumer(*(Rate(1, db=database(), name=n) for n in "ab")), "in one database"),
    ],
)
def test_a_mistake_is_refused_in_the_constructor(make, text):
    with pytest.raises(ConfigError, match=text):
        make()


def test_a_consumer_needs_the_database_of_its_limits_and_may_send_for_a_key():
    def actions(limit):
        return next(iter(consumer(limit).describe_needs())).actions

    db = database()
    assert db in list(consumer(Rate(1, db=db, name="crm")).describe_needs())
    assert "sqs:SendMessage" in actions(Rate(1, key=first_letter))
    assert "sqs:SendMessage" not in actions(Rate(1))


def test_limits_without_a_database_do_not_import_sqlalchemy():
    code = """if True:
        import sys
        from trioruntime.limits import Rate
        from trioruntime.sqs import Consumer
        Consumer("orders", lambda message: None, limits=[Rate(1)])
        assert "sqlalchemy" not in sys.modules"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
