"""The acknowledge stage, which sends verdicts to SQS in batches and retries entries that fail."""

import math
from contextlib import closing

import trio

from ... import Backoff, Outcome, Stage
from ..._messaging.calls import EntryResult
from ..._messaging.message import DELETE, Action
from ..._messaging.wire import MAX_BATCH, in_batches
from ...aws import AwsError
from ...lowlevel import RepeatedFault, get_logger
from .copies import Copier
from .delete_order import DeleteOrder
from .lease import Lease
from .parts import ConsumerParts
from .tries import Requeue
from .workers import Worker, WorkerPool

logger = get_logger("trioruntime")

# How long a delete or a deferral waits for nine others, so that they can share one call.
FULL_BATCH_WAIT = 0.05

# The seconds that SQS has to answer one call.
CALL_TIMEOUT = 10

# A delete or a release that has been failing for this many seconds is given up, but only after
# this many attempts. A handler that blocks Trio's thread can use up all that time in one attempt.
GIVE_UP_AFTER = 120
MIN_ATTEMPTS = 5

# The delay between attempts. During a stop time is short, so the delay has a lower cap.
RETRY_BACKOFF = Backoff(0.1, limit=5)
MAX_RETRY_DELAY_WHEN_STOPPING = 0.5

# A retry's delay is logged if SQS's limit of 12 hours shortens it by more than this many seconds.
MAX_SILENT_CUT = 60


class Acknowledger:
    """Runs in the consumer's `open`, so that verdicts are still sent after `work` has ended."""

    _nursery: trio.Nursery
    _deleters: WorkerPool[list[Lease]]

    def __init__(self, parts: ConsumerParts) -> None:
        self._context = parts.context
        self._leases = parts.leases
        self._polls = parts.polls
        self._limiter = parts.limiter
        self._queue = parts.context.queue.trying_once(CALL_TIMEOUT)
        self._copier = Copier(parts, CALL_TIMEOUT, self._wait_before_retry)
        self._order = DeleteOrder() if parts.context.queue.address.fifo else None
        # The real event exists only once `work` has begun, which passes it to `follow_stop`.
        self._stopping = trio.Event()
        # These wait for a full batch, until `_send_at` at the latest.
        self._pending_deletes: list[Lease] = []
        self._pending_deferrals: list[Lease] = []
        self._send_at = math.inf
        # This scope is cancelled when the pending deletes must go. It is replaced only then, which
        # is cheaper than a new timeout around each wait.
        self._batch_timer = trio.CancelScope()
        self._fault = RepeatedFault(logger)

    async def run(self) -> None:
        async with trio.open_nursery() as self._nursery:
            name = f"{self._context.name} delete"
            self._deleters = WorkerPool(self._nursery, self._run_deletes, name)
            with closing(self._deleters):
                while True:
                    with self._batch_timer:
                        while True:
                            self._dispatch(await self._leases.take_decided())
                            self._send_pending(urgent=self._stopping.is_set())
                    self._batch_timer = trio.CancelScope()
                    self._send_pending(urgent=True)

    def follow_stop(self, stopping: trio.Event) -> None:
        """Once *stopping* is set, send deletes without waiting, and retry sooner."""
        self._stopping = stopping

    def send_now(self) -> None:
        """Send the pending deletes without waiting for a full batch."""
        self._batch_timer.cancel()

    def _dispatch(self, leases: list[Lease]) -> None:
        """Act on each lease according to its verdict."""
        if self._limiter is not None:
            leases = self._limiter.take_settled(leases)
        to_release = []
        to_expire = []
        to_forward = []
        to_requeue = []
        for lease in leases:
            verdict = lease.verdict
            assert verdict is not None
            if verdict is DELETE:
                self._pending_deletes.append(lease)
            elif verdict.action is Action.REJECT:
                to_forward.append(lease)
            elif isinstance(verdict, Requeue):
                to_requeue.append(lease)
            elif verdict.action is Action.DEFER:
                self._pending_deferrals.append(lease)
            elif verdict.delay is not None:
                to_release.append(lease)
            else:
                to_expire.append(lease)
        if to_expire:
            self._leases.remove(to_expire)
        start_soon = self._nursery.start_soon
        for batch in in_batches(to_release):
            start_soon(self._send_with_retries, Stage.RELEASE, batch)
        for batch in in_batches(to_forward):
            start_soon(self._copier.forward, batch)
        for batch in in_batches(to_requeue):
            start_soon(self._copier.copy_to_own_queue, Stage.RELEASE, batch)

    def _send_pending(self, *, urgent: bool) -> None:
        """Send each full batch. Send the remainders too if they cannot wait, or set the timer."""
        deletes, self._pending_deletes = self._pending_deletes, []
        deferrals, self._pending_deferrals = self._pending_deferrals, []
        was_sent = False
        for batch in self._order.in_batches(deletes) if self._order else in_batches(deletes):
            if len(batch) == MAX_BATCH or urgent or self._leases.holds_up_a_group(batch):
                if self._order:
                    self._order.began(batch)
                self._deleters.start(batch)
                was_sent = True
            else:
                # Only the last batch can be short, so this overwrites nothing.
                self._pending_deletes = batch
        for batch in in_batches(deferrals):
            if len(batch) == MAX_BATCH or urgent:
                self._nursery.start_soon(self._copier.copy_to_own_queue, Stage.DEFER, batch)
            else:
                self._pending_deferrals = batch
        if not self._pending_deferrals and (was_sent or not self._pending_deletes):
            self._send_at = math.inf
        if self._pending_deletes or self._pending_deferrals:
            self._send_at = min(self._send_at, self._context.now() + FULL_BATCH_WAIT)
        # Setting a deadline takes time even if it is unchanged.
        if self._batch_timer.deadline != self._send_at:
            self._batch_timer.deadline = self._send_at

    def _send_held(self, held: list[Lease]) -> None:
        if held:
            self._pending_deletes[:0] = held
            self._send_pending(urgent=True)

    async def _run_deletes(self, leases: list[Lease], worker: Worker[list[Lease]]) -> None:
        await self._send_with_retries(Stage.ACKNOWLEDGE, leases)
        self._deleters.give_back(worker)

    async def _send_with_retries(self, stage: Stage, leases: list[Lease]) -> None:
        send = self._delete if stage is Stage.ACKNOWLEDGE else self._release
        began = self._context.now()
        failed_attempts = 0
        while True:
            results = await send(leases)
            leases = self._record_results(stage, results, began, failed_attempts + 1)
            if self._order and stage is Stage.ACKNOWLEDGE:
                self._send_held(self._order.ended(each for each, _ in results if each.is_removed))
            if not leases:
                return
            failed_attempts += 1
            await self._wait_before_retry(failed_attempts)

    async def _delete(self, leases: list[Lease]) -> list[tuple[Lease, EntryResult]]:
        results = await self._queue.delete([lease.received.receipt_handle for lease in leases])
        return list(zip(leases, results, strict=True))

    async def _release(self, leases: list[Lease]) -> list[tuple[Lease, EntryResult]]:
        """Make each message visible again after the delay in its verdict."""
        # A heartbeat that is in flight could arrive after this call and overwrite the delay. No
        # new heartbeat begins for a message whose verdict is a retry.
        for lease in leases:
            if lease.heartbeat_done is not None:
                await lease.heartbeat_done.wait()
        now = self._context.now()
        # A lease that is no longer in force is dropped. Its message is visible already, or belongs
        # to a later delivery, which this call must not disturb.
        ended = [lease for lease in leases if not self._leases.still_hides(lease, now)]
        self._leases.remove(ended)
        leases = [lease for lease in leases if lease not in ended]
        if not leases:
            return []
        min_delay = self._polls.min_delay(now)
        changes = [each.visibility_change(max(each.retry_delay, min_delay), now) for each in leases]
        for lease, (_, seconds) in zip(leases, changes, strict=True):
            if lease.retry_delay - seconds > MAX_SILENT_CUT:
                text = "%s: message %s returns in %d s, which is all that is left of SQS's 12 hours"
                logger.warning(text, self._context.name, lease.received.first_id, seconds)
        results = await self._queue.change_visibility(changes)
        return list(zip(leases, results, strict=True))

    def _record_results(
        self, stage: Stage, results: list[tuple[Lease, EntryResult]], began: float, attempts: int
    ) -> list[Lease]:
        """Report and remove the leases that succeeded or failed for good. Return the others."""
        seconds = self._context.now() - began
        succeeded = []
        to_retry = []
        # If a whole call failed, its leases share one error, which is reported once.
        failed: dict[AwsError, list[Lease]] = {}
        for lease, result in results:
            if not isinstance(result, AwsError):
                succeeded.append(lease)
            elif result.retryable and (seconds < GIVE_UP_AFTER or attempts < MIN_ATTEMPTS):
                to_retry.append(lease)
            else:
                failed.setdefault(result, []).append(lease)
        if succeeded:
            self._context.observe(stage, Outcome.SUCCESS, seconds=seconds, count=len(succeeded))
            self._leases.remove(succeeded)
        for error, leases in failed.items():
            self._context.observe(stage, error.outcome, seconds=seconds, count=len(leases))
            self._leases.remove(leases)
            ids = ", ".join(lease.received.first_id for lease in leases)
            text = "%s could not %s %s, which will reappear when the visibility runs out: %s"
            self._fault.error(text, self._context.name, stage, ids, error)
        return to_retry

    async def _wait_before_retry(self, failed_attempts: int) -> None:
        delay = RETRY_BACKOFF.delay(failed_attempts)
        if self._stopping.is_set():
            await trio.sleep(min(delay, MAX_RETRY_DELAY_WHEN_STOPPING))
        else:
            # A stop cuts the delay short, so that it does not use up the time for settling.
            with trio.move_on_after(delay):
                await self._stopping.wait()
