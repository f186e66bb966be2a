"""A component that does as it is told and keeps a diary, and other things the tests share."""

from contextlib import asynccontextmanager

import trio

from trioruntime import Backoff, Component, Supervision

# The seconds to drain that the default grace period leaves.
DEFAULT_DRAIN = 28.75 * 2 / 3

NO_RESTARTS = Supervision(restarts=0)
OPTIONAL = Supervision(restarts=0, critical=False)


def steady(restarts, **options):
    """Supervision that waits exactly 1, 2, 4... seconds."""
    return Supervision(restarts=restarts, backoff=Backoff(1, jitter=0), **options)


class Diary(dict):
    """Maps each event, such as "db closed", to its time. No event may happen twice."""

    def note(self, event):
        assert event not in self
        self[event] = trio.current_time()

    def who(self, did):
        return [event.split()[0] for event in self if event.endswith(f" {did}")]


class Part(Component):
    """Each phase is a number of seconds to take, an exception to raise or a function to await."""

    def __init__(self, name, diary=None, *, opening=0, draining=0, settling=0, closing=0, **rest):
        self.checking, self.working = rest.pop("checking", 0), rest.pop("working", 0)
        super().__init__(name=name, **rest)
        self.diary = Diary() if diary is None else diary
        self.opening, self.draining = opening, draining
        self.settling, self.closing = settling, closing
        self.runs, self.checks = [], 0

    @asynccontextmanager
    async def open(self):
        await act(self.opening)
        self.diary.note(f"{self.name} opened")
        try:
            yield
        finally:
            await act(self.closing)
            self.diary.note(f"{self.name} closed")

    async def work(self, stopping):
        self.runs.append(trio.current_time())
        await act(self.working)
        await stopping.wait()
        await act(self.draining)
        self.diary.note(f"{self.name} drained")

    async def settle(self):
        await act(self.settling)
        self.diary.note(f"{self.name} settled")

    async def check(self):
        self.checks += 1
        await act(self.checking)


class Background(Component):
    """Runs *fn* in a nursery that its `open` holds."""

    def __init__(self, fn, **options):
        super().__init__(**options)
        self.fn = fn

    @asynccontextmanager
    async def open(self):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.fn)
            yield
            nursery.cancel_scope.cancel()


async def act(plan):
    if isinstance(plan, BaseException):
        raise plan
    await (plan() if callable(plan) else trio.sleep(plan))


def fail_after(seconds, error):
    async def fail():
        await trio.sleep(seconds)
        raise error

    return fail


def deaf_for(seconds):
    async def ignore_cancellation():
        with trio.CancelScope(shield=True):
            await trio.sleep(seconds)

    return ignore_cancellation


async def serve_for(seconds, component):
    """Serve *component* and ask it to stop after *seconds*. Errors come out ungrouped."""
    async with component.running():
        await trio.sleep(seconds)


def living_tasks():
    return trio.lowlevel.current_statistics().tasks_living
