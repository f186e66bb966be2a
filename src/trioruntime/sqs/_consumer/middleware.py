"""Runs the middleware around a handler, and notes each failure that a middleware absorbs."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from ..._core.completion import was_cut_short
from ..._core.unawaited import check_finished_handler, raise_if_unfinished
from ..._messaging.message import DELETE, Message
from ..._messaging.routes import Middleware
from ...lowlevel import split_failure, watched
from .lease import Lease


class Chain:
    """One call of *handle* for *batch*, inside all of *middleware*. The first is the outermost.

    Attributes:
        failures: For each message, the error with which its latest `call_next` ended, if it did.
            Once `run` has returned, it also has those that an error may have kept from the handler.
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
        # For each message that the handler has returned for, whether it gave way to the stop.
        self._gave_way: dict[Lease, bool] = {}

    async def run(self, given: Any) -> None:
        """Run the middleware and the handler, for a message or a list."""
        await self.run_from(0, given)
        for lease in self._batch:
            if lease not in self._gave_way and self.failures:
                self.failures.setdefault(lease, next(iter(self.failures.values())))
            elif self._gave_way.get(lease) and lease.given is DELETE:
                # The middleware could not see that the handler had left its work unfinished.
                lease.replace_given(None)

    async def run_from(self, depth: int, given: Any) -> None:
        """Run the middleware from *depth* on, and the handler."""
        known = self._leases_in(given)
        if self.failures and known:
            for lease in known:
                self.failures.pop(lease, None)
        # If it is not known which messages this is for, a failure is that of them all.
        leases = self._batch if known is None else known
        try:
            if depth < len(self._middleware):
                layer = Layer(self, given, depth + 1)
                result = await self._middleware[depth](given, layer.call_next)
            else:
                result = await self._handle(given)
                saw_stop = any(lease.saw_stopping for lease in leases)
                for lease in leases:
                    self._gave_way[lease] = saw_stop and lease.given is None
            # The outer middleware must see these failures too, because it may record a success.
            raise_if_unfinished(result)
            del result
            await check_finished_handler()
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
            # The messages share one error, which shows that they shared the call.
            cancelled = _cancelled()
            for lease in leases:
                self.failures.setdefault(lease, cancelled)

    def _leases_in(self, given: Any) -> list[Lease] | None:
        """Return the messages that *given* stands for, if known. They may be only some."""
        if len(self._batch) == 1:
            return self._batch
        members = given if isinstance(given, list | tuple) else [given]
        deliveries = [each._delivery for each in members if isinstance(each, Message)]
        leases = [each for each in deliveries if isinstance(each, Lease)]
        return leases if len(leases) == len(members) else None


class Layer:
    """What one middleware calls to run the rest."""

    name = "middleware"

    def __init__(self, chain: Chain, given: Any, depth: int) -> None:
        self._chain = chain
        self._given = given
        self._depth = depth

    @watched
    async def call_next(self, message: Any = ..., /) -> None:
        await self._chain.run_from(self._depth, self._given if message is ... else message)


def _cancelled() -> TimeoutError:
    return TimeoutError("middleware cancelled the handler, as by a timeout, and then returned")
