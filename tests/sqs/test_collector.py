"""Consumers share the garbage collector's first threshold, and give it back in any order."""

import gc
import itertools

import pytest
import trio.testing

from trioruntime.http import HttpServer
from trioruntime.sqs import Consumer


@pytest.fixture(autouse=True)
def threshold_of_700():
    original = gc.get_threshold()
    gc.set_threshold(700)
    yield
    gc.set_threshold(*original)


async def ignore(message):
    pass


async def start(nursery, concurrency):
    consumer = await nursery.start(Consumer("jobs", ignore, concurrency=concurrency).serve)
    await trio.testing.wait_all_tasks_blocked()
    return consumer


@pytest.mark.parametrize("starts", [(100, 200), (200, 100), (100, 100)])
@pytest.mark.parametrize("stops", list(itertools.permutations(range(2))))
async def test_it_fits_the_consumers_that_run(starts, stops, local_aws, nursery, autojump_clock):
    local_aws.create_queue("jobs")
    consumers = [await start(nursery, concurrency) for concurrency in starts]
    assert gc.get_threshold()[0] == 40 * max(starts)
    first, last = stops
    await consumers[first].stop()
    assert gc.get_threshold()[0] == 40 * starts[last]
    await consumers[last].stop()
    assert gc.get_threshold()[0] == 700


async def test_a_value_that_the_program_sets_meanwhile_stays(local_aws, nursery, autojump_clock):
    local_aws.create_queue("jobs")
    first = await start(nursery, 100)
    gc.set_threshold(900)
    second = await start(nursery, 200)
    await first.stop()
    await second.stop()
    assert gc.get_threshold()[0] == 900


async def test_a_server_raises_it_while_it_serves_an_app():
    async def app(scope, receive, send): ...

    async with HttpServer(app, port=0).running():
        await trio.testing.wait_all_tasks_blocked()
        assert gc.get_threshold()[0] == 10_000
    assert gc.get_threshold()[0] == 700
