"""`def` handlers whose calls are held back, because others compute in Python."""

import math
import os
import signal
import sys
import sysconfig
from functools import partial
from pathlib import Path

import pytest
import trio

from tests.sqs.helpers import counts, fill
from trioruntime.local import LocalAws
from trioruntime.sqs import BatchConsumer, Consumer
from trioruntime.sqs._consumer.threads import HandlerThreads

SERVICE = """
import os, time
from trioruntime import App
from trioruntime.sqs import Consumer

def compute(body: str):
    ends_at = time.thread_time() + 0.2
    while time.thread_time() < ends_at:
        pass
    os.write(1, f"{body}\\n".encode())

app = App(Consumer("orders", compute, concurrency=50))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux can measure the GIL")
async def test_a_service_of_handlers_that_compute_stops_in_time_and_loses_nothing(tmp_path):
    (tmp_path / "service.py").write_text(SERVICE)
    local, output = LocalAws(), tmp_path / "finished"
    queue = local.create_queue("orders")
    fill(queue, *range(500))
    program = Path(sysconfig.get_path("scripts"), "trioruntime")
    command = [program, "run", "service:app", "--grace-period", "6"]
    async with local.serving() as url:
        with output.open("wb") as file:
            env = {**os.environ, "AWS_ENDPOINT_URL": url}
            run = partial(trio.run_process, command, env=env, cwd=tmp_path, stdout=file)
            async with trio.open_nursery() as nursery:  # Raises unless the status is 0.
                process = await nursery.start(run)
                await queue.wait_for(acked=5, received=50, timeout=60)
                process.send_signal(signal.SIGTERM)
    finished, left = output.read_text().split(), [each.body for each in queue.messages()]
    assert sorted(map(int, finished + left)) == list(range(500))
    assert counts(queue) == (len(left), 0, len(finished))


@pytest.fixture
def holds(monkeypatch):
    """The seconds for which each of the next calls is held back. Later calls begin at once."""

    async def run(self, handler, argument, waiting):
        if holds:
            with waiting():
                await trio.sleep(holds.pop(0))
        return handler(argument)

    holds = []
    monkeypatch.setattr(HandlerThreads, "run", run)
    return holds


def succeed(given):
    pass


async def test_a_wait_for_a_thread_does_not_count_towards_the_timeout(
    queue, holds, observations, autojump_clock
):
    holds.append(100)
    fill(queue, "a")
    async with Consumer("orders", succeed, handler_timeout=1, observers=[observations]).running():
        await queue.wait_for(received=1, acked=1, timeout=101)
    assert [(o.outcome, o.seconds) for o in observations if o.stage == "invoke"] == [("success", 0)]


async def test_the_stop_gives_back_a_call_that_waits_for_a_thread(queue, holds, autojump_clock):
    holds.append(math.inf)
    fill(queue, "a")
    async with Consumer("orders", succeed, on_interrupt="fail", retry=900).running():
        await trio.sleep(1)
    assert counts(queue) == (1, 0, 0)


async def test_a_call_after_an_abandoned_wait_is_timed_and_can_fail(
    queue, holds, caplog, autojump_clock
):
    async def try_twice(message, call_next):
        with trio.move_on_after(1):
            await call_next()
        await call_next()
        await trio.sleep_forever()

    holds.append(math.inf)
    fill(queue, "a")
    options = {"middleware": [try_twice], "handler_timeout": 5, "retry": 900}
    async with Consumer("orders", succeed, **options).running():
        await trio.sleep(7)
        assert "handler_timeout of 5 s" in caplog.text
    assert counts(queue) == (0, 1, 0)


async def test_the_members_of_a_batch_can_wait_side_by_side(queue, holds, autojump_clock):
    async def side_by_side(messages, call_next):
        async with trio.open_nursery() as nursery:
            for message in messages:
                nursery.start_soon(call_next, [message])

    holds.extend([1, 100])
    fill(queue, "a", "b")
    options = {"middleware": [side_by_side], "handler_timeout": 5, "batch_size": 2}
    async with BatchConsumer("orders", succeed, **options).running():
        await queue.wait_for(acked=2, timeout=101)
    assert queue.statistics().received == 2
