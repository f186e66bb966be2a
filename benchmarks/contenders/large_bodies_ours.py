"""A consumer that reports its memory, and the bodies that it holds, at each SIGUSR1."""

import os
import signal
import weakref
from dataclasses import dataclass
from pathlib import Path

import trio

from trioruntime import App
from trioruntime.s3 import S3Payloads
from trioruntime.sqs import Consumer

from .. import meter
from ..workload import BUCKET, QUEUE, Workload


@dataclass(eq=False)
class Order:
    note: str


def memory(field: str) -> int:
    """Return a *field* of Linux's status of this process, in bytes."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 2**10


async def main(workload: Workload) -> None:
    held = weakref.WeakSet[Order]()

    async def handle(order: Order) -> None:
        held.add(order)
        await trio.sleep(workload.handler_time)

    consumer = Consumer(
        QUEUE,
        handle,
        concurrency=workload.concurrency,
        prefetch=workload.prefetch,
        payloads=S3Payloads(BUCKET) if workload.payloads else None,
        wait_time=1,
    )
    app = App(consumer)
    with trio.open_signal_receiver(signal.SIGUSR1) as requests:
        async with app.running():
            meter.ready(pid=str(os.getpid()))
            async for _ in requests:
                # The replies to the last deletes may still be on their way.
                await trio.sleep(0.2)
                meter.report(rss=memory("VmRSS"), peak=memory("VmHWM"), held=len(held))


if __name__ == "__main__":
    trio.run(main, Workload.from_command_line())
