"""The messages that wait for a handler, in the order in which they may run. No I/O happens here."""

from collections import deque
from collections.abc import Sequence

from .leases import Lease


class Backlog:
    """On a FIFO queue, only one message of each group is ready or running at a time.

    The later messages of the group are its followers. A follower holds no slot, because it takes
    over the slot of the message before it.

    Attributes:
        ready: The messages that may run now, oldest first. Other classes only read it.
    """

    def __init__(self, fifo: bool) -> None:
        self.ready: deque[Lease] = deque()
        self._fifo = fifo
        # Invariant: a group is a key here exactly while one of its messages is ready or running.
        self._followers: dict[str | None, deque[Lease]] = {}

    def add(self, leases: list[Lease]) -> int:
        """Add a receive. Return the number of followers in it, whose slots are not needed."""
        if not self._fifo:
            self.ready.extend(leases)
            return 0
        followers = 0
        for lease in leases:
            group = lease.group
            if group in self._followers:
                self._followers[group].append(lease)
                followers += 1
            else:
                self._followers[group] = deque()
                self.ready.append(lease)
        return followers

    def drop_released(self) -> int:
        """Drop the messages that a pause has released, and return how many slots that frees."""
        released = [lease for lease in self.ready if lease.verdict is not None]
        for lease in released:
            self.ready.remove(lease)
            self.drop_group(lease)
        for group, followers in self._followers.items():
            self._followers[group] = deque(lease for lease in followers if lease.verdict is None)
        return len(released)

    def can_fill(self, size: int) -> bool:
        """Say whether at least *size* messages are ready, or follow one that is ready."""
        available = len(self.ready)
        if self._fifo and available < size:
            available += sum(len(self._followers[lease.group]) for lease in self.ready)
        return available >= size

    def take_one(self) -> Lease:
        """Remove and return the oldest ready message."""
        return self.ready.popleft()

    def take(self, size: int) -> list[Lease]:
        """Remove and return up to *size* messages: ready ones, each with its followers.

        A follower that could not be decoded stays, with those after it. It must not fail until the
        messages before it have been handled.
        """
        taken: list[Lease] = []
        while self.ready and len(taken) < size:
            first = self.ready.popleft()
            taken.append(first)
            if self._fifo:
                followers = self._followers[first.group]
                while followers and len(taken) < size and followers[0].error is None:
                    taken.append(followers.popleft())
        return taken

    def advance_group(self, done: Lease) -> bool:
        """Make the first follower of *done* ready, and return whether there was one."""
        group = done.group
        if not self._followers[group]:
            del self._followers[group]
            return False
        self.ready.append(self._followers[group].popleft())
        return True

    def drop_group(self, failed: Lease) -> Sequence[Lease]:
        """Remove and return the followers of *failed*, which must not run before it does again."""
        return self._followers.pop(failed.group) if self._fifo else ()
