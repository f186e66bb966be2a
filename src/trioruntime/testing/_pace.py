"""Keeps a run on virtual time until the service does something that it would jump over."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import trio
from trio.testing import MockClock, active_thread_count


class Pace:
    """Controls Trio's clock, if that is a `MockClock`. It calls *on_real* when real time begins."""

    def __init__(self, on_real: Callable[[], None]) -> None:
        clock = trio.lowlevel.current_clock()
        self._clock = clock if isinstance(clock, MockClock) else None
        self._on_real = on_real
        self.is_virtual = True

    @contextmanager
    def controlling(self) -> Iterator[None]:
        self._threads = set(threading.enumerate())
        self._active_threads = active_thread_count()
        if (clock := self._clock) is None:
            self.use_real_time()
            yield
            return
        previous = clock.rate, clock.autojump_threshold
        clock.rate, clock.autojump_threshold = 0, 0
        try:
            yield
        finally:
            clock.rate, clock.autojump_threshold = previous

    def check_for_threads(self) -> None:
        """Call this after each step of a task, which is before the clock can jump."""
        if self.is_virtual and (
            active_thread_count() > self._active_threads
            or not self._threads.issuperset(threading.enumerate())
        ):
            self.use_real_time()

    def use_real_time(self) -> None:
        if self.is_virtual:
            self.is_virtual = False
            if self._clock is not None:
                self._clock.rate, self._clock.autojump_threshold = 1, math.inf
            self._on_real()
