"""The floor of `floor.py`, with the work that a real consumer cannot leave out.

It signs its requests, and runs each handler in a Trio task, an asyncio task or a thread. A batch
crosses to another thread once, and back once. A delete overlaps the next receive. It has no
timeout, retry, heartbeat, context or observer, and a batch waits for its slowest handler.
"""

import hashlib
import hmac
import itertools
import os
import queue
import threading
import time
from collections.abc import Awaitable, Callable
from functools import lru_cache
from urllib.parse import urlsplit

import msgspec
import trio

from .. import meter
from ..workload import QUEUE, WAIT_TIME, Order, Workload
from .floor import Connection, decode_order, decode_received
from .shared_handlers import asyncio_handler, def_handler

RunBatch = Callable[[list[Order]], Awaitable[None]]

SIGNED = "content-type;host;x-amz-date;x-amz-target"


@lru_cache(maxsize=4)
def prepare(operation: bytes, second: int) -> tuple[bytes, str, str, str]:
    """Return the key, and the starts of the canonical request, the string to sign and the head."""
    now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(second))
    scope = f"{now[:8]}/{os.environ['AWS_DEFAULT_REGION']}/sqs/aws4_request"
    key = f"AWS4{os.environ['AWS_SECRET_ACCESS_KEY']}".encode()
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    headers = (
        "content-type:application/x-amz-json-1.0\n"
        f"host:{urlsplit(os.environ['AWS_ENDPOINT_URL']).netloc}\n"
        f"x-amz-date:{now}\nx-amz-target:AmazonSQS.{operation.decode()}\n"
    )
    head = (
        f"POST / HTTP/1.1\n{headers}authorization:AWS4-HMAC-SHA256 "
        f"Credential={os.environ['AWS_ACCESS_KEY_ID']}/{scope}, SignedHeaders={SIGNED}, Signature="
    )
    canonical = f"POST\n/\n\n{headers}\n{SIGNED}\n"
    return key, canonical, f"AWS4-HMAC-SHA256\n{now}\n{scope}\n", head.replace("\n", "\r\n")


class SigningConnection(Connection):
    @staticmethod
    def encode(operation: bytes, body: bytes) -> bytes:
        key, canonical, to_sign, head = prepare(operation, int(time.time()))
        canonical += hashlib.sha256(body).hexdigest()
        to_sign += hashlib.sha256(canonical.encode()).hexdigest()
        signature = hmac.digest(key, to_sign.encode(), "sha256").hex()
        return f"{head}{signature}\r\ncontent-length:{len(body)}\r\n\r\n".encode() + body


def in_trio_tasks(workload: Workload) -> RunBatch:
    async def handle(order: Order) -> None:
        if workload.handler_time:
            await trio.sleep(workload.handler_time)

    async def run_batch(orders: list[Order]) -> None:
        async with trio.open_nursery() as nursery:
            for order in orders:
                nursery.start_soon(handle, order)

    return run_batch


def in_asyncio_tasks(workload: Workload) -> RunBatch:
    from .floor_crossing import LoopThread

    handle, thread = asyncio_handler(workload), LoopThread()

    async def run_batch(orders: list[Order]) -> None:
        for task in [thread.loop.create_task(handle(order)) for order in orders]:
            await task

    return lambda orders: thread.run(run_batch(orders))


def in_threads(workload: Workload) -> RunBatch:
    from .floor_crossing import wait_for_thread

    handle, calls = def_handler(workload), queue.SimpleQueue()

    def work() -> None:
        while True:
            order, others_left, wake = calls.get()
            handle(order)
            if not next(others_left):
                wake(None)

    def hand_over(orders: list[Order], wake: Callable[[None], None]) -> None:
        others_left = itertools.count(len(orders) - 1, -1)
        for order in orders:
            calls.put((order, others_left, wake))

    # One thread is enough for handlers that never block, and is the cheapest.
    for _ in range(workload.concurrency if workload.handler_time else 1):
        threading.Thread(target=work, daemon=True).start()
    return lambda orders: wait_for_thread(lambda wake: hand_over(orders, wake))


async def lane(url: str, size: int, run_batch: RunBatch) -> None:
    receives, deletes = [await SigningConnection.open(None) for _ in range(2)]
    deleting = False
    while True:
        reply = await receives.call(
            b"ReceiveMessage", QueueUrl=url, MaxNumberOfMessages=size, WaitTimeSeconds=WAIT_TIME
        )
        if not (messages := decode_received(reply).messages):
            continue
        await run_batch([decode_order(message.body) for message in messages])
        if deleting:
            await deletes.receive()
        entries = [
            {"Id": str(n), "ReceiptHandle": message.receipt_handle}
            for n, message in enumerate(messages)
        ]
        await deletes.send(b"DeleteMessageBatch", QueueUrl=url, Entries=entries)
        deleting = True


async def main(workload: Workload) -> None:
    ways = {"trio": in_trio_tasks, "asyncio": in_asyncio_tasks, "def": in_threads}
    run_batch = ways[workload.handler](workload)
    sqs = await SigningConnection.open(None)
    url = msgspec.json.decode(await sqs.call(b"GetQueueUrl", QueueName=QUEUE))["QueueUrl"]
    meter.ready()
    async with trio.open_nursery() as nursery:
        for size in workload.lanes():
            nursery.start_soon(lane, url, size, run_batch)


if __name__ == "__main__":
    trio.run(main, Workload.from_command_line())
