"""A consumer in your own nursery, against a local SQS."""

import trio

from trioruntime.local import LocalAws
from trioruntime.sqs import Consumer


async def greet(name: str) -> None:
    print(f"Hello, {name}")


async def main() -> None:
    local = LocalAws()
    queue = local.create_queue("names")
    with local.standing_in():
        async with trio.open_nursery() as nursery:
            consumer = await nursery.start(Consumer("names", greet, wait_time=1).serve)
            queue.send("Trio")
            await queue.wait_for(acked=1)
            await consumer.stop()


if __name__ == "__main__":
    trio.run(main)
