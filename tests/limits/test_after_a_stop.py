"""A handler that outlasts its consumer's stop keeps its permit in this process until it ends."""

import threading

import pytest
import trio

from tests.limits.helpers import Jobs, until
from trioruntime import ShutdownStuck
from trioruntime.limits import Concurrency
from trioruntime.sqs import Consumer


async def test_a_slow_cleanup_gives_its_permit_back(local_aws, queue, autojump_clock):
    async def slow(body: str):
        began.set()
        try:
            await trio.sleep_forever()
        finally:
            with trio.move_on_after(3, shield=True):
                await trio.sleep_forever()
            ended_at.append(trio.current_time())

    other, jobs, limits = local_aws.create_queue("other"), Jobs(), [Concurrency(1)]
    began, ended_at = trio.Event(), []
    queue.send("a")
    async with Consumer("other", jobs, limits=limits).running():
        with pytest.raises(ShutdownStuck):
            async with Consumer("orders", slow, limits=limits).running():
                await began.wait()
                other.send("b")
        await other.wait_for(acked=1, timeout=60)
    assert jobs.times == pytest.approx(ended_at, abs=0.1)


@pytest.mark.slow
async def test_an_abandoned_thread_gives_its_permit_back_when_it_ends(local_aws, queue):
    def slow(body: str):
        events.append("began")
        may_end.wait(30)
        events.append("ended")

    async def quick(body: str):
        events.append("other")

    other, events, may_end = local_aws.create_queue("other"), [], threading.Event()
    options = {"limits": [Concurrency(1)], "finish_polls": False, "shutdown_timeout": 0}
    queue.send("a")
    async with Consumer("other", quick, **options).running() as consumer:
        with pytest.raises(ShutdownStuck):
            async with Consumer("orders", slow, **options).running():
                await until(lambda: events)
        other.send("b")
        await until(lambda: consumer.statistics().waiting_messages or "other" in events)
        may_end.set()
        await other.wait_for(acked=1, timeout=10)
    assert events == ["began", "ended", "other"]
