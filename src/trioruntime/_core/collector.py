"""Keeps Python's garbage collector from scanning the objects of running handlers again and again.

The collector runs whenever the live objects have grown by its first threshold, which is 700 before
Python 3.13. A thousand handlers that begin and end in waves cross that all the time. Their objects
then survive into the oldest generation, which causes full collections that find nothing.
"""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# About this many objects belong to one message whose handler is waiting in Trio.
OBJECTS_PER_HANDLER = 40

# Garbage in cycles waits longer under a higher threshold, so the threshold has a bound.
MAX_THRESHOLD = 100_000


class GcThreshold:
    """The collector's first threshold, which the consumers and servers of a process share.

    They start and stop in any order, and on any thread that runs Trio.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._needs: list[int] = []
        self._programs_own = 0
        self._last_set: int | None = None

    @contextmanager
    def raised_for(self, concurrency: int) -> Iterator[None]:
        """Raise the threshold to fit *concurrency* handlers, unless it is higher or 0 (off)."""
        needed = min(concurrency * OBJECTS_PER_HANDLER, MAX_THRESHOLD)
        with self._lock:
            if not self._needs or gc.get_threshold()[0] != self._last_set:
                self._programs_own = gc.get_threshold()[0]
            self._needs.append(needed)
            self._apply()
        try:
            yield
        finally:
            with self._lock:
                self._needs.remove(needed)
                # A value that the program has set in the meantime stays.
                if gc.get_threshold()[0] == self._last_set:
                    self._apply()

    def _apply(self) -> None:
        is_off = self._programs_own == 0
        self._last_set = 0 if is_off else max([self._programs_own, *self._needs])
        gc.set_threshold(self._last_set)


raised_gc_threshold = GcThreshold().raised_for
