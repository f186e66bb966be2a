"""Any context manager as a component."""

import inspect
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
)
from functools import partial
from typing import Generic, TypeVar, Unpack

import trio

from .component import Component, ComponentOptions
from .errors import LifecycleError
from .validation import Validator

T = TypeVar("T")
Manager = AbstractAsyncContextManager[T] | AbstractContextManager[T]


def name_of(fn: object) -> str:
    """Return a default name for a component that is built around *fn*."""
    name: str = getattr(getattr(fn, "func", fn), "__name__", "")
    return "" if name == "<lambda>" else name


class Resource(Component, Generic[T]):
    """Owns the context manager that *factory* returns, from the start until the close.

    The factory may be async. A plain context manager is entered on the event loop, so it should
    be quick.
    """

    def __init__(
        self,
        factory: Callable[[], Manager[T] | Awaitable[Manager[T]]],
        **options: Unpack[ComponentOptions],
    ) -> None:
        self.default_name = self.default_name or name_of(factory).lower()
        super().__init__(**options)
        validator = Validator(f"Resource {self.name!r}")
        if isinstance(factory, AbstractAsyncContextManager | AbstractContextManager):
            # Only its type is shown: the repr of a client may hold a secret.
            validator.refuse("factory", "a function that makes a context manager", type(factory))
        self._factory = validator.async_function("factory", factory)
        # This holds the value while it is open. It is a list because the value may be `None`.
        self._held: list[T] = []

    @property
    def value(self) -> T:
        """What entering the context manager gave. A `LifecycleError` unless it is open."""
        if not self._held:
            raise LifecycleError(f"{self.name} is not open; list it before whatever uses it")
        return self._held[0]

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        made = self._factory()
        manager = await made if inspect.iscoroutine(made) else made
        async with AsyncExitStack() as stack:
            if isinstance(manager, AbstractAsyncContextManager):
                self._held.append(await stack.enter_async_context(manager))
            elif isinstance(manager, AbstractContextManager):
                self._held.append(stack.enter_context(manager))
            else:
                raise TypeError(
                    f"the factory must return a context manager, not a {type(manager).__name__}; "
                    "contextlib.closing makes one of anything with a close method"
                )
            stack.callback(self._held.clear)
            yield


class ContextManagerResource(Resource[T]):
    """A context manager that was handed to an App ready made."""

    def __init__(self, manager: Manager[T]) -> None:
        # A context manager from `contextlib` is named after its generator.
        made_by = getattr(manager, "gen", type(manager))
        self.default_name = name_of(made_by).lower()
        if isinstance(manager, AbstractAsyncContextManager):
            super().__init__(lambda: manager)
        else:
            super().__init__(lambda: _hold_in_thread(manager))


@asynccontextmanager
async def _hold_in_thread(manager: AbstractContextManager[T]) -> AsyncIterator[T]:
    """Enter and leave *manager* in one thread, since a lock, say, belongs to its thread."""
    send_value, receive_value = trio.open_memory_channel[T](1)
    may_leave = threading.Event()

    def hold() -> None:
        with manager as value:
            trio.from_thread.run_sync(send_value.send_nowait, value)
            may_leave.wait()

    # The thread lasts as long as the App, so it must not take one of Trio's 40 shared tokens.
    run_in_thread = partial(trio.to_thread.run_sync, limiter=trio.CapacityLimiter(1))
    async with trio.open_nursery() as nursery:
        nursery.start_soon(run_in_thread, hold)
        try:
            yield await receive_value.receive()
        finally:
            may_leave.set()
