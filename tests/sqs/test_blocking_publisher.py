import asyncio
import gc
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import trio
import trio.testing

from trioruntime import ConfigError
from trioruntime._messaging.background import background
from trioruntime.aws import AwsError
from trioruntime.cli._endpoint import environment, serving_in_thread
from trioruntime.local import Fault, LocalAws
from trioruntime.s3 import S3Payloads
from trioruntime.sqs import (
    BlockingPublisher,
    Consumer,
    InvalidMessage,
    Outgoing,
    Publisher,
    PublishError,
)

HERE = Path(__file__).parent
EVENT_ID = "trioruntime.event_id"

# It is made at import, before any fixture, as in a user's module.
orders = BlockingPublisher("orders")


def bodies(queue):
    return [message.body for message in queue.messages()]


def test_it_sends_what_a_publisher_sends(local_aws):
    async def send():
        async with Publisher("orders").running() as publisher:
            await publisher.send({"n": 1}, attributes={"a": 2}, group="g")

    queue = local_aws.create_queue("orders")
    message_id = orders.send({"n": 1}, attributes={"a": 2}, group="g")
    trio.run(send)
    ours, theirs = queue.messages()
    assert (ours.id, ours.body, ours.group) == (message_id, theirs.body, "g")
    assert ours.attributes.keys() == theirs.attributes.keys() == {"a", EVENT_ID}


def test_a_bad_message_fails_alone(local_aws):
    queue = local_aws.create_queue("orders")
    with pytest.raises(InvalidMessage):
        orders.send(float("nan"))
    with pytest.raises(TypeError, match="a list of messages"):
        orders.send_many("abc")
    with pytest.raises(PublishError, match="1 of 3") as raised:
        orders.send_many(["a", "", "c"])
    assert isinstance(raised.value.results[1], InvalidMessage)
    assert bodies(queue) == ["a", "c"]


@pytest.mark.parametrize(
    "options", [{"queue": "no such name"}, {"payloads": "bucket"}, {"timeout": 0}]
)
def test_a_bad_setting_is_refused_at_once(options):
    with pytest.raises(ConfigError, match=f"BlockingPublisher: {next(iter(options))}"):
        BlockingPublisher(**{"queue": "orders", **options})


def test_a_group_keeps_its_order_and_a_large_body_goes_to_s3(local_aws):
    queue = local_aws.create_queue("jobs.fifo", content_based_deduplication=True)
    bucket, large = local_aws.create_bucket("large"), "x" * 2**21
    publisher = BlockingPublisher("jobs.fifo", payloads=S3Payloads("large"))
    publisher.send_many(Outgoing(body, group="g") for body in ["a", large, *"bcdefghijklm"])
    first, pointer, *rest = bodies(queue)
    [(key, stored)] = bucket.objects().items()
    assert (first, rest, stored) == ("a", list("bcdefghijklm"), large.encode())
    assert key in pointer


def test_a_timeout_says_which_messages_were_sent(local_aws):
    async def main():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(pass_time)
            with pytest.raises(PublishError) as raised:
                await trio.to_thread.run_sync(publisher.send_many, items)
        return raised.value

    async def pass_time():
        while len(queue.messages()) < 2:
            await trio.lowlevel.checkpoint()
        local_aws.inject("SendMessageBatch", Fault.hang())
        while sum(call.operation == "SendMessageBatch" for call in local_aws.calls) < 3:
            await trio.lowlevel.checkpoint()
        clock.jump(15)

    queue = local_aws.create_queue("jobs.fifo", content_based_deduplication=True)
    publisher, clock = BlockingPublisher("jobs.fifo", timeout=15), trio.testing.MockClock()
    items = [Outgoing(body, group="g") for body in "abcd"]
    error = trio.run(main, clock=clock)
    assert [each.code for each in error.results[2:]] == ["Timeout"] * 2
    publisher.send_many(error.failed(items))
    assert bodies(queue) == list("abcd")


@pytest.mark.parametrize("operation", ["GetQueueUrl", "SendMessageBatch"])
def test_a_send_to_a_hung_server_times_out(local_aws, operation):
    local_aws.create_queue("orders")
    local_aws.inject(operation, Fault.hang())
    with pytest.raises(AwsError, match="within the timeout") as raised:
        BlockingPublisher("orders", timeout=0.1).send("a")
    assert raised.value.code == "Timeout"


def in_plain_thread(body: str):
    with ThreadPoolExecutor() as pool:
        pool.submit(orders.send, body).result()


@pytest.mark.parametrize("handler", [in_plain_thread, lambda message: orders.send(message.body)])
async def test_it_wakes_a_consumer_of_the_same_test(local_aws, start, handler):
    first, second = local_aws.create_queue("first"), local_aws.create_queue("orders")
    await start(Consumer("orders", lambda message: None, wait_time=1))
    await start(Consumer("first", handler, wait_time=1))
    first.send("a")
    await second.wait_for(acked=1, timeout=15)


def test_it_refuses_to_block_an_event_loop(local_aws):
    async def send():
        orders.send("a")

    for run in (trio.run, lambda fn: asyncio.run(fn())):
        with pytest.raises(RuntimeError, match="list a Publisher in the App"):
            run(send)
    assert not local_aws.calls


@pytest.fixture
def served(monkeypatch):
    """A `LocalAws` on a port, to which the environment points."""
    aws = LocalAws()
    aws.create_queue("orders")
    aws.create_queue("noise")
    with serving_in_thread(aws, 0) as url:
        for name, value in environment(url).items():
            monkeypatch.setenv(name, value)
        yield aws


def test_threads_share_one_look_up_of_the_queue(served):
    publisher = BlockingPublisher("orders")
    assert not served.calls
    with ThreadPoolExecutor(8) as pool:
        ids = list(pool.map(publisher.send, range(100)))
    sent = {message.id: message.body for message in served.queues["orders"].messages()}
    assert [sent[each] for each in ids] == [str(number) for number in range(100)]
    assert [call.operation for call in served.calls].count("GetQueueUrl") == 1


def test_a_missing_queue_is_looked_for_again(served):
    publisher = BlockingPublisher("late")
    with pytest.raises(AwsError, match="late"):
        publisher.send("a")
    queue = served.create_queue("late")
    publisher.send("b")
    assert bodies(queue) == ["b"]


def test_a_publisher_that_is_dropped_closes_its_connection(served):
    publisher = BlockingPublisher("orders")
    publisher.send("a")
    with background.using(publisher._make_publisher) as opened:
        del publisher
    gc.collect()
    assert opened.ended.result(timeout=30) is None


@pytest.mark.slow
def test_a_fork_during_a_send_harms_neither_process(served):
    subprocess.run([sys.executable, HERE / "forking_sender.py"], check=True, timeout=100)
    messages = served.queues["orders"].messages()
    expected = [f"{who} {number}" for number in range(4) for who in ("child", "parent")]
    assert [message.body for message in messages] == expected
    assert len({message.attributes[EVENT_ID] for message in messages}) == 8


@pytest.mark.slow
@pytest.mark.parametrize("preload", [[], ["--preload"]])
def test_each_worker_of_gunicorn_sends_and_exits_cleanly(served, preload, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        options = ["--workers=2", "--threads=4", f"--bind=fd://{listener.fileno()}", *preload]
        with subprocess.Popen(
            [sys.executable, "-m", "gunicorn", *options, "wsgi_site"],
            cwd=HERE,
            env={**os.environ, "HOME": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path)},
            pass_fds=[listener.fileno()],
            stderr=subprocess.PIPE,
            text=True,
        ) as gunicorn:
            paths, workers = [], set()
            client = httpx.Client(base_url=url, timeout=60, headers={"connection": "close"})
            try:
                with client, ThreadPoolExecutor(8) as pool:
                    while len(workers) < 2:
                        more = [f"/{len(paths) + number}" for number in range(24)]
                        replies = pool.map(client.get, more)
                        workers |= {reply.raise_for_status().text for reply in replies}
                        paths += more
            finally:
                gunicorn.terminate()
                log = gunicorn.communicate(timeout=60)[1]
    assert (gunicorn.returncode, "Traceback" in log, "SIGKILL" in log) == (0, False, False)
    messages = served.queues["orders"].messages()
    expected = paths + ["imported"] * (1 if preload else 2)
    assert sorted(message.body for message in messages) == sorted(expected)
    assert len({message.attributes[EVENT_ID] for message in messages}) == len(expected)
