"""The acknowledge stage, which sends verdicts to SQS in batches and retries entries that fail."""

import math
from collections.abc import Awaitable, Callable
from functools import partial

import trio

from ... import Backoff, Outcome, Stage
from ...aws import AwsError
from ...lowlevel import get_logger, should_log
from .._dead_letters import Forwarder, copy_of
from .._message import DELETE, Action, Verdict
from .._outgoing import SendLimits
from .._queue import EntryResult
from .._wire import MAX_BATCH, in_batches
from .capacity import PollStatus
from .context import ConsumerContext
from .failures import FailurePolicy, reason_for_log
from .leases import Lease, LeaseTable

logger = get_logger("trioruntime")

# How long a delete waits for nine others, so that they can share one call.
FULL_BATCH_WAIT = 0.05

# The seconds that SQS has to answer one call.
CALL_TIMEOUT = 10

# How often the copy of a rejected or deferred message is attempted, before a retry instead.
MAX_FORWARD_ATTEMPTS = 5

# A delete or a release that has been failing for this many seconds is given up.
GIVE_UP_AFTER = 120

# The delay between attempts. During a stop time is short, so the delay has a lower cap.
RETRY_BACKOFF = Backoff(0.1, limit=5)
MAX_RETRY_DELAY_WHEN_STOPPING = 0.5

# A poll reaches SQS some time after it was sent, so SQS may keep an aborted poll open for this
# many seconds longer than the consumer has calculated.
ABORTED_POLL_MARGIN = 1

# A retry's delay is logged if SQS's limit of 12 hours shortens it by more than this many seconds.
MAX_SILENT_CUT = 60


class Acknowledger:
    """Runs in the consumer's `open`, so that verdicts are still sent after `work` has ended."""

    _nursery: trio.Nursery

    def __init__(
        self,
        context: ConsumerContext,
        leases: LeaseTable,
        polls: PollStatus,
        failures: FailurePolicy,
        forwarder: Forwarder | None,
    ) -> None:
        self._context = context
        self._leases = leases
        self._polls = polls
        self._failures = failures
        self._forwarder = forwarder
        self._queue = context.queue.trying_once(CALL_TIMEOUT)
        # The real event exists only once `work` has begun, which passes it to `follow_stop`.
        self._stopping = trio.Event()
        # Deletes wait here for a full batch, until `_send_at` at the latest.
        self._pending_deletes: list[Lease] = []
        self._send_at = math.inf
        # This scope is cancelled when the pending deletes must go. It is replaced only then, which
        # is cheaper than a new timeout around each wait.
        self._batch_timer = trio.CancelScope()
        self._errors_in_a_row = 0

    async def run(self) -> None:
        async with trio.open_nursery() as self._nursery:
            while True:
                with self._batch_timer:
                    while True:
                        self._dispatch(await self._leases.take_decided())
                        self._send_deletes(urgent=self._stopping.is_set())
                self._batch_timer = trio.CancelScope()
                self._send_deletes(urgent=True)

    def follow_stop(self, stopping: trio.Event) -> None:
        """Once *stopping* is set, send deletes without waiting, and retry sooner."""
        self._stopping = stopping

    def send_now(self) -> None:
        """Send the pending deletes without waiting for a full batch."""
        self._batch_timer.cancel()

    def _dispatch(self, leases: list[Lease]) -> None:
        """Act on each lease according to its verdict."""
        to_release = []
        to_expire = []
        for lease in leases:
            verdict = lease.verdict
            assert verdict is not None
            if verdict is DELETE:
                self._pending_deletes.append(lease)
            elif verdict.action is Action.REJECT:
                self._nursery.start_soon(self._forward, lease)
            elif verdict.action is Action.DEFER:
                self._nursery.start_soon(self._defer, lease)
            elif verdict.delay is not None:
                to_release.append(lease)
            else:
                to_expire.append(lease)
        if to_expire:
            self._leases.remove(to_expire)
        for batch in in_batches(to_release):
            self._nursery.start_soon(self._send_with_retries, Stage.RELEASE, batch)

    def _send_deletes(self, *, urgent: bool) -> None:
        """Send each full batch. Send the remainder too if it cannot wait, or else set the timer."""
        batches = in_batches(self._pending_deletes)
        self._pending_deletes = []
        for batch in batches:
            if len(batch) == MAX_BATCH or urgent or self._leases.holds_up_a_group(batch):
                self._nursery.start_soon(self._send_with_retries, Stage.ACKNOWLEDGE, batch)
                self._send_at = math.inf
            else:
                # Only the last batch can be short, so this overwrites nothing.
                self._pending_deletes = batch
                self._send_at = min(self._send_at, self._context.now() + FULL_BATCH_WAIT)
        # Setting a deadline takes time even if it is unchanged.
        if self._batch_timer.deadline != self._send_at:
            self._batch_timer.deadline = self._send_at

    async def _send_with_retries(self, stage: Stage, leases: list[Lease]) -> None:
        send = self._delete if stage is Stage.ACKNOWLEDGE else self._release
        began = trio.current_time()
        failed_attempts = 0
        while True:
            results = await send(leases)
            leases = self._record_results(stage, results, began)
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
        now = trio.current_time()
        # A lease that is no longer in force is dropped. Its message is visible already, or belongs
        # to a later delivery, which this call must not disturb.
        ended = [lease for lease in leases if not self._leases.still_hides(lease, now)]
        self._leases.remove(ended)
        leases = [lease for lease in leases if lease not in ended]
        if not leases:
            return []
        # SQS can give a message to a poll that was aborted, which would hide it for a whole
        # visibility timeout. So the message stays hidden until every aborted poll has run out.
        min_delay = self._polls.aborted_until + ABORTED_POLL_MARGIN - now
        changes = [each.visibility_change(max(each.retry_delay, min_delay), now) for each in leases]
        for lease, (_, seconds) in zip(leases, changes, strict=True):
            if lease.retry_delay - seconds > MAX_SILENT_CUT:
                text = "%s: message %s returns in %d s, which is all that is left of SQS's 12 hours"
                logger.warning(text, self._context.name, lease.received.message_id, seconds)
        results = await self._queue.change_visibility(changes)
        return list(zip(leases, results, strict=True))

    async def _forward(self, lease: Lease) -> None:
        """Copy *lease* to the dead-letter queue. It is deleted only if that copy is accepted."""
        # Without a forwarder, `FailurePolicy` never lets a rejection become the verdict.
        assert self._forwarder is not None
        assert lease.verdict is not None
        began = trio.current_time()
        reason = lease.verdict.reason or ""
        result = await self._send_copy(
            partial(self._forwarder.send, lease.received, reason, CALL_TIMEOUT)
        )
        name = self._context.name
        message_id = lease.received.message_id
        target = self._forwarder.address.name
        if isinstance(result, AwsError):
            text = "%s could not move message %s to %s, so it stays: %s"
            logger.error(text, name, message_id, target, result)
            outcome = result.outcome
            verdict = self._failures.retry_verdict(lease, result)
        else:
            text = "%s moved message %s to %s: %s"
            logger.warning(text, name, message_id, target, reason_for_log(lease, reason))
            outcome = Outcome.SUCCESS
            verdict = DELETE
        self._context.observe(Stage.FORWARD, outcome, seconds=trio.current_time() - began)
        self._leases.forwarded(lease, verdict)

    async def _defer(self, lease: Lease) -> None:
        """Send a delayed copy of *lease* to its own queue. It is deleted only if that succeeds."""
        began, delay = trio.current_time(), lease.retry_delay
        entry = copy_of(lease.received, SendLimits(fifo=False), None)
        if attributes := lease.received.message_attributes:
            entry["MessageAttributes"] = attributes  # These include a dead letter's note.
        entry["DelaySeconds"] = math.ceil(delay)

        async def send() -> EntryResult:
            [result] = await self._queue.send([entry])
            return result

        result = await self._send_copy(send)
        outcome, verdict = Outcome.SUCCESS, DELETE
        if isinstance(result, AwsError):
            text = "%s could not defer message %s, so it is retried after the same delay: %s"
            logger.error(text, self._context.name, lease.received.message_id, result)
            outcome, verdict = result.outcome, Verdict(action=Action.RETRY, delay=delay)
        self._context.observe(Stage.DEFER, outcome, seconds=trio.current_time() - began)
        self._leases.forwarded(lease, verdict)

    async def _send_copy(self, send: Callable[[], Awaitable[EntryResult]]) -> EntryResult:
        for attempt in range(1, MAX_FORWARD_ATTEMPTS):
            result = await send()
            if not (isinstance(result, AwsError) and result.retryable):
                return result
            await self._wait_before_retry(attempt)
        return await send()

    def _record_results(
        self, stage: Stage, results: list[tuple[Lease, EntryResult]], began: float
    ) -> list[Lease]:
        """Report and remove the leases that succeeded or failed for good. Return the others."""
        seconds = trio.current_time() - began
        succeeded = []
        to_retry = []
        # If a whole call failed, its leases share one error, which is reported once.
        failed: dict[AwsError, list[Lease]] = {}
        for lease, result in results:
            if not isinstance(result, AwsError):
                succeeded.append(lease)
            elif result.retryable and seconds < GIVE_UP_AFTER:
                to_retry.append(lease)
            else:
                failed.setdefault(result, []).append(lease)
        if succeeded:
            self._errors_in_a_row = 0
            self._context.observe(stage, Outcome.SUCCESS, seconds=seconds, count=len(succeeded))
            self._leases.remove(succeeded)
        for error, leases in failed.items():
            self._context.observe(stage, error.outcome, seconds=seconds, count=len(leases))
            self._leases.remove(leases)
            self._log_failure(stage, leases, error)
        return to_retry

    def _log_failure(self, stage: Stage, leases: list[Lease], error: AwsError) -> None:
        self._errors_in_a_row += 1
        if should_log(self._errors_in_a_row):
            ids = ", ".join(lease.received.message_id for lease in leases)
            text = "%s could not %s %s, which will reappear when the visibility runs out: %s"
            logger.error(text, self._context.name, stage, ids, error)

    async def _wait_before_retry(self, failed_attempts: int) -> None:
        delay = RETRY_BACKOFF.delay(failed_attempts)
        if self._stopping.is_set():
            await trio.sleep(min(delay, MAX_RETRY_DELAY_WHEN_STOPPING))
        else:
            # A stop cuts the delay short, so that it does not use up the time for settling.
            with trio.move_on_after(delay):
                await self._stopping.wait()
