"""The one task that empties a buffer: on a timer, when a batch fills, and on request."""

import copy
import sys
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

import trio

from .. import Backoff, Component, Outcome, Stage
from ..aws import AwsError
from ..aws._errors import Code
from ..lowlevel import Notifier, RepeatedFault, call_in_trio, get_logger
from ._buffer import Buffer

logger = get_logger("trioruntime")

T = TypeVar("T")

# How long to wait before sending a failed batch again.
RETRY_BACKOFF = Backoff(0.5, limit=10)

# These errors say that the batch itself is invalid, so it is dropped. If it were put back, it would
# fail on every attempt and no later event would ever be sent.
PERMANENT_ERRORS = (
    "InvalidParameterException",
    "InvalidParameterValue",
    "InvalidParameterCombination",
    "MissingParameter",
)

# The limit on a batch's items while only the buffer's own limits apply.
UNLIMITED = sys.maxsize


def is_too_large(error: AwsError) -> bool:
    # A proxy or a load balancer gives the status alone, with no code.
    return error.status == 413 or error.matches("RequestEntityTooLarge")


class FlushRequest:
    """One flush of the whole buffer, whose result any number of callers may wait for."""

    def __init__(self) -> None:
        self._ended = trio.Event()
        self._error: AwsError | None = None

    def finish(self, error: AwsError | None) -> None:
        """Report that the flush ran to its end. *error* is its latest failure, if it had one."""
        self._error = error
        self._ended.set()

    def abort(self) -> None:
        """Report that the flusher stopped before this flush could end."""
        self.finish(AwsError("the close came before an answer", code=Code.TIMEOUT))

    async def wait(self) -> None:
        await self._ended.wait()
        if self._error:
            # Raising an exception changes its traceback, so each caller gets its own copy.
            raise copy.copy(self._error)


class Flusher(Generic[T]):
    """Takes batches from *buffer* and sends them, one at a time.

    Args:
        owner: The component in whose name it logs and observes.
        put: Sends one batch, and returns how many of its events were rejected.
        interval: The seconds between flushes of the whole buffer.

    Attributes:
        error: Why the latest batch failed, if that batch was put back for another attempt.
        closing: Whether `close` was called or `run` has ended. `flush` must not be called then,
            because no task might be left to answer it.
        last_outcome: How the flush after `close` went.
    """

    def __init__(
        self,
        owner: Component,
        buffer: Buffer[T],
        put: Callable[[list[T]], Awaitable[int]],
        interval: float,
    ) -> None:
        self.error: AwsError | None = None
        self.closing = False
        self.last_outcome = Outcome.TIMEOUT  # Stays so if the last flush is cancelled.
        self._owner = owner
        self._buffer = buffer
        self._put = put
        self._interval = interval
        self._token = trio.lowlevel.current_trio_token()
        self._notifier = Notifier()
        # While this is true, `wake` does nothing. Otherwise every event that is added to a full
        # buffer would schedule a call on Trio's thread.
        self._ignore_wakeups = False
        # The flush that has been requested and has not begun.
        self._next_request: FlushRequest | None = None
        self._consecutive_failures = 0
        # This is half of a batch that was too large. It doubles with each batch that is accepted.
        self._max_items = UNLIMITED
        # The buffer's count of dropped events when it was last read.
        self._drops_seen = 0
        self._drops = RepeatedFault(logger)
        self._failures = RepeatedFault(logger)
        self._splits = RepeatedFault(logger)

    async def run(self) -> None:
        """Send until `close` is called, and then flush once more."""
        try:
            await self._send_until_closing()
            error = await self._send_everything()
            self.last_outcome = error.outcome if error else Outcome.SUCCESS
        finally:
            self.closing = True
            if self._next_request:
                self._next_request.abort()

    async def flush(self) -> None:
        """Wait for a flush that begins after this call, and raise its error if it has one."""
        # A flush that has begun may not cover this caller's events, so only the next one is shared.
        if self._next_request is None:
            self._next_request = FlushRequest()
        request = self._next_request
        self._notifier.notify()
        await request.wait()

    def wake(self) -> None:
        """Say, from any thread, that a batch has filled."""
        # Two threads may both pass this check. That only causes one needless notification.
        if not self._ignore_wakeups:
            self._ignore_wakeups = True
            call_in_trio(self._token, self._notifier.notify)

    def close(self) -> None:
        """Make `run` begin its last flush, once any sending that is in progress has ended."""
        self.closing = True
        self._notifier.notify()

    def _has_work(self) -> bool:
        # After a failure, a full batch must wait for the backoff like everything else.
        backing_off = self.error is not None
        # The flag is reset before the buffer is read. In the other order, a thread could fill a
        # batch between the two steps, and its wakeup would be lost.
        self._ignore_wakeups = backing_off
        batch_is_ready = not backing_off and self._buffer.has_full_batch()
        return self.closing or self._next_request is not None or batch_is_ready

    async def _send_until_closing(self) -> None:
        next_flush_at = trio.current_time() + self._interval
        while True:
            with trio.move_on_at(next_flush_at):
                await self._notifier.wait_until(self._has_work)
            if self.closing:
                return
            was_failing = self.error is not None
            if self._next_request or trio.current_time() >= next_flush_at:
                next_flush_at = trio.current_time() + self._interval
                await self._send_everything()
            else:
                await self._send_batch()
            if self.error:
                delay = RETRY_BACKOFF.delay(self._consecutive_failures)
                next_flush_at = trio.current_time() + delay
            elif was_failing:
                # The retry succeeded. Events that were added while it ran are sent at once, and do
                # not wait for another interval.
                next_flush_at = trio.current_time()
            self._report_drops()

    async def _send_everything(self) -> AwsError | None:
        """Send what is in the buffer now, and return the latest failure if there was one."""
        request = self._next_request or FlushRequest()
        self._next_request = None
        # The entries are counted once, at the start. A flush that ran until the buffer was empty
        # would never end while other threads kept adding events.
        remaining = self._buffer.entries()
        latest_failure = None
        try:
            while remaining > 0 and self._buffer.buffered:
                entries, failure = await self._send_batch()
                remaining -= entries
                if failure:
                    latest_failure = failure
                if self.error:
                    break  # The batch is back in the buffer, and must wait for the backoff.
        except BaseException:
            request.abort()
            raise
        request.finish(latest_failure)
        return latest_failure

    async def _send_batch(self) -> tuple[int, AwsError | None]:
        """Send one batch. Return how many entries it took, and its error if it failed.

        A batch that is too large is put back to go in smaller ones, which is not a failure.
        """
        batch = self._buffer.check_out(self._max_items)
        began = trio.current_time()
        outcome = Outcome.CANCELLED  # Stays so unless the call returns or fails.
        rejected = None  # If it stays so, `check_in` puts the batch back.
        failure = None
        try:
            rejected = await self._put(batch.items)
            outcome = Outcome.SUCCESS
        except AwsError as error:
            outcome = error.outcome
            failure = error
            cannot_be_split = is_too_large(error) and len(batch.items) == 1
            if cannot_be_split or error.matches(*PERMANENT_ERRORS):
                rejected = batch.events
        finally:
            self._buffer.check_in(batch, rejected)
            seconds = trio.current_time() - began
            self._owner.observe(Stage.FLUSH, outcome, seconds=seconds, count=batch.events)

        was_put_back = rejected is None
        if was_put_back and failure and is_too_large(failure):
            self._halve_batches(len(batch.items), failure)
            return 0, None
        self.error = failure if was_put_back else None
        if failure:
            self._consecutive_failures += 1
            text = "%s could not send %d events: %s"
            self._failures.warning(text, self._owner.name, batch.events, failure)
        else:
            self._consecutive_failures = 0
            self._max_items = min(2 * self._max_items, UNLIMITED)
        return batch.entries, failure

    def _halve_batches(self, refused_items: int, error: AwsError) -> None:
        self.error = None  # The smaller batches go at once, with no backoff.
        self._max_items = refused_items // 2
        text = "%s is splitting a batch that was too large: %s"
        self._splits.warning(text, self._owner.name, error)

    def _report_drops(self) -> None:
        dropped = self._buffer.dropped
        if dropped > self._drops_seen:
            self._drops_seen = dropped
            self._drops.warning("%s has dropped %d events in all", self._owner.name, dropped)
