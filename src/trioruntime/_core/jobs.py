"""Async functions as components."""

import dataclasses
from collections.abc import Awaitable, Callable
from typing import TypeVarTuple, Unpack

import trio

from .component import Component, ComponentOptions
from .health import Statistics
from .logs import logger
from .observations import Outcome, Stage
from .resource import name_of
from .settings import Settings

ArgsT = TypeVarTuple("ArgsT")


class Caller(Component):
    """What `Job` and `Periodic` share: a function to call, and the record of each call."""

    def __init__(
        self,
        async_fn: Callable[[*ArgsT], Awaitable[object]],
        *args: *ArgsT,
        **options: Unpack[ComponentOptions],
    ) -> None:
        self.default_name = name_of(async_fn)
        super().__init__(**options)
        self._settings = Settings.of(self)
        self._settings.async_function("async_fn", async_fn)
        self._begin_call: Callable[[], Awaitable[object]] = lambda: async_fn(*args)
        self._active = 0

    def statistics(self) -> Statistics:
        return dataclasses.replace(super().statistics(), active_jobs=self._active)

    async def _call(self) -> None:
        began, outcome = trio.current_time(), Outcome.CANCELLED
        self._active = 1
        try:
            await self._begin_call()
            outcome = Outcome.SUCCESS
        except Exception:
            outcome = Outcome.FAILURE
            raise
        finally:
            self._active = 0
            self.observe(Stage.INVOKE, outcome, seconds=trio.current_time() - began)


class Job(Caller):
    """Runs `async_fn(*args)` until it returns, and cancels it as soon as the stop begins.

    If it raises, it is restarted as *supervision* says. With *stop_app*, its return stops the App.
    """

    drains = False

    def __init__(
        self,
        async_fn: Callable[[*ArgsT], Awaitable[object]],
        *args: *ArgsT,
        stop_app: bool = False,
        **options: Unpack[ComponentOptions],
    ) -> None:
        super().__init__(async_fn, *args, **options)
        self._stop_app = self._settings.instance("stop_app", stop_app, bool)

    async def work(self, stopping: trio.Event) -> None:
        await self._call()
        if self._stop_app or self.app is None:
            (self.app or self).request_stop()


class Periodic(Caller):
    """Runs `async_fn(*args)` at the start, and then *every* so many seconds.

    A tick that overruns delays the next one, and missed ticks are not made up. A failed tick is
    logged. At the stop, a running tick may finish.
    """

    def __init__(
        self,
        async_fn: Callable[[*ArgsT], Awaitable[object]],
        *args: *ArgsT,
        every: float,
        **options: Unpack[ComponentOptions],
    ) -> None:
        super().__init__(async_fn, *args, **options)
        self._every = self._settings.positive("every", every)

    async def work(self, stopping: trio.Event) -> None:
        due = trio.current_time()
        while not stopping.is_set():
            try:
                await self._call()
            except Exception:
                logger.exception("%s: a tick failed", self.name)
            due = max(due + self._every, trio.current_time())
            with trio.move_on_at(due):
                await stopping.wait()
