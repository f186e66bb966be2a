"""A service for the signal tests: `program.py WAY DRAIN`. It prints each step as it takes it."""

import signal
import sys
from contextlib import asynccontextmanager

import trio

from trioruntime import App, Component

way, drain = sys.argv[1:]


class Talker(Component):
    @asynccontextmanager
    async def open(self):
        try:
            yield
        finally:
            print("closed", self.stop_reason)

    async def work(self, stopping):
        # The line must come once this task waits. A KeyboardInterrupt in the middle of Trio's
        # `Event.wait` leaves the task registered, and a later `set` then breaks Trio.
        trio.lowlevel.current_trio_token().run_sync_soon(print, "working")
        await stopping.wait()
        print("draining")
        with trio.CancelScope(shield=drain == "stuck"):
            await trio.sleep(0 if drain == "quick" else 600)
        print("drained")


def interrupt_the_runtime(observation):
    if observation.stage == "start" and observation.component == "talker":
        signal.raise_signal(signal.SIGINT)


async def embedded(app):
    async with trio.open_nursery() as nursery:
        await nursery.start(app.serve)


async def entered(app):
    async with app.running():
        await trio.sleep_forever()


async def stuck():
    app = App(Talker(), shutdown_timeout=0, close_timeout=0.25)

    async def report():
        while app.state != "STOPPED" or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
            await trio.sleep(0.01)
        print("signals given back")

    trio.lowlevel.spawn_system_task(report)
    await app.serve()


# A test run in the background of a shell inherits an ignored SIGINT.
signal.signal(signal.SIGINT, signal.default_int_handler)
trio.run(
    *{
        "main": [App(Talker(), shutdown_timeout=600).serve],
        "alone": [Talker().serve],
        "embedded": [embedded, App(Talker())],
        "embedded with signals": [embedded, App(Talker(), signals=True)],
        "entered": [entered, App(Talker())],
        "without signals": [App(Talker(), signals=False).serve],
        "interrupted": [App(Talker(observers=[interrupt_the_runtime]), signals=False).serve],
        "stuck": [stuck],
    }[way]
)
