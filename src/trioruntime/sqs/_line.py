"""The order in which messages get their turn. No I/O happens here."""

from collections import deque
from collections.abc import Sequence

from ._leases import Lease


class Line:
    """Messages that wait for a handler. Of each FIFO group, one at a time is `ready` or running.

    Those behind it need no slot of their own, since each inherits the slot of the one before.
    """

    def __init__(self, fifo: bool) -> None:
        self.ready: deque[Lease] = deque()
        self._fifo = fifo
        self._behind: dict[str | None, deque[Lease]] = {}

    def add(self, leases: list[Lease]) -> int:
        """Line up a receive, and return how many of its slots turn out not to be needed."""
        before = len(self.ready)
        for lease in leases:
            if not self._fifo:
                self.ready.append(lease)
            elif (group := lease.group) in self._behind:
                self._behind[group].append(lease)
            else:
                self._behind[group] = deque()
                self.ready.append(lease)
        return len(leases) - (len(self.ready) - before)

    def purge(self) -> int:
        """Drop the messages that a pause has released, and return how many slots that frees."""
        released = [lease for lease in self.ready if lease.verdict]
        for lease in released:
            self.ready.remove(lease)
            self.break_up(lease)
        for group, behind in self._behind.items():
            self._behind[group] = deque(lease for lease in behind if not lease.verdict)
        return len(released)

    def can_fill(self, size: int) -> bool:
        """Say whether `take` would give *size* messages."""
        waiting = len(self.ready)
        if self._fifo and waiting < size:
            waiting += sum(len(self._behind[lease.group]) for lease in self.ready)
        return waiting >= size

    def take(self, size: int) -> list[Lease]:
        """Remove up to *size* messages. A FIFO group's run ends before one that didn't decode."""
        taken: list[Lease] = []
        while self.ready and len(taken) < size:
            taken.append(first := self.ready.popleft())
            behind = self._behind[first.group] if self._fifo else deque()
            while behind and len(taken) < size and behind[0].error is None:
                taken.append(behind.popleft())
        return taken

    def advance(self, done: Lease) -> bool:
        """Make the message behind *done* ready, and return whether there was one."""
        group = done.group
        if not self._behind[group]:
            del self._behind[group]
            return False
        self.ready.append(self._behind[group].popleft())
        return True

    def break_up(self, failed: Lease) -> Sequence[Lease]:
        """Remove and return the messages that may not run ahead of *failed*."""
        return self._behind.pop(failed.group) if self._fifo else ()
