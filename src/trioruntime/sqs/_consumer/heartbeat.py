"""The heartbeat stage, which keeps each held message hidden until its verdict has reached SQS."""

import trio

from ... import Outcome, Stage
from ...aws import AwsError
from ...lowlevel import get_logger, should_log
from .._message import Action
from .._wire import in_batches
from .context import ConsumerContext
from .leases import Lease, LeaseTable
from .options import OnLeaseLost

logger = get_logger("trioruntime")

# The table is scanned six times in each visibility timeout, and a lease is due once two thirds of
# its time or less are left. So the first attempt to extend it comes with at least half of its time
# left, and a failed attempt can be repeated up to three times.
SCANS_PER_VISIBILITY = 6
DUE_FRACTION = 2 / 3

# A call may take as long as the interval between scans, but within these bounds, in seconds.
MIN_CALL_TIMEOUT = 0.5
MAX_CALL_TIMEOUT = 10


class Heartbeat:
    """Scans the table at intervals, so that leases which are due together share calls."""

    def __init__(self, context: ConsumerContext, leases: LeaseTable) -> None:
        self._context = context
        self._leases = leases
        self._interval = context.visibility / SCANS_PER_VISIBILITY
        call_timeout = min(max(self._interval, MIN_CALL_TIMEOUT), MAX_CALL_TIMEOUT)
        self._queue = context.queue.trying_once(call_timeout)
        self._cancel_on_loss = context.options.on_lease_lost == OnLeaseLost.CANCEL
        self._failures_in_a_row = 0

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            while True:
                next_scan = self._scan(nursery)
                await trio.sleep_until(next_scan)

    def _scan(self, nursery: trio.Nursery) -> float:
        """Start extending the leases that are due, and return the time of the next scan."""
        now = trio.current_time()
        for lease in self._leases:
            if lease.expires_at <= now:
                self._lose(lease, "its visibility ran out")
        kept = [lease for lease in self._leases if _must_stay_hidden(lease)]
        due = [lease for lease in kept if self._is_due(lease, now)]
        for batch in in_batches(due):
            # The leases are marked here and not in the new task. A release that is decided
            # before that task starts must already know to wait for it.
            done = trio.Event()
            for lease in batch:
                lease.heartbeat_began(done)
            nursery.start_soon(self._extend, batch, done)
        # The next scan comes early if a lease runs out, so that its loss is seen at once.
        return min([now + self._interval, *(lease.expires_at for lease in kept)])

    def _is_due(self, lease: Lease, now: float) -> bool:
        visibility = self._context.visibility
        left = lease.expires_at - now
        in_flight = lease.heartbeat_done is not None and not lease.heartbeat_done.is_set()
        return (
            left <= visibility * DUE_FRACTION
            # Close to SQS's limit of 12 hours, an extension would gain no time.
            and lease.allowed_visibility(visibility, now) > left
            and not in_flight
        )

    async def _extend(self, leases: list[Lease], done: trio.Event) -> None:
        began = trio.current_time()
        changes = [lease.visibility_change(self._context.visibility, began) for lease in leases]
        results = await self._queue.change_visibility(changes)
        done.set()
        extended = 0
        errors = []
        for lease, (receipt_handle, seconds), result in zip(leases, changes, results, strict=True):
            if receipt_handle != lease.received.receipt_handle:
                # The message was delivered again during the call, so this result is out of date.
                continue
            if not isinstance(result, AwsError):
                # SQS counts from when it got the call, which was no earlier than `began`.
                lease.extended(began + seconds)
                extended += 1
                continue
            if lease.verdict is not None:
                # The message's delete may have reached SQS first, which makes an extension fail.
                continue
            errors.append(result)
            # Status 200 means that the call succeeded, and that SQS refused this one entry.
            if result.status == 200 and not result.retryable:
                lease.extension_refused(began)
                self._lose(lease, str(result))
        self._report(extended, errors, trio.current_time() - began)

    def _lose(self, lease: Lease, why: str) -> None:
        if lease.lose(cancel=self._cancel_on_loss):
            text = "%s lost its lease on message %s, which may now be delivered again: %s"
            logger.warning(text, self._context.name, lease.received.message_id, why)

    def _report(self, extended: int, errors: list[AwsError], seconds: float) -> None:
        context = self._context
        if extended:
            context.observe(Stage.HEARTBEAT, Outcome.SUCCESS, seconds=seconds, count=extended)
        if not errors:
            self._failures_in_a_row = 0
            return
        self._failures_in_a_row += 1
        context.observe(Stage.HEARTBEAT, errors[0].outcome, seconds=seconds, count=len(errors))
        if should_log(self._failures_in_a_row):
            text = "%s could not extend the visibility of %d messages: %s"
            logger.warning(text, context.name, len(errors), errors[0])


def _must_stay_hidden(lease: Lease) -> bool:
    if lease.lost:
        return False
    # An extension after a verdict of retry would overwrite that verdict's delay.
    return lease.verdict is None or lease.verdict.action is not Action.RETRY
