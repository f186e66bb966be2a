"""trioruntime's publisher, with an observer.

Its second argument is `sqs` or `sns`, and its third is `send` or `send_many`.
"""

import sys
import time
from collections.abc import Iterator

import trio

from trioruntime import App
from trioruntime.sns import TopicPublisher
from trioruntime.sqs import Publisher

from .. import meter
from ..workload import QUEUE, TOPIC, Workload
from .ours import observe


async def sender(publisher: Publisher | TopicPublisher, bodies: Iterator[str]) -> None:
    for body in bodies:
        await publisher.send(body)


async def send(publisher: Publisher | TopicPublisher, bodies: list[str], senders: int) -> None:
    unsent = iter(bodies)
    async with trio.open_nursery() as nursery:
        for _ in range(senders):
            nursery.start_soon(sender, publisher, unsent)


async def main(workload: Workload, service: str, method: str) -> None:
    publisher = Publisher(QUEUE) if service == "sqs" else TopicPublisher(TOPIC)
    bodies = workload.bodies()
    async with App(publisher, observers=[observe]).running():
        meter.ready()
        began = time.perf_counter()
        if method == "send_many":
            await publisher.send_many(bodies)
        else:
            await send(publisher, bodies, workload.concurrency)
        meter.report(seconds=time.perf_counter() - began)
        await trio.sleep_forever()


if __name__ == "__main__":
    trio.run(main, Workload.from_command_line(), sys.argv[2], sys.argv[3])
