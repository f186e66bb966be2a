"""The poll stage: receives messages, and only as many as there is room for."""

import math

import trio

from .._core.logs import logger, worth_logging
from .._core.observations import Outcome, Stage
from .._core.supervision import Backoff
from ..aws import AwsError
from ..aws._errors import outcome_of
from ._leases import Lease
from ._pipeline import Pipeline
from ._wire import MAX_BATCH

MOST_POLLS = 100
REPLY_TIMEOUT = 10  # On top of the poll's own wait.
LINGER = (
    0.02  # For ten free slots. Asking for each slot as it comes free costs five times the calls.
)
LEAST_IDLE_INTERVAL = 0.25  # Keeps short polls of an empty queue from spinning.
AFTER_ERROR = Backoff(0.2, limit=10)


class Poller:
    """Keeps one poll open when the queue is idle, and more while they come back full.

    A poll takes its slots before it asks, and the invoke stage hands them back with `free`.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._queue = pipeline.queue.trying_once(pipeline.options.wait_time + REPLY_TIMEOUT)
        self._changes = pipeline.leases.changes
        self._free = pipeline.options.capacity
        self._worth_asking = min(MAX_BATCH, self._free)
        self._open = 0
        self._allowed = 1
        self._failures = 0
        self._not_before = -math.inf
        self._asking = trio.CancelScope()
        self._polling = trio.CancelScope()

    async def run(self, received: trio.MemorySendChannel[list[Lease]]) -> None:
        """Poll until `stop`, and close *received* once the last poll has ended."""
        with received, self._polling:
            async with trio.open_nursery() as nursery:
                with self._asking:
                    while True:
                        slots = await self._take_slots()
                        self._open += 1
                        nursery.start_soon(self._poll, slots, received)

    def stop(self) -> None:
        self._asking.cancel()
        if not self._pipeline.options.finish_polls:
            self._polling.cancel()

    def free(self, slots: int) -> None:
        self._free += slots
        self._changes.notify()

    def _may_ask(self) -> bool:
        pipeline = self._pipeline
        held_back = pipeline.leases.backed_up or pipeline.stopping.is_set()
        return (
            self._free > 0
            and self._open < self._allowed
            and pipeline.gate.is_open
            and not held_back
        )

    async def _take_slots(self) -> int:
        while True:
            await self._changes.wait_until(self._may_ask)
            if self._free < self._worth_asking:
                with trio.move_on_after(LINGER):
                    await self._changes.wait_until(lambda: self._free >= self._worth_asking)
            if self._not_before > trio.current_time():
                await trio.sleep_until(self._not_before)
            elif self._may_ask():
                slots = min(self._free, MAX_BATCH)
                self._free -= slots
                return slots

    async def _poll(self, slots: int, received: trio.MemorySendChannel[list[Lease]]) -> None:
        pipeline, began = self._pipeline, trio.current_time()
        wait, outcome = pipeline.options.wait_time, Outcome.CANCELLED
        try:
            messages = await self._queue.receive(slots, wait, pipeline.visibility)
            outcome = Outcome.SUCCESS
        except AwsError as error:
            outcome = outcome_of(error)
            self._back_off(error)
        else:
            self._adapt(slots, len(messages), began)
            if leases := pipeline.leases.admit(messages, began):
                received.send_nowait(leases)
                slots -= len(leases)
        finally:
            if outcome is Outcome.CANCELLED:
                pipeline.aborted_polls_end = max(pipeline.aborted_polls_end, began + wait)
            pipeline.observe(Stage.POLL, outcome, seconds=trio.current_time() - began)
            self._open -= 1
            self.free(slots)

    def _adapt(self, asked: int, got: int, began: float) -> None:
        if self._failures:
            logger.info("%s is polling again", self._pipeline.name)
        self._failures, self._pipeline.poll_error = 0, None
        if got:
            self._pipeline.observe(Stage.RECEIVE, Outcome.SUCCESS, count=got)
            self._allowed = min(MOST_POLLS, max(1, self._allowed + (1 if got == asked else -1)))
        else:
            self._allowed = 1
            self._not_before = max(self._not_before, began + LEAST_IDLE_INTERVAL)

    def _back_off(self, error: AwsError) -> None:
        self._allowed, self._pipeline.poll_error = 1, str(error)
        now = trio.current_time()
        if self._failures and now < self._not_before:  # Polls that fail together count once.
            return
        self._failures += 1
        self._not_before = now + AFTER_ERROR.delay(self._failures)
        if worth_logging(self._failures):
            text = "%s could not poll (%d in a row), and will keep trying: %s"
            logger.warning(text, self._pipeline.name, self._failures, error)
