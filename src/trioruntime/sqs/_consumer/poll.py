"""The poll stage, which receives messages, and only as many as there are free slots for."""

import math
import uuid
from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

import trio

from ... import Backoff, Outcome, Stage
from ..._messaging.wire import MAX_BATCH
from ...aws import AwsError
from ...lowlevel import RepeatedFault, get_logger
from .capacity import Slots
from .context import RECEIVES_PER_TURN
from .idle import IdleWatch
from .lease import Lease
from .parts import ConsumerParts
from .stalls import Stalls
from .workers import Worker, WorkerPool

logger = get_logger("trioruntime")

# The most receive calls that one consumer keeps open at a time.
MAX_POLLS = 100

# The seconds that SQS has to answer a poll, on top of the poll's own wait time.
REPLY_TIMEOUT = 10

# How long a poll waits for ten free slots. Polling for each slot as it frees up makes five times
# as many calls.
FULL_BATCH_WAIT = 0.02

# The least time from the start of an empty poll to the start of the next. Without it, short polls
# of an empty queue would spin.
MIN_IDLE_INTERVAL = 0.25

# The delay after polls that failed.
RETRY_BACKOFF = Backoff(0.2, limit=10)

# Under a rate limit, later polls may make up for this many seconds of a slow receive.
MAX_CATCH_UP = 0.25

# The seconds for which SQS remembers the attempt ID of a receive from a FIFO queue.
ATTEMPT_ID_LIFETIME = 300


class Attempt(NamedTuple):
    """A receive from a FIFO queue. Repeating its `id` recovers the messages of a lost reply."""

    id: str
    slots: int
    repeat_until: float


class RateLimiter:
    """Spaces polls so that *rate* messages arrive each second. No I/O happens here.

    Each poll is charged for the messages that it asks for. Those that don't arrive are credited
    back when it ends.

    Attributes:
        next_at: When the next poll may begin.
        max_messages: How many messages one poll may ask for, which is a tenth of a second's worth.
        max_polls: How many polls may be open. They ask for about half a second's worth in all,
            which bounds the burst when an idle queue fills.
    """

    def __init__(self, rate: float) -> None:
        self.next_at = -math.inf
        self.max_messages = min(MAX_BATCH, math.ceil(rate / 10))
        self.max_polls = math.ceil(rate / 2 / self.max_messages)
        self._rate = rate

    def poll_began(self, asked: int, now: float) -> None:
        self.next_at = max(self.next_at, now) + asked / self._rate

    def poll_ended(self, asked: int, arrived: int, began: float, now: float) -> None:
        self.next_at -= (asked - arrived) / self._rate
        if now - began > MAX_CATCH_UP:
            # The poll waited for its messages, so they are charged from when they arrived.
            self.next_at = max(self.next_at, now - MAX_CATCH_UP) + arrived / self._rate


class Poller:
    """Keeps one poll open while the queue is idle, and more while polls come back full.

    Args:
        screen: Is given the messages of each receive at once, and returns those to pass on.
        on_closed_poll: Is called when a poll ends while the gates allow no further one.
    """

    _received: trio.MemorySendChannel[list[Lease]]
    _workers: WorkerPool[int]

    def __init__(
        self,
        parts: ConsumerParts,
        *,
        slots: Slots,
        idle: IdleWatch | None,
        screen: Callable[[list[Lease]], list[Lease]],
        on_closed_poll: Callable[[], None],
        stopping: trio.Event,
    ) -> None:
        context = parts.context
        options = context.options
        self._context = context
        self._leases = parts.leases
        self._polls = parts.polls
        self._gates = parts.gates
        self._tries = parts.tries
        self._changed = parts.may_poll_changed
        self._slots = slots
        self._idle = idle
        self._screen = screen
        self._on_closed_poll = on_closed_poll
        self._stopping = stopping
        self._queue = context.queue.trying_once(options.wait_time + REPLY_TIMEOUT)
        self._stalls = Stalls(context.visibility)
        rate = options.receive_rate
        self._rate_limiter = RateLimiter(rate) if rate else None
        self._max_messages = MAX_BATCH
        self._max_polls = MAX_POLLS
        if self._rate_limiter:
            self._max_messages = self._rate_limiter.max_messages
            self._max_polls = min(MAX_POLLS, self._rate_limiter.max_polls)
        self._full_batch = min(self._max_messages, options.slots)
        # How many polls may be open at present. It follows the queue's load, up to `_max_polls`.
        self._allowed_polls = 1
        self._failures_in_a_row = 0
        self._fault = RepeatedFault(logger)
        # A poll takes one of these before it adds one, so there are at most `_max_polls`.
        self._failed_attempts: list[Attempt] = []
        # No poll begins before this time. An empty poll and a failed poll both push it back.
        self._not_before = -math.inf
        # Cancelling the first scope starts no more polls. The second also aborts the open ones.
        self._new_polls_scope = trio.CancelScope()
        self._all_polls_scope = trio.CancelScope()

    async def run(self, received: trio.MemorySendChannel[list[Lease]]) -> None:
        """Poll until `stop`, and close *received* once the last poll has ended."""
        self._received = received
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._stalls.run)
            await self._run_polls()
            nursery.cancel_scope.cancel()

    async def _run_polls(self) -> None:
        with self._received, self._all_polls_scope, self._gates.watching(self._changed.notify):
            async with trio.open_nursery() as nursery:
                self._workers = WorkerPool(nursery, self._poll, f"{self._context.name} receive")
                with closing(self._workers), self._new_polls_scope:
                    while True:
                        for _ in range(RECEIVES_PER_TURN):
                            slots = await self._reserve_slots()
                            # The poll is counted here and not in its task, because this loop may go
                            # round again before that task has started.
                            self._polls.poll_began()
                            if self._rate_limiter:
                                self._rate_limiter.poll_began(slots, self._context.now())
                            self._workers.start(slots)
                        await trio.lowlevel.checkpoint()

    def stop(self) -> None:
        """Start no more polls. The open ones may finish, unless `finish_polls` is off."""
        self._new_polls_scope.cancel()
        if not self._context.options.finish_polls:
            self._all_polls_scope.cancel()

    def _may_poll(self) -> bool:
        return (
            self._slots.free > 0
            and self._polls.open < self._allowed_polls
            and self._gates.allow_polls
            and not self._leases.too_many_unsent
            and not self._stopping.is_set()
        )

    def _has_full_batch(self) -> bool:
        return self._slots.free >= self._full_batch

    async def _reserve_slots(self) -> int:
        """Wait until a poll may begin, and return the number of slots reserved for it."""
        while True:
            await self._changed.wait_until(self._may_poll)
            if not (self._has_full_batch() or self._tries.reads_singly):
                with trio.move_on_after(FULL_BATCH_WAIT):
                    await self._changed.wait_until(self._has_full_batch)
            # Anything may change during a wait, so the conditions are checked again after each.
            if self._not_before > self._context.now():
                await trio.sleep_until(self._not_before)
            elif self._rate_limiter and self._rate_limiter.next_at > self._context.now():
                await self._wait_for_rate_limit(self._rate_limiter)
            elif self._may_poll():
                return self._slots.reserve(1 if self._tries.reads_singly else self._max_messages)

    async def _wait_for_rate_limit(self, limiter: RateLimiter) -> None:
        """Wait until the limiter's next time, or until a poll's end brings that time forward."""
        next_at = limiter.next_at
        with trio.move_on_at(next_at):
            await self._changed.wait_until(lambda: limiter.next_at < next_at)

    async def _poll(self, slots: int, worker: Worker[int]) -> None:
        context = self._context
        wait_time = context.options.wait_time
        began = context.now()
        outcome = Outcome.CANCELLED  # It stays so unless the receive returns or fails.
        failure = None
        arrived = 0
        unused_slots = slots
        was_quiet = self._idle is not None and self._idle.is_quiet
        attempt = self._choose_attempt(slots, began) if self._queue.address.fifo else None
        try:
            messages = await self._queue.receive(
                slots, wait_time, context.visibility, attempt_id=attempt.id if attempt else None
            )
        except AwsError as error:
            if attempt:
                self._failed_attempts.append(attempt)
            outcome = error.outcome
            failure = error
            self._back_off(error)
        else:
            # There is no checkpoint between the receive and `admit`, so a cancellation cannot make
            # the consumer forget messages that it has been given.
            outcome = Outcome.SUCCESS
            arrived = len(messages)
            self._adapt_to_load(slots, arrived, began)
            time_lost = self._stalls.time_lost(began, context.now())
            if leases := self._screen(self._leases.admit(messages, began, time_lost)):
                self._received.send_nowait(leases)
                unused_slots -= len(leases)
        finally:
            context.observe(Stage.POLL, outcome, seconds=context.now() - began)
            self._polls.poll_ended(outcome, failure, began + wait_time)
            if not self._gates.allow_polls:
                self._allowed_polls = 1
                self._on_closed_poll()
            if self._rate_limiter:
                self._rate_limiter.poll_ended(slots, arrived, began, context.now())
            if self._idle is not None:
                found_nothing = was_quiet and outcome is Outcome.SUCCESS and not arrived
                # A server that answers at once is polled at this interval, which counts as empty.
                ended = max(context.now(), began + MIN_IDLE_INTERVAL)
                self._idle.poll_ended(began, ended, found_nothing=found_nothing)
            # This wakes `_reserve_slots`, so it is needed even if no slot was unused.
            self._slots.release(unused_slots)
        self._workers.give_back(worker)

    def _choose_attempt(self, slots: int, now: float) -> Attempt:
        """Return a failed attempt to repeat, or else a new one."""
        while self._failed_attempts:
            failed = self._failed_attempts.pop()
            # SQS repeats the whole reply, so there must be room for all of it.
            if now < failed.repeat_until and failed.slots <= slots:
                return failed._replace(slots=slots)
        # After the visibility timeout, another consumer may have been given the lost messages.
        lifetime = min(self._context.visibility, ATTEMPT_ID_LIFETIME)
        return Attempt(uuid.uuid4().hex, slots, now + lifetime)

    def _adapt_to_load(self, asked: int, arrived: int, began: float) -> None:
        """Allow one more poll after a full reply, one less after a part, and one after none."""
        if self._failures_in_a_row:
            logger.info("%s is polling again", self._context.name)
        self._failures_in_a_row = 0
        if arrived:
            self._context.observe(Stage.RECEIVE, Outcome.SUCCESS, count=arrived)
            change = 1 if arrived == asked else -1
            self._allowed_polls = min(self._max_polls, max(1, self._allowed_polls + change))
        else:
            self._allowed_polls = 1
            self._not_before = max(self._not_before, began + MIN_IDLE_INTERVAL)

    def _back_off(self, error: AwsError) -> None:
        self._allowed_polls = 1
        now = self._context.now()
        if self._failures_in_a_row and now < self._not_before:
            # This poll was already open when another failed. Polls that fail together count once.
            return
        self._failures_in_a_row += 1
        self._not_before = now + RETRY_BACKOFF.delay(self._failures_in_a_row)
        self._fault.warning(
            "%s could not poll, and will keep trying: %s", self._context.name, error
        )
