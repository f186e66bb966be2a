"""A worker whose handlers block Trio's thread in the way that each body names.

Its argument is JSON: the options of the App, and those of a consumer for each queue.
"""

import json
import logging
import sys
import time

import trio

from trioruntime import App
from trioruntime.bridge import AsyncioBridge
from trioruntime.sqs import Consumer, Message

BLOCK = 6  # Three visibility timeouts.

# Only on trio-asyncio's loop does asyncio code block Trio's thread.
bridge = AsyncioBridge(loop="trio" if sys.version_info < (3, 14) else "thread")


async def block_asyncio():
    time.sleep(BLOCK)


async def handle(message: Message[str]):
    print("began", message.body, flush=True)
    end = time.monotonic() + BLOCK
    match message.body:
        case "sleep":
            time.sleep(BLOCK)
        case "compute":
            while time.monotonic() < end:
                sum(range(100))
        case "asyncio":
            await bridge.run(block_asyncio)
        case "short blocks":
            while time.monotonic() < end:
                time.sleep(0.6)
                await trio.lowlevel.checkpoint()
        case "wait":
            await trio.sleep(BLOCK + 2)
        case "until told":
            sys.stdin.readline()
        case "until told, then fail":
            sys.stdin.readline()
            raise RuntimeError("out of stock")
        case "from the stop":
            while not message.stopping:
                await trio.sleep(0.05)
            sys.stdin.readline()
    # A lease that counted as lost would cancel the handler here.
    await trio.sleep(0.1)
    print("ended", message.body, flush=True)


if __name__ == "__main__":
    logging.basicConfig(stream=sys.stdout)
    app_options, queues = json.loads(sys.argv[1])
    consumers = [Consumer(queue, handle, **options) for queue, options in queues.items()]
    trio.run(App(bridge, *consumers, **app_options).serve)
