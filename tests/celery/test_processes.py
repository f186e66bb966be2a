"""Real workers of both kinds, on one queue."""

import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import trio
from pytest_trio import trio_fixture

from trioruntime.sqs import DeadLetter

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
COMMANDS = {
    "celery": "celery -A tests.celery.service:celery worker --pool=threads --concurrency=2",
    "ours": "trioruntime run tests.celery.service:app",
}


def command(line):
    program, *arguments = line.split()
    return [Path(sys.executable).with_name(program), *arguments]


class Workers:
    def __init__(self, nursery, listener, url):
        self._nursery = nursery
        self._listener = listener
        port = str(listener.socket.getsockname()[1])
        self.environment = os.environ | {"AWS_ENDPOINT_URL": url, "REPORT_PORT": port}

    async def start(self, kind):
        async def kill(process):
            process.kill()

        run = partial(trio.run_process, command(COMMANDS[kind]), check=False, deliver_cancel=kill)
        environment = self.environment | {"WORKER": kind, "C_FORCE_ROOT": "1"}
        return await self._nursery.start(partial(run, cwd=ROOT, env=environment, stdin=None))

    async def next_task(self):
        """Return who has begun which task, and the stream whose closing ends that task."""
        with trio.fail_after(60):
            stream = await self._listener.accept()
            worker, label = (await stream.receive_some()).decode().split()
        return worker, label, stream

    async def finish_task(self):
        worker, label, stream = await self.next_task()
        await stream.aclose()
        return worker, label


@trio_fixture
async def workers(url):
    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    async with listener, trio.open_nursery() as nursery:
        yield Workers(nursery, listener, url)
        nursery.cancel_scope.cancel()


async def test_each_task_runs_once_on_a_queue_that_celerys_worker_shares(shop, workers):
    for n in range(40):
        await shop.send(shop.app.signature("report"), n)
    ours = await workers.start("ours")
    await workers.start("celery")
    # Each worker has two threads, so four tasks at once need both workers.
    first = [await workers.next_task() for _ in range(4)]
    for *_, stream in first:
        await stream.aclose()
    ran = first + [await workers.finish_task() for _ in range(36)]
    await shop.until_empty(40)
    assert sorted(each[0] for each in first) == ["celery", "celery", "ours", "ours"]
    assert sorted(int(each[1]) for each in ran) == list(range(40))
    ours.terminate()
    assert await ours.wait() == 0


async def test_celerys_worker_runs_our_copies_and_redriven_dead_letters(shop, workers):
    @shop.task()
    def report(label):
        raise ValueError

    dead = shop.aws.create_queue("dead")
    consumer = await shop.consume(dead_letter=DeadLetter("dead"))
    await shop.send(report, "redriven")
    await shop.send(report, "deferred", countdown=3)
    await shop.queue.wait_for(acked=2)
    await consumer.stop()
    assert (len(dead.messages()), len(shop.queue.messages())) == (1, 1)
    await workers.start("celery")
    redrive = command("trioruntime redrive dead")
    await trio.run_process(redrive, env=workers.environment, stdin=subprocess.DEVNULL)
    ran = {await workers.finish_task() for _ in range(2)}
    assert ran == {("celery", "redriven"), ("celery", "deferred")}
    await shop.until_empty(4)


async def test_a_kill_loses_no_task_and_a_stop_lets_it_finish(shop, workers):
    await shop.send(shop.app.signature("report"), "long")
    killed = await workers.start("ours")
    *_, stream = await workers.next_task()
    killed.kill()
    await killed.wait()
    await stream.aclose()

    stopped = await workers.start("ours")
    _, label, stream = await workers.next_task()
    stopped.send_signal(signal.SIGTERM)
    await stream.aclose()
    assert (label, await stopped.wait()) == ("long", 0)
    assert (shop.queue.messages(), shop.queue.statistics().received) == ([], 2)
