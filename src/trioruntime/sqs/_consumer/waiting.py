"""The messages that wait in memory for a limit, in one line for each key. No I/O happens here."""

import bisect
import math
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from ..._messaging.ledger import Key
from .lease import Lease


class Waiter(NamedTuple):
    """A message that has waited *since* then. If *size* is not 0, it has freed its slot."""

    since: float
    serial: int
    lease: Lease
    size: int


class Line:
    """The messages of one key, oldest first, and those that have been woken and not asked yet."""

    def __init__(self, began: float) -> None:
        self.began = began
        self.waiters: list[Waiter] = []
        self.woken: set[Lease] = set()


class WaitingLines:
    """Every line of one consumer, and when each is next compared with its limit.

    Attributes:
        count: How many messages wait.
        next_check_at: No line is due before this time.
    """

    def __init__(self, now: Callable[[], float]) -> None:
        self.count = 0
        self.next_check_at = math.inf
        self._now = now
        self._lines: dict[Key, Line] = {}
        self._check_at: dict[Key, float] = {}
        self._due: dict[Key, None] = {}

    def __contains__(self, key: Key) -> bool:
        return key in self._lines

    def length(self, key: Key) -> int:
        return len(self._lines[key].waiters) if key in self._lines else 0

    def count_by_limit(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for key, line in self._lines.items():
            counts[key.name] += len(line.waiters)
        return counts

    def age(self, key: Key) -> float:
        """Return for how long the line of *key* has existed, or else the oldest line."""
        line = self._lines.get(key) or next(iter(self._lines.values()), None)
        return 0 if line is None else self._now() - line.began

    def add(self, key: Key, lease: Lease, since: float, size: int) -> None:
        line = self._lines.setdefault(key, Line(self._now()))
        if not line.waiters:
            self.check_now(key)
        assert lease.ticket is not None
        bisect.insort(line.waiters, Waiter(since, lease.ticket.serial, lease, size))
        self.count += 1

    def wake(self, key: Key, free: int) -> list[Waiter]:
        """Remove and return as many of the oldest as *free* permits leave room for."""
        if (line := self._lines.get(key)) is None:
            return []
        count = max(0, free - len(line.woken))
        woken = line.waiters[:count]
        del line.waiters[:count]
        line.woken.update(each.lease for each in woken)
        self.count -= len(woken)
        return woken

    def note_asking(self, key: Key, lease: Lease) -> None:
        """Note that a message which may have been woken for *key* is about to ask again."""
        if key in self._lines and lease in self._lines[key].woken:
            self._lines[key].woken.remove(lease)
            self.check_now(key)

    def remove_if(self, leaves: Callable[[Lease], bool]) -> list[Waiter]:
        removed = []
        for line in self._lines.values():
            for waiter in [each for each in line.waiters if leaves(each.lease)]:
                line.waiters.remove(waiter)
                removed.append(waiter)
        self.count -= len(removed)
        return removed

    def check_now(self, key: Key) -> bool:
        """Make the line of *key* due, and say whether there is one."""
        if key in self._lines:
            self._due[key] = None
            self._check_at.pop(key, None)
        return key in self._lines

    def check_at(self, key: Key, time: float) -> None:
        if key in self._lines and key not in self._due:
            self._check_at[key] = time
            self.next_check_at = min(self.next_check_at, time)

    def take_due(self) -> dict[Key, float]:
        """Return since when each due line has waited. The caller must give each a `check_at`."""
        if self.next_check_at <= (now := self._now()):
            for key in [key for key, time in self._check_at.items() if time <= now]:
                self.check_now(key)
            self.next_check_at = min(self._check_at.values(), default=math.inf)
        due, self._due = self._due, {}
        oldest = {}
        for key in due:
            line = self._lines[key]
            line.woken.difference_update([each for each in line.woken if each.verdict])
            if line.waiters:
                oldest[key] = line.waiters[0].since
            elif line.woken:
                self.check_at(key, now + 1)
            else:
                del self._lines[key]
        return oldest
