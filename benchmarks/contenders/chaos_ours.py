"""trioruntime, with default settings apart from its concurrency."""

import sys

import trio

from trioruntime import App
from trioruntime.sqs import Consumer, Message

from ..chaos_job import CONCURRENCY, HANDLER_TIME, QUEUE, recorded, say_ready


async def handle(message: Message[int]) -> None:
    if "--ack-first" in sys.argv:  # The control, which must lose messages.
        message.ack(now=True)
    with recorded(message.body):
        await trio.sleep(HANDLER_TIME)


class SayReady:
    """A task status, because `serve` must be the main task to handle signals."""

    def started(self, value: object = None) -> None:
        say_ready()


async def main() -> None:
    await App(Consumer(QUEUE, handle, concurrency=CONCURRENCY)).serve(task_status=SayReady())


if __name__ == "__main__":
    trio.run(main)
