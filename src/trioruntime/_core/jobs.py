"""Async functions as components."""

import dataclasses
import inspect
from collections.abc import Awaitable, Callable
from typing import TypeVarTuple, Unpack

import trio

from .component import Component, ComponentOptions
from .errors import NotAsync, add_bridge_hint
from .logs import logger
from .observations import Outcome, Stage
from .resource import name_of
from .states import Statistics
from .validation import Validator
from .workers import Milestone, this_process

ArgsT = TypeVarTuple("ArgsT")


class FunctionComponent(Component):
    """What `Job` and `Periodic` share: a function to call, and the record of each call."""

    def __init__(
        self,
        async_fn: Callable[[*ArgsT], Awaitable[object]],
        *args: *ArgsT,
        **options: Unpack[ComponentOptions],
    ) -> None:
        self.default_name = name_of(async_fn)
        super().__init__(**options)
        self._validator = Validator(self)
        self._validator.async_function("async_fn", async_fn)
        self._begin_call: Callable[[], Awaitable[object]] = lambda: async_fn(*args)
        self._active = 0

    def statistics(self) -> Statistics:
        return dataclasses.replace(super().statistics(), active_jobs=self._active)

    async def _call(self) -> None:
        began = trio.current_time()
        outcome = Outcome.CANCELLED  # It stays so unless the call returns or fails.
        self._active = 1
        try:
            # A lambda may return a coroutine, so only the result tells a plain function apart.
            result = self._begin_call()
            if not inspect.isawaitable(result):
                raise NotAsync(
                    f"{type(self).__name__} needs an async function. This is a plain one, which "
                    "blocks Trio's thread; pass trio.to_thread.run_sync, followed by the function"
                )
            await result
            outcome = Outcome.SUCCESS
        except Exception:
            outcome = Outcome.FAILURE
            raise
        finally:
            self._active = 0
            self.observe(Stage.INVOKE, outcome, seconds=trio.current_time() - began)


class Job(FunctionComponent):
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
        self._stop_app = self._validator.instance("stop_app", stop_app, bool)

    async def work(self, stopping: trio.Event) -> None:
        await self._call()
        if self._stop_app or self.app is None:
            this_process.note(Milestone.FINISHED, self.app or self)
            (self.app or self).request_stop()


class Periodic(FunctionComponent):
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
        self._every = self._validator.positive("every", every)

    async def work(self, stopping: trio.Event) -> None:
        due = trio.current_time()
        while not stopping.is_set():
            try:
                await self._call()
            except NotAsync:
                raise
            except Exception as error:
                add_bridge_hint(error)
                logger.exception("%s: a tick failed", self.name)
            due = max(due + self._every, trio.current_time())
            with trio.move_on_at(due):
                await stopping.wait()
