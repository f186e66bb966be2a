"""A forked child has no Trio thread, so a call that would wait for one fails at once."""

import subprocess
import sys

import pytest

PROGRAM = """
import asyncio, os, signal, trio
from trioruntime import App, LifecycleError
from trioruntime.bridge import AsyncioBridge
from trioruntime.local import LocalAws
from trioruntime.sqs import Publisher

CALLS = [
    lambda: publisher.send_sync("child"),
    lambda: publisher.send_many_sync(["child"]),
    lambda: asyncio.run(publisher.send("child")),
    lambda: asyncio.run(publisher.send_many(["child"])),
    lambda: asyncio.run(bridge.call_trio(trio.sleep, 0)),
]

def call_in_a_child(calls):
    if pid := os.fork():
        return os.waitpid(pid, 0)
    signal.alarm(10)
    try:
        for call in calls:
            try:
                call()
            except LifecycleError as error:
                print(error, flush=True)
    finally:
        os._exit(0)

async def main():
    async with App(bridge, publisher).running():
        await trio.to_thread.run_sync(call_in_a_child, CALLS)
        call_in_a_child(CALLS[:1])
        await trio.to_thread.run_sync(publisher.send_sync, "parent")
    print([message.body for message in queue.messages()])

local = LocalAws()
queue = local.create_queue("orders")
bridge, publisher = AsyncioBridge(), Publisher("orders")
with local.standing_in():
    trio.run(main)
"""


@pytest.mark.slow
def test_a_call_from_a_forked_child_names_the_fork_and_the_parent_goes_on():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    *errors, sent = done.stdout.splitlines()
    assert ["made by a fork" in error for error in errors] == [True] * 6
    assert sent == "['parent']"
