"""A worker whose handlers never finish. Its argument names their kind; each prints "ready"."""

import asyncio
import sys
import threading

import trio

from trioruntime import App
from trioruntime.bridge import AsyncioBridge
from trioruntime.sqs import BatchConsumer, Consumer


def say_ready():
    print("ready", flush=True)


async def in_trio(body: str):
    say_ready()
    await trio.sleep_forever()  # The line of in_trio.


async def in_batch(bodies: list[str]):
    say_ready()
    await trio.sleep_forever()  # The line of in_batch.


def in_thread(body: str):
    say_ready(), threading.Event().wait()  # The line of in_thread.


async def in_asyncio(body: str):
    say_ready(), await asyncio.Event().wait()  # The line of in_asyncio.


async def blocks(body: str):
    say_ready(), threading.Event().wait()  # The line of blocks.


async def pass_on(message, call_next):
    await call_next()


kind = sys.argv[1]
is_on_trio = kind.endswith("asyncio") and sys.version_info < (3, 14)
bridge = AsyncioBridge(loop="trio" if is_on_trio else "thread")
consumers = {
    "trio": Consumer("orders", in_trio),
    "middleware": Consumer("orders", in_trio, middleware=[pass_on]),
    "batch": BatchConsumer("orders", in_batch, batch_size=2, batch_wait=20),
    "def": Consumer("orders", in_thread),
    "asyncio": Consumer("orders", bridge.wrap(in_asyncio)),
    "asyncio in a thread": Consumer("orders", bridge.wrap(in_asyncio)),
    "blocking trio": Consumer("orders", blocks),
    "blocking asyncio": Consumer("orders", bridge.wrap(blocks)),
    "blocking asyncio in a thread": Consumer("orders", bridge.wrap(blocks)),
}
stall_after = 1 if kind.startswith("blocking") else None
trio.run(App(bridge, consumers[kind], stall_after=stall_after).serve)
