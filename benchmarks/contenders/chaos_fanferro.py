"""fanferro as in its README: default settings, and `consumer.run()`, which drains on SIGTERM."""

import asyncio
import os
from dataclasses import dataclass

import fanferro

from ..chaos_job import CONCURRENCY, HANDLER_TIME, QUEUE, recorded, say_ready


@dataclass
class Job:
    number: int


async def handle(job: Job) -> None:
    with recorded(job.number):
        await asyncio.sleep(HANDLER_TIME)


async def main() -> None:
    client = fanferro.Client(
        region=os.environ["AWS_DEFAULT_REGION"], endpoint_url=os.environ["AWS_ENDPOINT_URL"]
    )
    consumer = client.consumer(QUEUE, handle, concurrency=CONCURRENCY)
    async with client:
        # `run` has no hook for its start. The next SIGTERM comes half a second later at the least.
        say_ready()
        await consumer.run()


if __name__ == "__main__":
    asyncio.run(main())
