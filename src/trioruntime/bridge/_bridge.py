"""The component that holds an asyncio loop."""

import contextlib
import contextvars
import dataclasses
import functools
import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, ParamSpec, TypeVar, TypeVarTuple, Unpack

import trio

from .. import Component, ComponentOptions, LifecycleError, Resource, Statistics
from .._core.portal import PortalCall
from .._core.resource import name_of
from ..lowlevel import Validator, current_deadline, get_logger, watched
from ._call import BridgedCall
from ._children import Children, package_of
from ._loops import LoopKind, check_trio_loop, host_loop, open_loop
from ._resource import open_asyncio_resource
from ._stalls import StallCheck
from ._task import LoopHandle
from ._tracking import start_tracking, stop_tracking

logger = get_logger("trioruntime")

T = TypeVar("T")
P = ParamSpec("P")
ArgsT = TypeVarTuple("ArgsT")


class AsyncioBridge(Component):
    """Runs asyncio code for Trio callers, from its start until its close.

    Cancellation and context variables cross it. The stop waits, within the drain's time, for the
    service's own tasks that calls have left behind. The close cancels whatever is still running.

    Args:
        loop: `"thread"` is a plain asyncio loop in a thread, and `"trio"` is trio-asyncio's. The
            default is the thread. It is the host's loop inside `running_in_asyncio`, and `"trio"`
            under a virtual clock, on the versions of Python on which that runs.
    """

    default_name = "asyncio"
    backend = "asyncio"

    def __init__(
        self, *, loop: LoopKind | str | None = None, **options: Unpack[ComponentOptions]
    ) -> None:
        super().__init__(**options)
        self._kind = None if loop is None else Validator(self).choice("loop", loop, LoopKind)
        if self._kind is LoopKind.TRIO:
            check_trio_loop(f"{self.name}: loop='trio'")
        # This is `None` unless the bridge is open. Only Trio's thread assigns it.
        self._loop: LoopHandle | None = None
        self._service_package = package_of(sys._getframe(1))
        # The context in which `current_deadline` gives the end of the drain, once `work` has begun.
        self._work_context: contextvars.Context | None = None

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        self._token = trio.lowlevel.current_trio_token()
        self._pid = os.getpid()
        async with open_loop(self._kind) as loop, trio.open_nursery() as self._nursery:
            loop.children.set_service_package(self._service_package)
            loop.call_soon(functools.partial(start_tracking, loop.asyncio_loop))
            self._stalls = StallCheck(loop)
            self._loop = loop
            try:
                yield
            finally:
                # New calls are refused from here on.
                self._loop = None
                self._nursery.cancel_scope.cancel()
                with contextlib.suppress(RuntimeError):  # The host's loop has closed.
                    loop.call_soon(functools.partial(stop_tracking, loop.asyncio_loop))
                # The tasks on a host's loop go on, and libraries' tasks there may serve the host.
                if loop.asyncio_loop is not host_loop.get():
                    self._warn("the close cancels", loop.children, only_own=False)

    async def work(self, stopping: trio.Event) -> None:
        """At the stop, wait for the service's own tasks and threads that calls have left behind."""
        self._work_context = contextvars.copy_context()
        await stopping.wait()
        await self._require_loop().children.wait_for_own()

    async def settle(self) -> None:
        """Wait for what the last handlers have left behind, for as long as the drain could run.

        `work` cannot know when they have ended. Every other component is still open here.
        """
        children = self._require_loop().children
        try:
            if self._work_context is not None:
                with trio.move_on_at(self._work_context.run(current_deadline)):
                    await children.wait_for_own()
        finally:
            self._warn("the stop has no more time for", children, only_own=True)

    async def check(self) -> None:
        """Raise if the loop has been blocked since an earlier check, five seconds ago or more."""
        self._stalls.check()

    @watched
    async def run(self, asyncio_fn: Callable[[*ArgsT], Awaitable[T]], *args: *ArgsT) -> T:
        """Await `asyncio_fn(*args)` in an asyncio task of its own."""
        Validator(f"{self.name}.run").async_function("asyncio_fn", asyncio_fn)
        await trio.lowlevel.checkpoint_if_cancelled()
        return await BridgedCall(self._require_loop(), lambda: asyncio_fn(*args)).join()

    @watched
    async def call_trio(self, trio_fn: Callable[[*ArgsT], Awaitable[T]], *args: *ArgsT) -> T:
        """For asyncio code: await `trio_fn(*args)` in Trio. A publisher's sends need no help."""
        self._require_loop()
        if os.getpid() != self._pid:
            raise LifecycleError(f"{self.name} cannot reach Trio from a process made by a fork")
        return await PortalCall(
            self._token,
            functools.partial(trio_fn, *args),
            self._not_open_text(),
            nursery=self._nursery,
            context=contextvars.copy_context(),
        ).wait_in_loop()

    def wrap(self, asyncio_fn: Callable[P, Awaitable[T]]) -> Callable[P, Coroutine[Any, Any, T]]:
        """Return a Trio function with the same signature, such as a handler for a `Consumer`."""
        Validator(f"{self.name}.wrap").async_function("asyncio_fn", asyncio_fn)

        @functools.wraps(asyncio_fn, updated=())
        async def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
            # This is `run` without its check of the function, which was made above.
            await trio.lowlevel.checkpoint_if_cancelled()
            call = functools.partial(asyncio_fn, *args, **kwargs)
            return await BridgedCall(self._require_loop(), call).join()

        return wrapper

    def resource(
        self,
        factory: Callable[[], AbstractAsyncContextManager[T] | Awaitable[Any]],
        **options: Unpack[ComponentOptions],
    ) -> Resource[T]:
        """Return a `Resource` for an asyncio context manager. List it after this bridge."""
        Validator(f"{self.name}.resource").async_function("factory", factory)

        def open_resource() -> AbstractAsyncContextManager[T]:
            return open_asyncio_resource(self._require_loop(), factory)

        # `Resource` takes its default name from the function that it is given.
        open_resource.__name__ = name_of(factory)
        return Resource(open_resource, **options)

    def statistics(self) -> Statistics:
        """`active_jobs` counts the calls and resources on the loop."""
        loop = self._loop
        active = len(loop.unfinished_tasks()) + len(loop.loop_calls) if loop else 0
        return dataclasses.replace(super().statistics(), active_jobs=active)

    def _warn(self, event: str, children: Children, *, only_own: bool) -> None:
        if names := children.name_left_behind(only_own=only_own):
            logger.warning("%s: %s what bridged calls left running: %s", self.name, event, names)

    def _require_loop(self) -> LoopHandle:
        """Return the loop, or raise if it is not open. `Database` and `HttpServer` call this."""
        if self._loop is None:
            raise LifecycleError(self._not_open_text())
        return self._loop

    def _not_open_text(self) -> str:
        return f"{self.name} is not open; list it before whatever uses it"
