import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import trio

from tests.sqs.helpers import counts, fill
from trioruntime import App
from trioruntime.aws import AwsClient
from trioruntime.local import LocalAws
from trioruntime.sqs import Consumer, Message, Outgoing, Publisher

WORKER = [sys.executable, str(Path(__file__).with_name("worker.py"))]


@pytest.mark.slow
async def test_sigterm_under_load_loses_repeats_and_hides_nothing(tmp_path):
    local, output = LocalAws(), tmp_path / "finished"
    queue = local.create_queue("orders")
    fill(queue, *map(str, range(20_000)))
    async with local.serving() as url:
        with output.open("wb") as file:
            env = {**os.environ, "AWS_ENDPOINT_URL": url}
            run = partial(trio.run_process, [*WORKER, "orders"], env=env, stdout=file)
            for _ in range(2):
                async with trio.open_nursery() as nursery:  # Raises unless the status is 0.
                    process = await nursery.start(run)
                    await queue.wait_for(acked=queue.statistics().acked + 200, timeout=60)
                    process.send_signal(signal.SIGTERM)
    finished, left = output.read_text().split(), [each.body for each in queue.messages()]
    assert sorted(map(int, finished + left)) == list(range(20_000))
    assert counts(queue) == (len(left), 0, len(finished))
    assert left


@pytest.mark.slow
async def test_a_missing_queue_ends_the_process_with_an_error():
    local = LocalAws()
    queue = local.create_queue("orders")
    fill(queue, "a")
    async with local.serving() as url:
        env = {**os.environ, "AWS_ENDPOINT_URL": url}
        command = [*WORKER, "orders", "missing"]
        result = await trio.run_process(
            command, env=env, check=False, capture_stdout=True, stderr=subprocess.STDOUT
        )
    assert result.returncode == 1
    assert b"the queue 'missing' does not exist" in result.stdout
    assert queue.statistics().received == 0


@pytest.mark.slow
async def test_the_pipeline_works_against_moto(moto_url):
    seen, done = [], trio.Event()

    async def handle(message: Message[int]):
        if message.body == 3 and message.receive_count == 1:
            raise RuntimeError("out of stock")
        seen.append((message.body, message.attributes))
        if len(seen) == 15:
            done.set()

    async with AwsClient(endpoint_url=moto_url) as aws:
        attributes = {"FifoQueue": "true", "ContentBasedDeduplication": "true"}
        made = await aws.call("sqs", "CreateQueue", QueueName="pipe.fifo", Attributes=attributes)
        publisher = Publisher("pipe.fifo", aws=aws)
        consumer = Consumer("pipe.fifo", handle, aws=aws, retry=1, wait_time=1)
        async with App(publisher, consumer).running():
            items = [Outgoing(n, group="g", attributes={"b": b"\xff"}) for n in range(15)]
            await publisher.send_many(items)
            await done.wait()
        left = await aws.call("sqs", "GetQueueAttributes", AttributeNames=["All"], **made)
    assert seen == [(n, {"b": b"\xff"}) for n in range(15)]
    assert left["Attributes"]["ApproximateNumberOfMessages"] == "0"
    assert left["Attributes"]["ApproximateNumberOfMessagesNotVisible"] == "0"
