"""The one task that empties a buffer: on a timer, when a batch fills, and on request."""

import copy
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import trio

from .._core.component import Component
from .._core.logs import logger, worth_logging
from .._core.observations import Outcome, Stage
from .._core.supervision import Backoff
from .._core.threads import call_in_trio
from .._core.waiting import Changes
from ..aws import AwsError
from ..aws._errors import Code, outcome_of
from ._buffer import Buffer

T = TypeVar("T")

AFTER_ERROR = Backoff(0.5, limit=10)
# These blame the batch itself. Kept, it would block everything behind it for good.
HOPELESS = (
    "InvalidParameterException",
    "InvalidParameterValue",
    "InvalidParameterCombination",
    "MissingParameter",
    "RequestEntityTooLarge",
)


@dataclass
class Flush:
    """A flush that callers are waiting for."""

    ended: trio.Event = field(default_factory=trio.Event)
    error: AwsError | None = field(
        default_factory=lambda: AwsError("the close came before an answer", code=Code.TIMEOUT)
    )


class Courier(Generic[T]):
    """Hands batches to *put*, which returns how many of their events were rejected.

    Attributes:
        error: Why the batch that is now back in the buffer failed.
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
        self.last_outcome = Outcome.TIMEOUT
        self._owner = owner
        self._buffer = buffer
        self._put = put
        self._interval = interval
        self._token = trio.lowlevel.current_trio_token()
        self._changes = Changes()
        self._woken = False
        self._wanted: Flush | None = None
        self._failures = self._reported_drops = self._reports = 0

    async def run(self) -> None:
        """Send until `close`, and then flush once more."""
        try:
            await self._send_until_closing()
            error = await self._send_everything()
            self.last_outcome = outcome_of(error) if error else Outcome.SUCCESS
        finally:
            self.closing = True
            if self._wanted:
                self._wanted.ended.set()

    async def flush(self) -> None:
        flush = self._wanted = self._wanted or Flush()
        self._changes.notify()
        await flush.ended.wait()
        if flush.error:
            raise copy.copy(flush.error)

    def wake(self) -> None:
        """Say, from any thread, that a batch has filled."""
        if not self._woken:
            self._woken = True
            call_in_trio(self._token, self._changes.notify)

    def close(self) -> None:
        self.closing = True
        self._changes.notify()

    def _has_work(self) -> bool:
        self._woken = backing_off = self.error is not None
        filled = not backing_off and self._buffer.has_full_batch()
        return self.closing or self._wanted is not None or filled

    async def _send_until_closing(self) -> None:
        due = trio.current_time() + self._interval
        while True:
            with trio.move_on_at(due):
                await self._changes.wait_until(self._has_work)
            if self.closing:
                return
            was_failing = self.error is not None
            if self._wanted or trio.current_time() >= due:
                due = trio.current_time() + self._interval
                await self._send_everything()
            else:
                await self._send_batch()
            if self.error:
                due = trio.current_time() + AFTER_ERROR.delay(self._failures)
            elif was_failing:  # What came during the last try must not wait for the timer.
                due = trio.current_time()
            self._report_drops()

    async def _send_everything(self) -> AwsError | None:
        flush, self._wanted = self._wanted or Flush(), None
        left, error = self._buffer.entries(), None  # What comes later must not make it endless.
        try:
            while left > 0 and self._buffer.held:
                entries, failure = await self._send_batch()
                left = 0 if self.error else left - entries
                error = failure or error
            flush.error = error
        finally:
            flush.ended.set()
        return error

    async def _send_batch(self) -> tuple[int, AwsError | None]:
        batch = self._buffer.check_out()
        began, outcome, rejected, failure = trio.current_time(), Outcome.CANCELLED, None, None
        try:
            rejected, outcome = await self._put(batch.items), Outcome.SUCCESS
        except AwsError as error:
            outcome, failure = outcome_of(error), error
            rejected = batch.events if error.matches(*HOPELESS) else None
        finally:
            self._buffer.check_in(batch, rejected)
            seconds = trio.current_time() - began
            self._owner.observe(Stage.FLUSH, outcome, seconds=seconds, count=batch.events)
        self.error = failure if rejected is None else None
        self._failures = self._failures + 1 if failure else 0
        if failure and worth_logging(self._failures):
            text = "%s could not send %d events: %s"
            logger.warning(text, self._owner.name, batch.events, failure)
        return batch.entries, failure

    def _report_drops(self) -> None:
        if (dropped := self._buffer.dropped) > self._reported_drops:
            self._reported_drops, self._reports = dropped, self._reports + 1
            if worth_logging(self._reports):
                logger.warning("%s has dropped %d events so far", self._owner.name, dropped)
