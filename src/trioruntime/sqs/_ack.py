"""The ack stage: carries verdicts to SQS in batches, and retries each entry that fails."""

import math

import trio

from .._core.logs import logger, worth_logging
from .._core.observations import Outcome, Stage
from .._core.supervision import Backoff
from ..aws import AwsError
from ..aws._errors import outcome_of
from ._dead_letters import Forwarder
from ._leases import Lease
from ._message import DELETE, Action
from ._pipeline import Pipeline, in_batches
from ._wire import MAX_BATCH, Accepted

LINGER = 0.05  # For a full batch of deletes.
CALL_TIMEOUT = 10
FORWARD_ATTEMPTS = 5
GIVE_UP_AFTER = 120
AFTER_ERROR = Backoff(0.1, limit=5)
LONGEST_PAUSE_WHEN_STOPPING = 0.5
ABORTED_POLL_MARGIN = 1  # The poll reached SQS some time after it was sent.


class Acknowledger:
    """Lives in `open`, so that verdicts are still sent after the work has been cancelled."""

    _nursery: trio.Nursery

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._leases = pipeline.leases
        self._queue = pipeline.queue.trying_once(CALL_TIMEOUT)
        self._deletes: list[Lease] = []
        self._send_at = math.inf
        self._lingering = trio.CancelScope()
        self._refusals = 0

    async def run(self) -> None:
        async with trio.open_nursery() as self._nursery:
            while True:
                with self._lingering:
                    async for leases in self._leases.decided:
                        self._sort(leases)
                        leases.clear()
                        self._send_deletes(urgent=self._pipeline.stopping.is_set())
                self._lingering = trio.CancelScope()
                self._send_deletes(urgent=True)

    def hurry(self) -> None:
        """Stop waiting for a full batch."""
        self._lingering.cancel()

    def _sort(self, leases: list[Lease]) -> None:
        delayed, left_to_expire = [], []
        for lease in leases:
            if lease.verdict is DELETE:
                self._deletes.append(lease)
            elif lease.verdict and lease.verdict.action is Action.REJECT:
                self._nursery.start_soon(self._forward, lease)
            elif lease.verdict and lease.verdict.delay is not None:
                delayed.append(lease)
            else:
                left_to_expire.append(lease)
        if left_to_expire:
            self._leases.remove(left_to_expire)
        for batch in in_batches(delayed):
            self._nursery.start_soon(self._deliver, Stage.RELEASE, batch)

    def _send_deletes(self, *, urgent: bool) -> None:
        batches, self._deletes = in_batches(self._deletes), []
        for batch in batches:
            if len(batch) == MAX_BATCH or urgent or self._leases.holds_up_a_group(batch):
                self._nursery.start_soon(self._deliver, Stage.ACKNOWLEDGE, batch)
                self._send_at = math.inf
            else:
                self._deletes = batch
                self._send_at = min(self._send_at, self._pipeline.now() + LINGER)
        if self._lingering.deadline != self._send_at:
            self._lingering.deadline = self._send_at

    async def _deliver(self, stage: Stage, leases: list[Lease]) -> None:
        send = self._delete if stage is Stage.ACKNOWLEDGE else self._delay
        began, attempt = trio.current_time(), 0
        while leases:
            if attempt:
                await self._pause(attempt)
            attempt += 1
            leases = self._account(stage, await send(leases), began)

    async def _forward(self, lease: Lease) -> None:
        """Copy *lease* to the dead-letter queue. It is deleted only if that copy is accepted."""
        pipeline, began = self._pipeline, trio.current_time()
        assert pipeline.forwarder and lease.verdict
        result = await self._copy(pipeline.forwarder, lease, lease.verdict.reason or "")
        about = (pipeline.name, lease.received.message_id, pipeline.forwarder.address.name)
        if isinstance(result, AwsError):
            logger.error("%s could not move message %s to %s, so it stays: %s", *about, result)
            outcome, verdict = outcome_of(result), pipeline.failures.retry(lease, result)
        else:
            logger.warning("%s moved message %s to %s", *about)
            outcome, verdict = Outcome.SUCCESS, DELETE
        pipeline.observe(Stage.FORWARD, outcome, seconds=trio.current_time() - began)
        self._leases.send_on(lease, verdict)

    async def _copy(self, forwarder: Forwarder, lease: Lease, reason: str) -> Accepted | AwsError:
        for attempt in range(1, FORWARD_ATTEMPTS):
            result = await forwarder.send(lease.received, reason, CALL_TIMEOUT)
            if not (isinstance(result, AwsError) and result.retryable):
                return result
            await self._pause(attempt)
        return await forwarder.send(lease.received, reason, CALL_TIMEOUT)

    async def _delete(self, leases: list[Lease]) -> list[tuple[Lease, Accepted | AwsError]]:
        entries = [{"ReceiptHandle": lease.received.receipt_handle} for lease in leases]
        results = await self._queue.batch("DeleteMessageBatch", entries)
        return list(zip(leases, results, strict=True))

    async def _delay(self, leases: list[Lease]) -> list[tuple[Lease, Accepted | AwsError]]:
        for lease in leases:
            if lease.extension is not None:  # It must not land after this, and undo it.
                await lease.extension.wait()
        now = trio.current_time()
        over = [lease for lease in leases if not self._leases.still_hides(lease, now)]
        self._leases.remove(over)
        leases = [lease for lease in leases if lease not in over]
        # A message that became visible sooner would be swallowed by an aborted poll.
        least = self._pipeline.aborted_polls_end + ABORTED_POLL_MARGIN - now
        entries = [lease.hide_for(max(lease.delay, least), now) for lease in leases]
        results = await self._queue.batch("ChangeMessageVisibilityBatch", entries) if leases else []
        return list(zip(leases, results, strict=True))

    def _account(
        self, stage: Stage, results: list[tuple[Lease, Accepted | AwsError]], began: float
    ) -> list[Lease]:
        """Report and forget the leases that are done with, and return those to try again."""
        seconds = trio.current_time() - began
        done, again = [], []
        refused: dict[AwsError, list[Lease]] = {}
        for lease, result in results:
            if not isinstance(result, AwsError):
                done.append(lease)
            elif result.retryable and seconds < GIVE_UP_AFTER:
                again.append(lease)
            else:
                refused.setdefault(result, []).append(lease)
        if done:
            self._refusals = 0
            self._pipeline.observe(stage, Outcome.SUCCESS, seconds=seconds, count=len(done))
            self._leases.remove(done)
        for error, leases in refused.items():
            self._pipeline.observe(stage, outcome_of(error), seconds=seconds, count=len(leases))
            self._leases.remove(leases)
            self._log(stage, leases, error)
        return again

    def _log(self, stage: Stage, leases: list[Lease], error: AwsError) -> None:
        self._refusals += 1
        if worth_logging(self._refusals):
            ids = ", ".join(lease.received.message_id for lease in leases)
            text = "%s could not %s %s, which will reappear when the visibility runs out: %s"
            logger.error(text, self._pipeline.name, stage, ids, error)

    async def _pause(self, attempt: int) -> None:
        delay, stopping = AFTER_ERROR.delay(attempt), self._pipeline.stopping
        if stopping.is_set():
            await trio.sleep(min(delay, LONGEST_PAUSE_WHEN_STOPPING))
        else:
            with trio.move_on_after(delay):
                await stopping.wait()
