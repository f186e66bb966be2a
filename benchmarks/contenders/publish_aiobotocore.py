"""aiobotocore on uvloop, sending full batches with botocore's parameter validation off.

It has a lane for every ten senders, so that as many messages are under way as they would have.
Its second argument is `sqs` or `sns`.
"""

import asyncio
import sys
import time
from collections.abc import Iterator
from itertools import islice
from typing import Any

import uvloop
from aiobotocore.config import AioConfig
from aiobotocore.session import get_session

from .. import meter
from ..workload import QUEUE, TOPIC, Workload


async def queue_lane(client: Any, address: str, size: int, bodies: Iterator[str]) -> None:
    while batch := list(islice(bodies, size)):
        entries = [{"Id": str(n), "MessageBody": body} for n, body in enumerate(batch)]
        await client.send_message_batch(QueueUrl=address, Entries=entries)


async def topic_lane(client: Any, address: str, size: int, bodies: Iterator[str]) -> None:
    while batch := list(islice(bodies, size)):
        entries = [{"Id": str(n), "Message": body} for n, body in enumerate(batch)]
        await client.publish_batch(TopicArn=address, PublishBatchRequestEntries=entries)


async def main(workload: Workload, service: str) -> None:
    lanes, bodies = workload.lanes(), iter(workload.bodies())
    config = AioConfig(max_pool_connections=len(lanes), parameter_validation=False)
    async with get_session().create_client(service, config=config) as client:
        if service == "sqs":
            lane, address = queue_lane, (await client.get_queue_url(QueueName=QUEUE))["QueueUrl"]
        else:
            await client.get_topic_attributes(TopicArn=TOPIC)
            lane, address = topic_lane, TOPIC
        meter.ready()
        began = time.perf_counter()
        await asyncio.gather(*(lane(client, address, size, bodies) for size in lanes))
        meter.report(seconds=time.perf_counter() - began)
        await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(main(Workload.from_command_line(), sys.argv[2]))
