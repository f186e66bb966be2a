"""Keeps every held message hidden until its verdict has reached SQS."""

import trio

from .._core.logs import logger, worth_logging
from .._core.observations import Outcome, Stage
from ..aws import AwsError
from ..aws._errors import outcome_of
from ._leases import Lease, Phase
from ._message import Action
from ._options import OnLeaseLost
from ._pipeline import Pipeline, in_batches

# A lease is extended with a half to two thirds of its time left, which allows three more tries.
ROUNDS_PER_LEASE = 6
DUE_AT = 2 / 3


class Heartbeat:
    """Looks over the table in rounds, so that leases which are due together share calls."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._round = pipeline.visibility / ROUNDS_PER_LEASE
        self._queue = pipeline.queue.trying_once(timeout=min(max(self._round, 0.5), 10))
        self._failures = 0

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            while True:
                now = trio.current_time()
                kept = [lease for lease in self._pipeline.leases if self._keep(lease, now)]
                for leases in in_batches([lease for lease in kept if self._is_due(lease, now)]):
                    over = trio.Event()
                    for lease in leases:
                        lease.extension = over
                    nursery.start_soon(self._extend, leases, over)
                next_look = min([now + self._round, *(lease.expires_at for lease in kept)])
                await trio.sleep_until(next_look)

    def _keep(self, lease: Lease, now: float) -> bool:
        if lease.expires_at <= now:
            self._lose(lease, "its visibility ran out")
        # An extension after a verdict of retry would overwrite that verdict's delay.
        return not lease.lost and (lease.verdict is None or lease.verdict.action != Action.RETRY)

    def _is_due(self, lease: Lease, now: float) -> bool:
        visibility, left = self._pipeline.visibility, lease.expires_at - now
        on_the_wire = lease.extension is not None and not lease.extension.is_set()
        return left <= visibility * DUE_AT and lease.fit(visibility, now) > left and not on_the_wire

    async def _extend(self, leases: list[Lease], over: trio.Event) -> None:
        pipeline, began = self._pipeline, trio.current_time()
        entries = [lease.hide_for(pipeline.visibility, began) for lease in leases]
        results = await self._queue.batch("ChangeMessageVisibilityBatch", entries)
        over.set()
        extended, errors = 0, []
        for lease, entry, result in zip(leases, entries, results, strict=True):
            if entry["ReceiptHandle"] != lease.received.receipt_handle:
                continue
            if not isinstance(result, AwsError):
                lease.expires_at, lease.lost = began + entry["VisibilityTimeout"], False
                extended += 1
            elif lease.verdict is None:  # Or else the verdict may just have got there first.
                errors.append(result)
                if result.status == 200 and not result.retryable:
                    lease.expires_at = began
                    self._lose(lease, str(result))
        self._report(extended, errors, trio.current_time() - began)

    def _lose(self, lease: Lease, why: str) -> None:
        pipeline, news = self._pipeline, not lease.lost and lease.verdict is None
        lease.lost = True
        if news:
            text = "%s lost its lease on message %s, which may now be delivered again: %s"
            logger.warning(text, pipeline.name, lease.received.message_id, why)
            if lease.scope and pipeline.options.on_lease_lost == OnLeaseLost.CANCEL:
                if lease.phase is Phase.RUNNING:
                    lease.phase = Phase.OUSTED
                lease.scope.cancel()

    def _report(self, extended: int, errors: list[AwsError], seconds: float) -> None:
        pipeline = self._pipeline
        if extended:
            pipeline.observe(Stage.HEARTBEAT, Outcome.SUCCESS, seconds=seconds, count=extended)
        self._failures = self._failures + 1 if errors else 0
        if errors:
            outcome = outcome_of(errors[0])
            pipeline.observe(Stage.HEARTBEAT, outcome, seconds=seconds, count=len(errors))
            if worth_logging(self._failures):
                text = "%s could not extend the visibility of %d messages: %s"
                logger.warning(text, pipeline.name, len(errors), errors[0])
