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
from ._rate import Pace
from ._wire import MAX_BATCH

MOST_POLLS = 100
REPLY_TIMEOUT = 10  # On top of the poll's own wait.
LINGER = 0.02  # For ten free slots. Asking for each as it comes free costs five times the calls.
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
        rate = pipeline.options.rate_limit
        self._pace = Pace(rate) if rate else None
        self._most_at_once = self._pace.most_at_once if self._pace else MAX_BATCH
        self._most_polls = min(MOST_POLLS, self._pace.most_polls) if self._pace else MOST_POLLS
        self._worth_asking = min(self._most_at_once, self._free)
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
                        self._pipeline.open_polls += 1
                        if self._pace:
                            self._pace.ask(slots, trio.current_time())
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
            and pipeline.open_polls < self._allowed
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
            elif self._pace and self._pace.next_at > trio.current_time():
                await self._wait_for(self._pace)
            elif self._may_ask():
                slots = min(self._free, self._most_at_once)
                self._free -= slots
                return slots

    async def _wait_for(self, pace: Pace) -> None:
        with trio.move_on_at(next_at := pace.next_at):
            await self._changes.wait_until(lambda: pace.next_at < next_at)

    async def _poll(self, slots: int, received: trio.MemorySendChannel[list[Lease]]) -> None:
        pipeline, began = self._pipeline, trio.current_time()
        wait, outcome, asked, got = pipeline.options.wait_time, Outcome.CANCELLED, slots, 0
        try:
            messages = await self._queue.receive(slots, wait, pipeline.visibility)
            outcome = Outcome.SUCCESS
        except AwsError as error:
            outcome = outcome_of(error)
            self._back_off(error)
        else:
            got = len(messages)
            self._adapt(slots, got, began)
            if leases := pipeline.leases.admit(messages, began):
                received.send_nowait(leases)
                slots -= len(leases)
        finally:
            if outcome is Outcome.CANCELLED:
                pipeline.aborted_polls_end = max(pipeline.aborted_polls_end, began + wait)
            pipeline.observe(Stage.POLL, outcome, seconds=trio.current_time() - began)
            pipeline.open_polls -= 1
            pipeline.release_if_paused()
            if self._pace:
                self._pace.settle(asked, got, began, trio.current_time())
            self.free(slots)

    def _adapt(self, asked: int, got: int, began: float) -> None:
        if self._failures:
            logger.info("%s is polling again", self._pipeline.name)
        self._failures, self._pipeline.poll_error = 0, None
        if got:
            self._pipeline.observe(Stage.RECEIVE, Outcome.SUCCESS, count=got)
            change = 1 if got == asked else -1
            self._allowed = min(self._most_polls, max(1, self._allowed + change))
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
