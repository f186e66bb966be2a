"""Which leases are due for an extension, and the calls that extend them.

Trio's thread and the standby thread both use this module, each with its own connections.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import trio

from ..._messaging.calls import EntryResult
from ..._messaging.message import Action
from ...aws import AwsError
from .._queue import Queue
from .lease import Lease


def must_stay_hidden(lease: Lease) -> bool:
    if lease.lost or lease.is_unparked:
        return False
    # An extension after a verdict of retry would overwrite that verdict's delay.
    return lease.verdict is None or lease.verdict.action is not Action.RETRY


def due_extensions(
    snapshot: Iterable[Lease], now: float, *, visibility: int, margin: float
) -> list[Lease]:
    """Return the leases that have *margin* seconds or less left, and should be extended.

    A lease's `lag` does not count as time left. One whose lag SQS has not been told is due at once.
    """
    return [
        lease
        for lease in snapshot
        # A lease that has run out is never renewed. SQS may accept its receipt handle although
        # another consumer has the message by now.
        if now < lease.expires_at
        and (
            lease.expires_at - now <= margin + lease.lag
            or (lease.lag and lease.expires_at <= lease.received_at + visibility)
        )
        and must_stay_hidden(lease)
        # Close to SQS's limit of 12 hours, an extension would gain no time.
        and now + lease.allowed_visibility(visibility + lease.lag, now) > lease.expires_at
    ]


@dataclass(frozen=True)
class Claim:
    """The leases of one call, and the events on which their releases wait for that call."""

    leases: list[Lease]
    events: set[trio.Event]


@dataclass
class Report:
    """What became of one call. *refused* has each lease that SQS will not extend, and why."""

    seconds: float = 0
    extended: int = 0
    errors: list[AwsError] = field(default_factory=list)
    refused: list[tuple[Lease, AwsError]] = field(default_factory=list)

    def record(
        self, lease: Lease, change: tuple[str, int], result: EntryResult, began: float
    ) -> None:
        """Write the *result* of one entry to its *lease*, and add it to this report."""
        receipt_handle, seconds = change
        # SQS counts from when it got the call, which was no earlier than `began`.
        until = began + seconds
        if receipt_handle != lease.received.receipt_handle or until <= lease.expires_at:
            # The result is out of date. During the call the message was delivered again, or the
            # other thread extended it further.
            return
        if not isinstance(result, AwsError):
            lease.extended(until)
            self.extended += 1
            return
        if lease.verdict is not None:
            # The message's delete may have reached SQS first, which makes an extension fail.
            return
        self.errors.append(result)
        # Status 200 means that the call succeeded, and that SQS refused this one entry.
        if result.status == 200 and not result.retryable:
            lease.extension_refused(began)
            self.refused.append((lease, result))


class Sender:
    """Extends leases, and writes each result to its lease at once, from whichever thread calls.

    An extension must not reach SQS after a release, whose delay it would overwrite. A caller here
    sets `heartbeat_done` and then reads the verdict. A release has its verdict set and then reads
    `heartbeat_done`. So either the extension is not sent, or the release waits for it.
    """

    def __init__(self, visibility: int, now: Callable[[], float]) -> None:
        self._visibility = visibility
        self._now = now
        # This guards `_open_calls`, and the changes that are made to leases here.
        self._lock = threading.Lock()
        # For each event that is not set yet, the number of its calls that have not ended.
        self._open_calls: Counter[trio.Event] = Counter()

    def claim(self, leases: list[Lease]) -> Claim:
        """Make the releases of *leases* wait, until the claim has been passed to `send`."""
        new = trio.Event()
        events = set()
        with self._lock:
            for lease in leases:
                done = lease.heartbeat_done
                # The other thread may have a call in flight. One event then stands for both.
                if done is None or done.is_set():
                    done = new
                    lease.heartbeat_began(done)
                events.add(done)
            self._open_calls.update(events)
        return Claim(leases, events)

    async def send(self, queue: Queue, claim: Claim, margin: float) -> Report:
        """Extend the leases of *claim* that are still due. Call `wake_releases` afterwards."""
        try:
            began = self._now()
            due = due_extensions(claim.leases, began, visibility=self._visibility, margin=margin)
            if not due:
                return Report()
            changes = [
                lease.visibility_change(self._visibility + lease.lag, began) for lease in due
            ]
            results = await queue.change_visibility(changes)
            report = Report(seconds=self._now() - began)
            with self._lock:
                for lease, change, result in zip(due, changes, results, strict=True):
                    report.record(lease, change, result, began)
            return report
        finally:
            with self._lock:
                self._open_calls.subtract(claim.events)

    def wake_releases(self) -> None:
        """Set the events whose calls have all ended. Only Trio's thread may call this."""
        with self._lock:
            for done in [done for done, calls in self._open_calls.items() if not calls]:
                del self._open_calls[done]
                done.set()
