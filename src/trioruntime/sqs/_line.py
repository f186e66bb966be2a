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

    def advance(self, done: Lease) -> bool:
        """Make the message behind *done* ready, and return whether there was one."""
        if not self._fifo:
            return False
        group = done.group
        if not self._behind[group]:
            del self._behind[group]
            return False
        self.ready.append(self._behind[group].popleft())
        return True

    def break_up(self, failed: Lease) -> Sequence[Lease]:
        """Remove and return the messages that may not run ahead of *failed*."""
        return self._behind.pop(failed.group) if self._fifo else ()
