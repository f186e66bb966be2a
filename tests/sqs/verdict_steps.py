"""The steps that a handler of the verdict table can take. A pool's workers import this module."""

import sys
import threading
from dataclasses import dataclass

has_failed = set()


@dataclass
class Script:
    """A message's body, which tells the handler what to do."""

    id: str
    steps: list[str]


async def ship(): ...


def fail(script, messages):
    raise OSError("no stock")


def fail_once(script, messages):
    if script.id not in has_failed:
        has_failed.add(script.id)
        fail(script, messages)


def on_each(action):
    def step(script, messages):
        for message in messages:
            action(message)

    return step


# What the last step returns is the handler's result.
ANY_HANDLER = {
    "return": lambda *_: None,
    "return a value": lambda *_: 42,
    "return a coroutine": lambda *_: ship(),
    "return a generator": lambda *_: (each for each in "ab"),
    "return an exception": lambda *_: ValueError("no stock"),
    "raise": fail,
    "raise once": fail_once,
    "exit": lambda *_: sys.exit(0),
}
WITH_MESSAGE = {
    "ack": on_each(lambda message: message.ack()),
    "ack now": on_each(lambda message: message.ack(now=True)),
    "retry": on_each(lambda message: message.retry(20)),
    "defer": on_each(lambda message: message.defer(40)),
    "reject": on_each(lambda message: message.reject("unknown product")),
    # In a batch, reading it from one message counts for all of them.
    "read stopping": lambda script, messages: messages[0].stopping,
}


def in_pool(script: Script):
    for step in script.steps:
        result = threading.Event().wait() if step == "hang" else ANY_HANDLER[step](script, [])
    return result


def batch_in_pool(scripts: list[Script]):
    return in_pool(scripts[0])
