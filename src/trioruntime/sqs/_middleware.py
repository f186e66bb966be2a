"""Async functions that stand around a handler."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol


class CallNext(Protocol):
    """Runs the rest of the middleware and the handler, for the same message unless given one."""

    async def __call__(self, message: Any = ..., /) -> None: ...


Middleware = Callable[[Any, CallNext], Awaitable[object]]


async def call_through(
    middleware: Sequence[Middleware], handle: Callable[[Any], Awaitable[object]], message: Any
) -> None:
    """Call *handle* inside all of *middleware*, of which the first is the outermost."""

    async def call_next(message: Any = message, /) -> None:
        await call_through(middleware[1:], handle, message)

    await (middleware[0](message, call_next) if middleware else handle(message))
