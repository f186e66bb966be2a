"""The record of every message that a consumer holds.

A message enters the table when it is received and gets exactly one verdict, which sends it to the
ack stage. It leaves once that verdict has reached SQS, or cannot. The channels between the stages
only carry references, so nothing is forgotten when a stage is cancelled.
"""

from __future__ import annotations

import enum
import math
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import trio

from .._core.threads import call_in_trio
from .._core.waiting import Changes
from ._message import DELETE, RELEASE, Verdict
from ._wire import MAX_VISIBILITY, Entry, Received

if TYPE_CHECKING:
    from ._handlers import Route
    from ._pipeline import Pipeline

# SQS refuses a visibility that ends over 12 hours after it got the receive.
CAP_MARGIN = 5
LEAST_BACKLOG = 100


class Phase(enum.Enum):
    """How far the handler has got, for a message that has no verdict yet."""

    WAITING = enum.auto()
    CLAIMED = enum.auto()  # By a batch that is about to begin.
    RUNNING = enum.auto()
    OUSTED = enum.auto()  # Still running, but cancelled, because the lease was lost.
    INTERRUPTED = enum.auto()


class Lease:
    """A received message, which SQS hides from others until `expires_at`."""

    __slots__ = (
        "asked_at",
        "body",
        "error",
        "expires_at",
        "extension",
        "lost",
        "needs_thread",
        "phase",
        "pipeline",
        "received",
        "received_at",
        "route",
        "scope",
        "verdict",
    )
    route: Route

    def __init__(
        self, pipeline: Pipeline, received: Received, asked_at: float, received_at: float
    ) -> None:
        self.pipeline = pipeline
        self.received = received
        self.asked_at = asked_at
        self.received_at = received_at
        self.expires_at = received_at + pipeline.visibility
        self.phase = Phase.WAITING
        self.body: Any = None
        self.error: Exception | None = None
        self.scope: trio.CancelScope | None = None
        self.verdict: Verdict | None = None
        self.extension: trio.Event | None = None  # Of the latest heartbeat; set once it is over.
        self.lost = self.needs_thread = False

    @property
    def group(self) -> str | None:
        return self.received.attributes.message_group_id

    @property
    def delay(self) -> float:
        return (self.verdict and self.verdict.delay) or 0

    @property
    def stopping(self) -> bool:
        return self.pipeline.stopping.is_set()

    def submit(self, verdict: Verdict) -> None:
        call_in_trio(self.pipeline.token, self.pipeline.failures.accept, self, verdict)

    def fit(self, seconds: float, now: float) -> int:
        """Return the visibility nearest to *seconds* that SQS would still allow."""
        left = MAX_VISIBILITY - CAP_MARGIN - (now - self.asked_at)
        return max(0, min(math.ceil(seconds), math.floor(left)))

    def hide_for(self, seconds: float, now: float) -> Entry:
        handle = self.received.receipt_handle
        return {"ReceiptHandle": handle, "VisibilityTimeout": self.fit(seconds, now)}


class Leases:
    """The table. `changes` is notified whenever there may be room for more."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.changes = Changes()
        self.unsent = 0
        self._pipeline = pipeline
        self._held: dict[str, Lease] = {}
        self._undecided: Counter[str | None] = Counter()  # By FIFO group.
        self._most_unsent = max(LEAST_BACKLOG, 2 * pipeline.options.capacity)
        # Verdicts join one list until the ack stage takes it, which saves a send for each.
        self._verdicts, self.decided = trio.open_memory_channel[list[Lease]](1)
        self._untaken: list[Lease] = []

    def __iter__(self) -> Iterator[Lease]:
        return iter(list(self._held.values()))

    @property
    def backed_up(self) -> bool:
        return self.unsent >= self._most_unsent

    def admit(self, messages: list[Received], asked_at: float) -> list[Lease]:
        """Record a receive, and return the leases that need a handler."""
        now, fresh = self._pipeline.now(), []
        under_way: set[str | None] = set()  # FIFO groups with a message that came again.
        for received in messages:
            earlier = self._held.get(received.message_id)
            if earlier is not None and earlier.verdict is None:
                # One run of the handler serves both deliveries, but only the newest handle deletes.
                earlier.received, earlier.lost = received, False
                earlier.asked_at, earlier.expires_at = asked_at, now + self._pipeline.visibility
                if self._pipeline.fifo:
                    under_way.add(earlier.group)
                continue
            lease = Lease(self._pipeline, received, asked_at, now)
            self._held[received.message_id] = lease
            if self._pipeline.fifo:
                self._count_undecided(lease, +1)
            if earlier is not None and earlier.verdict is DELETE:
                self.decide(lease, DELETE)
            elif under_way and lease.group in under_way:
                # The one ahead may fail before this is in line, and would then be overtaken.
                self.decide(lease, RELEASE)
            else:
                fresh.append(lease)
        return fresh

    def still_hides(self, lease: Lease, now: float) -> bool:
        """Say whether *lease* is in force: neither run out, nor replaced by a later delivery."""
        return lease.expires_at > now and self._held.get(lease.received.message_id) is lease

    def holds_up_a_group(self, deletes: list[Lease]) -> bool:
        """Say whether SQS is waiting only for *deletes* to give out more of some FIFO group."""
        return self._pipeline.fifo and any(lease.group not in self._undecided for lease in deletes)

    def decide(self, lease: Lease, verdict: Verdict) -> None:
        """Give *lease* its verdict, unless it has one."""
        if lease.verdict is None:
            self.unsent += 1
            if self._pipeline.fifo:
                self._count_undecided(lease, -1)
            self.send_on(lease, verdict)

    def send_on(self, lease: Lease, verdict: Verdict) -> None:
        """Pass *lease* to the ack stage: at its verdict, and again once it has been forwarded."""
        lease.verdict = verdict
        self._untaken.append(lease)
        if len(self._untaken) == 1:
            self._verdicts.send_nowait(self._untaken)

    def release_waiting(self) -> None:
        for lease in self:
            if lease.phase is Phase.WAITING:
                self.decide(lease, RELEASE)

    def remove(self, leases: list[Lease]) -> None:
        """Forget *leases*, whose verdicts have reached SQS or never will."""
        for lease in leases:
            if self._held.get(lease.received.message_id) is lease:
                del self._held[lease.received.message_id]
        self.unsent -= len(leases)
        self.changes.notify()

    async def wait_until_sent(self) -> None:
        await self.changes.wait_until(lambda: not self.unsent)

    def _count_undecided(self, lease: Lease, change: int) -> None:
        self._undecided[lease.group] += change
        if not self._undecided[lease.group]:
            del self._undecided[lease.group]
