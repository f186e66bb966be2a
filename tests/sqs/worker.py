"""A worker for the tests that need a real process. It prints each body that it has finished."""

import sys

import trio

from trioruntime import App
from trioruntime.sqs import Consumer


async def handle(body: str):
    await trio.sleep(0.02)
    print(body, flush=True)


queues = sys.argv[1:]
trio.run(App(*(Consumer(queue, handle, concurrency=30, wait_time=1) for queue in queues)).serve)
