"""What SIGUSR1 and the watchdog say about running handlers."""

import os
import re
import signal
import subprocess
import sys
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import pytest
import trio

from tests.sqs.helpers import Handler, fill
from trioruntime.local import LocalAws
from trioruntime.sqs import BatchConsumer, Consumer

WORKER = [sys.executable, str(Path(__file__).with_name("busy_worker.py"))]


@asynccontextmanager
async def busy_worker(kind, messages=1):
    """Yield the process and the IDs of its messages."""
    local = LocalAws()
    queue = local.create_queue("orders")
    fill(queue, *["a secret"] * messages)
    ids = [message.id for message in queue.messages()]
    async with local.serving() as url, trio.open_nursery() as nursery:
        env = {**os.environ, "AWS_ENDPOINT_URL": url}
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        run = partial(trio.run_process, [*WORKER, kind], env=env, check=False, **output)
        process = await nursery.start(run)
        try:
            yield process, ids
        finally:
            process.kill()


async def read_until(process, text):
    seen = ""
    with trio.move_on_after(60):
        async for chunk in process.stdout:
            seen += chunk.decode()
            if text in seen:
                return seen
    pytest.fail(f"{text!r} is not in:\n{seen}")


@pytest.mark.parametrize(
    ("kind", "function"),
    [
        ("trio", "in_trio"),
        ("middleware", "in_trio"),
        ("batch", "in_batch"),
        ("def", "in_thread"),
        ("asyncio", "in_asyncio"),
        ("asyncio in a thread", "in_asyncio"),
        ("blocking asyncio in a thread", "blocks"),
    ],
)
@pytest.mark.slow
async def test_sigusr1_logs_each_handlers_message_and_line(kind, function):
    async with busy_worker(kind, messages=2 if kind == "batch" else 1) as (process, ids):
        await read_until(process, "ready")
        process.send_signal(signal.SIGUSR1)
        log = await read_until(process, f"# The line of {function}.")
    [line] = [line for line in log.splitlines() if f"# The line of {function}." in line]
    assert f"{', '.join(ids)}: running for " in line
    assert re.search(rf" s, at \S*busy_worker\.py:\d+ in {function} ", line)
    assert "secret" not in log


@pytest.mark.parametrize("kind", ["blocking trio", "blocking asyncio"])
async def test_the_watchdog_names_the_consumer_and_the_message(kind):
    if kind == "blocking asyncio" and sys.version_info >= (3, 14):
        pytest.skip("without trio-asyncio, asyncio code cannot block Trio's thread")
    async with busy_worker(kind) as (process, [message_id]):
        log = await read_until(process, "# The line of blocks.")
    assert f"by orders (message {message_id}), at " in log


async def test_only_running_handlers_are_listed_oldest_first(queue, autojump_clock):
    handler = Handler()
    consumer = Consumer("orders", handler)
    assert list(consumer.describe_work()) == []
    async with consumer.running():
        fill(queue, "a:10", "b:1")
        await trio.sleep(2)
        fill(queue, "c:10")
        await trio.sleep(3)
        first, second = consumer.describe_work()
        ids = [message.id for message in queue.messages()]
    assert first.startswith(f"message {ids[0]}: running for 5.0 s, at ")
    assert second.startswith(f"message {ids[1]}: running for 3.0 s, at ")
    assert list(consumer.describe_work()) == []


async def test_a_large_batch_has_a_short_line_that_ends_at_the_innermost_call(
    queue, autojump_clock
):
    async def store():
        await trio.sleep(10)

    async def handle(bodies: list[str]):
        await store()

    fill(queue, *"a" * 25)
    async with BatchConsumer("orders", handle, batch_size=25).running() as consumer:
        await trio.sleep(5)
        [line] = consumer.describe_work()
    assert " and 15 more: " in line
    assert "in handle (await store()), and within that at " in line
    assert line.endswith("in store (await trio.sleep(10))")
