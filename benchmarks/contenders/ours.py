"""trioruntime, with default settings and an observer that counts."""

from collections import defaultdict

import trio

from trioruntime import App, Observation
from trioruntime.sqs import Consumer

from .. import meter
from ..workload import QUEUE, Order, Workload

totals: dict[tuple[str, str], int] = defaultdict(int)


def observe(observation: Observation) -> None:
    totals[observation.stage, observation.outcome] += observation.count


async def main(workload: Workload) -> None:
    async def handle(order: Order) -> None:
        if workload.report_delays:
            meter.report(delay=order.age())
        if workload.handler_time:
            await trio.sleep(workload.handler_time)

    app = App(Consumer(QUEUE, handle, concurrency=workload.concurrency), observers=[observe])
    async with app.running():
        meter.ready()
        await trio.sleep_forever()


if __name__ == "__main__":
    trio.run(main, Workload.from_command_line())
