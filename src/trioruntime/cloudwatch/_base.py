"""What `CloudWatchLogs` and `CloudWatchMetrics` share: their settings and their last flush."""

import abc
import copy
import enum
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar, Unpack

import trio

from .. import ComponentOptions, LifecycleError, ShutdownError, Statistics, StopReason
from ..aws import AwsClient, AwsComponent, AwsError
from ..aws._errors import Code
from ..lowlevel import Validator, current_deadline, get_logger, watched
from ._buffer import Buffer
from ._flusher import Flusher

logger = get_logger("trioruntime")

T = TypeVar("T")

# How often the client tries each batch. The number is low so that a last flush that keeps failing
# ends with its error before `shutdown_flush_timeout` runs out.
MAX_ATTEMPTS = 3

# The errors that come from the process's own settings, and so cannot pass with time.
SETTINGS_ERRORS = (Code.NO_REGION, Code.BAD_CONFIGURATION, Code.NO_CREDENTIALS, Code.CREDENTIALS)

# How many seconds the start waits for the settings and the credentials, before it goes on anyway.
SETTINGS_TIMEOUT = 10

# The most seconds that the last flush leaves for closing the client and telling the observers.
TIME_AFTER_FLUSH = 0.1


async def check_settings(aws: AwsClient, service: str) -> None:
    """Raise `AwsError` if the settings can never reach *service*. Nothing is sent to AWS."""
    try:
        # A real call would make the start depend on CloudWatch being up.
        await aws.with_options(timeout=SETTINGS_TIMEOUT).prepare(service)
    except AwsError as error:
        if error.matches(*SETTINGS_ERRORS) and not error.retryable:
            raise


class ShutdownPolicy(enum.StrEnum):
    """What happens when the last flush runs out of time."""

    WARN_AND_CONTINUE = "warn_and_continue"
    RAISE_ON_TIMEOUT = "raise_on_timeout"


class ShutdownOutcome(enum.StrEnum):
    """How the last flush ended. It is CANCELLED, however it went, if the caller had cancelled."""

    SUCCESS = "success"
    TIMEOUT = "timeout"
    FAILURE = "failure"
    CANCELLED = "cancelled"


@dataclass(frozen=True, kw_only=True)
class ShutdownObservation:
    """What was left when the component closed.

    Attributes:
        pending: The events that were still in the buffer at the close.
        dropped: Every event that will never be sent: those, and any that were lost earlier.
    """

    outcome: ShutdownOutcome
    pending: int
    dropped: int


ShutdownObserver = Callable[[ShutdownObservation], object]


class ShippingOptions(ComponentOptions, total=False):
    """The options that `CloudWatchLogs` and `CloudWatchMetrics` take for their last flush.

    Attributes:
        shutdown_flush_timeout: The seconds for the last flush, on top of `close_timeout`.
            The default is 5, or less if the grace period leaves less.
        shutdown_policy: Whether it is an error if that runs out. By default it is not.
        shutdown_observers: Callables that are given the `ShutdownObservation`.
    """

    shutdown_flush_timeout: float | None
    shutdown_policy: ShutdownPolicy | str
    shutdown_observers: Iterable[ShutdownObserver]


class ShutdownFlushTimeout(ShutdownError):
    """The last flush ran out of time under `RAISE_ON_TIMEOUT`. Everything has been closed."""


@dataclass(frozen=True, kw_only=True)
class ShippingStatistics(Statistics):
    """Every event so far is in `sent_events`, `buffered_events` or `dropped_events`.

    Attributes:
        truncated_events: Log lines that were cut to CloudWatch's limit.
    """

    sent_events: int = 0
    truncated_events: int = 0


class BufferedComponent(AwsComponent, abc.ABC, Generic[T]):
    """A component that buffers events, and sends them in batches from a background task.

    A subclass creates `_buffer` in its `__init__`, and implements `_prepare` and `_put`.
    """

    flush_timeout = 5.0
    _buffer: Buffer[T]

    def __init__(
        self,
        *,
        aws: AwsClient | None,
        flush_interval: float,
        shutdown_flush_timeout: float | None = None,
        shutdown_policy: str = ShutdownPolicy.WARN_AND_CONTINUE,
        shutdown_observers: Iterable[ShutdownObserver] = (),
        **options: Unpack[ComponentOptions],
    ) -> None:
        super().__init__(aws=aws, **options)
        validator = Validator(self)
        # The stop reserves the instance's timeout in full, and shrinks the class's to fit.
        if shutdown_flush_timeout is not None:
            self.flush_timeout = validator.positive(
                "shutdown_flush_timeout", shutdown_flush_timeout
            )
        self._interval = validator.positive("flush_interval", flush_interval)
        self._policy = validator.choice("shutdown_policy", shutdown_policy, ShutdownPolicy)
        self._shutdown_observers = validator.observers("shutdown_observers", shutdown_observers)
        self._flusher: Flusher[T] | None = None

    @abc.abstractmethod
    async def _put(self, aws: AwsClient, items: list[T]) -> int:
        """Send one batch, and return how many of its events were rejected."""

    @abc.abstractmethod
    async def _prepare(self, aws: AwsClient) -> None:
        """Make any calls that must succeed before the component counts as started."""

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        flush_outcome = ShutdownOutcome.FAILURE  # Stays so if the block below raises.
        try:
            # The flusher runs under `open` and not in `work`, so it is still sending while the
            # other components stop and log.
            async with self.open_client() as aws, trio.open_nursery() as nursery:
                await self._prepare(aws)
                put = partial(self._put, aws.with_options(attempts=MAX_ATTEMPTS))
                flusher = Flusher(self, self._buffer, put, self._interval)
                self._flusher = flusher
                nursery.start_soon(flusher.run, name=f"{self.name} flusher")
                yield
                # Leaving the nursery waits for the last flush, until this deadline.
                flusher.close()
                nursery.cancel_scope.deadline = self._last_flush_deadline()
            flush_outcome = ShutdownOutcome(flusher.last_outcome)
        finally:
            observation = self._close_buffer(flush_outcome)
        timed_out = observation.outcome is ShutdownOutcome.TIMEOUT
        if timed_out and self._policy is ShutdownPolicy.RAISE_ON_TIMEOUT:
            raise ShutdownFlushTimeout(
                f"{self.name} ran out of time with {observation.pending} events unsent"
            )

    @watched
    async def flush(self) -> None:
        """Send all that is in the buffer now. If this is cancelled, the sending goes on.

        Raises:
            AwsError: A batch failed. It is back in the buffer, unless it can never succeed.
            LifecycleError: The component is not open.
        """
        if self._flusher is None or self._flusher.closing:
            raise LifecycleError(f"{self.name} is not open, so it cannot flush")
        await self._flusher.flush()

    async def check(self) -> None:
        """Raise if the latest batch failed."""
        if self._flusher and self._flusher.error:
            # Raising an exception changes its traceback, so each caller gets its own copy.
            raise copy.copy(self._flusher.error)

    def statistics(self) -> ShippingStatistics:
        # The lock makes the counts add up, although other threads may be adding events.
        with self._buffer.lock:
            return ShippingStatistics(
                state=self.state,
                buffered_events=self._buffer.buffered + self._buffer.checked_out,
                dropped_events=self._buffer.dropped,
                sent_events=self._buffer.sent,
                truncated_events=self._buffer.truncated,
            )

    def _last_flush_deadline(self) -> float:
        """Return when the last flush must end, so that the close itself is never cancelled."""
        now = trio.current_time()
        left = max(0, current_deadline() - now)
        # This comes out of the time for closing, so the flush keeps its own time if it can.
        kept = min(TIME_AFTER_FLUSH, self.close_timeout / 2, left / 4)
        return now + min(self.flush_timeout, left - kept)

    def _close_buffer(self, flush_outcome: ShutdownOutcome) -> ShutdownObservation:
        """Stop accepting events, and report and return the final counts."""
        cancelled = self.stop_reason is StopReason.CANCELLED
        # The lock is held across both steps, so the counts are those at the moment of closing.
        with self._buffer.lock:
            self._buffer.close()
            observation = ShutdownObservation(
                outcome=ShutdownOutcome.CANCELLED if cancelled else flush_outcome,
                pending=self._buffer.buffered,
                dropped=self._buffer.buffered + self._buffer.dropped,
            )
        if observation.dropped:
            logger.warning(
                "%s's last flush ended in %s, with %d events unsent and %d dropped in all",
                self.name,
                flush_outcome,
                observation.pending,
                observation.dropped,
            )
        for observer in self._shutdown_observers:
            try:
                observer(observation)
            except Exception:
                logger.exception("A shutdown observer of %s failed", self.name)
        return observation
