"""Runs the middleware around a handler, and notes each failure that a middleware absorbs."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from ..._core.completion import was_cut_short
from ..._core.unawaited import raise_if_await_forgotten, raise_if_unfinished, watched
from ...lowlevel import split_failure
from .._handlers.routes import Middleware
from .._message import DELETE, Message
from .lease import Lease


class Chain:
    """One call of *handle* for *batch*, inside all of *middleware*. The first is the outermost.

    Attributes:
        failures: For each message, the error with which its latest `call_next` ended, if it did.
    """

    def __init__(
        self,
        middleware: Sequence[Middleware],
        handle: Callable[[Any], Awaitable[object]],
        batch: list[Lease],
    ) -> None:
        self.failures: dict[Lease, BaseException] = {}
        self._middleware = middleware
        self._handle = handle
        self._batch = batch

    async def run(self, given: Any, depth: int = 0) -> None:
        """Run the middleware from *depth* on, and the handler, for a message or a list."""
        leases = self._leases_in(given)
        if self.failures:
            for lease in leases:
                self.failures.pop(lease, None)
        try:
            if depth < len(self._middleware):
                layer = Layer(self, given, depth + 1)
                result = await self._middleware[depth](given, layer.call_next)
            else:
                result = await self._handle(given)
            # The outer middleware must see these failures too, because it may record a success.
            raise_if_unfinished(result)
            del result
            raise_if_await_forgotten()
        except BaseException as raised:
            error = split_failure(raised)[1] or _cancelled()
            for lease in leases:
                self.failures[lease] = error
                if lease.given is DELETE:
                    # An `ack()` is void once the code that called it has raised.
                    lease.replace_given(None)
            del error
            raise
        if depth and was_cut_short():
            for lease in leases:
                self.failures.setdefault(lease, _cancelled())

    def _leases_in(self, given: Any) -> list[Lease]:
        """Return the messages that *given* stands for. Middleware may pass on only some."""
        if isinstance(given, list) and all(isinstance(each, Message) for each in given):
            leases = [each._delivery for each in given]
            if all(isinstance(each, Lease) for each in leases):
                return leases
        return self._batch


class Layer:
    """What one middleware calls to run the rest."""

    name = "middleware"

    def __init__(self, chain: Chain, given: Any, depth: int) -> None:
        self._chain = chain
        self._given = given
        self._depth = depth

    @watched
    async def call_next(self, message: Any = ..., /) -> None:
        await self._chain.run(self._given if message is ... else message, self._depth)


def _cancelled() -> TimeoutError:
    return TimeoutError("middleware cancelled the handler, as by a timeout, and then returned")
