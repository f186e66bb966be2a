"""`CeleryTasks`, with default settings."""

import trio

from trioruntime import App
from trioruntime.celery import CeleryTasks
from trioruntime.sqs import Consumer

from ..workload import QUEUE
from .celery_app import app
from .ours import SayReady


async def main() -> None:
    await App(Consumer(QUEUE, CeleryTasks(app))).serve(task_status=SayReady())


if __name__ == "__main__":
    trio.run(main)
