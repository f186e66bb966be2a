"""fanferro on uvloop, with default settings. Its asyncio handler also stands in for a Trio one.

It accepts no `def` handler, so one is called by `asyncio.to_thread`. asyncio's default pool has
only a few threads. That is the cheaper choice, and is kept unless the handlers block.
"""

import asyncio
import logging
import os
from concurrent.futures import ThreadPoolExecutor

import fanferro
import uvloop

from .. import meter
from ..workload import QUEUE, Order, Workload
from .shared_handlers import asyncio_handler, def_handler


async def main(workload: Workload) -> None:
    blocking = def_handler(workload)

    async def in_thread(order: Order) -> None:
        await asyncio.to_thread(blocking, order)

    if workload.handler_time:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(workload.concurrency))
    # It warns that the queue has no dead-letter queue.
    logging.getLogger("fanferro").setLevel(logging.ERROR)
    client = fanferro.Client(
        region=os.environ["AWS_DEFAULT_REGION"], endpoint_url=os.environ["AWS_ENDPOINT_URL"]
    )
    handler = in_thread if workload.handler == "def" else asyncio_handler(workload)
    consumer = client.consumer(QUEUE, handler, concurrency=workload.concurrency)
    async with client:
        await consumer.start()
        meter.ready()
        await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(main(Workload.from_command_line()))
