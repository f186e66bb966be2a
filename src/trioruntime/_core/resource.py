"""Any context manager as a component."""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
)
from typing import Generic, TypeVar, Unpack

from .component import Component, ComponentOptions
from .errors import LifecycleError
from .settings import Settings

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
        settings = Settings(f"Resource {self.name!r}")
        if isinstance(factory, AbstractAsyncContextManager | AbstractContextManager):
            # Only its type is shown: the repr of a client may hold a secret.
            settings.refuse("factory", "a function that makes a context manager", type(factory))
        self._factory = settings.async_function("factory", factory)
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


class Owned(Resource[T]):
    """A context manager that was handed to an App ready made."""

    def __init__(self, manager: AbstractAsyncContextManager[T]) -> None:
        made_by = getattr(manager, "gen", type(manager))  # The generator, if it came from one.
        self.default_name = name_of(made_by).lower()
        super().__init__(lambda: manager)
