"""A consumer that fails now and then, and reports what it holds at each SIGUSR1. Linux only."""

import logging
import os
import resource
import signal
from pathlib import Path

import trio

from trioruntime import App
from trioruntime.sqs import Consumer

from .. import meter
from ..workload import QUEUE, Order, Workload

FAIL_EVERY = 100


def count_tasks(task: trio.lowlevel.Task) -> int:
    children = (child for nursery in task.child_nurseries for child in nursery.child_tasks)
    return 1 + sum(map(count_tasks, children))


async def main(workload: Workload) -> None:
    calls = 0

    async def handle(order: Order) -> None:
        nonlocal calls
        calls += 1
        if calls % FAIL_EVERY == 0:
            raise RuntimeError("a planned failure")

    # The benchmarks' server gives a message back only when it is released at once.
    app = App(Consumer(QUEUE, handle, concurrency=workload.concurrency, retry=0))
    with trio.open_signal_receiver(signal.SIGUSR1) as requests:
        async with app.running():
            meter.ready(pid=str(os.getpid()))
            async for _ in requests:
                meter.report(
                    failures=calls // FAIL_EVERY,
                    rss=int(Path("/proc/self/statm").read_text().split()[1])
                    * resource.getpagesize(),
                    tasks=count_tasks(trio.lowlevel.current_root_task()),
                    descriptors=len(os.listdir("/proc/self/fd")),
                )


if __name__ == "__main__":
    logging.basicConfig(filename=os.devnull)  # Failures are still formatted and written.
    trio.run(main, Workload.from_command_line())
