"""Consumers that share a `Capacity`."""

import random
from collections import Counter

import pytest
import trio

from tests.sqs.helpers import Handler, fill
from trioruntime import App, Capacity, ConfigError
from trioruntime.sqs import BatchConsumer, Consumer


def backlog(local_aws, name, count, seconds=1):
    queue = local_aws.create_queue(name)
    fill(queue, *[f"{name}:{seconds}"] * count)
    return queue


def names(bodies):
    return [body.partition(":")[0] for body in bodies]


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 4, 30])
@pytest.mark.parametrize("weights", [(3, 1), (1, 1), (5, 2, 1), (0.5, 4)])
@pytest.mark.parametrize("evenly", [True, False])
async def test_under_a_backlog_the_shares_follow_the_weights(
    local_aws, size, weights, evenly, autojump_clock
):
    local_aws.latency = 0.02
    handler, capacity, chance, app = Handler(), Capacity(size), random.Random(1), App()
    for number, weight in enumerate(weights):
        seconds = [1 if evenly else chance.uniform(0.2, 2) for _ in range(900)]
        fill(local_aws.create_queue(f"q{number}"), *[f"q{number}:{each}" for each in seconds])
        app.add(Consumer(f"q{number}", handler, capacity=capacity, weight=weight))
    async with app.running():
        await handler.has_started(800)
    started = Counter(names(handler.started[100:800]))
    for number, weight in enumerate(weights):
        assert started[f"q{number}"] / 700 == pytest.approx(weight / sum(weights), rel=0.1)
    assert (handler.most_running, capacity.in_use) == (size, 0)


async def test_an_empty_queue_holds_no_slot(local_aws, autojump_clock):
    handler, capacity = Handler(), Capacity(20)
    backlog(local_aws, "urgent", 0), backlog(local_aws, "bulk", 100, seconds=5)
    urgent = Consumer("urgent", handler, capacity=capacity, priority=1)
    async with App(urgent, Consumer("bulk", handler, capacity=capacity)).running():
        await trio.sleep(1)
        assert (handler.running, capacity.in_use) == (20, 20)


async def test_urgent_work_takes_the_next_free_slots(local_aws, autojump_clock):
    handler, capacity = Handler(), Capacity(2)
    queue, _ = backlog(local_aws, "urgent", 0), backlog(local_aws, "bulk", 20, seconds=3)
    bulk = Consumer("bulk", handler, capacity=capacity, weight=100)
    async with App(bulk, Consumer("urgent", handler, capacity=capacity, priority=1)).running():
        await trio.sleep(1)
        fill(queue, *["urgent:1"] * 10)
        await handler.has_started(14)
    assert names(handler.started[:14]) == ["bulk"] * 2 + ["urgent"] * 10 + ["bulk"] * 2
    assert not handler.cancelled


async def test_a_message_that_waits_is_received_once_and_keeps_its_lease(local_aws, autojump_clock):
    handler, capacity = Handler(), Capacity(1)
    backlog(local_aws, "urgent", 30, seconds=10)
    bulk = backlog(local_aws, "bulk", 0)
    options = {"capacity": capacity, "visibility_timeout": 10}
    consumers = (
        Consumer("urgent", handler, priority=1, **options),
        Consumer("bulk", handler, **options),
    )
    async with App(*consumers).running():
        await trio.sleep(1)
        fill(bulk, "bulk:1")
        await trio.sleep(310)
    assert names(handler.finished) == ["urgent"] * 30 + ["bulk"]
    assert (bulk.statistics().received, bulk.statistics().acked) == (1, 1)


async def test_a_queue_that_was_empty_for_long_does_not_then_take_every_slot(
    local_aws, autojump_clock
):
    handler, capacity = Handler(), Capacity(2)
    late, _ = backlog(local_aws, "late", 0), backlog(local_aws, "busy", 300)
    async with App(
        *[Consumer(name, handler, capacity=capacity) for name in ("late", "busy")]
    ).running():
        await handler.has_started(200)
        fill(late, *["late:1"] * 100)
        await handler.has_started(220)
    assert names(handler.started[200:220]).count("busy") >= 8


async def test_concurrency_still_caps_a_consumer_and_a_pause_gives_way(local_aws, autojump_clock):
    first, second, capacity = Handler(), Handler(), Capacity(5)
    backlog(local_aws, "first", 50), backlog(local_aws, "second", 50)
    capped = Consumer("first", first, capacity=capacity, priority=1, concurrency=2)
    async with App(capped, Consumer("second", second, capacity=capacity)).running():
        await trio.sleep(2.5)
        assert (first.running, second.running) == (2, 3)
        capped.pause()
        await trio.sleep(2)
        assert (first.running, second.running) == (0, 5)


async def test_a_batch_takes_one_slot(local_aws, autojump_clock):
    async def handle(bodies: list[str]):
        in_use.append((len(bodies), capacity.in_use))
        await trio.sleep(1)

    in_use, capacity, queue = [], Capacity(2), backlog(local_aws, "bulk", 40)
    async with BatchConsumer("bulk", handle, capacity=capacity).running():
        await queue.wait_for(acked=40)
    assert max(in_use) == (10, 2)


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"capacity": 5}, "capacity"),
        ({"priority": 1}, "for priority or weight"),
        ({"weight": 2}, "for priority or weight"),
        ({"capacity": Capacity(1), "weight": 0}, "weight"),
        ({"capacity": Capacity(1), "priority": "high"}, "priority"),
    ],
)
def test_a_bad_option_is_named(options, says):
    with pytest.raises(ConfigError, match=says):
        Consumer("orders", Handler(), **options)


def test_a_capacity_has_a_slot():
    with pytest.raises(ConfigError, match="size"):
        Capacity(0)
