"""aiobotocore on uvloop, tuned for speed.

Each lane receives a full batch, handles its messages side by side, and deletes them in one call
that overlaps the next receive. It asks for no attributes, sends no heartbeats and turns botocore's
parameter validation off.
"""

import asyncio
from typing import Any

import msgspec
import uvloop
from aiobotocore.config import AioConfig
from aiobotocore.session import get_session

from .. import meter
from ..workload import QUEUE, WAIT_TIME, Order, Workload

decode = msgspec.json.Decoder(Order).decode


async def handle(order: Order, workload: Workload) -> None:
    if workload.report_delays:
        meter.report(delay=order.age())
    if workload.handler_time:
        await asyncio.sleep(workload.handler_time)


async def delete(sqs: Any, url: str, messages: list[dict[str, str]]) -> None:
    entries = [{"Id": str(n), "ReceiptHandle": m["ReceiptHandle"]} for n, m in enumerate(messages)]
    await sqs.delete_message_batch(QueueUrl=url, Entries=entries)


async def lane(sqs: Any, url: str, size: int, workload: Workload) -> None:
    deleting = None
    while True:
        reply = await sqs.receive_message(
            QueueUrl=url, MaxNumberOfMessages=size, WaitTimeSeconds=WAIT_TIME
        )
        if messages := reply.get("Messages"):
            await asyncio.gather(*(handle(decode(m["Body"]), workload) for m in messages))
            if deleting:
                await deleting
            deleting = asyncio.create_task(delete(sqs, url, messages))


async def main(workload: Workload) -> None:
    lanes = workload.lanes()
    config = AioConfig(max_pool_connections=2 * len(lanes), parameter_validation=False)
    async with get_session().create_client("sqs", config=config) as sqs:
        url = (await sqs.get_queue_url(QueueName=QUEUE))["QueueUrl"]
        meter.ready()
        await asyncio.gather(*(lane(sqs, url, size, workload) for size in lanes))


if __name__ == "__main__":
    uvloop.run(main(Workload.from_command_line()))
