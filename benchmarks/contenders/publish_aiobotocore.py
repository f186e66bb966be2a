"""aiobotocore on uvloop, sending full batches with botocore's parameter validation off.

It has a lane for every ten senders, so that as many messages are under way as they would have.
"""

import asyncio
import time
from collections.abc import Iterator
from itertools import islice
from typing import Any

import uvloop
from aiobotocore.config import AioConfig
from aiobotocore.session import get_session

from .. import meter
from ..workload import QUEUE, Workload


async def lane(sqs: Any, url: str, size: int, bodies: Iterator[str]) -> None:
    while batch := list(islice(bodies, size)):
        entries = [{"Id": str(n), "MessageBody": body} for n, body in enumerate(batch)]
        await sqs.send_message_batch(QueueUrl=url, Entries=entries)


async def main(workload: Workload) -> None:
    lanes, bodies = workload.lanes(), iter(workload.bodies())
    config = AioConfig(max_pool_connections=len(lanes), parameter_validation=False)
    async with get_session().create_client("sqs", config=config) as sqs:
        url = (await sqs.get_queue_url(QueueName=QUEUE))["QueueUrl"]
        meter.ready()
        began = time.perf_counter()
        await asyncio.gather(*(lane(sqs, url, size, bodies) for size in lanes))
        meter.report(seconds=time.perf_counter() - began)
        await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(main(Workload.from_command_line()))
