"""Heartbeats while Trio's thread is blocked, with real processes, sockets and time."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import pytest
import trio

from tests.sqs.helpers import Handler, calls, fill, succeed, visibilities
from trioruntime.aws import AwsClient
from trioruntime.local import Fault, LocalAws
from trioruntime.sqs import Consumer

WORKER = [sys.executable, str(Path(__file__).with_name("blocking_worker.py"))]
EXTEND = "ChangeMessageVisibilityBatch"
ONE_AT_A_TIME = {"concurrency": 1, "visibility_timeout": 2, "wait_time": 1}


class Service:
    """SQS on a socket of this process, and the workers that use it."""

    def __init__(self, output):
        self.local = LocalAws()
        self.queue = self.local.create_queue("orders")
        self.url = None
        self._output = output
        self._nursery = None

    @property
    def output(self):
        return self._output.read_text()

    @asynccontextmanager
    async def serving(self):
        with trio.fail_after(60):
            async with self.local.serving() as self.url, trio.open_nursery() as self._nursery:
                yield
                self._nursery.cancel_scope.cancel()

    async def start_worker(self, app=None, **queues):
        async def kill(process):
            process.kill()

        with self._output.open("ab") as file:
            run = partial(
                trio.run_process,
                [*WORKER, json.dumps([app or {}, queues])],
                env={**os.environ, "AWS_ENDPOINT_URL": self.url},
                stdin=subprocess.PIPE,
                stdout=file,
                check=False,
                deliver_cancel=kill,
            )
            return await self._nursery.start(run)

    async def has_printed(self, text):
        await until(lambda: text in self.output)

    def rival(self, queue, handler):
        aws = AwsClient(transport=self.local.transport)
        return Consumer(queue, handler, aws=aws, wait_time=1).running()


async def until(condition):
    while not condition():
        await trio.sleep(0.02)


def standby_threads():
    return [each for each in threading.enumerate() if each.name.endswith(" heartbeat")]


@pytest.fixture
def service(tmp_path):
    return Service(tmp_path / "output")


@pytest.mark.slow
@pytest.mark.parametrize("body", ["sleep", "compute", "asyncio", "short blocks"])
async def test_a_handler_that_blocks_for_three_visibility_timeouts_runs_once(service, body):
    async with service.serving():
        for _ in range(2):
            await service.start_worker({"stall_after": 2}, orders=ONE_AT_A_TIME)
        await until(lambda: len(calls(service.local, "GetQueueAttributes")) == 2)
        fill(service.queue, body)
        await until(lambda: service.queue.statistics().acked or service.output.count("began") > 1)
    assert service.queue.statistics().received == 1
    assert f"ended {body}" in service.output
    assert "lost its lease" not in service.output
    if body == "sleep":
        assert "Trio's thread has been blocked" in service.output


@pytest.mark.slow
async def test_every_held_message_of_every_consumer_stays_hidden(service):
    mail, rival = service.local.create_queue("mail"), Handler()
    fill(mail, "wait")
    async with service.serving():
        await service.start_worker(orders={**ONE_AT_A_TIME, "prefetch": 9}, mail=ONE_AT_A_TIME)
        await service.has_printed("began wait")
        # The delete of the first waits for others to share its call, and the block comes first.
        fill(service.queue, "handled", "sleep", *["waiting"] * 8)
        await service.has_printed("began sleep")
        async with service.rival("orders", rival), service.rival("mail", rival):
            await service.queue.wait_for(acked=10, timeout=30)
            await mail.wait_for(acked=1, timeout=30)
    assert rival.started == []
    assert (service.queue.statistics().received, mail.statistics().received) == (10, 1)
    assert service.output.count("ended") == 11


@pytest.mark.slow
async def test_a_retrys_delay_lands_after_the_threads_call_on_the_wire(service):
    local = service.local
    local.inject(EXTEND, Fault.slow(1))
    fill(service.queue, "until told, then fail")
    async with service.serving():
        options = {**ONE_AT_A_TIME, "visibility_timeout": 6, "retry": 600}
        worker = await service.start_worker(orders=options)
        await until(lambda: calls(local, EXTEND))
        await worker.stdin.send_all(b"\n")
        await until(lambda: 600 in visibilities(local))
    extension, release = calls(local, EXTEND)
    assert visibilities(local) == [6, 600]
    assert release.at >= extension.at + 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "app"),
    [
        ("until told", {"shutdown_timeout": 4}),
        ("until told", {"grace_period": 7.25}),  # This leaves 4 s for the drain.
        ("from the stop", {"shutdown_timeout": 4}),
    ],
)
async def test_heartbeats_go_on_until_the_stops_deadline_and_no_longer(service, body, app):
    fill(service.queue, body)
    async with service.serving():
        worker = await service.start_worker(app, orders=ONE_AT_A_TIME)
        await service.has_printed("began")
        worker.send_signal(signal.SIGTERM)
        deadline = trio.current_time() + 4
        await until(lambda: service.queue.statistics().visible)
        assert trio.current_time() >= deadline
        assert worker.poll() is None
    assert calls(service.local, EXTEND)[-1].at < deadline + 1


@pytest.mark.slow
async def test_a_lease_that_sqs_refuses_to_the_thread_is_lost(service):
    service.local.inject(EXTEND, Fault.entries({0: "ReceiptHandleIsInvalid"}, sender_fault=True))
    fill(service.queue, "sleep")
    async with service.serving():
        await service.start_worker(orders=ONE_AT_A_TIME)
        await service.has_printed("lost its lease")
    assert "ReceiptHandleIsInvalid" in service.output
    assert len(calls(service.local, EXTEND)) == 1


async def test_the_thread_ends_with_its_consumer(service):
    async with service.serving(), AwsClient(endpoint_url=service.url) as aws:
        async with Consumer("orders", succeed, aws=aws, finish_polls=False).running():
            await until(standby_threads)
        assert standby_threads() == []


@pytest.mark.slow
async def test_a_close_cancels_the_threads_call(service):
    blocked = trio.Event()

    async def block(body: str):
        # The server is on this thread too, so the standby thread's call gets no answer.
        time.sleep(1.6)
        blocked.set()

    service.local.inject(EXTEND, Fault.hang(), times=None)
    fill(service.queue, "a")
    async with service.serving(), AwsClient(endpoint_url=service.url) as aws:
        async with Consumer(
            "orders", block, aws=aws, finish_polls=False, **ONE_AT_A_TIME
        ).running():
            await blocked.wait()
            await until(lambda: calls(service.local, EXTEND))
        assert standby_threads() == []


async def threads_while_polling(local, **options):
    async with Consumer("orders", succeed, finish_polls=False, **options).running():
        await until(lambda: calls(local, "ReceiveMessage"))
        return standby_threads()


async def test_no_thread_starts_without_heartbeats(service):
    async with service.serving(), AwsClient(endpoint_url=service.url) as aws:
        assert await threads_while_polling(service.local, aws=aws, heartbeat=False) == []


async def test_no_thread_starts_for_a_given_transport(service):
    async with AwsClient(transport=service.local.transport) as aws:
        assert await threads_while_polling(service.local, aws=aws) == []


async def test_no_thread_starts_for_sqs_in_memory(local_aws, queue):
    assert await threads_while_polling(local_aws) == []


async def test_no_thread_starts_under_a_virtual_clock(mock_clock, service):
    mock_clock.rate = 1
    async with service.serving(), AwsClient(endpoint_url=service.url) as aws:
        assert await threads_while_polling(service.local, aws=aws) == []
