"""What logs and metrics share as components: their settings, and the order of their close."""

import abc
import copy
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar, Unpack

import trio

from .._core.component import ComponentOptions
from .._core.errors import LifecycleError
from .._core.health import Statistics
from .._core.logs import logger
from .._core.settings import Settings
from .._core.states import StopReason
from ..aws import AwsClient, AwsComponent
from ._buffer import Buffer
from ._courier import Courier
from ._shutdown import (
    ShutdownFlushTimeout,
    ShutdownObservation,
    ShutdownObserver,
    ShutdownOutcome,
    ShutdownPolicy,
)

T = TypeVar("T")

ATTEMPTS = 3  # Few enough that a last flush that fails does so before its timeout.


@dataclass(frozen=True, kw_only=True)
class ShippingStatistics(Statistics):
    """Every event so far is in `sent_events`, `buffered_events` or `dropped_events`.

    Attributes:
        truncated_events: Log lines that were cut to CloudWatch's limit.
    """

    sent_events: int = 0
    truncated_events: int = 0


class Shipper(AwsComponent, abc.ABC, Generic[T]):
    """A component that sends the contents of `_buffer` through `_put`."""

    _buffer: Buffer[T]

    def __init__(
        self,
        *,
        aws: AwsClient | None,
        flush_interval: float,
        shutdown_flush_timeout: float,
        shutdown_policy: str,
        shutdown_observers: Iterable[ShutdownObserver],
        **options: Unpack[ComponentOptions],
    ) -> None:
        super().__init__(aws=aws, **options)
        self._settings = settings = Settings.of(self)
        self.flush_timeout = settings.positive("shutdown_flush_timeout", shutdown_flush_timeout)
        self._interval = settings.positive("flush_interval", flush_interval)
        self._policy = settings.choice("shutdown_policy", shutdown_policy, ShutdownPolicy)
        self._shutdown_observers = settings.observers("shutdown_observers", shutdown_observers)
        self._courier: Courier[T] | None = None

    @abc.abstractmethod
    async def _put(self, aws: AwsClient, items: list[T]) -> int:
        """Send one batch, and return how many of its events were rejected."""

    async def _prepare(self, aws: AwsClient) -> None:
        """Do what must be done within the start timeout."""

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        flushed = ShutdownOutcome.FAILURE
        try:
            async with self.open_client() as aws, trio.open_nursery() as nursery:
                await self._prepare(aws)
                put = partial(self._put, aws.with_options(attempts=ATTEMPTS))
                courier = self._courier = Courier(self, self._buffer, put, self._interval)
                nursery.start_soon(courier.run, name=f"{self.name} courier")
                yield
                courier.close()
                nursery.cancel_scope.deadline = trio.current_time() + self.flush_timeout
            flushed = ShutdownOutcome(courier.last_outcome)
        finally:
            final = self._give_final_account(flushed)
        timed_out = final.outcome is ShutdownOutcome.TIMEOUT
        if timed_out and self._policy is ShutdownPolicy.RAISE_ON_TIMEOUT:
            text = f"{self.name} ran out of time with {final.pending} events unsent"
            raise ShutdownFlushTimeout(text)

    async def flush(self) -> None:
        """Send all that is in the buffer now. If this is cancelled, the sending goes on.

        Raises:
            AwsError: A batch failed. It is back in the buffer, unless it can never succeed.
            LifecycleError: The component is not open.
        """
        if self._courier is None or self._courier.closing:
            raise LifecycleError(f"{self.name} is not open, so it cannot flush")
        await self._courier.flush()

    async def check(self) -> None:
        """Raise if the latest batch failed."""
        if self._courier and self._courier.error:
            raise copy.copy(self._courier.error)

    def statistics(self) -> ShippingStatistics:
        with self._buffer.lock:
            return ShippingStatistics(
                state=self.state,
                buffered_events=self._buffer.held + self._buffer.checked_out,
                dropped_events=self._buffer.dropped,
                sent_events=self._buffer.sent,
                truncated_events=self._buffer.truncated,
            )

    def _give_final_account(self, flushed: ShutdownOutcome) -> ShutdownObservation:
        cancelled = self.stop_reason is StopReason.CANCELLED
        with self._buffer.lock:
            self._buffer.closed = True
            final = ShutdownObservation(
                outcome=ShutdownOutcome.CANCELLED if cancelled else flushed,
                pending=self._buffer.held,
                dropped=self._buffer.held + self._buffer.dropped,
            )
        if final.dropped:
            text = "%s's last flush ended in %s, with %d events unsent and %d dropped in all"
            logger.warning(text, self.name, flushed, final.pending, final.dropped)
        for observer in self._shutdown_observers:
            try:
                observer(final)
            except Exception:
                logger.exception("A shutdown observer of %s failed", self.name)
        return final
