"""trioruntime, with default settings apart from its concurrency."""

import trio

from trioruntime import App
from trioruntime.sqs import Consumer

from ..chaos_job import CONCURRENCY, HANDLER_TIME, QUEUE, record, say_ready


async def handle(body: str) -> None:
    await trio.sleep(HANDLER_TIME)
    record(int(body))


class SayReady:
    """A task status, because `serve` must be the main task to handle signals."""

    def started(self, value: object = None) -> None:
        say_ready()


async def main() -> None:
    await App(Consumer(QUEUE, handle, concurrency=CONCURRENCY)).serve(task_status=SayReady())


if __name__ == "__main__":
    trio.run(main)
