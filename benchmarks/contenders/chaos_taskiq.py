"""taskiq-aio-sqs with the broker of its README, less the S3 results. `taskiq worker` runs it."""

import asyncio
import os

from taskiq import TaskiqEvents, TaskiqState
from taskiq_aio_sqs import SQSBroker

from ..chaos_job import HANDLER_TIME, QUEUE, recorded, say_ready

broker = SQSBroker(sqs_queue_name=QUEUE, endpoint_url=os.environ["AWS_ENDPOINT_URL"])


@broker.on_event(TaskiqEvents.WORKER_STARTUP)
async def started(state: TaskiqState) -> None:
    say_ready()


@broker.task(task_name="handle")
async def handle(number: int) -> None:
    with recorded(number):
        await asyncio.sleep(HANDLER_TIME)
