"""A consumer whose handler computes. Its arguments are the workers and the steps of each message.

With 0 workers, the handler runs in two threads.
"""

import sys
from functools import partial

import trio

from trioruntime import App
from trioruntime.process import ProcessPool
from trioruntime.sqs import Consumer

from ..workload import FULL_BATCH, QUEUE, Order
from .ours import SayReady


def compute(steps: int, order: Order) -> None:
    """Hold the GIL for a fixed amount of work, and not for a fixed time."""
    value = order.id
    for step in range(steps):
        value = (value * 31 + step) % 1_000_003


async def main(workers: int, steps: int) -> None:
    handler = partial(compute, steps)
    consumer = partial(Consumer, QUEUE, prefetch=FULL_BATCH)
    if workers:
        pool = ProcessPool(workers)
        app = App(pool, consumer(pool.wrap(handler), concurrency=workers))
    else:
        app = App(consumer(handler, concurrency=2))
    await app.serve(task_status=SayReady())


if __name__ == "__main__":
    trio.run(main, *map(int, sys.argv[1:]))
