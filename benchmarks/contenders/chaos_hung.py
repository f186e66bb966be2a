"""A worker whose handler hangs in the way that its message names."""

import time

import trio

from trioruntime import App
from trioruntime.cloudwatch import CloudWatchLogs
from trioruntime.sqs import Consumer

from ..chaos_job import QUEUE, say_ready

HANGS = ["a handler", "a thread", "Trio's thread"]
HOUR = 3600


def create_app() -> App:
    logs = CloudWatchLogs("chaos", "hung")

    async def handle(hang: str) -> None:
        logs.append("This line waits for the last flush.")
        say_ready()
        if hang == "a handler":
            await trio.sleep(HOUR)
        elif hang == "a thread":
            await trio.to_thread.run_sync(time.sleep, HOUR)
        else:
            time.sleep(HOUR)  # noqa: ASYNC251

    return App(logs, Consumer(QUEUE, handle, concurrency=1))
