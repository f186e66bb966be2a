"""Keeps the replicas of `run_with_faults` running until their work is done, or will never be."""

import gc
import itertools
import logging
import math
import os
import random
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack

import trio

from .. import Component, State
from ..local import LocalAws, LocalQueue, WaitTimeout
from ..lowlevel import describe_error, flatten_group
from ._halting import Watcher
from ._injector import Injector
from ._pace import Pace
from ._plan import MAX_ENDINGS, make_plan
from ._process import is_in_dead_process
from ._replica import Replica
from ._seeding import seeded
from ._timeline import Timeline, latest_timeline

logger = logging.getLogger("trioruntime")

# Each of these is in seconds, on a virtual clock and on the real one. The first is the time between
# two looks at the queues. After the second, a queue's wait is cut short if nothing else happens.
# The third is the default timeout. The real one applies on a virtual clock too, which may stand.
VIRTUAL_INTERVAL, REAL_INTERVAL = 1, 0.02
VIRTUAL_PATIENCE, REAL_PATIENCE = 1000, 0.03
VIRTUAL_TIMEOUT, REAL_TIMEOUT = 3600, 20

# The most lines about running work in the error of a timeout.
MAX_WORK_LINES = 10


class Supervisor(trio.abc.Instrument):
    """One run. The arguments are those of `run_with_faults`."""

    def __init__(
        self,
        create_app: Callable[[], Component],
        local: LocalAws,
        seed: int,
        replicas: int,
        timeout: float | None,
    ) -> None:
        self._create_app = create_app
        self._local = local
        self._seed = seed
        self._count = replicas
        self._timeout = timeout
        self._plan = make_plan(seed)
        self._timeline = Timeline(seed, trio.lowlevel.current_clock().current_time)
        self._pace = Pace(self._on_real_time)
        self._injector = Injector(self._plan, local, self._pace, self._timeline)
        # The present life of each replica, by its number. One that is between two lives is missing.
        self._replicas: dict[int, Replica] = {}
        # Replicas start one at a time, as in a rolling deployment.
        self._starting = trio.StrictFIFOLock()
        self._starts = itertools.count()
        self._queues: dict[str, LocalQueue] = {}
        # For each queue, its statistics and since when it has had them with no consumer at work.
        self._quiet: dict[str, tuple[object, float]] = {}
        self._unsent: dict[str, int] = {}
        self._fewest_left = math.inf
        self._deadline = self._real_deadline = math.inf
        self._is_ending = False
        self._failure: BaseException | None = None
        self._last_error: logging.LogRecord | None = None
        self._sleep = trio.CancelScope()

    async def run(self) -> list[str]:
        latest_timeline.append(self._timeline)
        factory = getattr(self._create_app, "func", self._create_app)
        package = str(factory.__module__).partition(".")[0]
        with ExitStack() as stack:
            stack.enter_context(self._local.standing_in())
            stack.enter_context(self._local._gateway.intercepted(self._injector))
            stack.enter_context(Watcher(package, self._injector.on_wait).watching())
            stack.enter_context(self._pace.controlling())
            stack.enter_context(seeded(self._seed))
            logger.addFilter(self._filter_log)
            stack.callback(logger.removeFilter, self._filter_log)
            trio.lowlevel.add_instrument(self)
            stack.callback(trio.lowlevel.remove_instrument, self)
            stack.callback(self._end_lags)
            self._extend_deadlines()
            async with trio.open_nursery() as nursery:
                for number in range(1, self._count + 1):
                    nursery.start_soon(self._keep_running, number)
                await self._watch()
                nursery.cancel_scope.cancel()
        if self._failure is None:
            return self._timeline.lines()
        if "PYTEST_CURRENT_TEST" not in os.environ:
            self._failure.add_note(self._timeline.summary())
        raise self._failure

    def after_task_step(self, task: trio.lowlevel.Task) -> None:
        self._pace.check_for_threads()
        self._injector.on_step(task)
        # A task that spins keeps a virtual clock from ever ending the sleep.
        if time.monotonic() >= self._real_deadline:
            self._sleep.cancel()

    async def _keep_running(self, number: int) -> None:
        try:
            while not self._is_ending:
                if await self._live(number) and not self._pace.is_virtual:
                    # A connection whose `finally` block was skipped rolls back when collected.
                    gc.collect()
                await trio.sleep(self._plan.downtime if self._pace.is_virtual else 0)
        except Exception as error:
            first, *others = flatten_group(error)
            self._fail(error if others else first)

    async def _live(self, number: int) -> bool:
        """Run one life of a replica, and say whether a kill halted the service's code."""
        async with trio.open_nursery() as nursery, self._starting:
            if self._is_ending:
                return False  # noqa: ASYNC121 - the nursery has no task yet
            replica = Replica(f"replica {number}", self._create_app, self._timeline)
            if replica.needs_real_clock:
                self._pace.use_real_time()
            self._replicas[number] = replica
            nursery.start_soon(self._serve, number, replica)
            await replica.start_ended.wait()
        return replica.has_halted_code

    async def _serve(self, number: int, replica: Replica) -> None:
        try:
            await replica.serve(self._on_started)
        finally:
            del self._replicas[number]

    def _on_started(self, replica: Replica) -> None:
        self._timeline.add(f"{replica.name} starts")
        # The time that our own stops and kills cost is not held against the service.
        if next(self._starts) < self._count + MAX_ENDINGS:
            self._extend_deadlines()
        for consumer in replica.consumers:
            queue = self._local.queues.get(consumer.queue_name)
            if queue is not None and queue.name not in self._queues:
                self._queues[queue.name] = queue
                self._injector.reorder(queue, random.Random(f"{self._seed} {queue.name}"))
        if len(self._replicas) == self._count:
            self._injector.may_poll.set()

    async def _watch(self) -> None:
        """Look at the queues at intervals, until every replica has ended for good."""
        while self._replicas or not self._is_ending:
            interval = VIRTUAL_INTERVAL if self._pace.is_virtual else REAL_INTERVAL
            with trio.move_on_after(interval + self._local.latency) as self._sleep:
                await trio.sleep_forever()
            self._hurry_stops()
            if self._is_ending:
                continue
            self._skip_waits()
            if await self._is_done():
                self._finish()
            elif self._is_overdue():
                self._fail(self._timeout_error())

    def _hurry_stops(self) -> None:
        for replica in self._replicas.values():
            if replica.is_stuck:
                replica.end_stuck_tasks()
            elif replica.app.state is State.STOPPING and not self._pace.is_virtual:
                # A stop waits for its open polls, which SQS may end early.
                for queue in self._queues.values():
                    queue._store.end_polls()

    def _skip_waits(self) -> None:
        """Deliver the next hidden or delayed message, if the service only waits for that."""
        now = trio.current_time()
        patience = VIRTUAL_PATIENCE if self._pace.is_virtual else REAL_PATIENCE
        for name, queue in self._queues.items():
            counts = queue.statistics()
            last_counts, since = self._quiet.get(name, (None, now))
            is_busy = (
                not self._all_are_running()
                or (counts.visible and not name.endswith(".fifo"))
                or any(each.holds_messages(name) for each in self._replicas.values())
            )
            if is_busy or counts != last_counts:
                self._quiet[name] = (None if is_busy else counts, now)
            elif now - since >= patience:
                del self._quiet[name]
                queue._store.skip_next_wait()

    def _all_are_running(self) -> bool:
        return sum(each.is_running for each in self._replicas.values()) == self._count

    async def _is_done(self) -> bool:
        if not self._is_idle():
            return False
        # A row may be sent, and its message add another row, while the outboxes are being read.
        before = [queue.statistics() for queue in self._queues.values()]
        for outbox in self._replicas[1].outboxes:
            with trio.move_on_after(REAL_TIMEOUT) as reading:
                try:
                    self._unsent[outbox.name] = await outbox._hurry()
                except Exception as error:
                    # The replica may have been killed meanwhile. A lasting error ends in a timeout.
                    self._timeline.add(f"{outbox.name} cannot be read: {type(error).__name__}")
                    return False
            if reading.cancelled_caught:
                return False
        after = [queue.statistics() for queue in self._queues.values()]
        return not any(self._unsent.values()) and before == after and self._is_idle()

    def _is_idle(self) -> bool:
        return (
            self._all_are_running()
            and all(each.has_counted_parked for each in self._replicas.values())
            and not self._count_messages()
            and not any(each.holds_messages() for each in self._replicas.values())
        )

    def _count_messages(self) -> int:
        counts = (queue.statistics() for queue in self._queues.values())
        return (
            sum(each.visible + each.hidden + each.delayed for each in counts) + self._count_parked()
        )

    def _count_parked(self) -> int:
        # Every replica counts the same table.
        return max((each.count_parked() for each in self._replicas.values()), default=0)

    def _is_overdue(self) -> bool:
        left = self._count_messages() + sum(self._unsent.values())
        if self._queues and left < self._fewest_left:
            self._fewest_left = left
            self._extend_deadlines()
        return trio.current_time() >= self._deadline or time.monotonic() >= self._real_deadline

    def _extend_deadlines(self) -> None:
        default = VIRTUAL_TIMEOUT if self._pace.is_virtual else REAL_TIMEOUT
        self._deadline = trio.current_time() + (self._timeout or default)
        self._real_deadline = time.monotonic() + max(REAL_TIMEOUT, self._timeout or 0)

    def _on_real_time(self) -> None:
        self._timeline.note_real_clock()
        self._extend_deadlines()
        self._sleep.cancel()

    def _finish(self) -> None:
        self._is_ending = True
        self._injector.end_faults()
        self._timeline.add("the queues are empty")
        for replica in self._replicas.values():
            replica.app.request_stop()

    def _fail(self, error: BaseException) -> None:
        self._is_ending = True
        self._real_deadline = math.inf
        self._failure = self._failure or error
        for replica in self._replicas.values():
            replica.kill()

    def _end_lags(self) -> None:
        for queue in self._queues.values():
            queue._store.set_lag(None)

    def _filter_log(self, record: logging.LogRecord) -> bool:
        """Drop the records of a killed replica, and keep the latest error for a timeout."""
        if is_in_dead_process():
            return False
        last = self._last_error
        # The summary of a repeated failure says less than the record with its exception.
        if record.levelno >= logging.WARNING and (record.exc_info or not (last and last.exc_info)):
            self._last_error = record
        return True

    def _timeout_error(self) -> WaitTimeout:
        work = (line for each in self._replicas.values() for line in each.describe_work())
        lines = [*self._describe_left(), *itertools.islice(work, MAX_WORK_LINES)]
        record = self._last_error
        cause = record.exc_info[1] if record and record.exc_info else None
        if record:
            because = f": {describe_error(cause)}" if cause else ""
            lines.append(f"the last error was: {record.getMessage()}{because}")
        text = "run_with_faults: the service did not empty its queues; if it is slow, pass timeout="
        error = WaitTimeout("\n  ".join([text, *lines]))
        error.__cause__ = cause
        return error

    def _describe_left(self) -> Iterator[str]:
        for name, queue in self._queues.items():
            if left := queue.messages():
                named = self._timeline.name_messages(message.id for message in left)
                receives = max(message.receive_count for message in left)
                yield f"{name} has {len(left)} left: {named}, received up to {receives} times"
        if parked := self._count_parked():
            yield f"{parked} messages are parked by a limit"
        for name, count in self._unsent.items():
            if count:
                yield f"{name} has {count} unsent or parked rows"
