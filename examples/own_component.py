"""A component of your own, beside a periodic task. It stops itself after three ticks."""

import contextlib
import logging
from collections.abc import AsyncIterator

import trio

from trioruntime import App, Component, Periodic


class Tally(Component):
    count = 0

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        try:
            yield
        finally:  # The runtime shields this, and runs it after the last tick.
            print(f"Saving a tally of {self.count}")

    async def add_one(self) -> None:
        self.count += 1
        if self.count == 3:
            app.request_stop()


tally = Tally()
app = App(tally, Periodic(tally.add_one, every=0.1))

if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)
    trio.run(app.serve)
