"""trioruntime, with default settings and an observer that counts."""

import os
from collections import defaultdict
from functools import partial

import trio

from trioruntime import App, Component, Observation
from trioruntime.sqs import Consumer

from .. import meter
from ..workload import QUEUE, Order, Workload
from .shared_handlers import asyncio_handler, def_handler

totals: dict[tuple[str, str], int] = defaultdict(int)


def observe(observation: Observation) -> None:
    totals[observation.stage, observation.outcome] += observation.count


class SayReady:
    """A task status. `serve` must be the main task to run the watchdog, as it is in a service."""

    def started(self, value: object = None) -> None:
        meter.ready(pid=str(os.getpid()))


async def main(workload: Workload) -> None:
    async def handle(order: Order) -> None:
        if workload.report_delays:
            meter.report(delay=order.age())
        if workload.handler_time:
            await trio.sleep(workload.handler_time)

    consumer = partial(Consumer, QUEUE, concurrency=workload.concurrency)
    components: list[Component]
    if workload.handler == "asyncio":
        # A service with other handlers would not pay for importing asyncio.
        from trioruntime.bridge import AsyncioBridge

        bridge = AsyncioBridge()
        components = [bridge, consumer(bridge.wrap(asyncio_handler(workload)))]
    elif workload.handler == "def":
        components = [consumer(def_handler(workload))]
    else:
        components = [consumer(handle)]
    app = App(*components, observers=[observe])
    await app.serve(task_status=SayReady())


if __name__ == "__main__":
    trio.run(main, Workload.from_command_line())
