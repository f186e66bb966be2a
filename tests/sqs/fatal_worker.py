"""A worker that dies at the message "fatal". It prints the body of each that it finishes."""

import os
import sys
import time

import trio

from trioruntime import App
from trioruntime.sqs import Consumer, DeadLetter


def finish(body: str):
    if body == "fatal":
        os._exit(9)
    os.write(1, f"{body}\n".encode())


async def in_trio(body: str):
    await trio.sleep(0.05 if body == "fatal" else 0.2)
    finish(body)


def in_a_thread(body: str):
    time.sleep(0.05 if body == "fatal" else 0.2)
    finish(body)


queue, dead_letters, handler = sys.argv[1:]
dead_letter = DeadLetter(dead_letters, max_receives=2) if dead_letters else None
consumer = Consumer(queue, globals()[handler], dead_letter=dead_letter, wait_time=1)
trio.run(App(consumer).serve)
