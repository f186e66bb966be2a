"""The record of every message that a consumer holds.

A message enters the table when it is received. It gets exactly one verdict, which passes it to the
acknowledge stage. It leaves the table once that verdict has reached SQS, or never can. The channels
between the stages carry only references, so no message is forgotten when a stage is cancelled.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from ..._messaging.message import DELETE, RELEASE, Verdict
from ..._messaging.wire import Received
from ...lowlevel import Notifier
from .lease import HandlerLink, Lease


class LeaseTable:
    """Every lease of one consumer. It notifies *on_removed* whenever leases leave it.

    Attributes:
        unsent: The number of leases that have a verdict and have not been removed.
    """

    _link: HandlerLink

    def __init__(
        self,
        *,
        fifo: bool,
        visibility: int,
        max_unsent: int,
        now: Callable[[], float],
        on_removed: Notifier,
    ) -> None:
        self.unsent = 0
        self._fifo = fifo
        self._visibility = visibility
        self._max_unsent = max_unsent
        self._now = now
        self._on_removed = on_removed
        # The latest lease for each message ID.
        self._held: dict[str, Lease] = {}
        # On a FIFO queue, the number of leases without a verdict in each group that has any.
        self._undecided: Counter[str | None] = Counter()
        # Decided leases collect here until the acknowledge stage takes them all at once. That is
        # cheaper than a channel send for each.
        self._untaken: list[Lease] = []
        self._on_decided = Notifier()
        self._on_forwarded: Callable[[Lease], None] = lambda lease: None

    def __iter__(self) -> Iterator[Lease]:
        """Iterate over a copy, so that the table may change meanwhile."""
        return iter(list(self._held.values()))

    @property
    def is_empty(self) -> bool:
        return not (self._held or self.unsent)

    @property
    def too_many_unsent(self) -> bool:
        return self.unsent >= self._max_unsent

    def link_handlers(self, link: HandlerLink) -> None:
        """Give *link* to the leases that are admitted from now on. Call this before `admit`."""
        self._link = link

    def follow_forwards(self, on_forwarded: Callable[[Lease], None]) -> None:
        """From now on, call *on_forwarded* at the end of each `forwarded`."""
        self._on_forwarded = on_forwarded

    def admit(self, messages: list[Received], asked_at: float, time_lost: float = 0) -> list[Lease]:
        """Record a receive that was sent at *asked_at*. Return the leases that need a handler.

        *time_lost* is how much of the visibility timeout may have passed before the reply was read.
        """
        now = self._now()
        expires_at = now + (self._visibility - time_lost)
        to_handle = []
        redelivered_groups: set[str | None] = set()
        for received in messages:
            earlier = self._held.get(received.message_id)
            if earlier is not None and earlier.verdict is None:
                # The message came again while it waits or runs. One run of the handler serves both
                # deliveries, but only the newest receipt handle can delete the message.
                earlier.redelivered(received, asked_at, expires_at)
                if self._fifo:
                    redelivered_groups.add(earlier.group)
                continue
            lease = Lease(self._link, received, asked_at, now, expires_at)
            self._held[received.message_id] = lease
            if self._fifo:
                self._count_undecided(lease, +1)
            if earlier is not None and earlier.verdict is DELETE:
                # The message has been handled, but came again before its delete arrived. That
                # delete has an outdated receipt handle, so send another with the new one.
                self.decide(lease, DELETE)
            elif redelivered_groups and lease.group in redelivered_groups:
                # An earlier message of this group is still being handled. If it fails before this
                # one reaches the backlog, this one would run first and break FIFO order. So
                # release it.
                self.decide(lease, RELEASE)
            else:
                to_handle.append(lease)
        return to_handle

    def admit_unparked(
        self, messages: Sequence[Received], received_at: float, expires_at: float
    ) -> list[Lease]:
        """Record messages that come from the limits' table. Each has an ID that is new."""
        leases = [
            Lease(self._link, each, received_at, received_at, expires_at) for each in messages
        ]
        self._held.update((lease.received.message_id, lease) for lease in leases)
        return leases

    def still_hides(self, lease: Lease, now: float) -> bool:
        """Say whether *lease* is in force: neither run out, nor replaced by a later delivery."""
        return lease.expires_at > now and self._held.get(lease.received.message_id) is lease

    def holds_up_a_group(self, deletes: list[Lease]) -> bool:
        """Say whether SQS is waiting only for *deletes* to give out more of some FIFO group."""
        return self._fifo and any(lease.group not in self._undecided for lease in deletes)

    def decide(self, lease: Lease, verdict: Verdict) -> None:
        """Give *lease* its verdict. If it has one already, that one stands."""
        if lease.verdict is None:
            self.unsent += 1
            if self._fifo:
                self._count_undecided(lease, -1)
            lease.record_verdict(verdict)
            if not self._untaken:
                self._on_decided.notify()
            self._untaken.append(lease)

    def forwarded(self, lease: Lease, verdict: Verdict) -> None:
        """Replace a verdict that needs a copy: by an ack if that was accepted, else by a retry."""
        lease.record_verdict(verdict)
        self._on_decided.notify()
        self._untaken.append(lease)
        self._on_forwarded(lease)

    async def take_decided(self) -> list[Lease]:
        """Wait for a verdict, and return the leases that have had one since the last call."""
        await self._on_decided.wait_until(lambda: self._untaken)
        taken = self._untaken
        self._untaken = []
        return taken

    def remove(self, leases: list[Lease]) -> None:
        """Forget *leases*, whose verdicts have reached SQS or never will."""
        for lease in leases:
            lease.record_removal()
            # A later delivery of the message may have replaced this lease, and must stay.
            if self._held.get(lease.received.message_id) is lease:
                del self._held[lease.received.message_id]
        self.unsent -= len(leases)
        self._on_removed.notify()

    async def wait_until_sent(self) -> None:
        await self._on_removed.wait_until(lambda: not self.unsent)

    def _count_undecided(self, lease: Lease, change: int) -> None:
        self._undecided[lease.group] += change
        if not self._undecided[lease.group]:
            del self._undecided[lease.group]
