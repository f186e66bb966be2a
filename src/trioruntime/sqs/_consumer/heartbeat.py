"""The heartbeat stage, which keeps each held message hidden until its verdict has reached SQS.

`extensions` chooses the leases and makes the calls. `standby` does so while Trio is blocked.
"""

from collections import deque
from contextlib import suppress

import trio

from ... import Outcome, Stage
from ..._messaging.wire import in_batches
from ...lowlevel import RepeatedFault, get_logger
from .context import ConsumerContext
from .extensions import Claim, Report, Sender, due_extensions, must_stay_hidden
from .lease import Lease
from .leases import LeaseTable
from .options import OnLeaseLost
from .standby import Standby

logger = get_logger("trioruntime")

# The table is scanned six times in each visibility timeout, and a lease is due once two thirds of
# its time or less are left. So the first attempt to extend it comes with at least half of its time
# left, and a failed attempt can be repeated up to three times.
SCANS_PER_VISIBILITY = 6
DUE_FRACTION = 2 / 3

# A call may take as long as the interval between scans, but within these bounds, in seconds.
MIN_CALL_TIMEOUT = 0.5
MAX_CALL_TIMEOUT = 10

# How many of the standby thread's reports are kept for Trio's thread. Older ones are dropped, which
# costs only their metrics and log lines.
MAX_REPORTS = 1000


class Heartbeat:
    """Scans the table at intervals, so that leases which are due together share calls."""

    def __init__(self, context: ConsumerContext, leases: LeaseTable) -> None:
        self._context = context
        self._leases = leases
        self._interval = context.visibility / SCANS_PER_VISIBILITY
        self._margin = context.visibility * DUE_FRACTION
        call_timeout = min(max(self._interval, MIN_CALL_TIMEOUT), MAX_CALL_TIMEOUT)
        self._queue = context.queue.trying_once(call_timeout)
        self._sender = Sender(context.visibility, context.now)
        self._standby = Standby(context, leases, self._sender, call_timeout, self._on_report)
        self._standby_reports: deque[Report] = deque(maxlen=MAX_REPORTS)
        # Cancelling this scope brings the next scan forward.
        self._until_next_scan = trio.CancelScope()
        self._cancel_on_loss = context.options.on_lease_lost == OnLeaseLost.CANCEL
        self._fault = RepeatedFault(logger)

    async def run(self) -> None:
        with self._standby.running():
            async with trio.open_nursery() as nursery:
                while True:
                    while self._standby_reports:
                        self._finish(self._standby_reports.popleft())
                    next_scan = self._scan(nursery)
                    with trio.CancelScope() as self._until_next_scan:
                        await trio.sleep_until(next_scan)

    def stagger(self, leases: list[Lease], seconds: int) -> None:
        """Until its handler has ended, hide each of *leases* *seconds* longer than the last."""
        for place, lease in enumerate(leases, 1):
            lease.set_lag(place * seconds)
        self._scan_now()

    def _on_report(self, report: Report) -> None:
        """Pass *report* from the standby thread, on which this runs, to Trio's thread."""
        self._standby_reports.append(report)
        with suppress(trio.RunFinishedError):
            self._context.token.run_sync_soon(self._scan_now, idempotent=True)

    def _scan_now(self) -> None:
        self._until_next_scan.cancel()

    def _scan(self, nursery: trio.Nursery) -> float:
        """Start extending the leases that are due, and return the time of the next scan."""
        now = trio.current_time()
        for lease in self._leases:
            if lease.expires_at <= now:
                self._lose(lease, "its visibility ran out")
        kept = [lease for lease in self._leases if must_stay_hidden(lease)]
        due = due_extensions(kept, now, visibility=self._context.visibility, margin=self._margin)
        for batch in in_batches([lease for lease in due if not lease.is_being_extended]):
            # The leases are claimed here and not in the new task, so that a scan which comes before
            # that task starts leaves them out.
            nursery.start_soon(self._extend, self._sender.claim(batch))
        # The next scan comes early if a lease runs out, so that its loss is seen at once.
        return min([now + self._interval, *(lease.expires_at for lease in kept)])

    async def _extend(self, claim: Claim) -> None:
        self._finish(await self._sender.send(self._queue, claim, self._margin))

    def _finish(self, report: Report) -> None:
        """Do what only Trio's thread may, once a call of either thread has ended."""
        self._sender.wake_releases()
        for lease, error in report.refused:
            # The message may have been delivered again since, which renews the lease.
            if lease.expires_at <= self._context.now():
                self._lose(lease, str(error))
        self._observe(report)

    def _lose(self, lease: Lease, why: str) -> None:
        if lease.lose(cancel=self._cancel_on_loss):
            text = "%s lost its lease on message %s, which may now be delivered again: %s"
            logger.warning(text, self._context.name, lease.received.first_id, why)

    def _observe(self, report: Report) -> None:
        context = self._context
        extended, errors, seconds = report.extended, report.errors, report.seconds
        if extended:
            context.observe(Stage.HEARTBEAT, Outcome.SUCCESS, seconds=seconds, count=extended)
        if errors:
            context.observe(Stage.HEARTBEAT, errors[0].outcome, seconds=seconds, count=len(errors))
            text = "%s could not extend the visibility of %d messages: %s"
            self._fault.warning(text, context.name, len(errors), errors[0])
