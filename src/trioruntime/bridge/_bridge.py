"""The component that holds an asyncio loop."""

import asyncio
import contextvars
import dataclasses
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, ParamSpec, TypeVar, TypeVarTuple, Unpack

import trio

from .._core.component import Component, ComponentOptions
from .._core.errors import LifecycleError
from .._core.health import Statistics
from .._core.resource import Resource, name_of
from .._core.settings import Settings
from .._core.threads import call_in_trio
from ._call import Call, Loop
from ._held import held_on
from ._loops import open_loop

T = TypeVar("T")
P = ParamSpec("P")
ArgsT = TypeVarTuple("ArgsT")


class AsyncioBridge(Component):
    """Runs asyncio code for Trio callers, from its start until its close.

    Cancellation and context variables cross it. The close cancels whatever is still running.
    """

    default_name = "asyncio"
    backend = "asyncio"

    def __init__(self, **options: Unpack[ComponentOptions]) -> None:
        super().__init__(**options)
        self._loop: Loop | None = None

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        self._token = trio.lowlevel.current_trio_token()
        async with open_loop() as self._loop, trio.open_nursery() as self._nursery:
            try:
                yield
            finally:
                self._loop = None
                self._nursery.cancel_scope.cancel()

    async def run(self, asyncio_fn: Callable[[*ArgsT], Awaitable[T]], *args: *ArgsT) -> T:
        """Await `asyncio_fn(*args)` in an asyncio task of its own."""
        Settings(f"{self.name}.run").async_function("asyncio_fn", asyncio_fn)
        await trio.lowlevel.checkpoint_if_cancelled()
        return await Call(self._open_loop(), lambda: asyncio_fn(*args)).join()

    async def call_trio(self, trio_fn: Callable[[*ArgsT], Awaitable[T]], *args: *ArgsT) -> T:
        """For asyncio code: await `trio_fn(*args)`, such as a `Publisher`'s `send`, in Trio."""
        result, scope, context = Future[T](), trio.CancelScope(), contextvars.copy_context()
        result.set_running_or_notify_cancel()

        async def perform() -> None:
            try:
                with scope:
                    result.set_result(await trio_fn(*args))
            except Exception as error:
                result.set_exception(error)
            finally:
                if not result.done():
                    result.set_exception(self._not_open())

        def begin() -> None:
            if self._loop is None:
                result.set_exception(self._not_open())
            else:
                context.run(self._nursery.start_soon, perform)

        if self._loop is None:
            raise self._not_open()
        self._token.run_sync_soon(begin)
        try:
            return await asyncio.wrap_future(result)
        finally:
            if not result.done():
                call_in_trio(self._token, scope.cancel)

    def wrap(self, asyncio_fn: Callable[P, Awaitable[T]]) -> Callable[P, Coroutine[Any, Any, T]]:
        """Return a Trio function with the same signature, such as a handler for a `Consumer`."""
        Settings(f"{self.name}.wrap").async_function("asyncio_fn", asyncio_fn)

        @functools.wraps(asyncio_fn, updated=())
        async def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
            return await self.run(functools.partial(asyncio_fn, *args, **kwargs))

        return wrapper

    def resource(
        self,
        factory: Callable[[], AbstractAsyncContextManager[T] | Awaitable[Any]],
        **options: Unpack[ComponentOptions],
    ) -> Resource[T]:
        """Return a `Resource` for an asyncio context manager. List it after this bridge."""
        Settings(f"{self.name}.resource").async_function("factory", factory)

        def hold() -> AbstractAsyncContextManager[T]:
            return held_on(self._open_loop(), factory)

        hold.__name__ = name_of(factory)
        return Resource(hold, **options)

    def statistics(self) -> Statistics:
        """`active_jobs` counts the calls and resources on the loop."""
        active = len(self._loop.calls) if self._loop else 0
        return dataclasses.replace(super().statistics(), active_jobs=active)

    def _open_loop(self) -> Loop:
        if self._loop is None:
            raise self._not_open()
        return self._loop

    def _not_open(self) -> LifecycleError:
        return LifecycleError(f"{self.name} is not open; list it before whatever uses it")
