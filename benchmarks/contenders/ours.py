"""trioruntime, with default settings."""

import trio

from trioruntime import App
from trioruntime.sqs import Consumer

from .. import meter
from ..workload import QUEUE, Order, Workload


async def main(workload: Workload) -> None:
    async def handle(order: Order) -> None:
        if workload.handler_time:
            await trio.sleep(workload.handler_time)

    app = App(Consumer(QUEUE, handle, concurrency=workload.concurrency))
    async with app.running():
        meter.ready()
        await trio.sleep_forever()


if __name__ == "__main__":
    trio.run(main, Workload.from_command_line())
